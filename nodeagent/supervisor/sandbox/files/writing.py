"""Writes a caller's data to a sandbox's files, each of which appears whole or not at all."""

import contextlib
import errno
import io
import os
import secrets
import stat
import tarfile
from collections.abc import Callable
from typing import IO, Any

from nodeagent.ipc.init import MAX_FILE_DATA
from nodeagent.supervisor.sandbox.files.calls import FileCalls

_PARENT_MODE = 0o755
"""A missing parent gets this, as under the umask of a sandbox's commands."""
_NO_TMPFILE = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)


class Source(io.RawIOBase):
    """This shows the caller's data as a file. `next_chunk` blocks, and gives None at the end."""

    def __init__(self, next_chunk: Callable[[], bytes | None]) -> None:
        self._chunks = iter(next_chunk, None)
        self._unread = memoryview(b"")
        self.allowance: int | None = None
        """How much more may be read, if that is bounded."""

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            if (chunk := next(self._chunks, None)) is None:
                return 0
            self._unread = memoryview(chunk)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        if self.allowance is not None:
            self.allowance -= count
            if self.allowance < 0:
                raise tarfile.ReadError("a member's headers are too long")
        return count


class Writer:
    """A writer makes files and directories. Each file appears whole, or not at all."""

    def __init__(self, calls: FileCalls, *, allows_unnamed: bool) -> None:
        self.calls = calls
        self._allows_unnamed = allows_unnamed
        self._partial_name = f".upload.{secrets.token_hex(8)}".encode()
        """Random, since other sandboxes write to the same workspace at the same time."""
        self._partial = b""
        self._lacks_tmpfile = b""
        """The last directory that could hold no unnamed file."""

    def make_directories(self, path: bytes) -> None:
        """As `mkdir -p`."""
        missing = []
        while path != os.path.dirname(path) and not self.is_directory(path):
            missing.append(path)
            path = os.path.dirname(path)
        for directory in reversed(missing):
            try:
                self.calls.make_directory(directory, _PARENT_MODE)
            except FileExistsError:
                if not self.is_directory(directory):
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None

    def write_file(
        self, path: bytes, content: IO[bytes] | Source, mode: int, modified: int | None = None
    ) -> None:
        """Until it is whole the file has no name, so that a sandbox which dies leaves nothing.

        gVisor and NFS have no unnamed files. There it has a random one until it is renamed.
        """
        calls, directory = self.calls, os.path.dirname(path)
        unnamed = self._open_unnamed(directory, mode)
        if (fd := unnamed) is None:
            fd = calls.open(self._partial_in(directory), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        last = content.read(MAX_FILE_DATA)
        while more := content.read(MAX_FILE_DATA):
            calls.write(fd, last)
            last = more
        try:
            with calls.chained():
                calls.write(fd, last)
                if modified is not None:
                    calls.set_time(fd, modified)
                if unnamed is None:
                    self._close_and_rename(fd, path)
                else:
                    calls.give_name(fd, path)
                    calls.close(fd)
        except FileExistsError:  # Only a rename can replace a file.
            if unnamed is None:
                raise
            with calls.chained():
                calls.give_name(fd, self._partial_in(directory))
                self._close_and_rename(fd, path)

    def replace_with(self, path: bytes, make: Callable[[bytes], None]) -> None:
        """Makes a link or a named pipe, in the place of whatever has that name."""
        try:
            make(path)
        except FileExistsError:
            make(self._partial_in(os.path.dirname(path)))
            self.calls.rename(self._partial, path)
            with contextlib.suppress(FileNotFoundError):  # It stays if both were the same file.
                self.calls.unlink(self._partial)

    def _close_and_rename(self, fd: int, path: bytes) -> None:
        self.calls.close(fd)  # First, as NFS may report a failed write only now.
        self.calls.rename(self._partial, path)

    def _open_unnamed(self, directory: bytes, mode: int) -> int | None:
        if self._allows_unnamed and directory != self._lacks_tmpfile:
            try:
                return self.calls.open(directory, os.O_WRONLY | os.O_TMPFILE, mode)
            except OSError as error:
                if error.errno not in _NO_TMPFILE:
                    raise
                self._lacks_tmpfile = directory
        return None

    def _partial_in(self, directory: bytes) -> bytes:
        if (partial := os.path.join(directory, self._partial_name)) != self._partial:
            self.calls.unlink_at_exit(partial)
            self._partial = partial
        return partial

    def is_directory(self, path: bytes) -> bool:
        try:
            return stat.S_ISDIR(self.calls.stat(path, follow=True).mode)
        except (FileNotFoundError, NotADirectoryError):
            return False
