"""The local side of a copy: it packs what is uploaded, and gathers what is downloaded."""

import io
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from typing import IO

from nodeagent.client.calls import CHUNK, as_bytes, local_errors, name_fields
from nodeagent.client.discovery import Path
from nodeagent.client.unpacking import unpack, write_file
from nodeagent.model import archives
from nodeagent.model.wire import to_message
from nodeagent.v1 import sandbox_pb2 as pb


def name_within(path: Path) -> str:
    """Returns the name that a copy takes inside a directory. As in cp, `dir/.` has none."""
    name = os.path.basename(os.fspath(path).rstrip("/"))
    return "" if name in (".", "..") else name


class Upload:
    """An upload is opened before its call, so that a local fault is reported as one."""

    def __init__(self, content: IO[bytes], **target: object) -> None:
        self._content = content
        self.has_time = target.get("modified") is not None
        target |= name_fields("path", target.pop("path"))
        self._target = to_message(pb.UploadTarget, **target)

    @classmethod
    def of_bytes(cls, sandbox_id: str, path: str, data: bytes, mode: int) -> "Upload":
        return cls(io.BytesIO(as_bytes(data, "data")), id=sandbox_id, path=path, mode=mode)

    @classmethod
    def of_path(
        cls, sandbox_id: str, source: Path, path: str, *, with_time: bool = True
    ) -> "Upload":
        name = name_fields("name", os.fsencode(name_within(source)))
        with local_errors(source):
            mode = (status := os.stat(source)).st_mode
            if not stat.S_ISDIR(mode):
                file = open(source, "rb")  # noqa: SIM115
                fields = {"mode": mode & 0o777, **name}
                if with_time and stat.S_ISREG(mode):
                    fields["modified"] = archives.clamped(status.st_mtime_ns)
                return cls(file, id=sandbox_id, path=path, **fields)
            return cls(_pack(source), id=sandbox_id, path=path, directory=True, **name)

    def requests(self) -> Iterator[pb.UploadRequest]:
        yield pb.UploadRequest(target=self._target)
        while data := self._content.read(CHUNK):
            yield pb.UploadRequest(data=data)
        yield pb.UploadRequest(last=True)

    def close(self) -> None:
        self._content.close()


def _pack(directory: Path) -> IO[bytes]:
    def as_copied(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if entry.ischr() or entry.isblk():
            return None
        status = os.lstat(os.path.join(top, entry.name))
        entry.name = archives.as_text(os.fsencode(entry.name))
        entry.linkname = archives.as_text(os.fsencode(entry.linkname))
        entry.mode &= archives.KEPT_MODE
        archives.set_time(entry, status.st_mtime_ns)
        if status.st_nlink > 1 and (entry.issym() or entry.isfifo()):  # tarfile links only files.
            first = first_names.setdefault((status.st_dev, status.st_ino), entry.name)
            if first != entry.name:
                entry.type, entry.linkname = tarfile.LNKTYPE, first
        return entry

    first_names: dict[tuple[int, int], str] = {}
    top, spool = os.path.realpath(directory), tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=spool, mode="w", encoding=archives.ENCODING) as archive:
        archive.add(top, arcname=".", filter=as_copied)
    spool.seek(0)
    return spool


class Download:
    """A download writes nothing to its destination until all of it has arrived."""

    def __init__(self, source: str, destination: Path) -> None:
        self._destination = os.fspath(destination)
        source = os.fsdecode(source)
        name = "" if source.rstrip("/") == "~" else name_within(source)
        if name and os.path.isdir(destination):
            self._destination = os.path.join(destination, name)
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
                modified = self._last.modified if self._last.HasField("modified") else None
                write_file(self._destination, self._spool, self._last.mode & 0o777, modified)

    def close(self) -> None:
        self._spool.close()


def _is_stream(path: str) -> bool:
    """Says whether it is a device such as /dev/stdout, which a rename would destroy."""
    return path.startswith("/dev/") and not path.startswith("/dev/shm/")
