"""Which of the supervisors on this kernel are alive, and what time it is on the volume."""

import contextlib
import fcntl
import functools
import os
import secrets
import struct
from pathlib import Path

_FLOCK = struct.Struct("hhqqi4x")
_SILENT_SECONDS = 900
_UNKNOWN = "unknown"
_SLOTS = 1024


class LivenessLock:
    """This lock shows other supervisors that this one, or something that it started, is alive.

    It is a lock on one byte of a file, which the launcher keeps until all that it ran is dead. A
    lock on NFS can lapse unannounced, so it proves nothing to a supervisor on another kernel.
    """

    def __init__(self, path: Path) -> None:
        self.volume = path.parent
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
        self._byte = secrets.randbits(48)
        try:
            self._lock(fcntl.F_OFD_SETLK, self._byte)
        except OSError:
            self.name = f"{_UNKNOWN}-{self._byte:012x}"
        else:
            self.name = f"{self._kernel}-{self._byte:012x}"

    @functools.cached_property
    def slot(self) -> str:
        """No other live supervisor has this name, but a later one on this kernel takes it over.

        So many short-lived supervisors need not leave a file each.
        """
        first = 2**48 + int(self._kernel[:10], 16) * _SLOTS  # Each kernel has bytes of its own.
        for number in range(_SLOTS):
            with contextlib.suppress(OSError):
                self._lock(fcntl.F_OFD_SETLK, first + number)
                return f"{self._kernel}-{number}"
        return self.name

    def may_be_alive_here(self, name: str) -> bool:
        """Says whether that supervisor started on this kernel, and is not known to be dead."""
        return name.partition("-")[0] == self._kernel and not self.is_surely_dead(name)

    def is_surely_dead(self, name: str) -> bool:
        kernel, _, byte = name.partition("-")
        with contextlib.suppress(OSError, ValueError):
            if kernel == self._kernel and name != self.name:
                return self._lock(fcntl.F_OFD_GETLK, int(byte, 16)) == fcntl.F_UNLCK
        return False

    def is_gone(self, name: str, touched_each_minute: Path) -> bool:
        """Says whether that supervisor is surely dead, or has long left that file untouched."""
        silent = self.now() - touched_each_minute.stat().st_mtime
        return name != self.name and (self.is_surely_dead(name) or silent > _SILENT_SECONDS)

    def is_alone(self) -> bool:
        """Says whether no other supervisor holds a lock, as far as the filesystem can tell."""
        with contextlib.suppress(OSError):
            return self._lock(fcntl.F_OFD_GETLK, 0, length=0) == fcntl.F_UNLCK
        return False

    def now(self) -> float:
        """Returns the time by the volume's own clock, with which no node's need agree."""
        os.utime(self.fd)
        return os.fstat(self.fd).st_mtime

    def _lock(self, command: int, byte: int, length: int = 1) -> int:
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self.fd, command, asked))[0])
