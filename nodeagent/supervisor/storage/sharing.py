"""Finds out whether file locks hold between the sandboxes that share a workspace.

A sandbox with a kernel of its own keeps its locks to itself. So each sandbox has its supervisor
lock a byte of one file on the volume, which every node that shares the volume can see.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import AsyncIterator
from pathlib import Path

from nodeagent.model.plan import MountKind, Plan
from nodeagent.supervisor.storage.storage import Storage

WARNING = (
    "another sandbox has this workspace too, and file locks do not hold between gVisor and "
    "anything outside it; two writers of one SQLite database or git repository can lose data"
)

_FLOCK = struct.Struct("hhqqi4x")


@contextlib.asynccontextmanager
async def announced(storage: Storage, plan: Plan) -> AsyncIterator[tuple[str, ...]]:
    """Lets others know of the sandbox while the block runs, and gives its warnings."""
    mount = next((each for each in plan.mounts if each.at == plan.workspace), None)
    if not mount or plan.review or mount.kind is MountKind.TEMPORARY:
        yield ()
        return
    # Nodes may mount the volume at different paths.
    name = plan.agent if mount.kind is MountKind.VOLUME else mount.source
    path, has_own_kernel = storage.layout.root / "workspace-users", plan.isolation.own_kernel
    fd, is_unsafe = await storage.run_quick(_announce, path, name, has_own_kernel)
    try:
        yield (WARNING,) * is_unsafe
    finally:
        if storage.is_local:
            os.close(fd)
        else:  # A server that stalls must not hold up the sandbox's end.
            storage.in_background(storage.run(os.close, fd))


def _announce(path: Path, name: str, has_own_kernel: bool) -> tuple[int, bool]:
    """A workspace has two bytes: one for each kind of kernel."""
    first = 2 * int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6])
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, first + has_own_kernel, 1)
        rivals = (first, 2) if has_own_kernel else (first + 1, 1)
        return fd, _lock(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *rivals) != fcntl.F_UNLCK
    except OSError:  # The volume has no locks, so there is no telling.
        return fd, has_own_kernel


def _lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    asked = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(fd, command, asked))[0])
