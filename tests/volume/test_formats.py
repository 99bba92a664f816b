"""Volumes that released versions wrote. Never change one: every later version must open it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from nodeagent.model.errors import HaltedError, NotFoundError, RefusedError
from tests.rigs.images import PROGRAM
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, said, valid_event, valid_turn

FORMATS = Path(__file__).with_name("formats")


def restored(account, name):
    path = shutil.copytree(FORMATS / name, account.directory() / "volume")
    subprocess.run(["chown", "-R", f"{account.uid}:{account.uid}", path], check=True)
    return {"state_dir": str(path)}


def test_format_1_opens_whole_and_goes_on(anyone):
    with Node(anyone, restored(anyone, "1")) as node:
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


def test_format_1_keeps_its_halt_its_policies_and_its_trail(anyone):
    with Node(anyone, restored(anyone, "1-governed")) as node:
        client = node.client
        written = json.loads((FORMATS / "1-governed-audit.json").read_text())
        assert [row for row in client.audit() if row["node"] == "node.example.com"] == written
        assert [row["call"] for row in node.rows("refuse", agent="disabled")] == ["RunStream"]

        assert client.describe().halt.reason == "drill"
        with pytest.raises(HaltedError, match="drill"):
            node.sh("true")
        client.lift("over")

        policies = [(each.agent, each.version, each.disabled) for each in client.agents()]
        assert policies == [("bounded", 2, False), ("disabled", 1, True)]
        result = node.sh("cat work; echo , $TEAM", agent="bounded")
        assert result.stdout == b"kept, blue\n"
        assert client.sandbox(result.id).info().limits.memory_bytes == 128 * 2**20
        with pytest.raises(RefusedError, match="memory"):
            node.sh("true", {"limits": {"memory": "256Mi"}}, agent="bounded")
        anywhere = {"egress": [{"allow": "*.example.com"}]}
        for host, allowed in (("api", True), ("other", False)):
            (verdict,) = client.check(f"https://{host}.example.com", anywhere, agent="bounded")
            assert verdict.allowed is allowed
        with pytest.raises(RefusedError, match="disabled"):
            node.sh("true", agent="disabled")
        with pytest.raises(NotFoundError):
            client.agent("removed")
        assert node.sh("true", agent="removed").exit_code == 0
        assert client.set_agent("removed", {}, reason="back").version == 3

        verification = client.verify_audit()
        assert (verification.problems, verification.chains) == ((), 3)
        assert verification.rows > len(written)


@pytest.mark.parametrize(
    ("who", "tier"), [("root", "standard"), ("user", "standard"), ("root", "untrusted")]
)
def test_an_image_of_format_1_runs(request, who, tier):
    """The image holds only data, so that it suits any architecture. Its entry point is mounted."""
    account = request.getfixturevalue(who)
    if tier == "untrusted":
        need_program("runsc")
    with Node(account, restored(account, "1-governed")) as node:
        node.client.lift("over")
        tools = node.workspace()
        compiler = ["gcc", "-static", "-x", "c", "-o", tools / "program", "-"]
        subprocess.run(compiler, input=PROGRAM.encode(), check=True)
        (image,) = node.client.images()
        assert (image.name, image.entry_point) == ("team/data", ("/tools/program",))
        spec = {"image": image.name, "tier": tier, "mounts": [{"path": tools, "at": "/tools"}]}
        result = node.client.run([], spec)
        assert result.stdout == b"1000 hello /app\n", result
        assert result.isolation.image == f"team/data@{image.digest}"
        assert node.client.run(["find", "greeting", "/bin/sh"], spec).stdout == b"greeting\n"


def test_a_volume_with_layers_opens_whole(anyone):
    """Its images hold only data, and its hard links are lost, as they may be in a backup."""
    teams = {"teams": {"red": {"agents": ["red-*"]}}}
    with Node(anyone, restored(anyone, "layers") | teams) as node:
        tools = node.workspace()
        compiler = ["gcc", "-static", "-x", "c", "-o", tools / "program", "-"]
        subprocess.run(compiler, input=PROGRAM.encode(), check=True)
        listed = [(each.name, each.team, len(each.layers)) for each in node.client.images()]
        assert listed == [("own", "red", 2), ("team/data", "", 2)]
        mounts, look = [{"path": tools, "at": "/tools"}], ["find", "base", "gone", "data", "own"]
        for name, expected in (("team/data", b"base\ndata\n"), ("own", b"base\ngone\nown\n")):
            result = node.client.run(look, {"image": name, "mounts": mounts}, agent="red-1")
            assert result.stdout == expected, result


def test_a_snapshot_and_a_hibernated_sandbox_open_whole(anyone):
    with Node(anyone, restored(anyone, "saved")) as node:
        look = "cat file link ~/state; stat -c '%n %a %h %s' file holes; ls -AF . directory"
        files = "twotwohome\nfile 640 1 3\nholes 644 2 1000001\n"
        names = ".:\ndirectory/\nfile\nholes\nlink@\npipe|\nsame\n{}\ndirectory:\nnew\n"
        assert node.sh(look, {"snapshot": "second"}).stdout.decode() == files + names.format("")
        (listed,) = node.client.sandboxes(labels={"chat": "7"})
        box = node.client.sandbox(listed.id)
        assert box.shell(look).stdout.decode() == files + names.format("woken\n")
        assert box.shell("echo $GREETING").stdout == b"hello\n"
        assert [each.path for each in box.diff()] == ["/workspace/woken"]


def test_an_image_of_format_1_is_saved_with_its_changes(root):
    with Node(root, restored(root, "1-governed")) as node:
        node.client.lift("over")
        box = node.client.launch(spec={"image": "team/data", "hibernate": True})
        box.files.write("/app/new", b"1")
        box.snapshot("changed")
        box.hibernate()
        node.client.delete_image("team/data")
        greeting = box.files.read("/app/greeting")
        assert [each.path for each in box.diff()] == ["/app/new"]
        fork = node.client.launch(spec={"snapshot": "changed"})
        assert (fork.files.read("/app/new"), fork.files.read("/app/greeting")) == (b"1", greeting)
