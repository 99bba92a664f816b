"""Who a sandbox's processes are, from inside and from the host."""

import fcntl
import os
import re
from pathlib import Path

import pytest

from nodeagent.model.errors import SandboxStateError
from tests.rigs.nodes import Node, status_of

NAMESPACES = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"]
CAPABILITY_SETS = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"]


def test_each_sandbox_has_namespaces_of_its_own(any_node):
    script = ["readlink", *(f"/proc/self/ns/{name}" for name in NAMESPACES)]
    with any_node.client.launch() as one, any_node.client.launch() as other:
        first, second = (set(each.exec(script).stdout.decode().split()) for each in (one, other))
        assert set(one.exec(script).stdout.decode().split()) == first
    outside = {
        os.readlink(f"/proc/{process.pid}/ns/{name}")
        for name in NAMESPACES
        for process in (any_node.supervisor, any_node.launcher)
    }
    assert len(first) == len(second) == len(NAMESPACES)
    assert not first & second
    assert not (first | second) & outside


@pytest.mark.parametrize("profile", ["default", "nested"])
def test_no_process_has_a_privilege(any_node, profile):
    with any_node.client.launch(["sleep", "100"], {"profile": profile}) as sandbox:
        views = [
            sandbox.exec(["cat", f"/proc/{who}/status"]).stdout.decode() for who in ("self", 1)
        ]
        views.append(Path(f"/proc/{any_node.process_named('sleep').pid}/status").read_text())
    for status in map(status_of, views):
        assert {int(status[name], 16) for name in CAPABILITY_SETS} == {0}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert int(status_of(Path("/proc/self/status").read_text())["CapEff"], 16)


def test_each_sandbox_has_an_unprivileged_host_uid_and_no_groups(root):
    with Node(root, {}, before=["setpriv", "--groups", "4,27"]) as node:
        assert status_of(Path(f"/proc/{node.process.pid}/status").read_text())["Groups"].split()
        uids = {node.client.launch(["sleep", "100"]).info().isolation.host_uid for _ in range(3)}
        for process in node.sandbox_processes():
            status = status_of(Path(f"/proc/{process.pid}/status").read_text())
            assert len({*process.uids(), *process.gids()}) == 1
            assert process.uids().real in uids
            assert status["Groups"].split() == []
    assert len(uids) == 3
    assert min(uids) > 1_900_000_000


def test_supervisors_on_one_host_never_share_a_uid(root):
    config = {"uids": {"first": 1_800_000_000, "count": 3}}
    with Node(root, config) as one, Node(root, config) as other:
        first, second = one.client.launch(), other.client.launch()
        uids = {each.info().isolation.host_uid for each in (first, second)}
        assert uids == {1_800_000_001, 1_800_000_002}
        assert "every host uid is in use" in other.cli("run", "true").stderr
        first.stop()
        assert other.sh("true").exit_code == 0


def test_a_sandbox_reports_the_isolation_it_has(any_node):
    isolation = any_node.sh("true").isolation
    assert (isolation.backend, isolation.tier) == ("bubblewrap", "standard")
    assert isolation.rootless == (any_node.account.uid != 0)
    assert (isolation.host_uid == any_node.account.uid) == isolation.rootless
    assert any_node.sh("true", {"profile": "nested"}).isolation.tier == "trusted"


def test_inside_the_user_is_agent(any_node):
    assert any_node.out("id; pwd; echo ~; umask").splitlines() == [
        "uid=1000(agent) gid=1000(agent) groups=1000(agent)",
        "/workspace",
        "/home/agent",
        "0022",
    ]


def test_nothing_of_the_supervisors_environment_gets_in(any_node):
    assert any_node.supervisor.environ()["SUPERVISORS_SECRET"]
    assert any_node.launcher.environ() == {}
    script = "cat /proc/[0-9]*/cmdline /proc/self/environ"
    seen = any_node.out(script, {"env": {"GIVEN": "on purpose"}})
    with any_node.client.launch() as sandbox:  # Only root can read init's.
        assert {*any_node.inits(sandbox.id)[0].environ()} <= {"PWD"}
    assert "GIVEN=on purpose" in seen
    assert "must-not-leak" not in seen
    assert str(any_node.account.home) not in seen


def test_no_descriptor_gets_in_but_the_three_streams(any_node):
    with any_node.client.launch(["sleep", "100"]) as sandbox:
        sandbox.exec(["true"])
        assert sorted(os.listdir(f"/proc/{any_node.process_named('sleep').pid}/fd")) == [*"012"]
        (init,) = any_node.inits(sandbox.id)
        held = sorted(Path(f"/proc/{init.pid}/fd").iterdir())
        kinds = [re.sub(r":\[\d+]", "", os.readlink(each)) for each in held]
    assert kinds == [
        "socket",
        "pipe",
        "/dev/null",
        "/proc/1/oom_score_adj",
        "anon_inode:[signalfd]",
        "anon_inode:[eventpoll]",
    ]


def test_no_signal_is_left_ignored_or_blocked(any_node):
    status = status_of(any_node.client.run(["cat", "/proc/self/status"]).stdout.decode())
    assert int(status["SigIgn"], 16) & 0x7FFFFFFF == int(status["SigBlk"], 16) == 0


def test_a_sandbox_sees_only_its_own_processes(any_node):
    with any_node.client.launch(["sleep", "100"]) as neighbour:
        assert b"sleep" in neighbour.exec(["ps", "-eo", "comm="]).stdout
        assert any_node.client.run(["ps", "-eo", "comm="]).stdout.split() == [b"init", b"ps"]


def test_the_proxy_is_unprivileged_and_cannot_see_the_volume(any_node):
    proxy, state = any_node.proxy, any_node.directory / "state"
    status = status_of(Path(f"/proc/{proxy.pid}/status").read_text())
    assert 0 not in proxy.uids()
    assert (int(status["CapEff"], 16), int(status["CapPrm"], 16)) == (0, 0)
    assert status["NoNewPrivs"] == "1"
    (state / "stored").touch()
    assert "stored" in os.listdir(f"/proc/{any_node.process.pid}/root{state}")
    assert os.listdir(f"/proc/{proxy.pid}/root{state}") == []


def test_a_command_cannot_reach_a_program_of_the_nodes(any_node):
    """At the moment of an exec, /proc/self/exe leads to the program that started the command."""
    result = any_node.client.run(["/proc/self/exe"])
    assert (result.exit_code, b"only nodeagent starts this" in result.stderr) == (1, True)
    with any_node.client.launch(["sleep", "999"]) as sandbox:
        (init,) = any_node.inits(sandbox.id)
        with open(f"/proc/{init.pid}/exe", "rb") as program:  # Not even root can change it.
            assert fcntl.fcntl(program, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE
        with pytest.raises(SandboxStateError, match="Permission denied"):
            sandbox.read_file("/proc/self/exe")
        assert sandbox.read_file("/bin/true").startswith(b"\x7fELF")
