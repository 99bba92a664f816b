"""Finds the members of an image's archive, and copies out its layers with their digests checked."""

import hashlib
import os
import tarfile
from typing import IO, NamedTuple

from nodeagent.model.errors import quoted
from nodeagent.model.units import Size
from nodeagent.unpacker import streams
from nodeagent.unpacker.reporting import BadArchiveError, Meter

_MAX_LINKS = 16
_SCRATCH = "scratch"


class AbsentError(BadArchiveError):
    """The archive lacks a member that one of its manifests names."""


class Layer(NamedTuple):
    """A layer is a member of the archive, with the digests that it must have, where known."""

    name: str
    digest: str = ""
    diff_id: str = ""
    """The digest of its decompressed bytes."""


class Archive:
    """An archive is a tar file, which may be compressed as a whole."""

    def __init__(self, file: IO[bytes], meter: Meter, max_size: int) -> None:
        self.lengths: dict[str, int] = {}
        """The decompressed length of each layer that has been copied out, by its diff id."""
        self._meter = meter
        self._max_size = max_size
        if (content := streams.decompressed(file)) is not file:
            file = self._unwrap(content)  # Seeking back would decompress it all again.
        try:
            self._tar = streams.open_tar(file)
        except tarfile.ReadError:
            raise BadArchiveError("it is cut short, or is no tar archive") from None
        self.members = {streams.clamped(each.name)[1:]: each for each in self._tar}

    def member(self, name: str) -> tarfile.TarInfo:
        """Finds a file. A link is followed only within the archive."""
        path = name
        for _ in range(_MAX_LINKS):
            if not (found := self.members.get(streams.clamped(path)[1:])):
                break
            if found.isreg():
                return found
            path = os.path.join(os.path.dirname(path) if found.issym() else "", found.linkname)
        raise AbsentError(f"it lacks {quoted(name)}, so may be cut short")

    def open(self, name: str) -> IO[bytes]:
        file = self._tar.extractfile(self.member(name))
        assert file
        return file

    def copy_out(self, layers: list[Layer]) -> list[str]:
        """Writes each to a file that is named by its diff id, and returns those ids."""
        done, total = 0, sum(self.member(each.name).size for each in set(layers))
        diff_ids = {}
        for layer in dict.fromkeys(layers):
            diff_ids[layer] = self._copy_out(layer, done, total)
            done += self.member(layer.name).size
        if not layers:  # An image with no files still needs a directory to mount.
            self.lengths[empty := f"sha256:{hashlib.sha256().hexdigest()}"] = 0
            os.close(os.open(empty.removeprefix("sha256:"), os.O_CREAT, 0o600))
            return [empty]
        return [diff_ids[each] for each in layers]

    def _copy_out(self, layer: Layer, done: int, total: int) -> str:
        def on_read(length: int) -> None:
            self._require_within_limit(before + length)
            self._meter.progress(done + copy.tell(), total)

        before = sum(self.lengths.values())
        self._require_within_limit(size := self.member(layer.name).size)
        self._meter.take(size)
        with self.open(layer.name) as source, open(_SCRATCH, "x+b") as copy:
            while chunk := source.read(streams.CHUNK):
                copy.write(chunk)
            if layer.digest:
                copy.seek(0)
                check_digest(layer.name, copy, layer.digest)
            content = streams.Content(copy, on_read)
            diff_id = content.digest()
            if layer.diff_id not in ("", diff_id):
                raise BadArchiveError(f"the layer {quoted(layer.name)} does not match its digest")
            copy.flush()
            os.fsync(copy.fileno())
        os.rename(_SCRATCH, diff_id.removeprefix("sha256:"))
        self.lengths[diff_id] = content.length
        return diff_id

    def _unwrap(self, content: IO[bytes]) -> IO[bytes]:
        plain = open("archive", "x+b")  # noqa: SIM115
        os.unlink("archive")
        while chunk := content.read(streams.CHUNK):
            self._require_within_limit(plain.tell() + len(chunk))
            self._meter.take(len(chunk))
            plain.write(chunk)
        plain.seek(0)
        return plain

    def _require_within_limit(self, size: int) -> None:
        if size > self._max_size:
            raise BadArchiveError(
                f"unpacked, it is over the size limit of {Size(self._max_size)}; "
                "see images.max_size"
            )


def check_digest(name: str, file: IO[bytes], digest: str) -> None:
    algorithm, _, expected = digest.partition(":")
    if algorithm not in ("sha256", "sha384", "sha512"):
        raise BadArchiveError(f"{quoted(name)} has a kind of digest that is unknown")
    if hashlib.file_digest(file, algorithm).hexdigest() != expected:  # type: ignore[call-overload]
        raise BadArchiveError(f"{quoted(name)} does not match its digest")
