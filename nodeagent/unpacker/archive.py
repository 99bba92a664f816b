"""Finds an image's config and layers in an OCI or `docker save` archive, and checks each digest."""

import bz2  # noqa: F401 (loaded now: in the new root there is no library to load it from)
import contextlib
import gzip
import hashlib
import io
import lzma  # noqa: F401
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from nodeagent.model.errors import quoted

T = TypeVar("T")

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
_MAX_JSON = 4 * 1024 * 1024
_MAX_NESTING = 4
_EMPTY_DIGEST = f"sha256:{hashlib.sha256().hexdigest()}"
"""Some builders write an empty layer as no bytes at all, which `tarfile` takes for damage."""


class BadArchiveError(Exception):
    """The archive is damaged, unsafe or not for this machine. The message is shown to the user."""


class _Descriptor(msgspec.Struct):
    """An OCI descriptor points to a blob by its digest."""

    digest: str
    size: int
    platform: dict[str, Any] | None = None


class _Manifest(msgspec.Struct):
    """This is an OCI image manifest or, if it has `manifests`, an index of them."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


class _Saved(msgspec.Struct, rename="pascal"):
    """This is one image's entry in the manifest.json that `docker save` writes."""

    config: str
    layers: list[str]


class _Runtime(msgspec.Struct, rename="pascal"):
    """This is the part of an image's config that says how to run it."""

    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    env: list[str] | None = None
    working_dir: str | None = None


class _RootFs(msgspec.Struct):
    """This lists the digests of an image's layers once they are decompressed."""

    diff_ids: list[str] = []


class _Config(msgspec.Struct):
    """This is an image's config, as far as the unpacker uses it."""

    architecture: str
    os: str
    rootfs: _RootFs
    config: _Runtime | None = None


class Layer(NamedTuple):
    """A layer is a member of the archive, with the digest that its decompressed bytes must have."""

    name: str
    size: int
    diff_id: str


class _Hashing(io.RawIOBase):
    """This stream hashes all that is read through it."""

    def __init__(self, source: IO[bytes] | gzip.GzipFile) -> None:
        self._source = source
        self.hash = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.hash.update(data := self._source.read(size))
        return data


class Archive:
    """An archive holds one image for this machine. Opening it finds the layers and the config."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._tar = tarfile.open(fileobj=file)  # noqa: SIM115
        except tarfile.ReadError:
            raise BadArchiveError("it is cut short, or is no tar archive") from None
        self._members = {os.path.normpath(each.name): each for each in self._tar}
        config_name, layer_names = self._find_parts()
        config = self._json(config_name, _Config)
        if (config.os, config.architecture) != ("linux", _ARCHITECTURE):
            raise _foreign(f"{config.os}/{config.architecture}")
        if len(config.rootfs.diff_ids) != len(layer_names):
            raise BadArchiveError("its config and its manifest list different numbers of layers")
        pairs = zip(layer_names, config.rootfs.diff_ids, strict=True)
        self.layers = [
            Layer(name, self._open(name).seek(0, os.SEEK_END), diff) for name, diff in pairs
        ]
        run = config.config or _Runtime()
        if "\\u0000" in msgspec.json.encode(run).decode():
            raise BadArchiveError("its config holds a NUL character")
        self.cwd = os.path.join("/", run.working_dir) if run.working_dir else ""
        self.description: dict[str, object] = {
            "digest": self._digest_of(config_name),
            "entry_point": run.entrypoint or [],
            "command": run.cmd or [],
            "env": dict(each.split("=", 1) for each in run.env or [] if each.find("=") > 0),
            "cwd": self.cwd,
        }

    @contextlib.contextmanager
    def opened(self, layer: Layer) -> Iterator[tuple[tarfile.TarFile, Callable[[], int]]]:
        """Yields the layer's entries and a function that tells how many bytes have been read.

        The layer's digest is checked when the block ends.
        """
        packed = self._open(layer.name)
        magic, _ = packed.read(4), packed.seek(0)
        if magic == b"\x28\xb5\x2f\xfd":
            raise BadArchiveError("a layer is compressed with zstd; export it with gzip")
        content = _Hashing(gzip.GzipFile(fileobj=packed) if magic[:2] == b"\x1f\x8b" else packed)
        tar = io.BytesIO(bytes(tarfile.BLOCKSIZE)) if layer.diff_id == _EMPTY_DIGEST else content
        with tarfile.open(fileobj=tar, mode="r|") as entries:
            yield entries, packed.tell
        while content.read(1 << 20):
            pass
        if f"sha256:{content.hash.hexdigest()}" != layer.diff_id:
            raise BadArchiveError(f"the layer {quoted(layer.name)} does not match its digest")

    def _find_parts(self) -> tuple[str, list[str]]:
        if "index.json" in self._members:
            manifest = self._json("index.json", _Manifest)
            for _ in range(_MAX_NESTING):
                if manifest.manifests is not None:
                    manifest = self._json(
                        self._blob(_for_this_machine(manifest.manifests)), _Manifest
                    )
            if not manifest.config:
                raise BadArchiveError("its index leads to no image")
            return self._blob(manifest.config), [*map(self._blob, manifest.layers)]
        if "manifest.json" not in self._members:
            raise BadArchiveError(
                "it has no index.json or manifest.json, so is cut short or no image"
            )
        saved = self._json("manifest.json", list[_Saved])
        if len(saved) != 1:
            raise BadArchiveError(f"it holds {len(saved)} images; save one")
        named = re.search("[0-9a-f]{64}", config := saved[0].config)
        if named and self._digest_of(config) != f"sha256:{named[0]}":
            raise BadArchiveError(f"the config {quoted(config)} does not match its digest")
        return config, saved[0].layers

    def _blob(self, descriptor: _Descriptor) -> str:
        name = "blobs/" + descriptor.digest.replace(":", "/")
        if (size := self._open(name).seek(0, os.SEEK_END)) != descriptor.size:
            how = "over" if size > descriptor.size else "under"
            raise BadArchiveError(f"{quoted(name)} is {how} its stated size of {descriptor.size}")
        if self._digest_of(name) != descriptor.digest:
            raise BadArchiveError(f"{quoted(name)} does not match its digest")
        return name

    def _digest_of(self, name: str) -> str:
        file: Any = self._open(name)
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"

    def _json(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self._open(name).read(_MAX_JSON), type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadArchiveError(f"{quoted(name)} is malformed: {error}") from None

    def _open(self, name: str) -> IO[bytes]:
        """Opens a member. A link is followed only within the archive."""
        with contextlib.suppress(KeyError, RecursionError):
            if file := self._tar.extractfile(self._members[os.path.normpath(name)]):
                return file
        raise BadArchiveError(f"it lacks {quoted(name)}, so may be cut short")


def _for_this_machine(listed: list[_Descriptor]) -> _Descriptor:
    def platform(each: _Descriptor) -> tuple[str, ...]:
        return tuple(str((each.platform or {}).get(key)) for key in ("os", "architecture"))

    fitting = {
        each.digest: each
        for each in listed
        if not each.platform or platform(each) == ("linux", _ARCHITECTURE)
    }
    if listed and not fitting:
        raise _foreign(", ".join("/".join(platform(each)) for each in listed[:5]))
    if len(fitting) != 1:
        raise BadArchiveError(f"it holds {len(fitting)} images; save one")
    return fitting.popitem()[1]


def _foreign(kinds: str) -> BadArchiveError:
    return BadArchiveError(
        f"it is for another architecture, {quoted(kinds)}, not linux/{_ARCHITECTURE}"
    )
