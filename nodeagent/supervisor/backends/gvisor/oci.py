"""The OCI runtime configuration that tells runsc what to build."""

from typing import Any

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.plan import MountKind, Plan, PlannedMount
from nodeagent.model.profile import Condition, Guard
from nodeagent.supervisor.backends import root_user
from nodeagent.supervisor.backends.request import BuildRequest
from nodeagent.supervisor.backends.seccomp import guard_filter
from nodeagent.supervisor.cgroups.base import CPU_PERIOD

NOBODY = 65534
"""Init's own uid. It needs one, since gVisor lets a process of the same uid kill PID 1."""

_TO_CHANGE_UID = ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP", "CAP_CHOWN")
"""Init starts as gVisor's root with these, and gives them up before any command runs."""

_NO_CHOSEN_SIGNAL = (Guard(calls=("fcntl",), when=(Condition(1, is_any=("F_SETSIG",)),)),)
"""gVisor's root may have a pipe signal any process, init included. Init blocks the default."""

_CGROUPS, _SHARED_MEMORY = "/sys/fs/cgroup", "/dev/shm"
_KEEP_TMP = {"destination": "/tmp", "type": "unchanged", "source": "none"}
"""runsc covers an empty /tmp with a tmpfs of no size, unless one is listed. It skips this type."""


def configuration(request: BuildRequest, *, has_own_stack: bool) -> dict[str, Any]:
    # gVisor counts by uid, and a command's first process is counted under init's.
    limits = {"NPROC": max(request.plan.limits.pids - 1, 1), "NOFILE": 65536, "CORE": 0}
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]
    mounts = (_mount(each, request) for each in request.backend_mounts)
    if has_own_stack:
        namespaces.append({"type": "network", "path": "/proc/self/ns/net"})
    return {
        "ociVersion": "1.0.2",
        "hostname": inside.HOSTNAME,
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": _init_arguments(request.plan, workload_uid(request)),
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _TO_CHANGE_UID),
            "noNewPrivileges": True,
            "rlimits": [
                {"type": f"RLIMIT_{name}", "soft": most, "hard": most}
                for name, most in limits.items()
            ],
        },
        # The launcher has made it read-only if it is to be. runsc may not remount it.
        "root": {"path": messages.STAGED_ROOT},
        "mounts": [_KEEP_TMP, *filter(None, mounts)],
        "linux": {"namespaces": namespaces},
    }


def workload_uid(request: BuildRequest) -> int:
    """runsc uses files as its own root, with capabilities that an NFS server ignores.

    So there the workload shares that uid, and a user namespace within gVisor shows it another.
    """
    return 0 if request.has_remote_files else inside.UID


def _init_arguments(plan: Plan, uid: int) -> list[str]:
    """gVisor's cgroups enforce nothing. Init writes the caps there for runtimes to read."""
    caps = {
        "memory/memory.limit_in_bytes": plan.limits.memory_bytes,
        "cpu/cpu.cfs_quota_us": round(plan.limits.cpus * CPU_PERIOD),
    }
    faked = root_user.FAKED_CALLS if plan.isolation.root_inside else ()
    guards = () if uid else _NO_CHOSEN_SIGNAL
    for_root = guard_filter(guards, faked=faked).hex() if faked or guards else ""
    writes = (word for name, cap in caps.items() for word in (f"{_CGROUPS}/{name}", str(cap)))
    shown = 0 if plan.isolation.root_inside else inside.UID
    return ["init", str(NOBODY), str(uid), str(shown), for_root, *writes]


def is_part_of_root(mount: PlannedMount) -> bool:
    """Says whether the launcher mounts it beforehand, so that gVisor takes it for the root.

    gVisor caches what it learns of the root's files. In any other mount it asks the host again at
    each use of a path, which is slow, and needed only where others change files too.
    """
    return mount.kind in (MountKind.SYSTEM, MountKind.TEMPORARY) and mount.at != _SHARED_MEMORY


def _mount(mount: PlannedMount, request: BuildRequest) -> dict[str, Any] | None:
    if mount.at == "/sys":  # gVisor mounts the rest of it unasked.
        return {"destination": _CGROUPS, "type": "cgroup", "source": "cgroup"}
    if mount.at == _SHARED_MEMORY:  # In a file of the host's, a shared semaphore never wakes.
        options = ["nosuid", "nodev", "mode=1777", f"size={request.scratch_bytes}"]
        return {"destination": mount.at, "type": "tmpfs", "source": "tmpfs", "options": options}
    if mount.kind is MountKind.PROC:
        return {"destination": mount.at, "type": "proc", "source": "proc"}
    if mount.kind in (MountKind.LINK, MountKind.DEV, MountKind.IMAGE) or is_part_of_root(mount):
        return None
    return {
        "destination": request.destination(mount),
        "type": "bind",
        "source": request.staged(mount),
        "options": ["rbind", "nosuid", "nodev", "rw" if mount.writable else "ro"],
    }
