"""Unpacks a caller's tar archive into a sandbox."""

import contextlib
import errno
import os
import stat
import tarfile
from collections.abc import Iterator
from typing import NamedTuple, Self

from nodeagent.ipc.init import MAX_FILE_DATA
from nodeagent.model import archives
from nodeagent.model.errors import SandboxStateError, quoted
from nodeagent.supervisor.sandbox.files.session import explained
from nodeagent.supervisor.sandbox.files.writing import Source, Writer

_MAX_HEADERS = 256 * 1024
"""tarfile keeps a member's headers in memory, however long they say that they are."""
_VOLUME_LABEL = b"V"


class _StrictHeader(tarfile.TarInfo):
    """This header is refused if damaged. tarfile would take that for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        # Not frombuf, which later versions of tarfile do not call.
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


class _Unfinished(NamedTuple):
    """This is a directory whose own mode and time are set once it has been filled."""

    path: bytes
    mode: int
    modified: int | None


class Unpacker:
    """This unpacks a tar archive into a directory. Directories that exist keep their modes."""

    def __init__(self, writer: Writer, top: bytes, *, is_new: bool = False) -> None:
        self._is_new = is_new
        self._writer = writer
        self._calls = writer.calls
        self._top = top.rstrip(b"/")
        self._filling: list[_Unfinished] = []
        self._known_parent = self._top

    def unpack(self, source: Source) -> None:
        try:
            for archive, member in _members(source):
                with explained("write", path := self._path_of(member.name)):
                    self._finish_directories(but_those_above=path)
                    self._unpack_member(archive, member, path)
        except (tarfile.TarError, ValueError, OverflowError, RecursionError, LookupError) as error:
            raise SandboxStateError(
                f"the upload is a broken tar archive: {quoted(error)}"
            ) from None
        self._finish_directories(but_those_above=b"")

    def _path_of(self, name: str) -> bytes:
        parts = [part for part in archives.as_bytes(name).split(b"/") if part not in (b"", b".")]
        if b".." in parts:
            raise SandboxStateError(f"the archive's member {quoted(name)} has '..' in its name")
        return b"/".join([self._top, *parts])

    def _unpack_member(
        self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: bytes
    ) -> None:
        if member.type == _VOLUME_LABEL:
            return
        calls, mode, modified = (
            self._calls,
            member.mode & archives.KEPT_MODE,
            archives.time_of(member),
        )
        if path == self._top and member.isdir():
            if self._is_new:
                self._filling.append(_Unfinished(path + b"/.", mode, modified))
            else:
                self._open_up(path + b"/.")
            return
        if (parent := os.path.dirname(path)) != self._known_parent:
            self._writer.make_directories(parent)
            self._known_parent = parent
        if member.isdir():
            if self._make_directory(path, mode | stat.S_IRWXU):
                self._filling.append(_Unfinished(path, mode, modified))
            else:
                self._open_up(path)
        elif member.issym():
            target = archives.as_bytes(member.linkname)
            self._writer.replace_with(path, lambda new: calls.symlink(target, new))
            calls.set_time(path, modified)
        elif member.islnk():
            existing = self._path_of(member.linkname)
            self._writer.replace_with(path, lambda new: calls.link(existing, new))
        elif member.isfifo():
            self._writer.replace_with(path, lambda new: calls.make_fifo(new, mode))
            calls.set_time(path, modified)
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

    def _open_up(self, path: bytes) -> None:
        """Makes a read-only directory writable until it has been filled, if its owner may."""
        mode = stat.S_IMODE(self._calls.stat(path, follow=False).mode)
        if ~mode & stat.S_IRWXU:
            with contextlib.suppress(PermissionError):
                self._change(path, mode | stat.S_IRWXU, None)
                self._filling.append(_Unfinished(path, mode, None))

    def _change(self, directory: bytes, mode: int, modified: int | None) -> None:
        fd = self._calls.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            with self._calls.chained():
                if modified is not None:
                    self._calls.set_time(fd, modified)
                self._calls.set_mode(fd, mode)
        finally:
            self._calls.close(fd)

    def _finish_directories(self, but_those_above: bytes) -> None:
        while self._filling:
            path, mode, modified = self._filling[-1]
            if but_those_above.startswith(path.removesuffix(b"/.") + b"/"):
                return
            self._filling.pop()
            self._change(path, mode, modified)


def _members(source: Source) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Reads the archive once, from start to end, in flat memory."""
    source.allowance = _MAX_HEADERS
    with tarfile.open(
        fileobj=source, mode="r|", tarinfo=_StrictHeader, encoding=archives.ENCODING
    ) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            archive.pax_headers = {}
            source.allowance = None
            yield archive, member
            source.allowance = _MAX_HEADERS
    source.allowance = None
    while source.read(MAX_FILE_DATA):  # An upload counts only if its stream ends properly.
        pass
