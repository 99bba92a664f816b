"""With init taken over, the supervisor stays bounded, and can still end the sandbox."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from nodeagent.model import errors
from nodeagent.model.units import MI
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub
from tests.rigs.holdings import holdings_at_rest, is_dead
from tests.rigs.inits import hostile_init, with_init
from tests.rigs.nodes import Node, eventually, first_output
from tests.tiers.conftest import BACKENDS

KILL_SECONDS = 1


@pytest.fixture(scope="module")
def stand_in(root):
    return with_init(hostile_init(root.directory()), KILL_SECONDS)


@pytest.fixture(scope="module", params=["bubblewrap", "gvisor"])
def node(request, root, stand_in):
    """At the end it must hold no more than it did, and still serve."""
    with Node(root, BACKENDS[request.param], before=stand_in) as node:
        assert node.client.run(["true"]).stdout == b"ready\n"
        held, memory = holdings_at_rest(node), node.supervisor.memory_info().rss
        yield node
        eventually(lambda: holdings_at_rest(node) == held)
        assert node.supervisor.memory_info().rss < memory + 40 * MI
        assert node.client.run(["true"]).exit_code == 0


@contextlib.contextmanager
def all_killed(node):
    processes = node.sandbox_processes()
    assert processes
    yield
    assert psutil.wait_procs(processes, 30)[1] == []


def launched(node, mode, spec=None, **options):
    sandbox = node.client.launch([mode], spec, **options)
    assert first_output(sandbox) == b"ready\n"
    return sandbox


@pytest.mark.parametrize("mode", ["silent", "deaf"])
@pytest.mark.parametrize("end", ["stop", "halt"])
def test_a_stop_and_a_halt_need_no_help_from_init(node, mode, end):
    sandbox = launched(node, mode)
    with all_killed(node):
        if end == "stop":
            sandbox.stop(0.1)
        else:
            node.client.halt("a drill")
            node.client.lift("it is over")
        assert sandbox.wait().outcome.reason == {"stop": "stopped", "halt": "halted"}[end]


def test_nor_do_they_wait_for_a_start_that_never_comes(node):
    with ThreadPoolExecutor() as threads:
        launching = threads.submit(node.client.launch, ["never-start"])
        (info,) = eventually(node.client.sandboxes)
        eventually(lambda: node.client.sandbox(info.id).info().isolation.host_uid)
        with all_killed(node):
            outcome = node.client.sandbox(info.id).stop(0.5).outcome
        assert (outcome.reason, outcome.exit_code) == ("stopped", 137)
        launching.result()


@pytest.mark.parametrize("mode", ["silent", "never-start"])
def test_a_timeout_needs_no_help_from_init(node, mode):
    assert node.client.run([mode], {"timeout": "100ms"}).reason == "timeout"
    assert node.sandbox_processes() == []


@pytest.mark.parametrize("mode", ["deaf", "never-start"])
def test_if_init_does_not_end_a_command_the_sandbox_is_killed(node, mode):
    sandbox = node.client.launch()
    assert sandbox.exec(["true"], timeout="1m").exit_code == 0
    with all_killed(node):
        assert sandbox.exec([mode], timeout="100ms").reason == "timeout"
        assert "its init did not end a command" in sandbox.wait().outcome.message


@pytest.mark.cgroups
def test_a_pause_is_not_held_against_init(node):
    sandbox = launched(node, "deaf")
    sandbox.pause()
    sandbox.signal(signal.SIGKILL)
    time.sleep(2 * KILL_SECONDS + 0.5)
    assert sandbox.info().state == "paused"
    sandbox.unpause()
    assert "its init did not end a command" in sandbox.wait().outcome.message


@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("flood-events", "answers no request"),
        ("flood-noise", "no known kind"),
        ("unknown-child", "answers no request"),
        ("bad-status", "impossible exit status"),
        ("bad-report", "malformed report"),
    ],
)
def test_a_flood_or_a_malformed_reply_ends_that_sandbox_alone(node, mode, fault):
    sandbox, neighbour = node.client.launch(), node.client.launch()
    with contextlib.suppress(errors.SandboxStateError):
        assert sandbox.exec([mode]).exit_code == 137
    assert fault in sandbox.wait().outcome.message
    assert neighbour.exec(["true"]).exit_code == 0
    neighbour.stop(0)


def test_a_false_exit_leaves_no_process_behind(node):
    assert node.client.run(["false-exit"]).exit_code == 0
    eventually(lambda: node.sandbox_processes() == [])
    sandbox = node.client.launch()
    assert sandbox.exec(["false-exit"]).exit_code == 0
    with all_killed(node):
        sandbox.stop(100)


def test_output_after_an_exit_is_bounded(node):
    with node.client.launch() as sandbox:
        result = node.cli("exec", "-t", sandbox.id, "flood-terminal")
        assert (result.returncode, MI // 4 < len(result.stdout) < 2 * MI) == (0, True)
        sandbox.stop(0)


def test_no_descriptor_gets_out(node):
    """It exits with the count of places that took one, or with 99 if it can send none at all."""
    assert node.client.run(["descriptors"]).exit_code == 0


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        ("files-long", "too long an answer"),
        ("files-escape", "impossible file name"),
        ("files-endless", "File name too long"),
    ],
)
def test_lies_about_files_fail_the_copy(node, tmp_path, mode, words):
    sandbox = node.client.launch()
    sandbox.exec([mode])
    with pytest.raises(errors.SandboxStateError, match=words):
        sandbox.download("tree", tmp_path / "copy")
    assert [*tmp_path.iterdir()] == []
    sandbox.stop(0)


def test_a_copy_that_gets_no_answer_can_be_given_up(node):
    sandbox = node.client.launch()
    sandbox.exec(["files-silent"])
    with grpc.insecure_channel(node.address) as channel, pytest.raises(grpc.RpcError) as raised:
        next(SandboxServiceStub(channel).Download(pb.DownloadRequest(id=sandbox.id, path="a"), 0.5))
    assert raised.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert "its init did not end a command" in sandbox.wait().outcome.message


def test_a_lost_lease_kills_an_init_that_would_outlive_its_parent(root, stand_in, agent):
    with Node(root, {"volume": {"lease": "1s"}}, before=stand_in) as node:
        sandbox = launched(node, "outlive-parent", agent=agent, session="s")
        (init,) = node.inits(sandbox.id)
        eventually(lambda: init.status() == psutil.STATUS_SLEEPING)
        node.supervisor.suspend()
        try:
            eventually(lambda: is_dead(init))
        finally:
            node.supervisor.resume()
