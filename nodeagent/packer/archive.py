"""Writes a tree as the members of a pax archive, in the form that `unpacker.changes` reads."""

import contextlib
import hashlib
import os
import stat
import tarfile
from collections.abc import Callable
from typing import IO

from nodeagent.model import archives
from nodeagent.model.errors import quoted
from nodeagent.packer.walking import File, Tree, Visit, extents, reading
from nodeagent.unpacker import changes, streams
from nodeagent.unpacker.reporting import BadArchiveError, Meter, on_disk

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
"""Sockets and devices are left out."""
_MAX_SIZE, _MAX_LINKS = 1 << 43, 65_000
"""A file in memory can pass these, but it could then not be unpacked onto ext4."""


def write_layer(tree: Tree, blob: IO[bytes], meter: Meter) -> tuple[str, int]:
    """Returns the layer's id and its size once unpacked. With nothing to store, it has no id."""
    digest, compressor = hashlib.sha256(), streams.zstd.ZstdCompressor(level=1)

    def store(data: bytes) -> None:
        if data:
            meter.take(len(data))
            blob.write(data)

    def write(data: bytes) -> None:
        digest.update(data)
        store(compressor.compress(data))

    archive = Archive(write)
    for visit in tree.visits():
        if file := visit.now:
            _require_storable(visit.path, file)
        archive.add(visit, marks_removals=tree.uppers is not None)
    if not archive.unpacked_size:
        return "", 0
    write(bytes(2 * tarfile.BLOCKSIZE))
    store(compressor.flush())
    return f"{changes.PREFIX}sha256:{digest.hexdigest()}", archive.unpacked_size


def _require_storable(path: str, file: File) -> None:
    if file.status.st_size > _MAX_SIZE:
        raise BadArchiveError(f"{quoted(path)} is over 8Ti, with its holes")
    if file.kind != stat.S_IFDIR and file.status.st_nlink > _MAX_LINKS:
        raise BadArchiveError(f"{quoted(path)} has over {_MAX_LINKS:,} names")


class Archive:
    """An archive takes visits in their order. It writes no owners, and no end blocks."""

    def __init__(self, write: Callable[[bytes], object], prefix: str = "") -> None:
        self._write = write
        self._prefix = prefix
        self._first_names: dict[tuple[int, int], str] = {}
        self.unpacked_size = 0
        """This is counted as the unpacker will count it."""

    def add(self, visit: Visit, *, marks_removals: bool = False) -> None:
        member, file = tarfile.TarInfo(self._prefix + visit.path), visit.now
        if file and file.kind in _TYPES:
            if visit.replaces:
                member.pax_headers = {changes.REPLACES: "1"}
            with reading(visit.path), contextlib.suppress(FileNotFoundError):
                self._add_file(member, file)
        elif marks_removals:
            member.type = changes.REMOVED
            self._add_header(member)

    def _add_file(self, member: tarfile.TarInfo, file: File) -> None:
        status = file.status
        member.type, member.mode = _TYPES[file.kind], status.st_mode & archives.KEPT_MODE
        archives.set_time(member, archives.clamped(status.st_mtime_ns))
        inode = status.st_dev, status.st_ino
        has_other_names = status.st_nlink > 1 and not member.isdir()
        name = member.name
        if has_other_names and inode in self._first_names:
            member.type, member.linkname = tarfile.LNKTYPE, self._first_names[inode]
        elif member.issym():
            member.linkname = file.target()
        if member.isreg() and status.st_size:
            with file.opened() as fd:
                self._add_content(member, fd, status.st_size)
        else:
            self._add_header(member)
        if has_other_names:
            self._first_names.setdefault(inode, name)

    def _add_content(self, member: tarfile.TarInfo, fd: int, size: int) -> None:
        parts = extents(fd, size)
        member.size = sum(length for _, length in parts)
        if member.size == size:
            self._add_header(member)
        else:
            self._add_sparse_header(member, parts, size)
        for start, length in parts:
            for offset in range(start, start + length, streams.CHUNK):
                wanted = min(streams.CHUNK, start + length - offset)
                self._write(os.pread(fd, wanted, offset).ljust(wanted, b"\0"))  # It may shrink.
        self._write(bytes(-member.size % tarfile.BLOCKSIZE))

    def _add_header(self, member: tarfile.TarInfo) -> None:
        self._write(member.tobuf(tarfile.PAX_FORMAT, archives.ENCODING))
        self.unpacked_size += on_disk(member.size or len(member.linkname))

    def _add_sparse_header(
        self, member: tarfile.TarInfo, parts: list[tuple[int, int]], size: int
    ) -> None:
        """This is GNU's sparse format 1.0, which `tarfile` reads but does not write."""
        numbers = [len(parts) + 1, *(number for part in parts for number in part), size, 0]
        table = b"".join(b"%d\n" % number for number in numbers)
        table += bytes(-len(table) % tarfile.BLOCKSIZE)
        fields = {"major": "1", "minor": "0", "name": member.name, "realsize": str(size)}
        sparse = {f"GNU.sparse.{key}": value for key, value in fields.items()}
        extended = tarfile.TarInfo("sparse")
        extended.pax_headers = {**member.pax_headers, **sparse}
        # `tarfile` misreads a pax `size` beside these, so a large one is written in GNU's way.
        plain = tarfile.TarInfo("sparse")
        plain.mode, plain.size = member.mode, len(table) + member.size
        plain.mtime = member.mtime
        self._write(extended.tobuf(tarfile.PAX_FORMAT, archives.ENCODING)[: -tarfile.BLOCKSIZE])
        self._write(plain.tobuf(tarfile.GNU_FORMAT) + table)
        self.unpacked_size += on_disk(streams.size_of_extents([*parts, (size, 0)]))
