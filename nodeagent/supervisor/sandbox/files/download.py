"""Reads a sandbox's file, or packs one of its directories as a tar archive.

The sandbox chooses every name, size and byte. So nothing here holds more than a piece of a file,
and a part of the listing of each directory on the current path, whose length the kernel bounds.
"""

import errno
import functools
import os
import stat
import tarfile
from collections.abc import AsyncGenerator, Iterator

import msgspec

from nodeagent.ipc.init import MAX_FILE_DATA, FileStatus
from nodeagent.model import archives
from nodeagent.model.errors import NotFoundError, quoted
from nodeagent.model.plan import UID, USER
from nodeagent.supervisor.sandbox.files.calls import FileCalls
from nodeagent.supervisor.sandbox.files.session import FileSession, explained

_MEMBER_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
"""Sockets and devices are left out."""


class Piece(msgspec.Struct, frozen=True):
    """A piece is a part of a download. `DownloadResponse` in the proto describes each field."""

    data: bytes
    directory: bool
    mode: int
    modified: int


async def download(session: FileSession, path: str) -> AsyncGenerator[Piece]:
    """Gives at least one piece, even for an empty file."""
    pieces = read_pieces(session.calls, session.bases.absolute(path), path)
    while True:
        with explained("read", path):
            piece = await session.run(functools.partial(next, pieces, None))
        if piece is None:
            return
        yield piece


def read_pieces(calls: FileCalls, path: bytes, asked: str) -> Iterator[Piece]:
    try:
        status = calls.stat(path, follow=True)
    except (FileNotFoundError, NotADirectoryError):
        problem = f"cannot read {quoted(asked)}: no such file or directory in the sandbox"
        raise NotFoundError(problem) from None
    is_directory, mode = stat.S_ISDIR(status.mode), status.mode & 0o777
    if not (is_directory or stat.S_ISREG(status.mode)):
        raise OSError(errno.EINVAL, "it is neither a file nor a directory")
    fd = calls.open(path, os.O_RDONLY)
    # A file is read to its end, since those in /proc say that they are empty.
    parts = _archive(calls, path, fd, status) if is_directory else _content(calls, fd)
    gathered, modified = bytearray(), status.modified
    for part in parts:
        gathered += part
        if len(gathered) >= MAX_FILE_DATA:
            yield Piece(bytes(gathered), is_directory, mode, modified)
            gathered.clear()
    yield Piece(bytes(gathered), is_directory, mode, modified)


def _content(calls: FileCalls, fd: int) -> Iterator[bytes]:
    return iter(functools.partial(calls.read, fd), b"")


def _archive(calls: FileCalls, top: bytes, top_fd: int, status: FileStatus) -> Iterator[bytes]:
    yield _header(b".", status)
    open_directories = [(b".", top_fd, calls.names_in(top_fd))]
    while open_directories:
        directory, directory_fd, names = open_directories[-1]
        if (name := next(names, None)) is None:
            open_directories.pop()
            calls.close(directory_fd)
            continue
        name = os.path.join(directory, name)
        path = os.path.join(top, name.removeprefix(b"./"))
        with explained("read", path):
            try:
                status, fd, link = _look_at(calls, path)
                identity = _identity(calls, path if fd is None else fd, status)
            except FileNotFoundError:  # It has gone since it was listed.
                continue
            if stat.S_IFMT(status.mode) in _MEMBER_TYPES:
                yield _header(name, status, link, identity)
            if fd is not None and stat.S_ISDIR(status.mode):
                open_directories.append((name, fd, calls.names_in(fd)))
            elif fd is not None:
                yield from _member_content(calls, fd, status)
                calls.close(fd)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _look_at(calls: FileCalls, path: bytes) -> tuple[FileStatus, int | None, bytes]:
    """Returns its status, a descriptor if it has content, and its target if it is a link."""
    status = calls.stat(path, follow=False)
    if stat.S_ISLNK(status.mode):
        return status, None, calls.read_link(path)
    if not (stat.S_ISREG(status.mode) or stat.S_ISDIR(status.mode)):
        return status, None, b""
    fd = calls.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    return calls.fstat(fd), fd, b""  # Another file may have taken its name meanwhile.


def _identity(calls: FileCalls, file: int | bytes, status: FileStatus) -> str:
    """The size and the time are in it, since a new file may be given a deleted one's inode."""
    if stat.S_ISDIR(status.mode) or not status.has_other_names:
        return ""
    return ":".join(map(str, (*calls.identify(file), status.size, status.modified)))


def _member_content(calls: FileCalls, fd: int, status: FileStatus) -> Iterator[bytes]:
    size = left = status.size if stat.S_ISREG(status.mode) else 0
    while left:
        if not (data := calls.read(fd)[:left]):
            raise OSError(errno.EIO, "it shrank as it was read")
        left -= len(data)
        yield data
    yield bytes(-size % tarfile.BLOCKSIZE)


def _header(name: bytes, status: FileStatus, link: bytes = b"", identity: str = "") -> bytes:
    member = tarfile.TarInfo(archives.as_text(name))
    member.type, member.linkname = _MEMBER_TYPES[stat.S_IFMT(status.mode)], archives.as_text(link)
    member.mode = stat.S_IMODE(status.mode)
    archives.set_time(member, status.modified)
    archives.set_identity(member, identity)
    member.size = status.size if member.isreg() else 0
    member.uid = member.gid = UID
    member.uname = member.gname = USER
    return member.tobuf(tarfile.PAX_FORMAT, archives.ENCODING)
