"""Volumes that released versions wrote. Never change one: every later version must open it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, said, valid_event, valid_turn

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def volume(anyone):
    path = shutil.copytree(FORMATS / "1", anyone.directory() / "volume")
    subprocess.run(["chown", "-R", f"{anyone.uid}:{anyone.uid}", path], check=True)
    return path


def test_format_1_opens_whole_and_goes_on(anyone, volume):
    with Node(anyone, {"state_dir": str(volume)}) as node:
        assert [(each.session, each.turns) for each in node.client.sessions()] == [("task", 3)]
        session = node.client.session("helper", "task")
        turns = session.history().turns
        expected = json.loads((FORMATS / "1-history.json").read_text())
        assert [{"input": each.input, "response": valid_turn(each)} for each in turns] == expected
        assert [*map(valid_event, session.events())][-1]["response"] == turns[-1].response
        assert b"function_call" in next(session.raw_output()).data
        look = (
            "say(open('work').read() + open('/home/agent/state').read()); say(str(turn['history']))"
        )
        response = session.turn(look, "two", SPEC)
        files, history = said(response)
        assert (files, "cut off" in history, "first" in history) == ("workstate", True, False)
        assert response["previous_response_id"] == turns[-1].response["id"]
        if anyone.uid == 0:
            uid = node.sh("echo more >>work", agent="helper").isolation.host_uid
            assert f"{uid}\n" == (FORMATS / "1/agents/helper/uid").read_text()
