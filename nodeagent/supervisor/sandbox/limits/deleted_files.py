"""Finds the deleted files that a sandbox's processes keep alive, which `du` cannot see.

A process can hold one through a descriptor of any of its threads, a mapping, or as its program.
"""

import contextlib
import os
from collections.abc import Iterable

from nodeagent.linux import syscalls
from nodeagent.model.errors import LimitError

MAX_DESCRIPTORS = 250_000
MAX_MAPPINGS = 2_000_000
"""A scan that stopped early would let a file hide behind the rest, so past either it fails."""

_DELETED = b" (deleted)\n"


def size_held_by(pids: Iterable[int], device: int) -> int:
    """Returns the bytes that they hold on that device. It may take a second or two."""
    scan = _Scan(device)
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            scan.add_process(pid)
    return sum((scan.estimated | scan.measured).values())


class _Scan:
    """A scan has the size of each deleted file that it has met, by inode."""

    def __init__(self, device: int) -> None:
        self.measured: dict[int, int] = {}
        self.estimated: dict[int, int] = {}
        self._device = device
        self._device_in_maps = b"%02x:%02x" % (os.major(device), os.minor(device))
        self._descriptors = self._mappings = 0

    def add_process(self, pid: int) -> None:
        """Goes through its threads, since the first may have exited and then shows nothing."""
        has_read_maps, scanned = False, 0
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                has_read_maps = has_read_maps or self._add_mappings(thread)
                if not (scanned and syscalls.share_descriptors(scanned, thread)):
                    self._add_descriptors(thread)
                    scanned = thread

    def _add_descriptors(self, thread: int) -> None:
        names = os.listdir(f"/proc/{thread}/fd")
        self._descriptors += len(names)
        if self._descriptors > MAX_DESCRIPTORS:
            raise LimitError(f"its processes hold more than {MAX_DESCRIPTORS} descriptors")
        for name in ("exe", *(f"fd/{each}" for each in names)):
            with contextlib.suppress(OSError):
                self._add_file(f"/proc/{thread}/{name}")

    def _add_mappings(self, thread: int) -> bool:
        """Returns whether it has any."""
        before, seen = self._mappings, set()
        with open(f"/proc/{thread}/maps", "rb") as maps:
            for line in maps:
                self._mappings += 1
                if self._mappings > MAX_MAPPINGS:
                    raise LimitError(f"its processes have more than {MAX_MAPPINGS} mappings")
                if not line.endswith(_DELETED):
                    continue
                span, _, offset, device, inode, _ = line.split(maxsplit=5)
                if (device, inode) in seen:
                    continue
                start, end = (int(address, 16) for address in span.split(b"-"))
                try:
                    self._add_file(f"/proc/{thread}/map_files/{start:x}-{end:x}")
                    seen.add((device, inode))
                except PermissionError:  # Only root may follow those. The mapping shows an extent.
                    if device == self._device_in_maps:
                        known = self.estimated.get(int(inode), 0)
                        self.estimated[int(inode)] = max(known, int(offset, 16) + end - start)
                except OSError:
                    pass
        return self._mappings > before

    def _add_file(self, link: str) -> None:
        if (file := os.stat(link)).st_dev == self._device:
            self.measured[file.st_ino] = 0 if file.st_nlink else file.st_blocks * 512
