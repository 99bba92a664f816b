"""What one sandbox can take of the kernel's pools and of the supervisor, on every kind of node."""

import contextlib
import errno
from pathlib import Path

import pytest

from nodeagent.ipc.launcher import MAX_TERMINALS
from nodeagent.model.errors import LimitError
from nodeagent.v1 import sandbox_pb2 as pb
from tests.rigs.holdings import holdings_at_rest
from tests.rigs.nodes import Node, eventually, first_output
from tests.rigs.overrides import with_overrides
from tests.rigs.sockets import MI, check_full_sockets, filling
from tests.tiers.conftest import BACKENDS
from tests.tiers.test_giving_up import SERVER, raw_api

OPEN_TERMINALS = """
import os, signal
count = 0
try:
    while count < 300:
        os.open("/dev/ptmx", os.O_RDWR)
        count += 1
except OSError:
    pass
print(count, flush=True)
signal.pause()
"""
IO_SETUP = """
import ctypes, os
libc = ctypes.CDLL(None, use_errno=True)
number = {"x86_64": 206, "aarch64": 0}[os.uname().machine]
libc.syscall(number, 8, ctypes.byref(ctypes.c_ulong()))
print(ctypes.get_errno())
"""
HOLD_DELETED = """
import ctypes, os, signal, sys, threading
how, size = sys.argv[1], int(sys.argv[2]) << 20
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p

def hold():
    if how == "thread":
        assert libc.unshare(0x400) == 0  # CLONE_FILES
    fd = os.open("held", os.O_RDWR | os.O_CREAT)
    os.unlink("held")
    os.ftruncate(fd, size)
    if how == "thread":
        os.write(fd, bytes(size))
    else:
        mapping = libc.mmap(None, ctypes.c_size_t(size), 3, 1, fd, ctypes.c_long(0))
        os.close(fd)
        ctypes.memset(mapping, 1, size)
    print(flush=True)
    signal.pause()

threading.Thread(target=hold).start()
if how == "headless":
    libc.pthread_exit(None)
"""


def test_full_sockets_are_bounded_and_counted_on_gvisor(nodes_by_backend):
    check_full_sockets(nodes_by_backend("gvisor"))


@pytest.mark.parametrize(
    ("kind", "few", "many"),
    [("tcp", 20, 1500), ("unaccepted", 100, 1500), ("unix", 50, 600), ("netlink", 60, 700)],
)
def test_sockets_count_as_memory_and_too_many_end_the_sandbox(any_node, kind, few, many):
    spec = {"limits": {"memory": "64Mi"}, "timeout": "60s"}
    with any_node.client.launch(filling(kind, few), spec) as modest:
        first_output(modest)
        assert any_node.client.run(filling(kind, many), spec).reason == "out_of_memory"
        assert modest.info().state == "running"
        assert modest.info().usage.memory_bytes > 10 * MI


def test_udp_sockets_drop_what_the_cap_has_no_room_for(any_node):
    with any_node.client.launch(filling("udp", 600), {"limits": {"memory": "64Mi"}}) as sandbox:
        assert int(first_output(sandbox)) > 128 * MI
        assert 16 * MI < sandbox.info().usage.memory_peak_bytes < 80 * MI


def test_a_sandbox_has_its_share_of_terminals_and_a_neighbour_has_its_own(any_node):
    command = ["python3", "-S", "-c", OPEN_TERMINALS]
    with any_node.client.launch(command) as greedy:
        assert int(first_output(greedy)) == MAX_TERMINALS
        refused = any_node.cli("exec", "-t", greedy.id, "tty")
        assert f"its limit of {MAX_TERMINALS} terminals" in refused.stderr
        assert any_node.cli("run", "-t", "--", "tty").stdout.strip() == "/dev/pts/0"


def test_gvisor_takes_no_terminal_of_the_hosts(nodes_by_backend):
    node = nodes_by_backend("gvisor")
    with node.client.launch(["python3", "-S", "-c", OPEN_TERMINALS]) as greedy:
        assert int(first_output(greedy)) == 300
        held = [
            each.readlink().name
            for process in node.sandbox_processes(greedy.id)
            for each in Path(f"/proc/{process.pid}/fd").iterdir()
        ]
    assert held
    assert "ptmx" not in held


def test_only_a_trusted_sandbox_reaches_the_hosts_pool_for_asynchronous_io(any_node):
    assert int(any_node.python(IO_SETUP)) == errno.ENOSYS
    assert int(any_node.python(IO_SETUP, {"tier": "trusted"})) == 0


def test_a_rootless_sandbox_cannot_keep_the_supervisor_from_sending_descriptors(user_node):
    """The kernel stops each sender once their uid has as many in flight as its own limit."""
    limits = Path(f"/proc/{user_node.supervisor.pid}/limits").read_text()
    supervisors = int(limits.partition("Max open files")[2].split()[0])
    assert 1024 < int(user_node.out("ulimit -Hn")) < supervisors - 253


@pytest.fixture(scope="module", params=["bubblewrap", "gvisor"])
def strict_node(request, root):
    low = {
        "nodeagent.supervisor.sandbox.limits.calls.MAX_CALLS": 6,
        "nodeagent.supervisor.sandbox.limits.calls.MAX_COPIES": 2,
        "nodeagent.supervisor.processes.init_link.MAX_STARTING": 1,
    }
    with Node(root, BACKENDS[request.param], before=with_overrides(low)) as node:
        yield node


def test_background_processes_hold_nothing_of_the_supervisors_and_can_still_write(strict_node):
    def descriptors():
        return holdings_at_rest(strict_node) | {"processes": 0}

    with strict_node.client.launch() as sandbox:
        before = descriptors()
        for _ in range(30):
            assert sandbox.exec(["sh", "-c", "sleep 999 &"]).exit_code == 0
        writer = "(until [ -e go ]; do sleep .05; done; seq 200000 && seq 200000 >&2 && : >done) &"
        sandbox.exec(["sh", "-c", writer])
        assert descriptors() == before
        sandbox.exec(["touch", "go"])
        eventually(lambda: sandbox.exec(["test", "-e", "done"]).exit_code == 0)


def test_a_background_flood_costs_its_own_sandbox_alone(any_init):
    def bytes_read():
        return any_init.supervisor.io_counters().read_chars

    with any_init.client.launch() as sandbox:
        flood = "(until [ -e go ]; do sleep .05; done; head -c 8M /dev/zero && : >done) &"
        sandbox.exec(["sh", "-c", flood])
        before = bytes_read()
        sandbox.exec(["sh", "-c", "touch go; until [ -e done ]; do sleep .05; done"])
        assert bytes_read() - before < 2 * MI
        assert sandbox.exec(["head", "-c", "4M", "/dev/zero"]).exit_code == 0
        assert bytes_read() - before > 4 * MI


def test_calls_in_one_sandbox_are_bounded_and_a_neighbour_is_served(strict_node):
    node = strict_node
    with (
        node.client.launch(["python3", "-S", "-c", SERVER]) as busy,
        node.client.launch() as neighbour,
        raw_api(node) as (api, unfinished),
        contextlib.ExitStack() as calls,
    ):
        first_output(busy)
        for name in "ab":
            first = pb.UploadRequest(target={"id": busy.id, "path": name}, data=b"a")
            calls.callback(api.Upload.future(unfinished(first)).cancel)
        eventually(lambda: len(node.rows("exec", sandbox=busy.id)) == 2)
        with pytest.raises(LimitError, match="limit of 2 copies at once"):
            busy.read_file("/etc/hosts")

        forward = pb.PortForwardRequest(target={"id": busy.id, "port": 3000})
        sleep = pb.ExecRequest(start={"id": busy.id, "command": ["sleep", "999"]})
        streams = [api.PortForward(unfinished(forward))]
        streams += [api.Exec(unfinished(sleep)) for _ in range(3)]
        for stream in streams:
            calls.callback(stream.cancel)
            next(stream)
        with pytest.raises(LimitError, match="limit of 6 execs, copies and forwarded connections"):
            busy.exec(["true"])
        assert len(node.rows("exec", sandbox=busy.id)) == 6
        assert neighbour.exec(["true"]).exit_code == 0

        def is_served():
            with contextlib.suppress(LimitError):
                return busy.read_file("/etc/hosts") and busy.exec(["true"]).exit_code == 0

        calls.close()
        eventually(is_served)


def check_deleted_files_count(node, agent, how):
    def launch(name, mebibytes):
        command = ["python3", "-S", "-c", HOLD_DELETED, how, str(mebibytes)]
        spec = {"limits": {"disk": "16Mi"}, "timeout": "60s"}
        return node.client.launch(command, spec, agent=f"{agent}-{name}")

    with launch("modest", 4) as modest:
        first_output(modest)
        assert launch("greedy", 48).wait().outcome.reason == "disk_full"
        assert modest.info().state == "running"


@pytest.mark.parametrize("how", ["mapped", "thread", "headless"])
def test_deleted_files_count_however_they_are_held(any_node, agent, how):
    check_deleted_files_count(any_node, agent, how)


def test_deleted_files_count_on_gvisor(nodes_by_backend, agent):
    check_deleted_files_count(nodes_by_backend("gvisor"), agent, "mapped")
