"""What every backend must do."""

import contextlib
import json
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest

from nodeagent.ipc.launcher import STAGED_BUNDLE
from nodeagent.model import errors
from tests.cli.test_terminal import Screen
from tests.conftest import CONFIG
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output, status_of
from tests.sessions.conftest import SPEC, said
from tests.tiers.conftest import BACKENDS


def test_the_kernel_inside_is_the_one_that_is_reported(either):
    result = either.sh("uname -r; dmesg 2>/dev/null | head -1")
    release, _, log = result.stdout.decode().partition("\n")
    is_gvisor = either.backend == "gvisor"
    assert (release != os.uname().release, "Starting gVisor" in log) == (is_gvisor, is_gvisor)
    assert {
        result.isolation.backend,
        either.client.plan().isolation.backend,
        either.client.sandbox(result.id).info().isolation.backend,
        either.rows("launch", sandbox=result.id)[0]["backend"],
    } == {either.backend}
    live = either.client.launch()
    labels = next(key for key in either.metrics() if key[0].endswith("_info") and live.id in key)
    assert either.backend in labels


def test_it_has_no_privilege_and_sees_nothing_of_the_host(either):
    status = status_of(either.out("cat /proc/self/status"))
    assert {int(status[f"Cap{each}"], 16) for each in ("Inh", "Prm", "Eff", "Bnd")} == {0}
    script = f"""
        id -u; hostname; ls -d {either.volume} /root/* /etc/shadow 2>/dev/null
        for place in / /usr /etc /sys/fs/cgroup /workspace /tmp ~ /dev/shm; do
            touch $place/x && echo $place
        done
        printenv | grep -c SUPERVISORS_SECRET; true
    """
    expected = ["1000", "sandbox", "/workspace", "/tmp", "/home/agent", "/dev/shm", "0"]
    assert either.out(script).split() == expected
    processes = either.sandbox_processes(either.client.launch().id)
    assert min(uid for each in processes for uid in each.uids()) > 0


def test_streams_and_statuses(either):
    data = os.urandom(1_000_000)
    result = either.sh("cat; echo oops >&2; exit 7", stdin=data)
    assert (result.stdout == data, result.stderr, result.exit_code) == (True, b"oops\n", 7)
    assert either.sh("kill -KILL $$").reason == "signaled"
    sandbox = either.client.launch()
    assert [sandbox.exec([each]).exit_code for each in ("true", "absent", "/etc/hosts")] == [
        0,
        127,
        126,
    ]
    result = sandbox.exec(["sh", "-c", "pwd; echo $A"], cwd="/tmp", env={"A": "b"})
    assert result.stdout == b"/tmp\nb\n"


def test_signals_and_a_graceful_stop(either):
    script = "trap 'echo usr1' USR1; trap 'echo bye; exit 3' TERM; echo; while :; do sleep .1; done"
    sandbox = either.client.launch(["bash", "-c", script])
    first_output(sandbox)

    def output():
        return b"".join(getattr(each, "data", b"") for each in sandbox.attach(follow=False))

    sandbox.signal(signal.SIGUSR1)
    eventually(lambda: b"usr1" in output())
    assert (sandbox.stop(100).outcome.reason, b"bye" in output()) == ("stopped", True)


def test_memory_disk_and_time_are_capped(either):
    limits = {"limits": {"memory": "200Mi", "disk": "20Mi"}}
    fill = "dd if=/dev/zero count=1 status=none of={} bs={}M".format
    assert either.sh(f"{fill('/dev/null', 20)} && {fill('f', 5)}", limits).exit_code == 0
    result = either.sh(fill("/dev/null", 400), limits)
    assert (result.reason, result.exit_code) == ("out_of_memory", 137)
    assert either.sh(fill("f", 30), limits).reason == "disk_full"
    assert either.sh("sleep 999", {"timeout": "300ms"}).reason == "timeout"


def test_processes_are_capped(either):
    program = """
import os, time
for made in range(40):
    try:
        os.fork() or time.sleep(999)
    except BlockingIOError:
        break
print(made)
"""
    assert either.python(program, {"limits": {"pids": 100}}) == "39"
    assert int(either.python(program, {"limits": {"pids": 20}})) < 20


def test_it_cannot_kill_its_init_nor_shut_signals_out_by_filling_its_cap(either):
    program = """
import contextlib, os, signal, time
with contextlib.suppress(PermissionError):
    os.kill(1, signal.SIGKILL)
with contextlib.suppress(BlockingIOError):
    while os.fork(): pass
    time.sleep(999)
signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
print(flush=True)
time.sleep(999)
"""
    sandbox = either.client.launch(["python3", "-S", "-c", program], {"limits": {"pids": 10}})
    first_output(sandbox)
    assert sandbox.stop(100).outcome.exit_code == 3


def test_gvisor_writes_to_a_host_directory_when_its_own_uids_are_the_higher(root):
    low = {"volume": {"agent_uids": {"first": 1_800_000_000, "count": 1000}}}
    with Node(root, BACKENDS["gvisor"] | low) as node:
        spec = {"workspace": str(workspace := node.workspace())}
        assert node.sh("touch made", spec, agent="low").stderr == b""
    assert (workspace / "made").stat().st_uid == workspace.stat().st_uid


def test_a_host_directory_keeps_its_owner_and_gets_no_setuid_file(either):
    workspace, shown = either.workspace(), either.workspace()
    (shown / "given").write_text("read")
    spec = {"workspace": str(workspace), "mounts": [{"path": str(shown), "at": "/opt/shown"}]}
    script = "cp /opt/shown/given made; chmod 750 made; chmod u+s made; touch /opt/shown/x; true"
    either.out(script, spec)
    made = (workspace / "made").stat()
    assert (made.st_uid, made.st_mode & 0o7777) == (workspace.stat().st_uid, 0o750)
    assert os.listdir(shown) == ["given"]


def test_files_are_copied_in_and_out(either):
    sandbox, data = either.client.launch(), os.urandom(300_000)
    sandbox.write_file("/workspace/in", data)
    assert sandbox.exec(["cp", "in", "/tmp/out"]).exit_code == 0
    assert sandbox.read_file("/tmp/out") == data


def test_a_terminal(either):
    screen = Screen(either, "run", "-it", "--", "bash", "--norc")
    screen.expect(r"\$ ")
    assert screen.ask("test -t 0 && stty size") == "30 100"
    screen.type("sh -c 'echo as$((1))leep; exec sleep 999'\r")
    screen.expect("as1leep")
    screen.type("\x03")
    screen.expect(r"\$ ")
    assert screen.ask("echo $?") == "130"
    screen.type("exit 4\r")
    assert screen.process.wait() == 4


def test_a_session_keeps_its_files_and_can_change_backend(either, agent):
    session = either.client.session(agent, "s")
    session.turn("open('work', 'w').write('a'); (pathlib.Path.home() / 'own').touch()", "one", SPEC)
    tell = "say(open('work').read() + "
    tell += "str([each.name for each in pathlib.Path.home().glob('[!.]*')]))"
    other = "standard" if either.backend == "gvisor" else "untrusted"
    assert said(session.turn(tell, "one", SPEC | {"tier": other})) == ["a['own']"]


def test_a_pause_and_a_port_forward(any_stack):
    def ask_and_stay():
        yield b"hi"
        answered.wait(PATIENCE)

    serve = "import socket; s = socket.create_server(('127.0.0.1', 3000)); print(flush=True)\n"
    serve += "peer = s.accept()[0]; peer.sendall(peer.recv(9).upper()); s.accept()"
    sandbox = any_stack.client.launch(["python3", "-S", "-c", serve])
    answered = threading.Event()
    first_output(sandbox)
    assert (sandbox.pause().state, sandbox.unpause().state) == ("paused", "running")
    with contextlib.closing(sandbox.connect(3000, ask_and_stay())) as replies:
        assert next(replies) == b"HI"
        answered.set()
    if any_stack.backend == "gvisor":
        roots = [Path(f"/proc/{each.pid}/root") for each in any_stack.sandbox_processes()]
        left = {each.name for root in roots for each in root.glob(f".{STAGED_BUNDLE}/*")}
        assert left == {"config.json", "state"}


@pytest.mark.parametrize("backend", ["bubblewrap", "gvisor"])
@pytest.mark.parametrize("end", ["stop", "halt", "crash"])
def test_nothing_is_left(root, backend, end):
    with Node(root, BACKENDS[backend]) as node:
        sandbox = node.client.launch(["sh", "-c", "setsid sleep 999 & echo; sleep 999"])
        first_output(sandbox)
        processes = node.sandbox_processes()
        assert processes
        assert node.cgroups(sandbox.id)
        ends = {"stop": sandbox.stop, "halt": lambda: node.client.halt("drill")}
        ends.get(end, node.crash)()
        assert psutil.wait_procs(processes, 30)[1] == []
        assert node.cgroups(sandbox.id) == []


def test_without_runsc_the_tier_is_refused_and_nothing_weaker_runs(root):
    programs = root.directory()
    for name in os.listdir("/usr/bin"):
        if name != "runsc":
            (programs / name).symlink_to(f"/usr/bin/{name}")
    with Node(root, {}, env={"PATH": str(programs)}) as node:
        assert node.sh("true", {"tier": "standard"}).exit_code == 0
        with pytest.raises(errors.HostError, match="runsc"):
            node.sh("true", {"tier": "untrusted"})
        assert len(node.rows("launch")) == 1
        described = node.client.describe()
        assert ("untrusted" in described.tiers, [*described.unavailable_tiers]) == (
            False,
            ["untrusted"],
        )
    report = json.loads(root.cli("doctor", "--json", env={"PATH": str(programs)}).stdout)
    assert "runsc" in str(report)


def test_an_ordinary_user_is_refused_gvisor(user_node):
    with pytest.raises(errors.HostError, match="run the node as root"):
        user_node.sh("true", {"tier": "untrusted"})


def test_the_config_says_what_each_tier_gets(root):
    tiers = {"standard": {"backend": "gvisor", "limits": {"memory": "300Mi"}}}
    with Node(root, {"tiers": tiers, "min_tier": "standard"}) as node:
        result = node.sh("dmesg")
        assert (result.isolation.backend, b"gVisor" in result.stdout) == ("gvisor", True)
        assert node.client.plan().limits.memory_bytes == 300 << 20
        assert node.client.describe().tiers == {"standard": "gvisor", "untrusted": "gvisor"}
        with pytest.raises(errors.RefusedError, match="min_tier"):
            node.sh("true", {"tier": "trusted"})


def test_a_required_network_stack_is_had_or_the_launch_is_refused(root):
    with Node(root, BACKENDS["gvisor"]) as node:
        best = node.sh("true").isolation.network_stack
        assert node.sh("true", {"socket_only": True}).isolation.network_stack == "own"
        node.reconfigure(gvisor={"network": "own"})
        if best == "own":
            assert node.sh("true").isolation.network_stack == "own"
        else:
            with pytest.raises(errors.HostError, match="cannot have its own network stack"):
                node.sh("true")


def test_a_command_runs_in_the_directory_that_was_asked_for_or_not_at_all(either):
    with either.client.launch() as sandbox:
        assert sandbox.exec(["pwd"], cwd="/tmp").stdout == b"/tmp\n"
        result = sandbox.exec(["pwd"], cwd="/absent")
    assert (result.exit_code, result.stdout, "/absent" in result.message) == (126, b"", True)


def test_a_launch_on_gvisor_leaves_the_next_one_ready(root, origin):
    spec, config = origin.spec(tier="untrusted"), {"pool": {"size": 1}}
    with Node(root, CONFIG | config) as node:
        assert node.out("touch left", spec) == ""
        eventually(lambda: node.client.describe().capacity.ready_sandboxes == 2)
        said = node.out(f"ls; dmesg | head -1; curl -sf {origin.url()}", spec)
        assert node.metrics()["nodeagent_warm_launches_total",] == 1
    assert ("left" in said, "gVisor" in said, len(origin.requests)) == (False, True, 1)
