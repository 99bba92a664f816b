"""Sessions, their turns and their leases, between two nodes."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import NotFoundError, SessionBusyError
from tests.nfs.conftest import harness, out, turn
from tests.rigs.nodes import eventually
from tests.sessions.conftest import first_item, said, valid_turn

COUNT = "echo x >>~/count; say $(wc -l <~/count)"


def test_turns_alternate_between_nodes_and_each_sees_all_before_it(one, two, agent):
    out(one, "true", agent=agent, session="other")
    with pytest.raises(NotFoundError):
        two.client.session(agent, "s").history()
    responses = []
    for runner, reader in ((one, two), (two, one), (one, two)):
        responses.append(turn(runner, agent, COUNT))
        session = reader.client.session(agent, "s")
        assert session.wait(responses[-1]["id"]) == responses[-1]
        assert [*map(valid_turn, session.history().turns)] == responses
    assert [*map(said, responses)] == [["1"], ["2"], ["3"]]
    assert b'"3"' in next(two.client.session(agent, "s").raw_output()).data
    assert [(each.session, each.turns) for each in two.client.sessions(agent)] == [
        ("other", 0),
        ("s", 3),
    ]


def test_a_turn_is_followed_from_the_other_node_and_holds_its_session(one, two, agent):
    spec = harness("say first; until [ -e /tmp/go ]; do sleep 0.3; done; say second")
    started = one.client.session(agent, "s").start("go", "sh", spec)
    session = two.client.session(agent, "s")
    assert first_item(session, started.id)["content"][0]["text"] == "first"
    for refused in (session.delete, lambda: turn(two, agent, "true")):
        with pytest.raises(SessionBusyError, match="another node, one"):
            refused()
    one.client.sandbox(started.sandbox).write_file("/tmp/go", b"")
    assert said(session.wait(started.id)) == ["first", "second"]
    assert turn(two, agent, "true")["status"] == "completed"


def test_of_two_nodes_that_ask_at_once_one_gets_the_session(one, two, agent):
    def take(node):
        with contextlib.suppress(SessionBusyError):
            return node.client.launch(agent=agent, session="s")

    with ThreadPoolExecutor() as threads:
        for _ in range(3):
            (winner,) = filter(None, threads.map(take, [one, two, one, two]))
            winner.stop(0)


def test_a_retry_on_the_other_node_runs_nothing_again(one, two, agent):
    def launch(node):
        command = ["sh", "-c", "echo x >>ran; echo done"]
        return node.client.launch(command, agent=agent, request_id=agent).wait()

    assert launch(one).id == launch(two).id
    assert out(two, "cat ran", agent=agent) == ["x"]
    for id_ in ("first", "second"):
        assert turn(one, agent, COUNT, request_id=id_) == turn(two, agent, COUNT, request_id=id_)
    assert len(two.client.session(agent, "s").history().turns) == 2


@pytest.mark.parametrize("mode", ["755", "555", "0"])
def test_a_deleted_session_is_erased_and_starts_anew_on_the_other_node(
    stored, one, two, agent, mode
):
    """Go leaves its module cache read-only, and a server gives no one's capabilities any weight."""
    turn(two, agent, f"{COUNT}; mkdir -p ~/a/b; touch ~/a/b/file; chmod {mode} ~/a/b ~/a")
    before = {*(stored / "trash").glob("*")}
    one.client.session(agent, "s").delete()
    assert {*(stored / "trash").glob("*")} <= before
    assert os.listdir(stored / "agents" / agent / "sessions") == []
    with pytest.raises(NotFoundError):
        two.client.session(agent, "s").history()
    assert said(turn(two, agent, COUNT)) == ["1"]


def test_a_session_that_is_in_the_trash_is_not_taken_for_the_live_one(stored, one, two, agent):
    """Erasing takes time, during which a client can still reach it by its old name."""
    turn(two, agent, COUNT)
    (stored / "agents" / agent / "sessions/s").rename(aside := stored.parent / agent)
    assert said(turn(two, agent, COUNT)) == ["1"]
    assert (aside / "home/count").read_text() == "x\n"


def test_a_restarted_node_takes_its_sessions_back_at_once_and_another_waits(one, two, agent):
    """The lease's term is an hour, so only the lock on the volume can show that its holder died."""
    started = two.client.session(agent, "s").start("go", "sh", harness("say kept; sleep 999"))
    first_item(one.client.session(agent, "s"), started.id)
    two.remount()
    two.crash()
    with pytest.raises(SessionBusyError, match="another node"):
        turn(one, agent, "true")
    assert turn(two, agent, "true")["status"] == "completed"
    lost = one.client.session(agent, "s").wait(started.id)
    assert (lost["status"], said(lost)) == ("incomplete", ["kept"])
    assert two.client.sandbox(started.sandbox).wait().outcome.reason == "node_lost"
    eventually(lambda: one.rows("teardown", sandbox=started.sandbox))
