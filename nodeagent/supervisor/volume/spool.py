"""The file that keeps one sandbox's output, as segments in slots of a fixed size.

Each slot says which segment it holds, so the slots may be in any order, and a file that a crash has
cut off can be read as it is.
"""

import contextlib
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from nodeagent.supervisor.volume import writes

SLOT_BYTES = 64 * 1024
_HEADER = struct.Struct("<QII")
"""The offset in the output at which the segment starts, its length, and its CRC-32."""
SEGMENT_BYTES = SLOT_BYTES - _HEADER.size


class Spool:
    """A spool holds no descriptor between calls, since a node may keep thousands of them."""

    is_lasting = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, slot: int, start: int, segment: bytes) -> None:
        with self._opened(os.O_WRONLY | os.O_CREAT) as fd:
            data = _HEADER.pack(start, len(segment), zlib.crc32(segment)) + segment
            written = 0
            while written < len(data):
                written += os.pwrite(fd, data[written:], slot * SLOT_BYTES + written)

    def get(self, slot: int, start: int) -> bytes:
        """Returns nothing if the slot no longer holds that segment whole."""
        with contextlib.suppress(FileNotFoundError, struct.error), self._opened(os.O_RDONLY) as fd:
            data = os.pread(fd, SLOT_BYTES, slot * SLOT_BYTES)
            found, length, checksum = _HEADER.unpack_from(data)
            segment = data[_HEADER.size : _HEADER.size + length]
            if (found, checksum) == (start, zlib.crc32(segment)):
                return segment
        return b""

    def index(self) -> list[tuple[int, int]]:
        """Returns the start and the slot of each segment, oldest first."""
        found = []
        with contextlib.suppress(FileNotFoundError), self._opened(os.O_RDONLY) as fd:
            for slot, place in enumerate(range(0, os.fstat(fd).st_size - _HEADER.size, SLOT_BYTES)):
                start, length, _ = _HEADER.unpack(os.pread(fd, _HEADER.size, place))
                found += [(start, slot)] * bool(length)
        return sorted(found)

    def size(self) -> int:
        with contextlib.suppress(FileNotFoundError), self._opened(os.O_RDONLY) as fd:
            return os.fstat(fd).st_size
        return 0

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def _opened(self, flags: int) -> contextlib.AbstractContextManager[int]:
        if flags & os.O_CREAT:
            writes.make_directories(self._path.parent)
        return writes.opened(self._path, flags)


class UnnamedSpool(Spool):
    """This spool goes with its process. A private node uses it, since that leaves no results."""

    is_lasting = False

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._file: IO[bytes] | None = None

    def remove(self) -> None:
        if self._file:  # A reader in another thread may still be using the descriptor.
            self._file.truncate(0)
            self._file = None

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        if not self._file and flags & os.O_CREAT:
            self._file = tempfile.TemporaryFile(dir=self._path)  # noqa: SIM115
        if not (file := self._file):
            raise FileNotFoundError
        yield file.fileno()
