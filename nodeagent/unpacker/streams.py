"""Decompresses, hashes and reads tar streams."""

import bz2
import gzip
import hashlib
import lzma
import os
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Self

from nodeagent.unpacker.reporting import BadArchiveError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

CHUNK = 1 << 20
DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""The libraries raise these for bad data, and gzip and bz2 also an OSError with no number."""

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,  # It may start with a skippable frame.
}


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Goes by the first bytes, as Docker does. Returns the file itself if it is plain."""
    file.seek(0)
    start, _ = file.read(10), file.seek(0)
    return next(
        (open_(file) for magic, open_ in _DECOMPRESSORS.items() if re.match(magic, start)), file
    )


class Content:
    """This is a layer's decompressed bytes, which are read only forwards and hashed on the way.

    Zeros follow them, since some builders leave out a tar's last padding and its end blocks.
    """

    def __init__(self, blob: IO[bytes], on_read: Callable[[int], None]) -> None:
        """`on_read` is told the length so far."""
        self.length = 0
        self._source = decompressed(blob)
        self._on_read = on_read
        self._hash = hashlib.sha256()
        self._position = 0

    def read_present(self, size: int) -> bytes:
        """Is `read` without the zeros."""
        if size < 0:
            raise tarfile.ReadError("an entry has a negative size")
        self._hash.update(data := self._source.read(size))
        self.length += len(data)
        self._position += len(data)
        self._on_read(self.length)
        return data

    def read(self, size: int) -> bytes:
        data = self.read_present(size)
        self._position += (missing := size - len(data))
        if self._position - self.length > 3 * tarfile.BLOCKSIZE:
            raise EOFError("a layer ends within an entry")
        return data + bytes(missing)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while position != self._position:
            self.read(min(position - self._position, CHUNK))

    def digest(self) -> str:
        """Reads the rest, and returns the digest of the whole."""
        while self.read_present(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"


class _Entry(tarfile.TarInfo):
    """`tarfile` takes a bad header for the end, and can be led in a circle by a negative size."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        start = tar.offset
        try:
            entry = super().fromtarfile(tar)
        except tarfile.InvalidHeaderError:  # type: ignore[attr-defined]
            if not start:
                raise
            raise BadArchiveError("it is damaged: an entry has a bad header") from None
        if entry.size < 0 or tar.offset <= start:
            raise BadArchiveError("it is damaged: an entry has a negative size")
        return entry


def open_tar(file: Any) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=file, tarinfo=_Entry)


def entries_of(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yields each entry, and does not keep them as `tarfile` would."""
    kept: list[tarfile.TarInfo] = tar.members  # type: ignore[attr-defined]
    while kept and (entry := tar.next()):  # Opening it has read the first, if there is any.
        yield entry
        del kept[1:]


def _extents(entry: tarfile.TarInfo) -> list[tuple[int, int]]:
    """Returns the offset and the size of each part of a file that is not a hole."""
    extents: list[tuple[int, int]] | None = entry.sparse  # type: ignore[assignment]
    return [(0, entry.size)] if extents is None else [each for each in extents if each[1]]


def stored_size(entry: tarfile.TarInfo) -> int:
    if not entry.issparse():
        return entry.size
    return size_of_extents(_extents(entry))


def size_of_extents(extents: Iterable[tuple[int, int]]) -> int:
    return sum(abs(size) + 2 * 4096 for _, size in extents)  # Each may start mid-block.


def copy_content(entry: tarfile.TarInfo, content: Content, file: IO[bytes]) -> None:
    """Writes the entry that has just been read to an empty file, and keeps its holes."""
    for offset, size in _extents(entry):
        file.seek(offset)
        left = size
        while left:
            if not (chunk := content.read_present(min(left, CHUNK))):
                raise EOFError("a layer ends within an entry")
            left -= file.write(chunk)
    if entry.issparse():
        file.truncate(entry.size)


def clamped(name: str) -> str:
    """Returns the name as an absolute path. A `..` at the root stays there, as in containerd."""
    return os.path.normpath("/" + name.lstrip("/"))
