"""Turns of the generic harness, their record, and handing over."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from tests.rigs.nodes import Node, eventually
from tests.sessions.conftest import (
    OBEDIENT,
    SPEC,
    first_item,
    kinds,
    said,
    valid,
    valid_event,
    valid_turn,
)

EVERYTHING = """
emit(type="reasoning", summary=[{"type": "summary_text", "text": "hm"}], encrypted_content="x")
call(1); answer(1); say("done")
emit(type="usage", input_tokens=7, output_tokens=2); emit(type="usage", input_tokens=1)
"""
TELL_HISTORY = "say(json.dumps(turn['history']))"


def test_a_turn_is_stored_whole_and_linked_to_the_one_before(any_node, agent):
    session = any_node.client.session(agent, "s")
    first, second = (valid(session.turn(each, "one", SPEC)) for each in (EVERYTHING, "print('hi')"))
    assert kinds(first) == ["reasoning", "function_call", "function_call_output", "message"]
    assert (first["status"], first["usage"]["total_tokens"]) == ("completed", 10)
    assert (first["previous_response_id"], second["previous_response_id"]) == (None, first["id"])
    assert (said(second), second["usage"]) == (["hi"], None)
    page = session.history()
    assert [*map(valid_turn, page.turns)] == [first, second]
    assert page.turns[0].input[0]["content"][0]["text"] == EVERYTHING
    assert [each.data for each in session.raw_output()] == [b"hi\n"]


def test_a_caller_can_drop_the_events_and_rejoin_on_any_node(node, session, agent):
    started = session.start("call(1); until('go'); answer(1); say('done')", "one", SPEC)
    events = session.events(started.id)
    before = [next(events) for _ in range(4)]
    events.close()
    assert session.history().turns[0].response["status"] == "in_progress"
    with node.sibling() as other:
        rest = other.client.session(agent, "s").events(started.id, starting_after=3)
        before.append(next(rest))
        node.sh("touch go", agent=agent)
        told = [*map(valid_event, [*before, *rest])]
    assert [each["sequence_number"] for each in told] == [*range(len(told))]
    assert (told[0]["type"], told[-1]["type"]) == ("response.created", "response.completed")
    assert told == [*session.events()]


def test_a_cancelled_turn_is_incomplete_and_the_session_goes_on(node, session, agent):
    session.start("call(1); until('never')", "one", SPEC)
    first_item(session)
    with pytest.raises(errors.SessionBusyError):
        session.start("pass", "one", SPEC)
    for busy in (session.delete, lambda: node.sh("true", agent=agent, session="s")):
        with pytest.raises(errors.SessionBusyError):
            busy()
    response = valid(session.cancel())
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "cancelled"},
    )
    assert (kinds(response)[1], response["output"][1]["status"]) == (
        "function_call_output",
        "incomplete",
    )
    assert session.cancel() == response
    assert session.turn("pass", "one", SPEC)["status"] == "completed"
    assert len(session.history().turns) == 2


@pytest.mark.parametrize(
    ("prompt", "spec", "status", "words"),
    [
        ("emit(type='error', message='quota')", {}, "failed", "quota"),
        ("say('fine'); sys.exit('broken')", {}, "failed", "status 1: broken"),
        ("os.kill(os.getpid(), 9)", {}, "failed", "SIGKILL"),
        ("b'x' * (200 << 20)", {"limits": {"memory": "64Mi"}}, "failed", "out_of_memory"),
        (
            "open('f', 'w').write('x' * 3_000_000)",
            {"limits": {"disk": "1Mi"}},
            "failed",
            "disk_full",
        ),
        ("until('never')", {"timeout": "300ms"}, "incomplete", "timeout"),
        ("pass", {"harnesses": {"one": {"command": ["absent"]}}}, "failed", "not found"),
    ],
)
def test_the_status_is_true(session, prompt, spec, status, words):
    response = valid(session.turn(prompt, "one", SPEC | spec))
    assert response["status"] == status
    assert words in json.dumps(response["error"] or response["incomplete_details"])


def test_a_crash_leaves_the_turn_incomplete_and_the_next_node_goes_on(root):
    with Node(root, {"volume": {"lease": "1h"}}) as node:
        session = node.client.session("a", "s")
        session.start("open('/home/agent/n', 'w').close(); call(1); until('never')", "one", SPEC)
        acknowledged = first_item(session)
        node.crash()
        session = node.client.session("a", "s")
        cut = valid(session.wait())
        assert (cut["incomplete_details"], cut["output"][0]) == (
            {"reason": "node_lost"},
            acknowledged,
        )
        assert kinds(cut) == ["function_call", "function_call_output"]
        after = session.turn("say(os.listdir('/home/agent')[0])", "one", SPEC)
        assert (said(after), after["previous_response_id"]) == (["n"], cut["id"])
        session.start("call(1); until('never')", "one", SPEC)
        first_item(session)
        node.close()
        node.start()
        turns = node.client.session("a", "s").history().turns
        assert turns[0].response == cut
        assert turns[2].response["incomplete_details"] == {"reason": "stopped"}


def test_a_harness_is_handed_just_the_turns_that_it_has_not_seen(session):
    def history_for(harness, **options):
        return json.loads(said(session.turn(TELL_HISTORY, harness, SPEC, **options))[0])

    first = session.turn(EVERYTHING, "one", SPEC)
    assert history_for("one") == []
    handed = history_for("two")
    del first["output"][0]["encrypted_content"]
    assert (handed[0]["role"], handed[1:5], len(handed)) == ("user", first["output"], 7)
    assert [item["role"] for item in history_for("one")] == ["user", "assistant"]
    assert len(history_for("one", fresh=True)) == 11


def test_a_harness_that_only_says_that_it_failed_has_seen_nothing(session):
    session.turn("say('first')", "one", SPEC)
    session.turn("print('no model'); sys.exit(1)", "two", SPEC)
    assert "first" in said(session.turn(TELL_HISTORY, "two", SPEC))[0]


def test_a_first_turn_that_finds_the_node_full_leaves_no_session(node, agent):
    with node.sibling(ceilings={"sandboxes": 1}) as small, small.client.launch():
        with pytest.raises(errors.NodeFullError):
            small.client.session(agent, "s").start("pass", "one", SPEC)
        assert small.client.sessions(agent) == []


def test_a_lost_home_is_a_loud_error_until_the_caller_asks_for_a_fresh_start(node, session, agent):
    session.turn("say('first')", "one", SPEC)
    shutil.rmtree(node.volume / "agents" / agent / "sessions/s/home")
    for _ in range(2):
        with pytest.raises(errors.VolumeError, match="--fresh"):
            session.turn("pass", "one", SPEC)
    assert "first" in said(session.turn(TELL_HISTORY, "one", SPEC, fresh=True))[0]


def test_a_retry_starts_no_second_turn(session):
    started = session.start("say('once')", "one", SPEC, request_id="r")
    assert session.start("say('once')", "one", SPEC, request_id="r") == started
    with pytest.raises(errors.ConflictError):
        session.start("say('other')", "one", SPEC, request_id="r")
    session.wait()
    assert len(session.history().turns) == 1
    assert said(session.turn("say('once')", "one", SPEC, request_id="another")) == ["once"]
    assert session.start("say('once')", "one", SPEC, request_id="r") == started
    assert len(session.history().turns) == 2


def test_tries_that_overlap_get_the_same_turn(session):
    def start(_):
        return session.start("say('once')", "one", SPEC, request_id="r")

    with ThreadPoolExecutor(4) as pool:
        assert len({*pool.map(start, range(4))}) == 1
    assert (said(session.wait()), len(session.history().turns)) == (["once"], 1)


def test_history_is_paged_by_turns_and_by_size(session):
    for size in (1, 1, 1_500_000, 1_500_000, 1):
        session.turn(f"say('x' * {size})", "one", SPEC)

    def numbers(page):
        return [int(each.response["metadata"]["turn"]) for each in page.turns], page.earlier

    assert numbers(session.history()) == ([4, 5], 3)
    assert numbers(session.history(2, up_to=3)) == ([2, 3], 1)
    assert numbers(session.history(up_to=1)) == ([1], 0)


def test_removing_a_session_keeps_the_workspace_and_follows_no_link(any_node, agent):
    outside = any_node.account.file(any_node.workspace() / "file", "safe")
    mess = f"touch kept; cd; mkdir -p a/b; mkfifo a/p; ln -s {outside.parent} a/l; chmod 0 a/b a"
    assert any_node.sh(f"set -e; {mess}", agent=agent, session="s").exit_code == 0
    session = any_node.client.session(agent, "s")
    session.turn("pass", "one", SPEC)
    assert [(each.session, each.turns) for each in any_node.client.sessions(agent)] == [("s", 1)]
    session.delete()
    assert (any_node.client.sessions(agent), os.listdir(any_node.volume / "trash")) == ([], [])
    assert outside.read_text() == "safe"
    for gone in (session.delete, session.history, session.wait, session.cancel):
        with pytest.raises(errors.NotFoundError):
            gone()
    assert any_node.sh("ls -A . ~", agent=agent, session="s").stdout.split() == [
        *(b".:", b"kept", b"/home/agent:")
    ]


CODEX = {"model": "m", "base_url": "https://api.test/v1"}
ALLOWED = [{"allow": "api.test"}]


@pytest.mark.parametrize(
    ("harness", "more", "words"),
    [
        (CODEX, {}, "no rule allows api.test:443"),
        (CODEX, {"egress": [{"allow": "api.test", "methods": ["GET"]}]}, "POST /v1/responses"),
        (CODEX | {"base_url": "https://10.0.0.1"}, {"egress": [{"allow": "10.0.0.1"}]}, "private"),
        (CODEX | {"base_url": "http://localhost:11434/v1"}, {}, "network.hosts"),
        (CODEX, {"egress": ALLOWED, "socket_only": True}, "socket_only"),
        (CODEX | {"secret": "absent"}, {"egress": ALLOWED}, "harnesses.codex.secret"),
        (OBEDIENT | {"kind": "command", "base_url": "http://other.test"}, {}, "other.test:80"),
    ],
)
def test_a_turn_that_could_not_reach_its_model_is_refused(
    node, session, agent, harness, more, words
):
    with pytest.raises(errors.RefusedError, match=words):
        session.start("hello", "codex", {"harnesses": {"codex": harness}, **more})
    assert node.client.sessions(agent) == []
    control = {"harnesses": {"codex": CODEX | {"command": ["true"]}}, "egress": ALLOWED}
    assert "in the middle" in session.turn("hello", "codex", control)["error"]["message"]


def test_the_async_client_has_every_call(node, agent):
    async def use():
        async with AsyncClient(node.address) as client:
            session = client.session(agent, "s")
            response = await session.turn("print('hi')", "one", SPEC)
            assert (await session.history()).turns[0].response == await session.cancel() == response
            assert [each.data async for each in session.raw_output()] == [b"hi\n"]
            assert [each.turns for each in await client.sessions(agent)] == [1]
            await session.delete()

    asyncio.run(use())


def test_the_command_line_runs_the_example_on_private_nodes(anyone):
    directory = anyone.directory()
    for name in ("harness.py", "harness.yaml"):
        anyone.file(directory / name, Path("examples", name).read_text())
    names = ("--agent", "demo", "--session", directory.name)

    def turn(*arguments, **options):
        spec = ("-f", directory / "harness.yaml", "--harness", "shell")
        return anyone.cli("turn", *spec, *names, *arguments, **options)

    first = turn("-", input="printf 'a\\033[2Jb'; curl -s denied.test >/dev/null")
    assert (first.returncode, "number 1" in first.stdout) == (0, True)
    assert "denied denied.test:80" in first.stderr
    second = valid(json.loads(turn("--json", "rm ~/.shell-harness.json").stdout))
    assert "number 2" in said(second)[0]
    lost = turn("true")
    assert (lost.returncode, "is gone" in lost.stderr, "--fresh" in lost.stderr) == (1, True, True)
    turns = json.loads(anyone.cli("history", *names, "--json").stdout)
    assert ([*turns[1]], turns[1]["response"], len(turns)) == (["input", "response"], second, 3)
    shown = anyone.cli("history", *names).stdout
    assert ("  | a\\x1b[2Jb\n" in shown, "\x1b" in shown + first.stderr) == (True, False)


def test_the_command_line_detaches_rejoins_cancels_and_removes(node, agent):
    spec = node.account.file(node.workspace() / "spec.json", SPEC)
    names, session = ("--agent", agent, "--session", "s"), node.client.session(agent, "s")
    turn = ("turn", "-f", spec, *names, "--harness", "one")
    turn_id = node.cli(*turn, "-d", "say('up'); until('never')").stdout.strip()
    first_item(session, turn_id)
    assert "busy" in node.cli("session", "ls", "--agent", agent).stdout
    assert "cancelled" in node.cli("session", "cancel", *names, turn_id).stderr
    followed = node.cli("session", "follow", *names)
    assert (followed.returncode, followed.stdout) == (1, "up\n")
    assert '"up"' in node.cli("session", "raw", *names).stdout
    with node.account.start("--address", node.address, *turn, "say('up'); until('never')") as cli:
        assert cli.stdout.readline() == "up\n"
        cli.send_signal(signal.SIGINT)
        assert (cli.wait(), "cancelled" in cli.stderr.read()) == (1, True)
    eventually(lambda: not node.client.sessions(agent)[0].busy)
    assert node.cli("session", "rm", *names).returncode == 0
    assert json.loads(node.cli("session", "ls", "--agent", agent, "--json").stdout) == []
    assert "did you mean one?" in node.cli(*turn[:-1], "onee", "hello").stderr
