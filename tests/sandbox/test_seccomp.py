"""Each system call is made for real, inside a sandbox and, as a control, outside."""

import errno
import json
import os
import platform
import shutil
import stat
import subprocess
import sys

import pyseccomp
import pytest

from tests.rigs.needs import cannot_run

CALLER = """
import ctypes, json, sys
libc = ctypes.CDLL(None, use_errno=True)
def word(value):
    return value.encode() if isinstance(value, str) else ctypes.c_long(value)
def attempt(call):
    return ctypes.get_errno() if libc.syscall(*map(word, call + [0] * 6)) < 0 else 0
open("file", "w").close()
print(json.dumps({name: attempt(call) for name, call in json.loads(sys.argv[1]).items()}))
"""
HERE, CREATE, TMPFILE = -100, os.O_CREAT | os.O_WRONLY, os.O_TMPFILE | os.O_WRONLY
NUMBERS = {"fchmodat2": 452}


def numbered(calls):
    """Without those that this architecture lacks."""
    resolved = {
        name: [NUMBERS.get(call) or pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call), *rest]
        for name, (call, *rest) in calls.items()
    }
    return json.dumps({name: call for name, call in resolved.items() if call[0] >= 0})


def inside(node, calls, spec=None):
    return json.loads(node.python(CALLER, spec, numbered(calls)))


def outside(calls, directory):
    command = [sys.executable, "-c", CALLER, numbered(calls)]
    return json.loads(subprocess.check_output(command, cwd=directory, stdin=subprocess.PIPE))


def ways_to_set(mode):
    return {
        "chmod": ["chmod", "file", mode],
        "fchmodat": ["fchmodat", HERE, "file", mode],
        "creat": ["creat", "a", mode],
        "open": ["open", "b", CREATE, mode],
        "openat": ["openat", HERE, "c", CREATE, mode],
        "fchmod": ["fchmod", 3, mode],
        "tmpfile": ["openat", HERE, ".", TMPFILE, mode],
        "mknod": ["mknod", "d", stat.S_IFREG | mode],
        "mknodat": ["mknodat", HERE, "e", stat.S_IFREG | mode],
    }


@pytest.mark.parametrize("profile", ["default", "nested"])
@pytest.mark.parametrize("bit", [stat.S_ISUID, stat.S_ISGID])
def test_no_call_makes_a_setuid_file(any_node, profile, bit):
    workspace = any_node.workspace()
    spec = {"workspace": workspace, "profile": profile}
    assert set(inside(any_node, ways_to_set(bit | 0o755), spec).values()) == {errno.EPERM}
    newer = {"fchmodat2": ["fchmodat2", HERE, "file", bit | 0o755], "openat2": ["openat2"]}
    assert set(inside(any_node, newer, spec).values()) <= {errno.EPERM, errno.ENOSYS}
    assert set(inside(any_node, ways_to_set(0o755), spec).values()) == {0}
    assert not any(path.stat().st_mode & 0o6000 for path in workspace.iterdir())


def test_a_setuid_program_gives_nothing(node):
    workspace = node.workspace()
    workspace.chmod(0o755)
    program = shutil.copy("/usr/bin/id", workspace)
    os.chown(program, 7, 7)
    os.chmod(program, 0o6755)
    assert node.out("./id -u; ./id -g", {"workspace": workspace}).split() == ["1000", "1000"]
    if not os.statvfs(workspace).f_flag & os.ST_NOSUID:
        assert subprocess.check_output([program, "-u"]) == b"7\n"


REFUSED = {
    "keyctl": (["keyctl", -1], errno.EPERM),
    "bpf": (["bpf", -1], errno.EPERM),
    "io_uring": (["io_uring_enter", -1], errno.EPERM),
    "perf": (["perf_event_open", 0, 0, 0, 0, -1], errno.EPERM),
    "userfaultfd": (["userfaultfd", -1], errno.EPERM),
    "mount": (["mount"], errno.EPERM),
    "setns": (["setns", -1], errno.EPERM),
    "clone3": (["clone3"], errno.ENOSYS),
    "unlisted": (["name_to_handle_at", -1], errno.ENOSYS),
    "TIOCSTI": (["ioctl", 0, 0x5412], errno.EPERM),
    "TIOCSTI with high bits": (["ioctl", 0, 1 << 32 | 0x5412], errno.EPERM),
    "TIOCLINUX": (["ioctl", 0, 0x541C], errno.EPERM),
    "packet socket": (["socket", 17, 3], errno.EAFNOSUPPORT),
    "family with high bits": (["socket", 1 << 32 | 17, 3], errno.EAFNOSUPPORT),
    "netfilter": (["socket", 16, 3, 12], errno.EAFNOSUPPORT),
    "user namespace": (["unshare", 0x10000000], errno.EPERM),
}


def test_the_filter_refuses_what_the_kernel_would_consider(any_node, tmp_path):
    calls = {name: call for name, (call, _) in REFUSED.items()}
    expected = {name: error for name, (_, error) in REFUSED.items()}
    assert inside(any_node, calls) == expected
    control = outside(calls, tmp_path)
    assert [name for name in calls if control[name] == expected[name]] == []


def test_only_the_usual_socket_families_exist(node):
    answers = inside(node, {str(family): ["socket", family, 2] for family in range(64)})
    assert {int(name) for name, error in answers.items() if error != errno.EAFNOSUPPORT} == {
        1,
        2,
        10,
        16,
    }


def test_a_call_of_another_architecture_kills(node):
    if platform.machine() != "x86_64":
        pytest.skip("only x86-64 lets one program call in two architectures")
    x32_getpid = "import ctypes; ctypes.CDLL(None).syscall(0x40000000 | 39)"
    assert subprocess.run([sys.executable, "-c", x32_getpid], check=False).returncode == 0
    assert node.client.run(["python3", "-c", x32_getpid]).message == "killed by SIGSYS"


def test_bubblewrap_runs_inside_only_the_nested_profile(any_node):
    script = "bwrap --unshare-all --ro-bind / / --proc /proc --dev /dev --tmpfs /tmp echo inner"
    assert any_node.out(script, {"profile": "nested"}) == "inner"
    assert any_node.out(script, {"tier": "trusted"}) == "inner"
    refused = any_node.sh(script)
    assert (refused.exit_code, refused.stdout) == (1, b"")


def test_nested_has_openat2_only_where_it_cannot_write_to_the_host(node):
    call, spec = {"openat2": ["openat2"]}, {"profile": "nested"}
    assert inside(node, call, spec) == {"openat2": errno.EINVAL}
    spec["workspace"] = node.workspace()
    assert inside(node, call, spec) == inside(node, call) == {"openat2": errno.ENOSYS}
    assert "openat2 is refused" in node.sh("true", spec).warnings[0]


def test_a_nested_sandbox_cannot_make_a_mount_writable(any_node):
    shown = any_node.workspace()
    spec = {"profile": "nested", "mounts": [{"path": shown, "at": "/data"}]}
    attack = "mount -t tmpfs none /var/tmp && echo mounted; mount -o remount,bind,rw /data"
    result = any_node.sh(f"unshare -Urm sh -c '{attack}; touch /data/x'", spec)
    assert (result.stdout, result.exit_code) == (b"mounted\n", 1)
    assert not list(shown.iterdir())


def test_a_nested_sandbox_cannot_give_a_file_a_capability(node):
    program = """
import os, struct
open("file", "w").close()
try:
    os.setxattr("file", "security.capability", struct.pack("<5I", 0x2000001, 1 << 7, 0, 0, 0))
except OSError as error:
    print(error.strerror)
"""
    command, workspace = ["unshare", "-Ur", "python3", "-c", program], node.workspace()
    result = node.client.run(command, {"profile": "nested", "workspace": workspace})
    assert result.stdout == b"Operation not supported\n"
    assert os.listxattr(workspace / "file") == []
    if subprocess.check_output(command, cwd=workspace):
        cannot_run("this filesystem takes no capabilities, so there is no control")
    assert os.listxattr(workspace / "file") == ["security.capability"]
