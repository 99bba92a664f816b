"""Files of JSON lines that one process appends to while others read."""

import contextlib
import fcntl
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.supervisor.volume import writes

_CHUNK = 256 * 1024
_TAIL = 16 * 1024


def encode(rows: Sequence[object]) -> bytes:
    return msgspec.json.Encoder(enc_hook=str).encode_lines(rows)


class Appender:
    """An appender adds whole lines to a file that already exists.

    NFS takes a write into its cache, and may report only at the sync that it has dropped it. So the
    appender keeps its lines until they are synced, and puts them back before it adds any more.
    """

    def __init__(self, path: Path) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW)
        self._path = path
        self.size = os.fstat(self._fd).st_size
        self._unsynced = bytearray()
        self._is_in_doubt = False

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._fd), self._path.stat())
        except OSError:
            return False

    def append(self, lines: bytes) -> None:
        self.write(lines)
        self.sync()

    def sync(self) -> None:
        if self._is_in_doubt:
            self._write_again()
        self._is_in_doubt = True
        os.fdatasync(self._fd)
        self._is_in_doubt = False
        self._unsynced.clear()

    def write(self, lines: bytes) -> None:
        """If it fails, a line that it tore is taken off again."""
        if self._is_in_doubt:
            self.sync()
        try:
            writes.write_all(self._fd, lines)
        except OSError:
            self._is_in_doubt = True
            with contextlib.suppress(OSError):
                # No further, since a reader may already have the whole lines.
                written = lines[:-1][: max(os.fstat(self._fd).st_size - self.size, 0)]
                self._note(written[: written.rfind(b"\n") + 1])
                os.ftruncate(self._fd, self.size)
            raise
        self._note(lines)

    def _note(self, lines: bytes) -> None:
        self._unsynced += lines
        self.size += len(lines)

    def _write_again(self) -> None:
        """Writes the same bytes in the same place, so a reader that has had them is not misled."""
        fcntl.fcntl(self._fd, fcntl.F_SETFL, 0)
        try:
            os.lseek(self._fd, self.size - len(self._unsynced), os.SEEK_SET)
            writes.write_all(self._fd, bytes(self._unsynced))
            os.ftruncate(self._fd, self.size)
        finally:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.sync()
        with contextlib.suppress(OSError):
            os.close(self._fd)


class Cursor:
    """A cursor gives each whole line of a file once, and skips any that is torn or damaged."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def read(self, *, synced: bool = False) -> list[dict[str, Any]]:
        """Returns some of the next rows, or none at the end. `synced` puts them on disk first."""
        while lines := self.read_lines(synced=synced):
            if rows := [row for row in map(decode, lines) if row]:
                return rows
        return []

    def read_lines(self, *, synced: bool = False) -> list[bytes]:
        # Anew each time, since only that makes NFS look for what another node has added.
        with writes.opened(self.path, os.O_RDONLY) as fd:
            data = whole_lines(fd, self.offset, _CHUNK)
            if data and synced:
                os.fdatasync(fd)
        self.offset += len(data)
        return data.split(b"\n")[:-1]


def whole_lines(fd: int, offset: int, size: int) -> bytes:
    """Returns about `size` bytes that end a line, or more if the first line is longer than that."""
    data = b""
    while more := os.pread(fd, max(size, len(data)), offset + len(data)):
        if not data and (end := more.rfind(b"\n") + 1):
            return more[:end]
        if end := more.find(b"\n") + 1:
            return data + more[:end]
        data += more
    return b""


def start_of_last_line(fd: int) -> int | None:
    """Returns the offset of the last whole line, however long it is."""
    end, has_seen_its_end = os.fstat(fd).st_size, False
    while end:
        start = max(end - _TAIL, 0)
        data = os.pread(fd, end - start, start)
        if (found := data.rfind(b"\n")) >= 0 and not has_seen_its_end:
            has_seen_its_end, found = True, data.rfind(b"\n", 0, found)
        if found >= 0:
            return start + found + 1
        end = start
    return 0 if has_seen_its_end else None


def decode(line: bytes) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
