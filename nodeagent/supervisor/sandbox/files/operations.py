"""The single file operations of the API, each made of a few of init's calls. All of it blocks."""

import contextlib
import errno
import functools
import heapq
import os
import stat
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from nodeagent.ipc.init import MAX_FILE_DATA, ProtocolError
from nodeagent.model import archives
from nodeagent.model.errors import (
    FileAccessError,
    FileError,
    IsDirectoryError,
    NodeagentError,
    NotFoundError,
    SandboxStateError,
    quoted,
)
from nodeagent.model.files import FileInfo, FileKind
from nodeagent.model.units import MI
from nodeagent.supervisor.sandbox.files.download import read_pieces
from nodeagent.supervisor.sandbox.files.session import FileSession
from nodeagent.supervisor.sandbox.files.unpacking import Unpacker
from nodeagent.supervisor.sandbox.files.writing import Source, Writer

MAX_PAGE = 10_000
_PAGE_BYTES = 2 * MI
_MAX_LINKS = 40
_MAX_DEPTH = 16_384
"""Each level of a tree that is being removed takes a little of the supervisor's memory."""
_EPOCH = datetime.fromtimestamp(0, UTC)
_ERRORS: dict[int | None, type[NodeagentError]] = {
    errno.ENOENT: NotFoundError,
    errno.EISDIR: IsDirectoryError,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), FileAccessError),
}


class FileOperations:
    """These act on paths as a caller gives them, and raise errors that tell the causes apart."""

    def __init__(self, session: FileSession) -> None:
        self._calls = session.calls
        self._absolute = session.bases.absolute
        self._writer = Writer(session.calls, allows_unnamed=session.allows_unnamed_files)

    def read(self, path: str) -> Iterator[tuple[bytes, bool]]:
        """Yields each piece, and whether it is the last."""
        with _explained("read", path):
            _require_file(self._calls.stat(place := self._absolute(path), follow=True).mode)
            fd, gathered = self._calls.open(place, os.O_RDONLY), b""
            while data := self._calls.read(fd):
                if len(gathered := gathered + data) >= 4 * MAX_FILE_DATA:
                    yield gathered, False
                    gathered = b""
            yield gathered, True

    def write(self, path: str, source: Source, mode: int | None) -> None:
        with _explained("write", path):
            place, found = self._through_links(self._absolute(path))
            if found is None:
                _require_file(stat.S_IFDIR if place.endswith(b"/") else stat.S_IFREG)
                self._writer.make_directories(os.path.dirname(place))
            else:
                _require_file(found)
                # A rename would replace it whatever its mode.
                self._calls.close(self._calls.open(place, os.O_WRONLY))
            usual = 0o644 if found is None else found & 0o777
            self._writer.write_file(place, source, usual if mode is None else mode)

    def stat(self, path: str, *, follow: bool) -> FileInfo:
        with _explained("find", path):
            place = self._absolute(path)
            return self._describe(place, os.path.basename(os.path.normpath(place)), follow=follow)

    def list(self, path: str, after: bytes, most: int) -> tuple[list[FileInfo], bytes]:
        """Returns those that follow a name, and the name to go on from if there are more."""
        with _explained("list", path):
            fd = self._calls.open(place := self._absolute(path), os.O_RDONLY | os.O_DIRECTORY)
            later = (name for name in self._calls.names_in(fd) if name > after)
            names, page, size = heapq.nsmallest(most + 1, later), list[FileInfo](), 0
            for number, name in enumerate(names):
                if number == most or size > _PAGE_BYTES:
                    return page, names[number - 1]
                with contextlib.suppress(FileNotFoundError):  # It has gone since it was listed.
                    page.append(self._describe(os.path.join(place, name), name, follow=False))
                    size += len(name) + len(archives.as_bytes(page[-1].target))
            return page, b""

    def make_directory(self, path: str) -> None:
        with _explained("make the directory", path):
            self._writer.make_directories(self._absolute(path))

    def move(self, path: str, destination: str) -> None:
        old, new = self._named(path, "move"), self._named(destination, "move to")
        with _explained("move", path):
            mode = self._calls.stat(old, follow=False).mode
        with _explained(f"move {quoted(path)} to", destination):
            if new.startswith(old + b"/"):  # Its parents would be made, and the move then fail.
                raise OSError(errno.EINVAL, "it cannot lie within itself")
            self._writer.make_directories(os.path.dirname(new))
            try:
                self._calls.rename(old, new)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                self._copy(old, new, mode)
                self._remove(old, recursive=True)

    def remove(self, path: str, *, recursive: bool) -> None:
        place = self._named(path, "remove")
        with _explained("remove", path):
            self._remove(place, recursive=recursive)

    def _named(self, path: str, action: str) -> bytes:
        """Returns the entry itself. With a slash at its end, a link would be followed."""
        place = self._absolute(path).rstrip(b"/")
        if os.path.basename(place) in (b"", b".", b".."):
            problem = f"cannot {action} {quoted(path)}: give a path that ends in a name"
            raise FileError(problem, metadata={"errno": "EINVAL"})
        return place

    def _describe(self, place: bytes, name: bytes, *, follow: bool) -> FileInfo:
        status = self._calls.stat(place, follow=follow)
        return FileInfo(
            archives.as_text(name),
            FileKind.of_mode(status.mode),
            status.size,
            stat.S_IMODE(status.mode),
            _EPOCH + timedelta(microseconds=status.modified // 1000),
            archives.as_text(self._calls.read_link(place)) if stat.S_ISLNK(status.mode) else "",
        )

    def _through_links(self, place: bytes) -> tuple[bytes, int | None]:
        """Returns where a write would land, and the mode of what is there."""
        for _ in range(_MAX_LINKS):
            try:
                mode = self._calls.stat(place, follow=False).mode
            except FileNotFoundError:
                return place, None
            if not stat.S_ISLNK(mode):
                return place, mode
            place = os.path.join(os.path.dirname(place), self._calls.read_link(place))
        raise _os_error(errno.ELOOP)

    def _copy(self, old: bytes, new: bytes, mode: int) -> None:
        """Does what a rename cannot between two mounts, and refuses what a rename would."""
        calls = self._calls
        if stat.S_ISLNK(mode):
            self._writer.replace_with(new, functools.partial(calls.symlink, calls.read_link(old)))
            return
        modified = calls.stat(old, follow=False).modified
        pieces = (each.data for each in read_pieces(calls, old, os.fsdecode(old)))
        source = Source(lambda: next(pieces, None))
        if stat.S_ISDIR(mode):
            with contextlib.suppress(FileNotFoundError):
                calls.remove_directory(new)
            calls.make_directory(new, 0o700)
            Unpacker(self._writer, new, is_new=True).unpack(source)
        else:
            self._writer.write_file(new, source, mode & archives.KEPT_MODE, modified)

    def _remove(self, place: bytes, *, recursive: bool) -> None:
        if not stat.S_ISDIR(self._calls.stat(place, follow=False).mode):
            self._calls.unlink(place)
            return
        if recursive:
            self._empty(place)
        self._calls.remove_directory(place)

    def _empty(self, top: bytes) -> None:
        """Works from descriptors, since a tree may be deeper than a path can say."""
        calls, flags = self._calls, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        levels = [(b"", fd := calls.open(top, flags), calls.names_in(fd))]
        while levels:
            own_name, fd, names = levels[-1]
            if (name := next(names, None)) is None:
                calls.close(levels.pop()[1])
                if levels:
                    calls.remove_directory(own_name, within=levels[-1][1])
                continue
            try:
                with contextlib.suppress(FileNotFoundError):
                    calls.unlink(name, within=fd)
            except IsADirectoryError:
                if len(levels) > _MAX_DEPTH:
                    raise _os_error(errno.ENAMETOOLONG) from None
                below = calls.open(name, flags, within=fd)
                levels.append((name, below, calls.names_in(below)))


def _require_file(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise _os_error(errno.EISDIR)
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "it is not a regular file")


def _os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


@contextlib.contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind, name = _ERRORS.get(error.errno, FileError), errno.errorcode[error.errno or errno.EIO]
        cause = str(error.strerror)
        problem = f"cannot {action} {quoted(path)}: {cause[:1].lower()}{cause[1:]}"
        raise kind(problem, metadata={"errno": name}) from None
    except ProtocolError as error:
        problem = f"cannot {action} {quoted(path)}: the sandbox's init {error}"
        raise SandboxStateError(problem) from None
