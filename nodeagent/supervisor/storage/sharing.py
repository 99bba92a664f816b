"""Finds out whether file locks hold between the sandboxes that share a workspace.

A sandbox with a kernel of its own keeps its locks to itself. So each sandbox has its supervisor
lock a byte of one file on the volume, which every node that shares the volume can see.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import struct
import threading
from collections import Counter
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
    # A workspace has two bytes: one for each kind of kernel.
    first = 2 * int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:6])
    has_own_kernel = plan.isolation.own_kernel
    byte, rivals = first + has_own_kernel, range(first + (not has_own_kernel), first + 2)
    users = _users_in(storage.layout.root / "workspace-users")
    has_rival = await storage.run_quick(users.add, byte, rivals)
    try:
        yield (WARNING,) * (has_own_kernel if has_rival is None else has_rival)
    finally:
        if storage.is_local:
            users.remove(byte)
        else:  # A server that stalls must not hold up the sandbox's end.
            storage.in_background(storage.run(users.remove, byte))


class _Users:
    """This holds the locks of all of a node's sandboxes through one descriptor. It may block."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = -1
        self._counts = Counter[int]()
        self._changing = threading.Lock()

    def add(self, byte: int, rivals: range) -> bool | None:
        """Says whether a rival has any of those bytes, or None if the volume has no locks."""
        with self._changing:
            if not self._counts:
                self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            has_rival_here = any(each in self._counts for each in rivals)
            self._counts[byte] += 1
            try:
                _lock(self._fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)
                found = _lock(self._fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, rivals[0], len(rivals))
            except OSError:
                return has_rival_here or None
            return has_rival_here or found != fcntl.F_UNLCK

    def remove(self, byte: int) -> None:
        with self._changing, contextlib.suppress(OSError):
            self._counts[byte] -= 1
            if self._counts[byte]:
                return
            del self._counts[byte]
            if self._counts:
                _lock(self._fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte, 1)
            else:
                os.close(self._fd)


_users_in = functools.cache(_Users)


def _lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    asked = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(fd, command, asked))[0])
