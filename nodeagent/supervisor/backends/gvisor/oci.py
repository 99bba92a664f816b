"""The OCI runtime configuration that tells runsc what to build."""

from typing import Any

from nodeagent.ipc import launcher as messages
from nodeagent.model import plan as inside
from nodeagent.model.plan import MountKind, PlannedMount
from nodeagent.supervisor.backends.request import BuildRequest

NOBODY = 65534
"""Init's own uid. It needs one, since gVisor lets a process of the same uid kill PID 1."""

_TO_CHANGE_UID = ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP")
"""Init starts as gVisor's root with these, and gives them up before any command runs."""


def configuration(request: BuildRequest, *, has_own_stack: bool) -> dict[str, Any]:
    # gVisor counts by uid, and a command's first process is counted under init's.
    limits = {"NPROC": max(request.plan.limits.pids - 1, 1), "NOFILE": 65536, "CORE": 0}
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]
    if has_own_stack:
        namespaces.append({"type": "network", "path": "/proc/self/ns/net"})
    return {
        "ociVersion": "1.0.2",
        "hostname": inside.HOSTNAME,
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["init", str(NOBODY), str(inside.UID)],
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
        "mounts": [*filter(None, (_mount(each, request) for each in request.plan.mounts))],
        "linux": {"namespaces": namespaces},
    }


def _mount(mount: PlannedMount, request: BuildRequest) -> dict[str, Any] | None:
    if mount.kind is MountKind.PROC:
        return {"destination": mount.at, "type": "proc", "source": "proc"}
    if mount.kind in (MountKind.LINK, MountKind.DEV, MountKind.IMAGE):
        return None
    return {
        "destination": mount.at,
        "type": "bind",
        "source": request.staged(mount),
        "options": ["rbind", "nosuid", "nodev", "rw" if mount.writable else "ro"],
    }
