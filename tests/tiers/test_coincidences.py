"""Deadlines, exit statuses and reasons, where two things happen at once."""

import contextlib
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.model.errors import SandboxStateError
from nodeagent.v1 import sandbox_pb2 as pb
from tests.rigs.holdings import is_dead
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output
from tests.tiers.conftest import BACKENDS
from tests.tiers.test_giving_up import SERVER, raw_api


@contextlib.contextmanager
def stalled(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_an_exec_times_out_while_its_sandbox_is_paused(either):
    with either.client.launch() as sandbox:
        late = sandbox.stream(["sh", "-c", "echo; sleep 999"], timeout="2s")
        patient = sandbox.stream(["sh", "-c", "echo; until [ -e go ]; do sleep .05; done; exit 3"])
        for events in (late, patient):
            next(events), next(events)
        sandbox.pause()
        assert [*late][-1].reason == "timeout"
        assert sandbox.info().state == "paused"
        sandbox.unpause()
        sandbox.exec(["touch", "go"])
        assert [*patient][-1].exit_code == 3
        eventually(lambda: b"sleep" not in sandbox.exec(["ps", "-eo", "comm="]).stdout)


def test_an_exec_times_out_though_no_one_reads_its_output(either):
    with either.client.launch() as sandbox:
        events = sandbox.stream(["yes"], timeout="1s")
        next(events)
        eventually(lambda: sandbox.exec(["pgrep", "yes"]).exit_code == 1)
        assert [*events][-1].reason == "timeout"


def test_a_paused_sandbox_times_out_with_its_grace(either):
    script = "trap 'echo bye; exit' TERM; echo; sleep 999 & wait"
    sandbox = either.client.launch(["sh", "-c", script], {"timeout": "2s"})
    first_output(sandbox)
    sandbox.pause()
    outcome = sandbox.wait().outcome
    assert (outcome.reason, outcome.exit_code) == ("timeout", 124)
    assert b"".join(getattr(each, "data", b"") for each in sandbox.attach()) == b"\nbye\n"


def test_commands_that_exit_in_time_keep_their_status_though_the_node_is_late(any_node):
    """The supervisor hears of the exits only after their deadlines."""
    exits = ["perl", "-e", "$SIG{USR1} = sub { exit 3 }; syswrite STDOUT, 'ready'; sleep 1 while 1"]
    host = any_node.client.launch()
    own, late = (
        any_node.client.launch(each, {"timeout": "3s"}) for each in (exits, ["sleep", "99"])
    )
    in_exec, began = host.stream(exits, timeout="3s"), time.monotonic()
    first_output(own), next(in_exec), next(in_exec)
    with stalled(any_node.supervisor):
        marked = any_node.processes_named("perl")
        for each in marked:
            each.send_signal(signal.SIGUSR1)
        eventually(lambda: all(map(is_dead, marked)))
        time.sleep(max(began + 3.5 - time.monotonic(), 0.5))
    for outcome in (own.wait().outcome, [*in_exec][-1]):
        assert (outcome.reason, outcome.exit_code) == ("exited", 3)
    assert late.wait().outcome.reason == "timeout"


def test_an_exec_that_exits_with_the_sandboxs_command_keeps_its_status(any_node):
    sandbox = any_node.client.launch(["sleep", "999"])
    exits, stays = (sandbox.stream(each) for each in (["tail", "-f", "/dev/null"], ["sleep", "9m"]))
    next(exits), next(stays)
    by_command = {each.cmdline()[-1]: each for each in any_node.sandbox_processes(sandbox.id)}
    with stalled(any_node.supervisor):
        for last_word in ("999", "/dev/null"):
            by_command[last_word].terminate()
            eventually(lambda word=last_word: not by_command[word].is_running())
    assert [*exits][-1].message == "killed by SIGTERM"
    assert [*stays][-1].reason == "stopped"


def test_an_exec_that_runs_out_of_memory_is_told_so(either):
    with either.client.launch(spec={"limits": {"memory": "96Mi"}}) as sandbox:
        take = ["dd", "if=/dev/zero", "of=/dev/null", "count=1"]
        assert sandbox.exec([*take, "bs=8M"]).reason == "exited"
        assert sandbox.exec([*take, "bs=256M"]).reason == "out_of_memory"


def test_short_forwarded_connections_keep_a_sandbox_from_idling(node):
    command, spec = ["python3", "-S", "-c", SERVER], {"idle_timeout": "2s"}
    used = node.client.launch(command, spec)
    first_output(used)
    unused = node.client.launch(spec={"idle_timeout": "4s"})
    with raw_api(node) as (api, _):
        while unused.info().state == "running":
            request = pb.PortForwardRequest(target={"id": used.id, "port": 3000}, data=b"x")
            assert [*api.PortForward(iter([request]))][-1].half_closed
            time.sleep(0.3)
    assert used.info().state == "running"
    assert used.wait().outcome.reason == "idle"


def test_the_grace_period_counts_from_sigterm(node):
    """Init is held up for most of the grace, and the command needs more than is then left."""
    script = "trap 'sleep 3; exit 7' TERM; echo; sleep 999 & wait"
    sandbox = node.client.launch(["sh", "-c", script])
    first_output(sandbox)
    with ThreadPoolExecutor() as threads:
        with stalled(*node.inits(sandbox.id)):
            threads.submit(sandbox.stop, 5)
            eventually(lambda: sandbox.info().state == "stopping")
            time.sleep(2.5)
        assert sandbox.wait().outcome.exit_code == 7
    with pytest.raises(SandboxStateError):
        sandbox.pause()


def test_a_node_that_is_late_to_hear_of_the_sigterm_does_not_cut_the_grace_short(node):
    """The supervisor is held up until after the first deadline, with init's answer unread."""
    script = "trap 'until [ -e /tmp/go ]; do sleep .05; done; exit 7' TERM; echo; sleep 999 & wait"
    sandbox = node.client.launch(["sh", "-c", script])
    first_output(sandbox)
    (init,), sleeper = node.inits(sandbox.id), node.process_named("sleep")
    with ThreadPoolExecutor() as threads:
        init.suspend()
        threads.submit(sandbox.stop, 3)
        eventually(lambda: sandbox.info().state == "stopping")
        with stalled(node.supervisor):
            init.resume()
            eventually(lambda: is_dead(sleeper))
            time.sleep(3)
        assert sandbox.info().state == "stopping"
        Path(f"/proc/{init.pid}/root/tmp").joinpath("go").touch()
        assert sandbox.wait().outcome.exit_code == 7


@pytest.mark.parametrize("backend", ["bubblewrap", "gvisor"])
def test_with_no_descriptor_left_a_shutdown_still_gives_sigterm_and_grace(root, backend):
    script = "trap 'sleep .5; : >$0; exit' TERM; echo; sleep 999 & wait"
    with Node(root, BACKENDS[backend]) as node:
        workspace = node.workspace()
        for name in ("running", "paused"):
            sandbox = node.client.launch(["sh", "-c", script, name], {"workspace": str(workspace)})
            first_output(sandbox)
        sandbox.pause()
        assert [*workspace.iterdir()] == []
        node.supervisor.rlimit(resource.RLIMIT_NOFILE, (3, 3))
        node.supervisor.terminate()
        node.process.wait(PATIENCE)
        assert {each.name for each in workspace.iterdir()} == {"running", "paused"}


BLOCKABLE = """
import asyncio, os, sys
from unittest.mock import patch
import nodeagent.__main__
from nodeagent.supervisor.cgroups import base

flag, to_thread, freeze = sys.argv[1], asyncio.to_thread, base.Cgroup.freeze

async def behind_others(*args, **options):
    while os.path.exists(flag):
        await asyncio.sleep(0.02)
    return await to_thread(*args, **options)

asyncio.to_thread = behind_others
base.Cgroup.freeze = lambda self: freeze(self) and not os.path.exists(flag)
patch("nodeagent.supervisor.sandbox.runtime.FREEZE_SECONDS", 9999).start()
del sys.argv[:2]
nodeagent.__main__.main()
"""
"""While the flag is there, the default thread pool is taken and no freeze is ever complete."""


def test_a_halt_waits_neither_for_the_default_thread_pool_nor_for_a_stuck_pause(root):
    flag = root.directory() / "blocked"
    before = [sys.executable, "-c", BLOCKABLE, str(flag)]
    with Node(root, {}, before=before) as node, ThreadPoolExecutor() as threads:
        running, paused, stuck = (node.client.launch(["sleep", "999"]) for _ in range(3))
        paused.pause()
        late = stuck.stream(["sleep", "999"], timeout="1s")
        next(late)
        flag.touch()
        try:
            pausing = threads.submit(stuck.pause)
            eventually(lambda: _is_refused_as_paused(stuck))
            assert [*late][-1].reason == "timeout"
            threads.submit(node.client.halt, "a drill").result(PATIENCE)
            with pytest.raises(SandboxStateError, match="is stopping"):
                pausing.result()
        finally:
            flag.unlink()
        assert {each.wait().outcome.reason for each in (running, paused, stuck)} == {"halted"}


def _is_refused_as_paused(sandbox):
    try:
        sandbox.exec(["true"], timeout="1s")
    except SandboxStateError as error:
        return "is paused" in str(error)
    return False


def test_under_a_high_oom_score_an_exec_that_fills_tmp_dies_alone(anyone):
    """That is the score that kubelet gives a Burstable pod with a small request."""
    fill = ["dd", "if=/dev/zero", "of=/tmp/fill", "bs=1M", "count=200"]
    with Node(anyone, {}, before=["choom", "-n", "938", "--"]) as node:
        assert Path(f"/proc/{node.supervisor.pid}/oom_score_adj").read_text() == "938\n"
        for command in ([], ["sleep", "999"], ["python3", "-c", "import time; time.sleep(999)"]):
            with node.client.launch(command, {"limits": {"memory": "64Mi"}}) as sandbox:
                eventually(lambda: sandbox.exec(["sleep", "0.5"]).exit_code == 0)
                assert sandbox.exec(fill).reason == "out_of_memory"
                assert sandbox.exec(["rm", "/tmp/fill"]).exit_code == 0
                assert sandbox.info().state == "running"
