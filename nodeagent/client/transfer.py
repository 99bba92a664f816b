"""The local side of a copy: it packs what is uploaded, and safely unpacks what is downloaded."""

import contextlib
import io
import os
import secrets
import shutil
import stat
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from typing import IO

from nodeagent.client.calls import CHUNK, as_bytes, local_errors
from nodeagent.client.discovery import Path
from nodeagent.model.decode import decode
from nodeagent.model.errors import RefusedError, UnsupportedError, quoted
from nodeagent.model.wire import to_message
from nodeagent.v1 import sandbox_pb2 as pb

if sys.platform == "linux":
    _LOOK_UP_ONLY = os.O_PATH  # It needs no permission to read the directory.
else:
    _LOOK_UP_ONLY = os.O_RDONLY
if sys.platform == "win32":
    _NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_BINARY
else:
    _NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def name_within(path: Path) -> str:
    """Returns the name that a copy takes inside a directory. As in cp, `dir/.` has none."""
    name = os.path.basename(os.fspath(path).rstrip("/"))
    return "" if name in (".", "..") else name


class Upload:
    """An upload is opened before its call, so that a local fault is reported as one."""

    def __init__(self, content: IO[bytes], **target: object) -> None:
        self._content = content
        target["path"] = decode(str, target["path"], field="path")
        self._target = to_message(pb.UploadTarget, **target)

    @classmethod
    def of_bytes(cls, sandbox_id: str, path: str, data: bytes, mode: int) -> "Upload":
        return cls(io.BytesIO(as_bytes(data, "data")), id=sandbox_id, path=path, mode=mode)

    @classmethod
    def of_path(cls, sandbox_id: str, source: Path, path: str) -> "Upload":
        name = decode(str, name_within(source), field="source")
        with local_errors(source):
            mode = os.stat(source).st_mode
            if not stat.S_ISDIR(mode):
                file = open(source, "rb")  # noqa: SIM115
                return cls(file, id=sandbox_id, path=path, name=name, mode=mode & 0o777)
            return cls(_pack(source), id=sandbox_id, path=path, name=name, directory=True)

    def requests(self) -> Iterator[pb.UploadRequest]:
        yield pb.UploadRequest(target=self._target)
        while data := self._content.read(CHUNK):
            yield pb.UploadRequest(data=data)
        yield pb.UploadRequest(last=True)

    def close(self) -> None:
        self._content.close()


def _pack(directory: Path) -> IO[bytes]:
    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        entry.mode &= 0o777  # A sandbox can make no setuid or setgid file.
        return None if entry.isdev() else entry

    spool = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=spool, mode="w") as archive:
        archive.add(os.path.realpath(directory), arcname=".", filter=plain)
    spool.seek(0)
    return spool


class Download:
    """A download writes nothing to its destination until all of it has arrived."""

    def __init__(self, source: str, destination: Path) -> None:
        self._destination = os.fspath(destination)
        if name_within(source) and os.path.isdir(destination):
            self._destination = os.path.join(destination, name_within(source))
        elif os.path.isdir(destination):  # It may be a link of the caller's own.
            self._destination = os.path.join(destination, ".")
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._last = pb.DownloadResponse()

    def add(self, response: pb.DownloadResponse) -> None:
        with local_errors(tempfile.gettempdir()):
            self._spool.write(response.data)
        self._last = response

    def save(self) -> None:
        self._spool.seek(0)
        with local_errors(self._destination):
            if self._last.directory:
                unpack(self._spool, self._destination, self._last.mode)
            elif _is_stream(self._destination):
                with open(self._destination, "wb") as file:
                    shutil.copyfileobj(self._spool, file)
            else:
                _replace(self._destination, None, self._spool, self._last.mode)

    def close(self) -> None:
        self._spool.close()


def _is_stream(path: str) -> bool:
    """Says whether it is a device such as /dev/stdout, which a rename would destroy."""
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")


def unpack(content: IO[bytes], destination: str, mode: int = 0o777) -> None:
    """Unpacks what a sandbox made. Links are kept as links, and none is ever followed.

    tarfile's own extraction filters are missing from Debian 12's Python.
    """
    if sys.platform == "win32":  # It cannot open a path relative to a directory's descriptor.
        raise UnsupportedError("Windows cannot unpack a directory safely; copy single files")
    with contextlib.suppress(FileExistsError):
        os.mkdir(destination, _directory_mode(mode))
    try:
        with tarfile.open(fileobj=content, mode="r:") as archive:
            for entry in archive:
                _unpack_entry(archive, entry, destination)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise RefusedError(f"the sandbox sent a broken archive: {quoted(error)}") from None


def _unpack_entry(archive: tarfile.TarFile, entry: tarfile.TarInfo, destination: str) -> None:
    parts = [part for part in entry.name.split("/") if part not in ("", ".")]
    if ".." in parts or entry.name.startswith("/") or entry.islnk() or entry.issparse():
        raise RefusedError(f"the sandbox sent an unsafe archive entry: {quoted(entry.name)}")
    with _directory(destination, parts[:-1]) as parent:
        if entry.isdir() and parts:
            with contextlib.suppress(FileExistsError):
                os.mkdir(parts[-1], _directory_mode(entry.mode), dir_fd=parent)
        elif entry.isfile() and parts and (content := archive.extractfile(entry)):
            _replace(parts[-1], parent, content, entry.mode, entry.mtime)
        elif entry.issym() and parts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(parts[-1], dir_fd=parent)
            os.symlink(entry.linkname, parts[-1], dir_fd=parent)


def _directory_mode(mode: int) -> int:
    return mode & 0o777 | 0o700  # Its owner must be able to fill it.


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


def _replace(
    path: str, parent: int | None, content: IO[bytes], mode: int, mtime: float | None = None
) -> None:
    """Writes a file by a rename, which replaces a link and does not write through it."""
    partial = os.path.join(os.path.dirname(path), f".download.{secrets.token_hex(6)}")
    fd = os.open(partial, _NEW_FILE, mode & 0o777, dir_fd=parent)
    try:
        with open(fd, "wb") as file:
            shutil.copyfileobj(content, file)
        if mtime is not None:
            os.utime(partial, (mtime, mtime), dir_fd=parent)
        os.replace(partial, path, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        os.unlink(partial, dir_fd=parent)
        raise
