"""Writes what was downloaded to local files. The sandbox chose every name, mode and byte."""

import contextlib
import functools
import os
import secrets
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from nodeagent.model import archives
from nodeagent.model.errors import RefusedError, UnsupportedError, quoted

if sys.platform == "linux":
    _LOOK_UP_ONLY = os.O_PATH  # It needs no permission to read the directory.
else:
    _LOOK_UP_ONLY = os.O_RDONLY
if sys.platform == "win32":
    _NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_BINARY
else:
    _NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

MAX_LINKED_BYTES = 64 * 1024 * 1024
"""The names of files with hard links are remembered up to this size. Later ones become copies."""
_BYTES_FOR_EACH = 200


def unpack(content: IO[bytes], destination: str, mode: int = 0o777) -> None:
    """Unpacks what a sandbox made. Links are kept as links, and none is ever followed.

    tarfile's own extraction filters are missing from Debian 12's Python.
    """
    if sys.platform == "win32":  # It cannot open a path relative to a directory's descriptor.
        raise UnsupportedError("Windows cannot unpack a directory safely; copy single files")
    unpacker = _Unpacker(destination, mode)
    try:
        with tarfile.open(fileobj=content, mode="r:", encoding=archives.ENCODING) as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                unpacker.add(archive, entry)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise RefusedError(f"the sandbox sent a broken archive: {quoted(error)}") from None
    finally:
        unpacker.finish_directories(but_those_above=None)


def write_file(path: str, content: IO[bytes], mode: int, modified: int | None) -> None:
    _replace(path, None, functools.partial(_make_file, content, mode, modified))


class _Unfinished(NamedTuple):
    """This is a directory whose own mode and time are set once it has been filled."""

    parts: list[str]
    mode: int
    modified: int | None


class _Unpacker:
    """This unpacks an archive's entries in turn. Directories that exist keep their modes."""

    def __init__(self, root: str, mode: int) -> None:
        self._root = root
        self._filling: list[_Unfinished] = []
        self._first_names: dict[str, str] = {}
        self._room_for_names = MAX_LINKED_BYTES
        self._is_new = _make_directory(root, None, mode)
        if not self._is_new:
            self._open_up([])

    def add(self, archive: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        parts = _parts_of(entry.name)
        if ".." in parts or entry.name.startswith("/") or entry.islnk() or entry.issparse():
            raise RefusedError(f"the sandbox sent an unsafe archive entry: {quoted(entry.name)}")
        mode, modified = entry.mode & archives.KEPT_MODE, archives.time_of(entry)
        if not parts:
            if entry.isdir() and self._is_new and not self._filling:
                self._filling.append(_Unfinished(parts, mode, modified))
            return
        self.finish_directories(but_those_above=parts)
        with _directory(self._root, parts[:-1]) as parent:
            if entry.isdir() and _make_directory(parts[-1], parent, mode):
                self._filling.append(_Unfinished(parts, mode, modified))
            elif entry.isdir():
                self._open_up(parts)
            elif (make := _maker(archive, entry)) and not self._link(entry, parts[-1], parent):
                _replace(parts[-1], parent, functools.partial(make, mode, modified))
                self._remember(entry)

    def finish_directories(self, but_those_above: list[str] | None) -> None:
        while self._filling:
            parts, mode, modified = self._filling[-1]
            if but_those_above and but_those_above[:-1][: len(parts)] == parts:
                return
            self._filling.pop()
            with _directory(self._root, parts) as directory:
                _set_status(".", directory, mode, modified)

    def _open_up(self, parts: list[str]) -> None:
        """Makes a read-only directory writable until it has been filled, if its owner may."""
        with contextlib.suppress(OSError), _directory(self._root, parts) as directory:
            mode = stat.S_IMODE(os.fstat(directory).st_mode)
            if ~mode & stat.S_IRWXU:
                os.chmod(".", mode | stat.S_IRWXU, dir_fd=directory)
                self._filling.append(_Unfinished(parts, mode, None))

    def _remember(self, entry: tarfile.TarInfo) -> None:
        if (identity := archives.identity_of(entry)) and self._room_for_names > 0:
            self._first_names[identity] = entry.name
            self._room_for_names -= _BYTES_FOR_EACH + sys.getsizeof(identity + entry.name)

    def _link(self, entry: tarfile.TarInfo, name: str, parent: int) -> bool:
        """Returns whether it made a hard link, which is only ever to what this archive wrote."""
        if not (first := self._first_names.get(archives.identity_of(entry))):
            return False
        *above, existing = _parts_of(first)

        def link(new: str, _: int | None) -> None:
            os.link(existing, new, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)

        try:
            with _directory(self._root, above) as source:
                _replace(name, parent, link)
        except (OSError, NotImplementedError):  # Some filesystems have no hard links.
            return False
        return True


def _local(name: str) -> str:
    """Returns the text that stands for a name's bytes in this machine's encoding."""
    return os.fsdecode(archives.as_bytes(name))


def _parts_of(name: str) -> list[str]:
    return [part for part in _local(name).split("/") if part not in ("", ".")]


def _maker(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Callable[..., None] | None:
    if entry.isfile() and (content := archive.extractfile(entry)):
        return functools.partial(_make_file, content)
    if entry.issym():
        return functools.partial(_make_symlink, _local(entry.linkname))
    return _make_fifo if entry.isfifo() else None


def _make_file(
    content: IO[bytes], mode: int, modified: int | None, path: str, parent: int | None
) -> None:
    with open(os.open(path, _NEW_FILE, mode & 0o777, dir_fd=parent), "wb") as file:
        shutil.copyfileobj(content, file)
    _set_status(path, parent, mode, modified)


def _make_symlink(target: str, _mode: int, modified: int, path: str, parent: int) -> None:
    os.symlink(target, path, dir_fd=parent)
    os.utime(path, ns=(modified, modified), dir_fd=parent, follow_symlinks=False)


def _make_fifo(mode: int, modified: int, path: str, parent: int) -> None:
    assert sys.platform != "win32"
    os.mkfifo(path, mode & 0o777, dir_fd=parent)
    _set_status(path, parent, mode, modified)


def _make_directory(path: str, parent: int | None, mode: int) -> bool:
    """Returns whether it is new. Until it has been filled, only its owner may write to it."""
    try:
        os.mkdir(path, mode & 0o755 | stat.S_IRWXU, dir_fd=parent)
    except FileExistsError:
        return False
    return True


def _set_status(path: str, parent: int | None, mode: int, modified: int | None) -> None:
    """The path is one that was just made, so it is no link."""
    if modified is not None:
        os.utime(path, ns=(modified, modified), dir_fd=parent)
    with contextlib.suppress(PermissionError):  # Some filesystems, such as FAT, have no modes.
        os.chmod(path, mode, dir_fd=parent)


@contextlib.contextmanager
def _directory(root: str, parts: list[str]) -> Iterator[int]:
    """Opens a directory beneath `root`, and creates it if need be.

    It follows no link, not even at `root`, since an earlier download may have made that link.
    """
    assert sys.platform != "win32"
    flags = _LOOK_UP_ONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    current = os.open(root, flags)
    try:
        for part in parts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(part, dir_fd=current)
            parent, current = current, os.open(part, flags, dir_fd=current)
            os.close(parent)
        yield current
    finally:
        os.close(current)


def _replace(path: str, parent: int | None, make: Callable[[str, int | None], None]) -> None:
    """Makes a file under another name and renames it, which never writes through a link."""
    partial = os.path.join(os.path.dirname(path), f".download.{secrets.token_hex(6)}")
    try:
        make(partial, parent)
        os.replace(partial, path, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        with contextlib.suppress(FileNotFoundError):  # It also stays if both were the same file.
            os.unlink(partial, dir_fd=parent)
