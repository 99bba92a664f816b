"""What `nodeagent run` loads, since that is most of its time, and how it starts a private node."""

import collections
import os
import sys

import psutil
import pytest

NEVER_FOR_A_RUN = {
    *("botocore", "dnslib", "h2", "mcp", "prometheus_client", "pyroute2", "rich", "starlette"),
    *("nodeagent.cli.code", "nodeagent.cli.commands.changes", "nodeagent.client.asynchronous"),
    *("nodeagent.gateway", "nodeagent.launcher", "nodeagent.proxy"),
    "nodeagent.supervisor.sessions.harnesses.registry",
}
ONLY_FOR_A_NODE = {"cryptography", "nodeagent.supervisor", "psutil", "uvloop", "yaml"}


def imports_of(account, *arguments, **options):
    """Counts the processes that load each module, among the command and its private node."""
    ran = account.cli(*arguments, "run", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}, **options)
    assert ran.returncode == 0, ran.stderr
    return collections.Counter(line.rpartition("|")[2].strip() for line in ran.stderr.splitlines())


def test_a_run_on_a_running_node_loads_nothing_of_a_node(root, node):
    loaded = imports_of(root, "--address", node.address)
    assert loaded["grpc"] == 1
    assert not loaded.keys() & (NEVER_FOR_A_RUN | ONLY_FOR_A_NODE)


def test_a_private_node_is_forked_before_grpc_loads_and_loads_nothing_heavy(root):
    loaded = imports_of(root)
    assert (loaded["click"], loaded["grpc"]) == (1, 2)
    assert loaded.keys() >= ONLY_FOR_A_NODE
    assert not loaded.keys() & NEVER_FOR_A_RUN


@pytest.mark.parametrize(
    "first", ["import grpc", "threading.Thread(target=signal.pause, daemon=True).start()"]
)
def test_a_private_node_is_executed_where_a_fork_is_unsafe(root, first):
    script = f"import signal, threading, nodeagent.__main__ as m; {first}; m.main()"
    assert imports_of(root, "-c", script, program=sys.executable)["click"] == 2


def test_a_forked_node_keeps_no_descriptor_or_session_of_its_command(root):
    with (
        open(root.directory() / "inherited", "w") as file,
        root.start("run", "-i", "sh", "-c", "echo; cat", pass_fds=[file.fileno()]) as run,
    ):
        run.stdout.readline()
        (forked,) = (command := psutil.Process(run.pid)).children()
        holders = [p for p in (command, forked) if any(f.path == file.name for f in p.open_files())]
        session = os.getsid(forked.pid)
    assert (holders, session, run.returncode) == ([command], forked.pid, 0)
    assert not forked.is_running()


def test_a_forked_node_does_not_search_the_working_directory_that_its_command_does(root):
    directory = root.directory()
    for name in ("uvloop", "prctl"):  # The supervisor loads one, and the launcher the other.
        root.file(directory / f"{name}.py", "raise SystemExit('planted by a sandbox')")
    loaded = imports_of(root, "-m", "nodeagent", program=sys.executable, cwd=directory)
    assert loaded["click"] == loaded["uvloop"] == 1


def run_after(account, first, *arguments):
    """Runs the command line in a process that has first run these statements."""
    script = f"{first}\nimport nodeagent.__main__ as m; m.main()"
    return account.cli("-P", "-c", script, *arguments, program=sys.executable)


@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"])
def test_a_forked_node_that_fails_names_the_cause_whoever_reaps_it(root, handler):
    config = root.file(root.directory() / "config.yaml", "state_dir: config.yaml/state")
    first = f"""
import contextlib, os, signal
from nodeagent.client.discovery import PrivateNode

def close_once_it_has_ended(node, close=PrivateNode.close):
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    close(node)

PrivateNode.close = close_once_it_has_ended
signal.signal(signal.SIGCHLD, signal.{handler})
"""
    ran = run_after(root, first, "--config", config, "run", "true")
    assert (ran.returncode, "config.yaml/state" in ran.stderr) == (125, True), ran.stderr


def test_a_forked_node_does_not_try_to_close_every_possible_descriptor(root):
    """A Python that was built without close_range closes each number in turn."""
    first = """
import os

def closerange(low, high, close=os.closerange):
    assert high < 100_000
    close(low, high)

os.closerange = closerange
"""
    assert run_after(root, first, "run", "true").returncode == 0


def test_a_forked_node_ends_cleanly_though_its_command_has_many_descriptors(root):
    first = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
held = [os.dup(0) for _ in range(1024)]
"""
    ran = run_after(root, first, "run", "sh", "-c", "exit 3")
    assert (ran.returncode, ran.stderr) == (3, "")


def test_a_python_that_lacks_a_system_call_is_named_as_the_cause(root):
    """conda's builds do."""
    ran = run_after(root, "import os; del os.memfd_create", "run", "true")
    assert (ran.returncode, "built without os.memfd_create" in ran.stderr) == (125, True)
