"""The tests of confinement once more, with root inside, and then the ways in which root differs.

The image has only links, and the node's /usr is mounted in it, so the same programs run.
"""

import copy
import os
import stat

import pytest

from tests.conftest import CONFIG
from tests.proxy import test_capture, test_egress
from tests.rigs.nodes import Node, status_of
from tests.rigs.roots import layer_of, stock
from tests.sandbox import test_caps, test_identity, test_seccomp
from tests.tiers import test_egress as on_each_backend
from tests.tiers import test_init

CAP_DAC_OVERRIDE = 1 << 1
LINKS = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")}
IMAGE = LINKS | {"etc/passwd": b"root:x:0:0::/root:\n", "var/tmp": 0o1777}
SHOWN = ("/usr", "/etc/alternatives")


class RootClient:
    """This client adds `user: root` and the image to every spec."""

    def __init__(self, client, spec):
        self._client, self._spec = client, spec

    def __getattr__(self, name):
        return getattr(self._client, name)

    def run(self, command, spec=None, **options):
        result = self._client.run(command, self._with_root(spec), **options)
        assert result.isolation.root_inside
        return result

    def launch(self, command=(), spec=None, **options):
        return self._client.launch(command, self._with_root(spec), **options)

    def _with_root(self, spec):
        mounts = [*(spec or {}).get("mounts", ()), *({"path": each} for each in SHOWN)]
        return self._spec | (spec or {}) | {"mounts": mounts}


def as_root(node):
    image = stock(node, "links", lambda: layer_of(IMAGE))
    view = copy.copy(node)
    view.client = RootClient(node.client, image | {"user": "root", "cwd": "/workspace"})
    yield view
    node.stop_sandboxes()


@pytest.fixture(scope="module")
def users_node(user):
    shared = user.directory()
    mounts = [*({"path": each} for each in SHOWN), {"path": str(shared), "writable": True}]
    with Node(user, CONFIG | {"allow_root": True, "mounts": mounts}) as node:
        node.shared = shared
        yield node


@pytest.fixture
def node(nodes_by_backend):
    yield from as_root(nodes_by_backend("bubblewrap"))


@pytest.fixture(params=["root", "user"])
def any_node(request, nodes_by_backend):
    is_root = request.param == "root"
    yield from as_root(
        nodes_by_backend("bubblewrap") if is_root else request.getfixturevalue("users_node")
    )


@pytest.fixture(params=["bubblewrap", "gvisor"])
def either(request, nodes_by_backend):
    yield from as_root(nodes_by_backend(request.param))


@pytest.fixture
def any_stack(either):
    return either


SAME = {
    test_identity: """
        each_sandbox_has_namespaces_of_its_own no_descriptor_gets_in_but_the_three_streams
        nothing_of_the_supervisors_environment_gets_in a_sandbox_sees_only_its_own_processes
    """,
    test_seccomp: """
        no_call_makes_a_setuid_file the_filter_refuses_what_the_kernel_would_consider
        only_the_usual_socket_families_exist a_call_of_another_architecture_kills
        a_nested_sandbox_cannot_make_a_mount_writable
        a_nested_sandbox_cannot_give_a_file_a_capability
    """,
    test_caps: """
        a_sandbox_over_its_memory_cap_dies_alone a_nested_sandbox_cannot_lift_its_cap
        a_fork_bomb_stops_at_the_cap_and_the_api_still_answers
    """,
    test_init: """
        the_workload_cannot_trace_read_or_kill_init nor_the_pipes_of_another_commands_terminal
        nor_can_it_on_a_rootless_node_or_with_namespaces_of_its_own
        a_workload_cannot_hold_the_lock_of_a_pipe_that_the_supervisor_uses
    """,
    test_egress: "there_is_no_way_out_but_the_proxy",
    test_capture: """
        the_kernel_refuses_all_but_tcp_and_dns a_nested_sandbox_cannot_take_the_rules_away
    """,
    on_each_backend: """
        each_listener_leads_to_an_allowed_host_and_to_no_other nothing_gets_round_the_proxy
        a_secret_is_put_in_and_requests_are_judged
    """,
}
for module, names in SAME.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


def test_a_command_cannot_reach_a_program_of_the_nodes(node):
    """On a rootless node, root inside can read init's program, and still not change it."""
    test_identity.test_a_command_cannot_reach_a_program_of_the_nodes(node)


def test_root_has_one_capability_and_on_the_host_is_nobody_special(either):
    with either.client.launch() as sandbox:
        for who in ("self", 1):
            status = status_of(sandbox.exec(["cat", f"/proc/{who}/status"]).stdout.decode())
            held = {int(status[f"Cap{each}"], 16) for each in ("Prm", "Eff", "Bnd")}
            assert held == {CAP_DAC_OVERRIDE}
        assert sandbox.exec(["id", "-u"]).stdout == b"0\n"
        for process in either.sandbox_processes(sandbox.id):
            assert min(*process.uids(), *process.gids()) > 1_900_000_000


def test_what_root_keeps_has_the_agents_uid_as_ever(either, agent):
    result = either.sh("touch mine && chown 7:7 mine && stat -c %u:%g mine", agent=agent)
    kept = (either.volume / "agents" / agent / "workspace/mine").stat()
    assert result.stdout == b"0:0\n"
    assert kept.st_uid == kept.st_gid == result.isolation.host_uid


def test_changing_user_succeeds_and_changes_nothing(either):
    program = "import os; os.setgroups([5]); os.setgid(5); os.setuid(5); print(*os.getresuid())"
    assert either.python(program) == "0 0 0"


def test_its_capability_does_not_reach_another_owners_file_or_the_kernels(either):
    workspace = either.workspace()
    for name in ("own", "theirs"):
        (workspace / name).write_text(f"{name}\n")
        (workspace / name).chmod(0)
    os.chown(workspace / "theirs", 7, 7)
    script = """
        cat own theirs
        for file in /usr/bin/env /sys/fs/cgroup/{,memory/}memory.{max,limit_in_bytes} \\
            /proc/sys/kernel/core_pattern /run/nodeagent/new /etc/passwd; do
            (: >>$file) 2>/dev/null && echo $file
        done
    """
    assert either.out(script, {"workspace": workspace}).split() == ["own", "/etc/passwd"]


def test_a_setuid_file_can_be_made_only_where_nothing_is_kept(either, agent):
    program = """
import os
open(path := os.sys.argv[1], "w").close()
try:
    os.chmod(path, 0o6755)
except PermissionError:  # In a workspace, gVisor does not pass the refusal on.
    pass
print(os.stat(path).st_mode & 0o6000)
"""

    def attempt(path, spec=None, **options):
        result = either.client.run(["python3", "-c", program, path], spec, **options)
        return int(result.stdout), len(result.warnings)

    assert attempt("/file") == (stat.S_ISUID | stat.S_ISGID, 0)
    assert attempt("file", {"workspace": either.workspace()}) == (0, 1)
    assert attempt("file", agent=agent) == (0, 1)
    assert attempt("/file", agent=agent) == (0, 1)


def test_nor_by_openat2_under_the_nested_profile(node, agent):
    program = """
import ctypes, os, struct
how = struct.pack("QQQ", os.O_CREAT | os.O_WRONLY, 0o4755, 0)
print(ctypes.CDLL(None).syscall(437, -100, b"file", how, ctypes.c_size_t(len(how))) >= 0)
"""
    command, spec = ["python3", "-c", program], {"profile": "nested"}
    assert node.client.run(command, spec).stdout == b"True\n"
    assert node.client.run(command, spec, agent=agent).stdout == b"False\n"


def test_a_fork_loop_stops_at_the_cap_on_gvisor_too(either):
    loop = "$n++ while ($p = fork) > 0; defined $p ? sleep 999 : print $n"
    assert 10 < int(either.client.run(["perl", "-e", loop], {"limits": {"pids": 20}}).stdout) < 20
