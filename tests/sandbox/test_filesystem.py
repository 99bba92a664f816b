import os
import subprocess

import pytest

from nodeagent.ipc.launcher import Source
from nodeagent.launcher.idmap import swapping_map
from nodeagent.launcher.mounts import detach
from nodeagent.launcher.steps import StepError
from nodeagent.model.errors import HostError, InvalidInputError, RefusedError
from tests.rigs.nodes import Node

WRITABLE = ["/workspace", "/home/agent", "/tmp", "/var/tmp", "/dev/shm"]
WRITABLE += ["/run", "/run/lock", "/run/postgresql"]


def test_only_its_own_directories_are_writable(any_node):
    everywhere = "find / -regex '/proc\\|/usr\\|/dev/pts' -prune -o -type d -writable -print"
    assert sorted(any_node.out(everywhere).split()) == sorted(WRITABLE)
    refused = any_node.sh("touch /usr/x /etc/passwd /x /dev/x /run/nodeagent/x")
    assert refused.stderr.count(b"Read-only file system") == 5


def test_nothing_else_of_the_host_is_there(any_node):
    assert set(any_node.out("ls /").split()) <= {
        *("bin", "dev", "etc", "home", "lib", "lib64", "proc", "run", "sbin", "tmp", "usr"),
        *("sys", "var", "workspace"),
    }
    hidden = ["/etc/shadow", "/root", "/sys/class", "/var/lib/dpkg"]
    hidden += [any_node.socket, any_node.config]
    assert all(map(os.path.exists, hidden))
    assert any_node.sh(f"ls -d {' '.join(map(str, hidden))}").stdout == b""
    assert any_node.out("cut -d: -f1 /etc/passwd").split() == ["root", "agent", "nobody"]
    assert any_node.out("find /dev -type b") == ""


def test_no_mount_honours_setuid_and_only_those_of_dev_have_devices(any_node):
    spec = {"workspace": any_node.workspace()}
    spec["mounts"] = [{"path": any_node.workspace(), "at": "/a"}]
    table = [line.split() for line in any_node.out("cat /proc/self/mountinfo", spec).splitlines()]
    flags = {fields[4]: fields[5].split(",") for fields in table}
    assert {"/", "/usr", "/a", "/workspace", "/sys", "/dev/shm"} <= flags.keys()
    assert [at for at, own in flags.items() if "nosuid" not in own] == []
    with_devices = {at.removeprefix("/dev/") for at, own in flags.items() if "nodev" not in own}
    assert with_devices == {"null", "zero", "full", "random", "urandom", "tty", "pts"}
    assert any_node.out("head -c 3 /dev/zero | wc -c", spec) == "3"


def test_a_mount_may_lie_beneath_a_link_of_the_system(root):
    script = "readlink /lib; test -w /lib/locale && echo writable"
    shown = root.cli("run", "--rw", "/lib/locale", "sh", "-c", script)
    assert shown.stdout.split() == ["/usr/lib", "writable"]


def test_temporary_directories_are_each_sandboxs_own(any_node):
    marks = [f"{directory}/mark" for directory in WRITABLE]
    with any_node.client.launch() as first:
        assert first.exec(["touch", *marks]).exit_code == 0
        assert len(first.exec(["ls", *marks]).stdout.split()) == len(marks)
        assert any_node.client.run(["ls", *marks]).stdout == b""


def test_a_workspace_works_in_a_closed_directory_and_keeps_its_owner(anyone):
    workspace = anyone.directory(f"{anyone.directory().name}/a repo")
    existing = anyone.file(workspace / "private", "before")
    existing.chmod(0o600)
    script = "cat private; echo ' after' >>private; mkdir new; git init -q new; git -C new status"
    result = anyone.cli("run", "--workspace", workspace, "--", "sh", "-ec", script)
    assert (result.returncode, result.stdout[:6]) == (0, "before"), result.stderr
    assert existing.read_text() == "before after\n"
    for path in (workspace, *workspace.rglob("*")):
        assert (path.stat().st_uid, path.stat().st_gid) == (anyone.uid, anyone.uid)
    assert workspace.stat().st_mode & 0o777 == 0o700


def test_a_read_only_mount_shows_a_file_or_a_directory_and_no_more(anyone):
    parent = anyone.directory()
    shown = anyone.directory(f"{parent.name}/shown")
    anyone.file(shown / "a", "a").chmod(0o600)
    single, hidden = anyone.file(parent / "single", "b"), anyone.file(parent / "hidden", "c")
    (shown / "link").symlink_to(hidden)
    script = f"cat {shown}/a {single} {hidden} {shown}/link; touch {shown}/a {shown}/new {single}"
    result = anyone.cli("run", "--ro", shown, "--ro", single, "--", "sh", "-c", script)
    assert result.stdout == "ab"
    assert result.stderr.count("No such file") == 2
    assert result.stderr.count("Read-only file system") == 3


def test_root_can_use_another_users_directory(node):
    workspace = node.workspace()
    (workspace / "roots").write_text("x")
    (workspace / "other-group").touch()
    os.chown(workspace / "other-group", 1234, 99)
    os.chown(workspace, 1234, 5678)
    result = node.sh("touch new other-group && echo y >roots", {"workspace": workspace})
    assert b"roots: Permission denied" in result.stderr
    assert ((workspace / "new").stat().st_uid, (workspace / "new").stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize(
    ("ids", "lines"),
    [
        ((0, 9, 9), ["0 9 1", "1 1 8", "9 0 1"]),
        ((9, 8, 8), ["0 0 8", "8 9 1", "9 8 1"]),
        ((9, 9, 9), ["0 0 9", "9 9 1"]),
        ((0, 1, 4), ["0 1 1", "1 0 1", "2 2 3"]),
    ],
)
def test_the_id_map_has_no_gap_or_overlap(ids, lines):
    assert swapping_map(*ids).split("\n") == lines


def test_a_filesystem_without_idmapped_mounts_is_read_but_not_written(node):
    directory = node.workspace()
    subprocess.run(["mount", "-t", "ramfs", "-o", "mode=755", "none", directory], check=True)
    try:
        (directory / "public").write_text("text")
        assert node.out("cat /a/public", {"mounts": [{"path": directory, "at": "/a"}]}) == "text"
        with pytest.raises(HostError, match="needs a filesystem with idmapped mounts"):
            node.sh("true", {"workspace": directory})
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def test_a_served_node_mounts_only_beneath_its_roots(root):
    readable, writable, elsewhere = (root.directory() for _ in range(3))
    (writable / "planted").symlink_to(elsewhere)
    roots = [{"path": str(readable)}, {"path": str(writable), "writable": True}]
    with Node(root, {"mounts": roots}) as node:
        assert (
            node.sh("true", {"workspace": writable, "mounts": [{"path": readable}]}).exit_code == 0
        )
        for spec in (
            {"workspace": readable},
            {"workspace": writable / "planted"},
            {"mounts": [{"path": elsewhere}]},
            {"mounts": [{"path": f"{readable}/../{elsewhere.name}"}]},
            {"mounts": [{"path": f"{readable}-sibling"}]},
        ):
            with pytest.raises(RefusedError, match="is not under a root"):
                node.sh("true", spec)


def test_a_link_planted_after_the_check_is_not_followed(root):
    directory = root.directory()
    (directory / "real").mkdir()
    (directory / "link").symlink_to(".")
    os.close(detach(Source(f"{directory}/real", writable=False), None))
    with pytest.raises(StepError):
        detach(Source(f"{directory}/link/real", writable=False), None)


def test_a_link_among_the_systems_paths_shows_nothing_that_the_sandbox_could_not_reach(root):
    cache, private = root.directory(), root.directory()
    fonts, target = cache / "fontconfig", private / "target"
    for directory in (fonts, target):
        (directory / "mark").mkdir(parents=True)
    cache.chmod(0o755)
    private.chmod(0o750)  # The node is in its group, and a sandbox is not.
    before = ["setpriv", f"--groups={private.stat().st_gid}", "unshare", "--mount"]
    before += ["sh", "-c", f'mount --bind {cache} /var/cache; exec "$@"', "-"]
    with Node(root, {}, before=before) as node:
        assert node.out("ls /var/cache/fontconfig") == "mark"
        private.rename(cache / "private")
        fonts.rename(cache / "old")
        fonts.symlink_to("private/target")
        with pytest.raises(HostError, match="'/var/cache/fontconfig': it has become a link"):
            node.sh("ls /var/cache/fontconfig")
    command = ("run", "ls", "/var/cache/fontconfig")
    refused = root.cli(*command, before=before)
    assert "'/var/cache/private/target': Permission denied" in refused.stderr
    (cache / "private").chmod(0o711)
    assert root.cli(*command, before=before).stdout == "mark\n"


def test_no_mount_exposes_the_volume_or_a_socket(root):
    with Node(root, {"mounts": [{"path": "/"}]}) as node:
        state, view = node.directory / "state", root.directory()
        (state / "part").mkdir()
        assert node.sh("true", {"mounts": [{"path": view}]}).exit_code == 0
        subprocess.run(["mount", "--bind", state, view], check=True)
        try:
            for path in ("/", root.home, state, state / "part", "/run", view):
                with pytest.raises(RefusedError, match="would expose"):
                    node.sh("true", {"mounts": [{"path": path, "at": "/mnt"}]})
        finally:
            subprocess.run(["umount", "--lazy", view], check=True)
        with pytest.raises(RefusedError, match="is the kernel's"):
            node.sh("true", {"mounts": [{"path": "/sys/fs/cgroup", "at": "/mnt"}]})
        with pytest.raises(InvalidInputError, match="neither a file nor a directory"):
            node.sh("true", {"mounts": [{"path": node.socket, "at": "/mnt"}]})


@pytest.mark.parametrize(
    "at", ["/", "/etc", "/proc/sys", "/run", "/home", "/workspace", "/usr", "/usr/bin/x"]
)
def test_a_mount_cannot_replace_what_is_the_sandboxs_own(node, at):
    spec = {"workspace": node.workspace(), "mounts": [{"path": node.workspace(), "at": at}]}
    with pytest.raises(InvalidInputError, match="mount it elsewhere"):
        node.sh("true", spec)


def test_a_mount_that_another_already_shows_is_harmless(node):
    inner = node.workspace()
    assert node.out(f"ls -d {inner}", {"mounts": [{"path": inner}, {"path": node.shared}]})
    system = ("--ro", "/etc/os-release", "--ro", "/etc/alternatives/awk", "--ro", "/usr/bin")
    assert node.account.cli("run", *system, "true").returncode == 0
