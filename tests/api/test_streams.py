"""A command's input and output as streams, and callers that are slow or go away."""

import asyncio
import contextlib
import hashlib
import itertools
import threading
import time

import pytest

from nodeagent import AsyncClient
from nodeagent.model.errors import InvalidInputError, SandboxStateError
from nodeagent.model.status import Output
from tests.rigs.nodes import Node, eventually, first_output

MI = 1 << 20


def output_of(events):
    return b"".join(event.data for event in events if isinstance(event, Output))


def test_input_and_output_are_streamed_and_kept_apart(any_node):
    answered = threading.Event()

    def stdin():
        yield b"one\n"
        answered.wait()
        yield b"two\n"

    with any_node.client.launch() as sandbox:
        events = sandbox.stream(["sh", "-c", "read a; echo $a; cat >&2; exit 5"], stdin=stdin())
        _, first = next(events), next(events)
        answered.set()
        second, outcome = events
    assert (first, second) == (Output("stdout", b"one\n", 0), Output("stderr", b"two\n", 4))
    assert outcome.exit_code == 5


def test_large_input_is_carried_whole_and_unread_input_is_harmless(node):
    data = bytes(range(256)) * 40_000
    assert node.client.run(["cat"], stdin=data).stdout == data
    assert node.client.run(["head", "-c", "1"], stdin=itertools.repeat(data)).stdout == b"\0"


def test_a_slow_reader_gets_50_mib_whole_while_the_supervisors_memory_stays_flat(root):
    expected = hashlib.sha256(b"0123456\n" * (50 * MI // 8)).digest()
    with Node(root, {}) as node:
        node.sh("head -c 2M /dev/zero")
        sizes, digest = [node.supervisor.memory_info().rss], hashlib.sha256()
        for count, event in enumerate(
            node.client.stream(["sh", "-c", "yes 0123456 | head -c 50M"])
        ):
            if count in (1, 200):
                time.sleep(1)
                assert node.client.sandboxes(), "the command should be waiting for its reader"
                sizes.append(node.supervisor.memory_info().rss)
            digest.update(output_of([event]))
        sizes.append(node.supervisor.memory_info().rss)
    assert (digest.digest(), len(sizes)) == (expected, 4)
    assert max(sizes) - sizes[0] < 15 * MI


def test_a_reader_that_never_reads_does_not_hold_up_a_timeout(node):
    with contextlib.closing(node.client.stream(["yes"], {"timeout": "1s"})) as events:
        assert node.client.sandbox(next(events).id).wait().outcome.reason == "timeout"


def test_a_detached_job_survives_a_dropped_stream_and_gives_its_output_and_status(node):
    script = "echo one; until [ -e go ]; do sleep 0.05; done; echo two; exit 6"
    sandbox = node.client.launch(["sh", "-c", script])
    assert first_output(sandbox) == b"one\n"
    assert list(sandbox.attach(follow=False)) == [Output("stdout", b"one\n", 0)]
    sandbox.exec(["touch", "go"])
    *outputs, ended = sandbox.attach(2)
    assert (output_of(outputs), ended.outcome.exit_code) == (b"e\ntwo\n", 6)
    assert output_of(sandbox.attach(follow=False)) == b"one\ntwo\n"
    with pytest.raises(InvalidInputError, match="beyond the 8 bytes"):
        list(sandbox.attach(9))


def test_kept_output_is_bounded_and_the_gap_is_told(root):
    with Node(root, {"retention": {"output": "1Mi", "ended_output": "2Mi"}}) as node:
        result = node.sh("head -c 8M /dev/zero; echo end")
        logs = node.cli("logs", result.id)
        node.sh("head -c 8M /dev/zero")
        assert result.id not in [info.id for info in node.client.sandboxes(all=True)]
    assert len(result.stdout) == 8 * MI + 4
    assert MI <= len(logs.stdout) < 1.2 * MI
    assert logs.stdout.endswith("end\n")
    assert "bytes of output are no longer kept" in logs.stderr


def test_dropping_a_run_stops_its_sandbox_and_dropping_an_exec_kills_its_command(node):
    with contextlib.closing(node.client.stream(["sleep", "1000"])) as events:
        owned = node.client.sandbox(next(events).id)
    assert owned.wait().outcome.reason == "stopped"
    with node.client.launch() as sandbox:
        with contextlib.closing(sandbox.stream(["sh", "-c", "sleep 1000 & wait"])) as events:
            next(events)
            node.process_named("sleep")
        eventually(lambda: sandbox.exec(["pgrep", "sleep"]).exit_code == 1)


def test_input_that_is_cut_off_never_looks_whole(node):
    def failing():
        yield b"half"
        eventually((workspace / "part").exists)
        raise LookupError("the caller's own")

    workspace = node.workspace()
    command = ["sh", "-c", "trap '' TERM; cat >part && mv part whole"]
    with pytest.raises(LookupError):
        node.client.run(command, {"workspace": workspace}, stdin=failing())
    eventually(lambda: not node.client.sandboxes())
    assert [path.name for path in workspace.iterdir()] == ["part"]
    node.client.run(command, {"workspace": workspace}, stdin=["all"])
    assert (workspace / "whole").read_text() == "all"


def test_an_exec_cancelled_at_any_moment_leaves_no_process(node):
    workspace = node.workspace()
    command = ["sh", "-c", "echo >>started; exec sleep 1000"]

    def started():
        return len((workspace / "started").read_text())

    async def cancel_ever_later():
        """Goes from cancelling before the call is sent to well after its command has started."""
        async with AsyncClient(node.address) as client:
            for step in range(1000):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(client.sandbox(sandbox.id).exec(command), step / 15_000)
                if step >= 200 and started() >= 20:
                    break
        return step + 1

    (workspace / "started").touch()
    with node.client.launch(spec={"workspace": workspace}) as sandbox:
        with contextlib.closing(sandbox.stream(["sleep", "1000"])) as control:
            next(control)
            eventually(lambda: sandbox.exec(["pgrep", "sleep"]).exit_code == 0)
        attempts = asyncio.run(cancel_ever_later())
        assert 20 <= started() < attempts
        eventually(lambda: sandbox.exec(["pgrep", "-x", "sleep|sh"]).exit_code == 1)


def test_an_execs_timeout_holds_though_the_workload_stops_it_as_it_starts(node):
    # The signal reaches no one, and so fails, until an exec has started.
    stopper = "$| = 1; print 1; 1 until kill 'STOP', -1; print 2; kill 'STOP', -1 while 1"
    with node.client.launch(["perl", "-e", stopper]) as sandbox:
        assert first_output(sandbox) == b"1"
        reasons = {sandbox.exec(["sleep", "1000"], timeout=0.2).reason for _ in range(3)}
        assert (reasons, output_of(sandbox.attach(follow=False))) == ({"timeout"}, b"12")


def test_an_exec_returns_though_its_background_child_keeps_writing(node):
    script = "(while echo tick; do echo >>count; sleep 0.02; done) & echo started"
    with node.client.launch() as sandbox:
        assert b"started" in sandbox.exec(["sh", "-c", script]).stdout
        eventually(lambda: len(sandbox.exec(["cat", "count"]).stdout) > 20)


def test_an_exec_has_its_own_environment_directory_and_timeout(node):
    with node.client.launch(spec={"env": {"A": "1", "B": "2"}}) as sandbox:
        result = sandbox.exec(["sh", "-c", "echo $A $B $PWD"], env={"B": 3}, cwd="/tmp")
        assert result.stdout == b"1 3 /tmp\n"
        late = sandbox.exec(["sleep", "1000"], timeout=0.1)
        assert (late.reason, late.exit_code) == ("timeout", 124)
        assert "cannot change to '/nowhere'" in sandbox.exec(["true"], cwd="/nowhere").message
        assert sandbox.exec(["nonesuch"]).exit_code == 127


def test_an_exec_learns_that_its_sandbox_was_stopped(node):
    sandbox = node.client.launch()
    events = sandbox.stream(["sleep", "1000"])
    next(events)
    assert sandbox.stop().outcome.exit_code == 0
    (outcome,) = events
    assert (outcome.reason, outcome.exit_code) == ("stopped", 143)
    with pytest.raises(SandboxStateError, match="has ended"):
        sandbox.exec(["true"])


def test_a_command_line_larger_than_a_packet_arrives(node):
    words = ["x" * 100_000] * 5
    assert node.client.run(["echo", *words]).stdout.decode().split() == words
