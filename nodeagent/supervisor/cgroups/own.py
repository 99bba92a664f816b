"""Finds the supervisor's own cgroup, and asks systemd for one where it has none to itself."""

import os
import secrets
import shutil
import subprocess
import sys

from nodeagent.linux.mountinfo import MountEntry, is_within, read_mounts, rebase
from nodeagent.supervisor.cgroups import v1, v2
from nodeagent.supervisor.cgroups.base import Cgroup, read_file

_SCOPE_PREFIX = "nodeagent-scope-"


def locate(membership: str, mounts: list[MountEntry]) -> dict[str, str]:
    """The directory of each hierarchy in /proc/self/cgroup, by controller; v2's key is "".

    A privileged pod sees the node's whole tree, so the mount point is not the answer.
    """
    directories = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            for mount in mounts:
                is_v1 = mount.filesystem == "cgroup" and controller in mount.options
                is_v2 = mount.filesystem == "cgroup2" and not controller
                if (is_v1 or is_v2) and is_within(path, mount.root) and "/.." not in path:
                    directories[controller] = rebase(path, mount.root, mount.point)
    return directories


def own_cgroup() -> Cgroup:
    """Returns this process's cgroup, with the controllers for which it may make children."""
    found = locate(read_file("/proc/self/cgroup") or "", read_mounts())
    if paths := {name: found[name] for name in v1.CONTROLLERS if name in found}:
        return v1.CgroupV1({name: path for name, path in paths.items() if _is_ours(path, "tasks")})
    # An earlier node may have moved this process's parent to the leaf.
    path = found.get("", "").removesuffix(f"/{v2.LEAF}")
    if not path or not _is_ours(path, "cgroup.subtree_control"):
        return v2.CgroupV2({})
    available = (read_file(f"{path}/cgroup.controllers") or "").split()
    return v2.CgroupV2({name: path for name in v2.CONTROLLERS if name in available})


def _is_ours(directory: str, control_file: str) -> bool:
    return os.access(directory, os.W_OK) and os.path.exists(f"{directory}/{control_file}")


def restart_in_scope_if_needed() -> None:
    """Under systemd a shell's cgroup is not ours to divide, so start again in one that is.

    systemd-run executes the program in this same process. If it cannot, this returns.
    """
    own, program = own_cgroup(), shutil.which("systemd-run")
    if own.version == 1 or not program or not os.path.isdir("/run/systemd/system"):
        return
    if _SCOPE_PREFIX in (read_file("/proc/self/cgroup") or "") or _has_to_itself(own):
        return
    scope = [program, "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
    if os.geteuid() != 0:
        scope.append("--user")
    try:
        null = subprocess.DEVNULL
        subprocess.run([*scope, "true"], stdin=null, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return
    unit = f"--unit={_SCOPE_PREFIX}{secrets.token_hex(4)}"
    os.execv(program, [*scope, unit, "--", sys.executable, *sys.orig_argv[1:]])


def _has_to_itself(own: Cgroup) -> bool:
    """Says whether no other process is in it, as in a service or after another node."""
    members = [read_file(f"{directory}/cgroup.procs") for directory in own.directories]
    return members in ([""], [str(os.getpid())])
