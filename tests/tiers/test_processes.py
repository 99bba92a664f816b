"""Command lines, background processes, labels, deadlines and ephemeral sandboxes."""

import contextlib
import signal
from datetime import timedelta

import pytest

from nodeagent import Client
from nodeagent.model import errors
from nodeagent.model.status import Reason, State, Stream, TerminalSize
from tests.rigs.nodes import eventually, now


def said(process, text):
    """Waits until the process has written that, and returns all that it has."""

    def so_far():
        output = b"".join(each.data for each in process.output(follow=False))
        return text in output and output

    return eventually(so_far)


def test_a_command_line_runs_in_bash_or_else_in_sh(everywhere):
    box = everywhere.client.launch()
    result = box.shell("[[ $A ]] && echo \"$A\" '$0' | cat - /dev/stdin; exit 3", env={"A": "a b"})
    assert (result.stdout, result.exit_code) == (b"a b $0\n", 3)
    small = everywhere.client.launch(spec={"image": "small"})
    assert small.shell("cat text | tail -n 1", cwd="/data").stdout == b"two\n"


def test_any_client_can_rejoin_a_process_that_outlives_its_own(everywhere):
    box = everywhere.client.launch()
    with Client(everywhere.address) as first:
        started = first.sandbox(box.id).spawn(
            ["sh", "-c", "echo $A; cat; pwd >&2; exit 4"], env={"A": 1}, cwd="/tmp"
        )
    process = box.process(started.id)
    said(process, b"1\n")
    (running,) = box.processes()
    assert (running.id, running.command[0], running.outcome) == (process.id, "sh", None)
    large = b"0123456789" * 60_000
    process.write(large)
    process.close_stdin()
    process.close_stdin()
    result = process.wait()
    assert (result.exit_code, result.stdout, result.stderr) == (4, b"1\n" + large, b"/tmp\n")
    assert (result.truncated, process.wait()) == (False, result)
    later = [*process.output(offset=5)]
    assert later[0].offset == 5
    assert b"".join(each.data for each in later if each.stream is Stream.STDOUT) == large[3:]
    assert process.info().output_bytes == len(large) + 7
    for too_late in (lambda: process.write("x"), lambda: process.signal(signal.SIGTERM)):
        with pytest.raises(errors.SandboxStateError, match="has ended"):
            too_late()
    with pytest.raises(errors.InvalidInputError, match="lies beyond"):
        next(process.output(offset=10**9))
    with pytest.raises(errors.NotFoundError, match="no process 'other'"):
        box.process("other").wait()
    assert everywhere.rows("exec", sandbox=box.id)[0]["process"] == process.id


def test_a_process_ends_by_a_signal_a_timeout_or_its_sandbox(everywhere):
    box = everywhere.client.launch()
    signalled, left = (box.spawn(["sh", "-c", "echo up; sleep 999; :"]) for _ in range(2))
    late, absent = box.spawn(["sleep", "999"], timeout=0.2), box.spawn(["absent"])
    deaf = box.spawn(["sh", "-c", "exec <&-; echo closed; sleep 999"])
    said(signalled, b"up")
    signalled.signal(signal.SIGTERM)
    ends = [(each.wait().reason, each.wait().exit_code) for each in (signalled, late, absent)]
    assert ends == [(Reason.SIGNALED, 143), (Reason.TIMEOUT, 124), (Reason.FAILED_TO_START, 127)]
    assert (left.spawned.outcome, absent.spawned.outcome.exit_code) == (None, 127)
    output, outcome = signalled.events()
    assert (output.data, outcome.reason) == (b"up\n", Reason.SIGNALED)
    assert box.spawn(["cat"], no_input=True).wait().exit_code == 0
    said(deaf, b"closed")
    with pytest.raises(errors.SandboxStateError, match=r"input of process .* is closed"):
        deaf.write(bytes(200_000))
    with contextlib.closing(left.output()) as output:
        assert next(output).data == b"up\n"
        box.stop()
        assert [*output] == []
    with pytest.raises(errors.SandboxStateError, match="has ended, and its processes with it"):
        box.processes()


def test_a_process_on_a_terminal_is_resized(everywhere):
    box = everywhere.client.launch()
    script = "while read -r line; do echo size $(stty size); done"
    process = box.spawn(["sh", "-c", script], terminal=TerminalSize(10, 20))
    process.write("\n")
    said(process, b"size 10 20")
    process.resize(TerminalSize(30, 100))

    def is_resized():
        process.write("\n")
        return b"size 30 100" in b"".join(each.data for each in process.output(follow=False))

    eventually(is_resized)
    process.close_stdin()
    assert (process.wait().exit_code, process.info().terminal) == (0, True)
    with pytest.raises(errors.SandboxStateError, match="has no terminal"):
        box.spawn(["cat"]).resize(TerminalSize())


def test_labels_filter_lists_watches_stops_and_the_trail(everywhere, agent):
    client, ours = everywhere.client, {"run": agent}
    first = client.launch(spec={"labels": ours | {"n": 1}})
    other = client.launch(spec={"labels": {"run": "other", "n": "1"}})
    with contextlib.closing(client.watch(labels=ours)) as events:
        assert next(events).id == first.id
        other.pause()
        second = client.launch(spec={"labels": ours})
        assert next(events).id == second.id
    assert first.info().labels == client.plan(spec={"labels": ours | {"n": 1}}).labels
    assert [each.id for each in client.sandboxes(labels=ours)] == [first.id, second.id]
    assert [each.id for each in client.sandboxes(labels=ours | {"n": "1"})] == [first.id]
    first.exec(["true"])
    assert [each.id for each in client.stop(labels=ours, grace=0)] == [first.id, second.id]
    assert [each.id for each in client.sandboxes()] == [other.id]
    assert len(client.sandboxes(all=True, labels=ours)) == 2
    rows = everywhere.rows(labels=ours | {"n": "1"})
    assert [(row["sandbox"], row["event"].partition(".")[2]) for row in rows] == [
        (first.id, event) for event in ("launch", "exec", "teardown")
    ]
    with pytest.raises(errors.InvalidInputError, match="would match every sandbox"):
        client.stop(labels={})


def test_a_deadline_moves_both_ways_within_the_policy(everywhere, agent):
    client = everywhere.client
    client.set_agent(agent, {"timeout": "2h"})
    box = client.launch(spec={"timeout": "1s"}, agent=agent)
    moved = box.set_timeout("1h")
    assert abs(moved.deadline - now() - timedelta(hours=1)) < timedelta(minutes=1)
    with pytest.raises(errors.RefusedError, match=r"timeout: 2h is over the .* of the agent's 2h"):
        box.set_timeout("2h")
    assert box.exec(["sleep", "1.1"]).exit_code == 0
    assert (box.info().state, box.info().deadline) == (State.RUNNING, moved.deadline)
    box.set_timeout(0.1)
    assert box.wait().outcome.reason is Reason.TIMEOUT
    assert [row["timeout_seconds"] for row in everywhere.rows("deadline", agent=agent)] == [
        3600,
        0.1,
    ]


def test_ephemeral_sandboxes_have_their_agents_policy_and_workspaces_of_their_own(
    everywhere, agent
):
    everywhere.client.set_agent(agent, {"env": {"WHOSE": "the policy's"}})
    everywhere.client.workspace(agent).write("kept", b"")
    script = "echo $WHOSE $(ls); touch made"
    seen = [
        everywhere.sh(script, {"ephemeral": each}, agent=agent).stdout
        for each in (True, True, False)
    ]
    assert seen == [b"the policy's\n", b"the policy's\n", b"the policy's kept\n"]
