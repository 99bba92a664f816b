"""A removal that has been decided on spares what is used or made before it takes place."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from nodeagent.model import errors
from nodeagent.model.status import State
from tests.rigs.breakpoints import Breakpoint
from tests.rigs.nodes import Node, eventually, now
from tests.rigs.overrides import with_overrides

SUPERVISOR = "nodeagent.supervisor"


@pytest.fixture
def node(root):
    """This node never sweeps, so only a second one removes what has expired."""
    never = with_overrides({f"{SUPERVISOR}.startup_data._EXPIRY_SECONDS": 10**9})
    with Node(root, {}, before=never) as node:
        yield node


def sweeper(node, point, **retention):
    config = {"state_dir": str(node.volume), "retention": retention}
    return Node(node.account, config, before=point.before)


@pytest.mark.parametrize("use", [None, "file call", "launch"])
def test_an_expired_session_stays_if_it_is_used_at_the_last_moment(root, node, agent, use):
    node.client.session(agent, "chat").home.write("file", b"1")
    node.restart()  # Or it would note the home's size later, which counts as a use.
    for path in (node.volume / "agents" / agent).rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)
    point = Breakpoint(root, f"{SUPERVISOR}.sessions.sessions.Sessions.delete")
    with sweeper(node, point, sessions="1h"):
        point.wait()
        if use == "file call":
            assert node.client.session(agent, "chat").home.read("file") == b"1"
        elif use == "launch":
            assert node.sh("true", agent=agent, session="chat").exit_code == 0
        point.release()
    assert [each.session for each in node.client.sessions()] == (["chat"] if use else [])


@pytest.mark.parametrize("is_used", [False, True])
def test_an_expired_sandbox_stays_if_it_is_saved_again_at_the_last_moment(root, node, is_used):
    box = node.client.launch(spec={"hibernate": True})
    box.hibernate()
    record = json.loads((path := node.volume / f"hibernated/{box.id}/sandbox.json").read_text())
    record["info"]["ended"] = (now() - timedelta(hours=2)).isoformat()
    path.write_text(json.dumps(record))
    point = Breakpoint(root, f"{SUPERVISOR}.snapshots.hibernation.steps.Steps.discard")
    with sweeper(node, point, hibernated="1h"):
        point.wait()
        if is_used:
            box.files.write("file", b"1")
            box.hibernate()
        point.release()
    states = [each.state for each in node.client.sandboxes()]
    assert (states, path.exists()) == ([State.HIBERNATED] if is_used else [], is_used)


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_snapshot_that_takes_an_expired_ones_name_is_not_removed_for_it(root, node, is_reused):
    with node.client.launch() as box:
        box.snapshot("base", keep="0.1s")
        eventually(lambda: not node.client.snapshots())
        point = Breakpoint(root, f"{SUPERVISOR}.snapshots.snapshots.Snapshots.delete")
        with sweeper(node, point):
            point.wait()
            if is_reused:
                box.snapshot("base")
            point.release()
    assert (node.volume / "snapshots/base").exists() == is_reused


def test_a_purge_is_refused_while_a_snapshot_of_an_ended_sandbox_is_being_stored(root, agent):
    point = Breakpoint(root, f"{SUPERVISOR}.snapshots.snapshots.Snapshots._publish")
    with Node(root, {}, before=point.before) as node, ThreadPoolExecutor() as threads:
        box = node.client.launch(spec={"ephemeral": True}, agent=agent)
        taking = threads.submit(box.snapshot, "base")
        point.wait()
        try:
            box.stop(0)
            with pytest.raises(errors.InUseError):
                node.client.purge_agent(agent, "it is over")
        finally:
            point.release()
        assert taking.result().agent == agent
        node.client.purge_agent(agent, "it is over")
        assert (node.client.snapshots(), [*node.volume.glob("agents/*")]) == ([], [])
