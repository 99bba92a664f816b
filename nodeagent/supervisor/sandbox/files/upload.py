"""Writes a caller's file, or the tree in a tar archive, into a sandbox."""

import contextlib
import errno
import io
import os
import secrets
import stat
import tarfile
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Self

from nodeagent.ipc.init import MAX_FILE_DATA
from nodeagent.model.errors import SandboxStateError, quoted
from nodeagent.model.units import MI
from nodeagent.supervisor.sandbox.files.calls import FileCalls
from nodeagent.supervisor.sandbox.files.session import FileSession, explained, in_sandbox

_PERMISSIONS = 0o755
"""The most that an archive or a new directory gets, as under the umask of a sandbox's commands."""
_NO_TMPFILE = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)
_MAX_HEADERS = MI
"""tarfile keeps a member's headers in memory, however long they say that they are."""
_MAX_TIME = 2**62


@dataclass(frozen=True)
class Target:
    """A target says where an upload goes. `UploadTarget` in the proto describes each field."""

    path: str
    name: str = ""
    directory: bool = False
    mode: int = 0o644


async def upload(session: FileSession, target: Target, data: AsyncIterator[bytes]) -> None:
    """If `data` raises, the file that was being written is discarded."""

    async def next_chunk() -> bytes | None:
        return await anext(data, None)

    def write() -> None:
        writer, source = _Writer(session.calls), _Source(lambda: session.wait_for(next_chunk()))
        path = writer.place_for(target)
        if target.directory:
            _Unpacker(writer, path).unpack(source)
        else:
            writer.write_file(path, source, target.mode)

    with explained("write", target.path):
        await session.run(write)


class _Source(io.RawIOBase):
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


class _Writer:
    """A writer makes files and directories. Each file appears whole, or not at all."""

    def __init__(self, calls: FileCalls) -> None:
        self.calls = calls
        self._partial_name = f".upload.{secrets.token_hex(8)}".encode()
        """Random, since other sandboxes write to the same workspace at the same time."""
        self._partial = b""
        self._lacks_tmpfile = b""
        """The last directory that could hold no unnamed file."""

    def place_for(self, target: Target) -> bytes:
        path = in_sandbox(target.path)
        if path.endswith(b"/"):
            self.make_directories(path)
        if target.name and self._is_directory(path):
            path = os.path.join(path, target.name.encode())
        if not target.directory and self._is_directory(path):
            raise OSError(errno.EISDIR, "it is a directory")
        self.make_directories(path if target.directory else os.path.dirname(path))
        return path

    def make_directories(self, path: bytes) -> None:
        """As `mkdir -p`."""
        missing = []
        while path != os.path.dirname(path) and not self._is_directory(path):
            missing.append(path)
            path = os.path.dirname(path)
        for directory in reversed(missing):
            try:
                self.calls.make_directory(directory, _PERMISSIONS)
            except FileExistsError:
                if not self._is_directory(directory):
                    raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None

    def write_file(
        self, path: bytes, content: IO[bytes] | _Source, mode: int, modified: int | None = None
    ) -> None:
        """Until it is whole the file has no name, so that a sandbox which dies leaves nothing.

        gVisor and NFS have no unnamed files. There it has a random one until it is renamed.
        """
        calls, directory = self.calls, os.path.dirname(path)
        fd = self._open_unnamed(directory, mode)
        if is_named := fd is None:
            fd = calls.open(self._partial_in(directory), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        assert fd is not None
        while data := content.read(MAX_FILE_DATA):
            calls.write(fd, data)
        if modified is not None:
            calls.set_time(fd, modified)
        if not is_named:
            try:
                calls.give_name(fd, path)
            except FileExistsError:  # Only a rename can replace a file.
                calls.give_name(fd, self._partial_in(directory))
                is_named = True
        calls.close(fd)  # Before the rename, as NFS may report a failed write only now.
        if is_named:
            calls.rename(self._partial, path)

    def replace_with(self, path: bytes, make: Callable[[bytes], None]) -> None:
        """Makes a link or a named pipe, in the place of whatever has that name."""
        try:
            make(path)
        except FileExistsError:
            make(self._partial_in(os.path.dirname(path)))
            self.calls.rename(self._partial, path)
            with contextlib.suppress(FileNotFoundError):  # It stays if both were the same file.
                self.calls.unlink(self._partial)

    def _open_unnamed(self, directory: bytes, mode: int) -> int | None:
        if directory != self._lacks_tmpfile:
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

    def _is_directory(self, path: bytes) -> bool:
        try:
            return stat.S_ISDIR(self.calls.stat(path, follow=True).mode)
        except (FileNotFoundError, NotADirectoryError):
            return False


class _StrictHeader(tarfile.TarInfo):
    """This header is refused if damaged. tarfile would take that for the archive's end."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buf):
                raise tarfile.ReadError(str(error)) from None
            raise


class _NewDirectory(NamedTuple):
    """This is a directory whose own mode and time are set once it has been filled."""

    path: bytes
    mode: int
    modified: int


class _Unpacker:
    """This unpacks a tar archive into a directory. Directories that exist keep their modes."""

    def __init__(self, writer: _Writer, top: bytes) -> None:
        self._writer = writer
        self._calls = writer.calls
        self._top = top.rstrip(b"/")
        self._filling: list[_NewDirectory] = []
        self._known_parent = self._top

    def unpack(self, source: _Source) -> None:
        try:
            for archive, member in _members(source):
                with explained("write", path := self._path_of(member.name)):
                    self._finish_directories(but_those_above=path)
                    self._unpack_member(archive, member, path)
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise SandboxStateError(
                f"the upload is a broken tar archive: {quoted(error)}"
            ) from None
        self._finish_directories(but_those_above=b"")

    def _path_of(self, name: str) -> bytes:
        parts = [part for part in os.fsencode(name).split(b"/") if part not in (b"", b".")]
        if b".." in parts:
            raise SandboxStateError(f"the archive's member {quoted(name)} has '..' in its name")
        return b"/".join([self._top, *parts])

    def _unpack_member(
        self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: bytes
    ) -> None:
        if path == self._top and member.isdir():
            return
        calls, mode = self._calls, member.mode & _PERMISSIONS
        modified = max(-_MAX_TIME, min(int(member.mtime), _MAX_TIME))
        if (parent := os.path.dirname(path)) != self._known_parent:
            self._writer.make_directories(parent)
            self._known_parent = parent
        if member.isdir():
            if self._make_directory(path, mode | stat.S_IRWXU):
                self._filling.append(_NewDirectory(path, mode, modified))
        elif member.issym():
            target = os.fsencode(member.linkname)
            self._writer.replace_with(path, lambda new: calls.symlink(target, new))
        elif member.islnk():
            existing = self._path_of(member.linkname)
            self._writer.replace_with(path, lambda new: calls.link(existing, new))
        elif member.isfifo():
            self._writer.replace_with(path, lambda new: calls.make_fifo(new, mode))
        elif content := archive.extractfile(member):
            self._writer.write_file(path, content, mode, modified)
        else:
            raise OSError(errno.EPERM, "a sandbox can have no device")

    def _make_directory(self, path: bytes, mode: int) -> bool:
        """Returns whether it is new. Anything else of that name, such as a link, is replaced."""
        with contextlib.suppress(FileExistsError):
            self._calls.make_directory(path, mode)
            return True
        if stat.S_ISDIR(self._calls.stat(path, follow=False).mode):
            return False
        self._calls.unlink(path)
        self._calls.make_directory(path, mode)
        return True

    def _finish_directories(self, but_those_above: bytes) -> None:
        while self._filling and not but_those_above.startswith(self._filling[-1].path + b"/"):
            path, mode, modified = self._filling.pop()
            fd = self._calls.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            self._calls.set_time(fd, modified)
            if ~mode & stat.S_IRWXU:
                self._calls.set_mode(fd, mode)
            self._calls.close(fd)


def _members(source: _Source) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Reads the archive once, from start to end, in flat memory."""
    source.allowance = _MAX_HEADERS
    with tarfile.open(fileobj=source, mode="r|", tarinfo=_StrictHeader) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            source.allowance = None
            yield archive, member
            source.allowance = _MAX_HEADERS
    source.allowance = None
    while source.read(MAX_FILE_DATA):  # An upload counts only if its stream ends properly.
        pass
