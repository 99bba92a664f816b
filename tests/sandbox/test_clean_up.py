"""However a sandbox or its node ends, nothing is left."""

import os
import signal
import time
from pathlib import Path

import pytest

from nodeagent.model.errors import UnavailableError
from tests.rigs.holdings import holdings_at_rest, is_dead
from tests.rigs.nodes import SLOWNESS, Node, eventually, first_output, status_of
from tests.rigs.volumes import paths_in

pytestmark = pytest.mark.cgroups


@pytest.mark.soak
def test_a_setsid_child_stopped_at_any_moment_leaves_nothing(anyone, dice, rounds):
    def files():
        return {*paths_in(node.directory, without=[node.volume / "results", node.volume / "usage"])}

    with Node(anyone, {}) as node:
        node.sh("true")
        before = holdings_at_rest(node), files()
        for _ in range(rounds(100, 40) // SLOWNESS):
            sandbox = node.client.launch(["sh", "-c", "setsid sleep 1000 & sleep 1000"])
            assert node.cgroups(sandbox.id)
            time.sleep(dice.uniform(0, 0.05))
            assert sandbox.stop().outcome.reason == "stopped"
            assert node.cgroups(sandbox.id) == []
        assert (holdings_at_rest(node), files()) == before


def test_what_a_command_leaves_running_ends_with_it(any_node):
    result = any_node.sh("(trap '' TERM; setsid sleep 1000 &) ; echo done")
    assert (result.stdout, result.reason) == (b"done\n", "exited")
    assert any_node.sandbox_processes(result.id) == []
    assert any_node.cgroups(result.id) == []


def test_the_sandbox_of_a_command_that_left_nothing_goes_too(any_node):
    result = any_node.sh("true")
    any_node.client.sandbox(result.id).wait()
    assert (any_node.sandbox_processes(result.id), any_node.cgroups(result.id)) == ([], [])


def test_stop_runs_the_term_trap_of_every_process(any_node):
    script = """
        (trap 'sleep 0.5; echo child; exit' TERM; touch up; while :; do sleep 0.1; done) &
        trap 'echo main; exit 3' TERM
        until [ -e up ]; do sleep 0.05; done; echo ready; wait
    """
    sandbox = any_node.client.launch(["bash", "-c", script])
    first_output(sandbox)
    outcome = sandbox.stop(60).outcome
    said = b"".join(event.data for event in sandbox.attach() if hasattr(event, "data")).split()
    assert (outcome.reason, outcome.exit_code) == ("stopped", 3)
    assert {b"main", b"child"} <= set(said)


def test_sigkill_follows_five_seconds_after_sigterm(node):
    sandbox = node.client.launch(["sh", "-c", "trap '' TERM; echo; sleep 1000"])
    first_output(sandbox)
    began = time.monotonic()
    assert sandbox.stop().outcome.exit_code == 137
    assert time.monotonic() - began > 4.9


@pytest.mark.parametrize("attack", ["pkill cat", "kill -9 -1", "kill -STOP 1", "ls >/proc/1/fd/0"])
def test_the_workload_cannot_bring_its_sandbox_down_by_accident(any_node, attack):
    with any_node.client.launch() as sandbox:
        sandbox.exec(["bash", "-c", attack])
        assert sandbox.exec(["echo", "alive"]).stdout == b"alive\n"


def test_orphans_are_reaped(any_node):
    with any_node.client.launch() as sandbox:
        sandbox.exec(["sh", "-c", "for i in 1 2 3; do (true &); done"])
        eventually(lambda: sandbox.exec(["ps", "-eo", "comm="]).stdout.split() == [b"init", b"ps"])


def test_a_killed_supervisor_takes_its_sandboxes_and_the_next_start_sweeps(anyone):
    with Node(anyone, {}) as node, Node(anyone, {}) as neighbour:
        kept = neighbour.client.launch()
        events = node.client.stream(["sh", "-c", "setsid sleep 1000 & sleep 1000"])
        sandbox_id = next(events).id
        node.process_named("sleep")
        doomed = node.supervisor.children(recursive=True)
        node.process.kill()
        with pytest.raises(UnavailableError):
            list(events)
        eventually(lambda: all(map(is_dead, doomed)))
        node.process.wait()
        node.client.close()
        node.start()
        eventually(lambda: node.cgroups(sandbox_id) == [])
        assert node.sh("true").exit_code == kept.exec(["true"]).exit_code == 0
        assert neighbour.cgroups(kept.id)


def test_a_killed_launcher_ends_its_sandboxes_as_lost_and_the_node_with_them(root):
    with Node(root, {}) as node:
        events = node.client.stream(["sleep", "1000"])
        sandbox_id = next(events).id
        doomed = node.sandbox_processes()
        node.launcher.kill()
        outcome = list(events)[-1].outcome
        assert (outcome.reason, outcome.exit_code) == ("node_lost", 125)
        assert node.process.wait() == 1
        assert all(map(is_dead, doomed))
        assert node.cgroups(sandbox_id) == []


def test_sigterm_stops_the_sandboxes_and_removes_the_nodes_own_traces(anyone):
    with Node(anyone, {}) as node:
        events = node.client.stream(["sleep", "1000"])
        trees = [path.parent for path in node.cgroups(next(events).id)]
        doomed = node.supervisor.children(recursive=True)
        node.process.terminate()
        assert list(events)[-1].outcome.message == "the node shut down"
        assert node.process.wait() == 0
    assert trees
    assert not any(map(os.path.exists, [node.socket, *trees]))
    assert all(map(is_dead, doomed))


@pytest.mark.soak
def test_as_pid_1_it_leaves_no_zombie_and_gets_every_status_right(root):
    with Node(root, {}, before=["unshare", "--pid", "--fork", "--mount-proc"]) as node:
        status = status_of(Path(f"/proc/{node.supervisor.pid}/status").read_text())
        assert status["NSpid"].endswith("\t1")
        for number in range(200 // SLOWNESS):
            ending = f"exit {number}" if number % 10 else "kill -USR1 $$"
            result = node.client.run(["sh", "-c", f"sleep 1000 & {ending}"])
            assert result.exit_code == (number if number % 10 else 128 + signal.SIGUSR1)
        eventually(lambda: node.sandbox_processes() == [])
        assert not any(map(is_dead, node.supervisor.children(recursive=True)))
