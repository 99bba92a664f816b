"""Init: out of the workload's reach, and the same on every backend."""

import os
import signal
import termios
from pathlib import Path
from unittest import mock

import psutil
import pytest

from nodeagent.model import errors
from tests.cli.test_terminal import Screen
from tests.rigs.nodes import Node, eventually, first_output, status_of
from tests.rigs.overrides import with_overrides

PRY = """
import ctypes, fcntl, os, resource, signal, subprocess, sys
libc = ctypes.CDLL(None, use_errno=True)
target = 1 if sys.argv[1] == "init" else subprocess.Popen(["sleep", "999"]).pid

def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")

for name, attempt in {
    "memory": lambda: open(f"/proc/{target}/mem", "rb"),
    "input": lambda: os.open(f"/proc/{target}/fd/0", os.O_RDONLY),
    "output": lambda: os.open(f"/proc/{target}/fd/1", os.O_WRONLY),
    "program": lambda: open(f"/proc/{target}/exe", "rb"),
    "limits": lambda: resource.prlimit(target, resource.RLIMIT_CPU, (999, 999)),
    "trace": lambda: checked(libc.ptrace(16, target, 0, 0)),
}.items():
    try:
        attempt()
        print(name)
    except OSError:
        pass
"""
KILL = """
import contextlib, fcntl, os, signal, subprocess, sys
victim = subprocess.Popen(["sleep", "999"])
for target in (1, victim.pid):
    for number in range(1, signal.SIGRTMAX + 1):
        with contextlib.suppress(OSError):
            os.kill(target, number)
with contextlib.suppress(OSError):  # The kernel sends this one itself.
    read, write = os.pipe()
    fcntl.fcntl(read, fcntl.F_SETOWN, 1)
    fcntl.fcntl(read, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read, fcntl.F_SETFL, os.O_ASYNC)
    os.write(write, b"x")
print(victim.wait() < 0)
with contextlib.suppress(OSError):
    os.kill(-1, signal.SIGKILL)
"""


def out(sandbox, *command, **options):
    result = sandbox.exec(command, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().split()


def check_out_of_reach(node, spec=None):
    with node.client.launch(spec=spec) as sandbox:
        assert out(sandbox, "python3", "-S", "-c", PRY, "init") == []
        pried = out(sandbox, "python3", "-S", "-c", PRY, "another process")
        assert {"input", "output", "program", "limits", "trace"} <= {*pried}
        assert out(sandbox, "python3", "-S", "-c", KILL) == ["True"]
        assert out(sandbox, "echo", "alive") == ["alive"]


def test_the_workload_cannot_trace_read_or_kill_init(either):
    check_out_of_reach(either)


@pytest.mark.parametrize("profile", ["default", "nested"])
def test_nor_can_it_on_a_rootless_node_or_with_namespaces_of_its_own(any_node, profile):
    check_out_of_reach(any_node, {"profile": profile})


def test_nor_the_pipes_of_another_commands_terminal(either):
    """gVisor lists init's descriptors to anyone, so there the pipes' owner must keep them shut."""
    pry = "for fd in /proc/$0/fd/*; do test -p $fd && (: <>$fd) 2>/dev/null && echo $fd; done; true"
    with either.client.launch(["sleep", "999"]) as sandbox:
        screen = Screen(either, "exec", "-t", sandbox.id, "sh", "-c", "echo ready; sleep 999")
        screen.expect("ready")
        assert out(sandbox, "sh", "-c", pry, "1") == []
        assert len(out(sandbox, "sh", "-c", pry, out(sandbox, "pgrep", "-o", "sleep")[0])) > 0
    screen.process.wait()


def test_init_has_no_capability_and_no_more_on_the_host_than_the_workload(either):
    with either.client.launch(["sleep", "999"]) as sandbox:
        status = status_of(sandbox.exec(["cat", "/proc/1/status"]).stdout.decode())
        assert {int(status[f"Cap{each}"], 16) for each in ("Inh", "Prm", "Eff", "Bnd")} == {0}
        if either.backend == "bubblewrap":
            (init,) = either.inits(sandbox.id)
            own, commands = (
                status_of(Path(f"/proc/{each.pid}/status").read_text())
                for each in (init, *init.children())
            )
            same = ["Uid", "Gid", "Groups", "NoNewPrivs", "Seccomp", "Seccomp_filters"]
            assert [own[name] for name in same] == [commands[name] for name in same]


def test_init_keeps_no_commands_environment_in_its_memory(node):
    def memory_of(process):
        with open(f"/proc/{process.pid}/mem", "rb") as memory:
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if line.split()[1].startswith("rw"):
                    start, end = (int(each, 16) for each in line.split()[0].split("-"))
                    yield os.pread(memory.fileno(), end - start, start)

    with node.client.launch(["sleep", "999"], {"env": {"TOKEN": "not-for-init"}}) as sandbox:
        (init,) = node.inits(sandbox.id)
        found = [b"not-for-init" in b"".join(memory_of(each)) for each in (init, *init.children())]
    assert found == [False, True]


@pytest.mark.cgroups
def test_an_init_that_could_write_to_the_volume_is_killed_with_no_delay(root, agent):
    """Any other init is killed just after the reply. On this node, that moment never comes."""
    never = {
        "nodeagent.supervisor.sandbox.builder.REPLY_SECONDS": 999,
        "nodeagent.supervisor.sandbox.runtime.REPLY_SECONDS": 999,
        "nodeagent.supervisor.startup.trial_launch": mock.DEFAULT,  # It would wait for the delay.
    }
    with Node(root, {}, before=with_overrides(never)) as node:
        try:
            without_volume = node.client.run(["true"])
            with_volume = node.client.run(["true"], agent=agent)
            eventually(lambda: node.inits(with_volume.id) == [])
            assert len(node.inits(without_volume.id)) == 1
        finally:
            node.crash()  # A shutdown would wait as well.


def test_an_exit_status_is_told_from_a_signal(any_init):
    with any_init.client.launch() as sandbox:
        results = [sandbox.exec(["sh", "-c", each]) for each in ("exit 137", "kill -KILL $$")]
    results += [any_init.sh("exit 137"), any_init.sh("kill -KILL $$")]
    expected = [("exited", 137), ("signaled", 137)]
    assert [(each.reason, each.exit_code) for each in results] == 2 * expected


def test_a_command_gets_its_words_and_streams_as_they_were_given(any_init):
    words, env = ["", "a b", "ü\n", "x" * 100_000], {"EMPTY": "", "PAIR": "a=b"}
    show = 'printf "%s|" "$@" "$EMPTY" "$PAIR" >/dev/stdout; cat /dev/stdin >/dev/stderr'
    with any_init.client.launch() as sandbox:
        result = sandbox.exec(["sh", "-c", show, "sh", *words], env=env, stdin=b"in")
        assert (result.stdout.decode(), result.stderr) == ("|".join([*words, "", "a=b|"]), b"in")
        assert out(sandbox, "ls", "/proc/self/fd") == ["0", "1", "2", "3"]
        sandbox.write_file("bin/plain", b"echo no interpreter named", mode=0o755)
        assert out(sandbox, "plain", env={"PATH": "/workspace/bin"})[0] == "no"
        results = [sandbox.exec(["absent"]), sandbox.exec(["true"], cwd="/absent")]
        assert [each.exit_code for each in results] == [127, 126]


def test_orphans_and_tracees_are_reaped_and_signals_reach_a_whole_group(any_init):
    trace_me = (
        "import ctypes, os; ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.execlp('echo', 'e', 'ok')"
    )
    script = "(sleep 0 &) ; sleep 999 & echo; wait"
    with any_init.client.launch(["sh", "-c", script]) as sandbox:
        first_output(sandbox)
        assert out(sandbox, "python3", "-S", "-c", trace_me) == ["ok"]
        eventually(lambda: out(sandbox, "ps", "-eo", "comm=") == ["init", "sh", "sleep", "ps"])
        assert sandbox.exec(["sh", "-c", "sleep 999 & wait"], timeout="0.5s").reason == "timeout"
        eventually(lambda: out(sandbox, "ps", "-eo", "comm=") == ["init", "sh", "sleep", "ps"])
        sandbox.signal(signal.SIGTERM)
        assert sandbox.wait().outcome.exit_code == 128 + signal.SIGTERM


def test_a_terminal_has_a_name_and_tells_a_job_of_a_new_size(any_init):
    # Without its own trap, bash would carry on if stty exited just as Ctrl-C came.
    job = "trap 'stty size' WINCH; trap 'exit 130' INT; tty; while :; do sleep .05; done"
    screen = Screen(any_init, "run", "-it", "--env", f"JOB={job}", "--", "bash", "--norc")
    screen.expect(r"\$ ")
    screen.type('bash -c "$JOB"\r')
    screen.expect("/dev/pts/0")
    termios.tcsetwinsize(screen.master, (50, 132))
    screen.expect("50 132")
    screen.type("\x03")
    screen.expect(r"\$ ")
    screen.type("exit\r")
    assert screen.process.wait() == 130


def test_a_terminal_loses_none_of_its_last_output(any_init):
    with any_init.client.launch() as sandbox:
        for command in (["run", "-t"], ["exec", "-t", sandbox.id]):
            for _ in range(3):
                said = any_init.cli(*command, "--", "seq", "30000").stdout
                assert said.split() == [str(number) for number in range(1, 30001)]
        lingering = "trap '' HUP; yes & echo left"
        assert "left" in any_init.cli("exec", "-t", sandbox.id, "sh", "-c", lingering).stdout
        assert any_init.cli("exec", "-t", sandbox.id, "absent").returncode == 127
        typed = any_init.cli("exec", "-it", sandbox.id, "wc", "-l", input="line\n" * 5000)
        assert typed.stdout.split()[-1].endswith("5000")


def test_a_workload_cannot_starve_init_into_missing_a_kill(node):
    """The command's children wait until all have been made, and then spin."""
    spin = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for _ in range(400):
    if not os.fork():
        signal.sigwait([signal.SIGUSR1])
        while True: pass
os.killpg(0, signal.SIGUSR1)
print(flush=True)
signal.pause()
"""
    sandbox = node.client.launch(spec={"limits": {"cpus": 0.1}})
    files = {file.name: file for path in node.cgroups(sandbox.id) for file in path.iterdir()}
    cap = (quota := files.get("cpu.max") or files["cpu.cfs_quota_us"]).read_text()
    quota.write_text("100000")  # Only so that they are made quickly.
    events = sandbox.stream(["python3", "-S", "-c", spin])
    started, _ = next(events), next(events)
    quota.write_text(cap)
    sandbox.signal(signal.SIGKILL, started.exec_id)
    assert [*events][-1].message == "killed by SIGKILL"
    assert (sandbox.info().state, quota.read_text()) == ("running", cap)


def test_a_workload_cannot_hold_the_lock_of_a_pipe_that_the_supervisor_uses(node):
    """Each of the first three would wait on the socket with the lock held."""
    program = """
import os, socket
quiet, _ = socket.socketpair()
file = os.open("/etc/hostname", os.O_RDONLY)
for attempt in (
    lambda: os.splice(quiet.fileno(), 1, 1),
    lambda: os.sendfile(1, quiet.fileno(), None, 1),
    lambda: os.splice(0, quiet.fileno(), 1),
    lambda: os.splice(quiet.fileno(), 1, 1, offset_src=0),
    lambda: os.sendfile(1, quiet.fileno(), 0, 1),
    lambda: os.splice(0, quiet.fileno(), 1, offset_dst=0),
    lambda: os.splice(file, 1, 4, offset_src=0),
    lambda: os.sendfile(1, file, 4, 3),
):
    try:
        attempt()
    except OSError:
        os.write(1, b"-")
"""
    assert node.python(program, {"timeout": "1m"}) == "------sandbox"


def test_a_full_sandbox_says_why_it_starts_nothing(node):
    with node.client.launch(["sleep", "999"], {"limits": {"pids": 4}}) as sandbox:
        out(sandbox, "true")
        fill = sandbox.stream(["sleep", "999"])
        next(fill)
        for attempt in (lambda: sandbox.exec(["true"]), lambda: sandbox.read_file("/etc/hosts")):
            with pytest.raises(errors.SandboxStateError, match="at its cap of 4 pids"):
                attempt()
        fill.close()


def test_the_sanitizers_are_really_there(nodes_by_backend):
    sanitized = nodes_by_backend("bubblewrap, sanitized")
    (init,) = sanitized.inits(sanitized.client.launch().id)
    mapped = " ".join(each.path for each in psutil.Process(init.pid).memory_maps())
    assert ("libasan" in mapped, "libubsan" in mapped) == (True, True)
