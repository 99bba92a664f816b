"""Chooses an archive's image for this machine, and reads its config.

An archive has an OCI index, the manifest.json of `docker save`, or only the chain of directories
that Docker wrote before version 1.10. JSON is read as Go reads it: keys in any case, and null for
what is absent.
"""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import msgspec

from nodeagent.model.errors import quoted
from nodeagent.unpacker.archive import AbsentError, Archive, Layer, check_digest
from nodeagent.unpacker.reporting import BadArchiveError

T = TypeVar("T")

_ALIASES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i386": "386"}
_ARCHITECTURE = _ALIASES.get(os.uname().machine, os.uname().machine)
_RUNNABLE = [_ARCHITECTURE, *["386"] * (_ARCHITECTURE == "amd64")]
_MAX_JSON = 4 * 1024 * 1024
_MAX_NESTING = 8
_MAX_MANIFESTS = 1024
_MAX_LAYERS = 512
_ARTIFACT_ANNOTATIONS = {"io.containerd.manifest.subject", "vnd.docker.reference.type"}
_CONFIG_TYPE = re.compile(r"|.*(image\.config|container\.image|octet-stream).*")
_LAYER_TYPE = re.compile(r"|.*(tar|layer|octet-stream).*")


class _Platform(msgspec.Struct, kw_only=True):
    """A platform is what an image runs on. What it leaves out is taken to fit."""

    os: str = ""
    architecture: str = ""
    variant: str = ""

    def rank(self) -> tuple[int, str] | None:
        """Gives the lowest to the one that is surest to run here, and None if it cannot."""
        architecture = _ALIASES.get(name := self.architecture.lower(), name) or _ARCHITECTURE
        if self.os.lower() not in ("", "linux") or architecture not in _RUNNABLE:
            return None
        return _RUNNABLE.index(architecture), "" if self.variant in ("v1", "v8") else self.variant


class _Descriptor(msgspec.Struct):
    """An OCI descriptor points to a blob by its digest."""

    digest: str
    size: int
    mediatype: str = ""
    platform: _Platform | None = None
    annotations: dict[str, Any] = {}


class _Manifest(msgspec.Struct):
    """This is an OCI image manifest or, if it has `manifests`, an index of them."""

    manifests: list[_Descriptor] = []
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


class _Saved(msgspec.Struct):
    """This is one image's entry in the manifest.json that `docker save` writes."""

    config: str
    layers: list[str] = []


class _Runtime(msgspec.Struct):
    """This is the part of an image's config that says how to run it."""

    entrypoint: list[str] | str = []
    cmd: list[str] | str = []
    env: list[str | None] = []
    workingdir: str = ""


class _RootFs(msgspec.Struct):
    """This lists the digests of an image's layers once they are decompressed."""

    diff_ids: list[str] = []


class _Config(_Platform):
    """This is an image's config, as far as the unpacker uses it."""

    rootfs: _RootFs = msgspec.field(default_factory=_RootFs)
    config: _Runtime = msgspec.field(default_factory=_Runtime)
    parent: str = ""


class Image(NamedTuple):
    """This is one image of an archive."""

    digest: str
    """Of its config. It is empty in the oldest layout, where the config names no layer."""
    config: _Config
    layers: list[Layer]
    rank: tuple[int, str]

    def description(self, diff_ids: list[str]) -> dict[str, object]:
        """Returns the fields of `ImageInfo` that the archive decides."""
        run = self.config.config
        env = [_text(each) for each in run.env if each and each.find("=") > 0]
        settings = {
            "entry_point": _words(run.entrypoint),
            "command": _words(run.cmd),
            "env": dict(each.split("=", 1) for each in env),
            "cwd": os.path.join("/", _text(run.workingdir)) if run.workingdir else "",
            "layers": diff_ids,
        }
        return settings | {"digest": self.digest or _digest_of(msgspec.json.encode(settings))}


class Chooser:
    """The chooser passes over attestations, other platforms and images whose blobs are absent."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._foreign: list[str] = []
        self._absent: list[AbsentError] = []
        self._manifests_read = 0

    def choose(self) -> Image:
        members = self._archive.members
        if "index.json" in members:
            found = self._in_index(self._json("index.json", _Manifest), 0)
            if not found and "manifest.json" in members:
                found = self._saved()
        elif "manifest.json" in members:
            found = self._saved()
        else:
            found = self._chained()
        if len(best := _best(found)) > 1:
            raise BadArchiveError(f"it holds {len(best)} images; save one")
        if best:
            return best[0]
        if self._absent:
            raise self._absent[0]
        if self._foreign:
            kinds = quoted(", ".join([*dict.fromkeys(self._foreign)][:5]))
            raise BadArchiveError(
                f"it is for another architecture, {kinds}, not linux/{_ARCHITECTURE}"
            )
        raise BadArchiveError("its index or manifest leads to no image")

    def _in_index(self, index: _Manifest, depth: int) -> list[Image]:
        found = []
        for each in index.manifests:
            is_artifact = _ARTIFACT_ANNOTATIONS & each.annotations.keys()
            if not is_artifact and (not each.platform or self._rank(each.platform)):
                try:
                    found += self._behind(each, depth)
                except AbsentError as error:
                    self._absent.append(error)
        return found

    def _behind(self, descriptor: _Descriptor, depth: int) -> list[Image]:
        self._manifests_read += 1
        if depth > _MAX_NESTING or self._manifests_read > _MAX_MANIFESTS:
            raise BadArchiveError("its index is too deep, or lists too many manifests")
        manifest = self._json(self._blob(descriptor), _Manifest, descriptor.digest)
        if not manifest.config:  # An index within the index is one image, for many platforms.
            return _best(self._in_index(manifest, depth + 1))[:1]
        if not _CONFIG_TYPE.fullmatch(manifest.config.mediatype) or not all(
            _LAYER_TYPE.fullmatch(each.mediatype) for each in manifest.layers
        ):
            return []
        config = self._read(name := self._blob(manifest.config), manifest.config.digest)
        layers = (Layer(self._blob(each), each.digest) for each in manifest.layers)
        return self._image(name, config, layers, descriptor.platform)

    def _saved(self) -> list[Image]:
        found = []
        if len(listed := self._json("manifest.json", list[_Saved])) > _MAX_MANIFESTS:
            raise BadArchiveError(f"it holds {len(listed)} images; save one")
        for saved in listed:
            named = re.search(
                "(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])", os.path.basename(saved.config)
            )
            config = self._read(saved.config, f"sha256:{named[0]}" if named else "")
            found += self._image(saved.config, config, map(Layer, saved.layers))
        return found

    def _chained(self) -> list[Image]:
        """Reads the oldest layout, where each layer's directory names its parent."""
        names = (name.removesuffix("/layer.tar") for name in self._archive.members)
        ids = [each for each in names if f"{each}/json" in self._archive.members]
        if not (ids := [*dict.fromkeys(ids)]):
            raise BadArchiveError(
                "it has no index.json or manifest.json, so is cut short or no image"
            )
        _require_few(len(ids))
        configs = {each: self._json(f"{each}/json", _Config) for each in ids}
        found = []
        for top in configs.keys() - {each.parent for each in configs.values()}:
            chain = [top]
            while parent := configs[chain[-1]].parent:
                if parent not in configs:
                    raise AbsentError(f"it lacks the layer {quoted(parent)}, so may be cut short")
                chain.append(parent)
                _require_few(len(chain))
            if rank := self._rank(configs[top]):
                layers = [Layer(f"{each}/layer.tar") for each in reversed(chain)]
                found.append(Image("", configs[top], layers, rank))
        return found

    def _image(
        self, name: str, text: bytes, layers: Iterable[Layer], listed_as: _Platform | None = None
    ) -> list[Image]:
        config = _decode(name, text, _Config)
        if not (rank := self._rank(config)):
            return []
        listed, diff_ids = [*layers], config.rootfs.diff_ids
        # Plain layers name their own places, so a manifest that has them out of order still loads.
        if (by_digest := {each.digest: each for each in listed}).keys() == {*diff_ids}:
            listed = [by_digest[each] for each in diff_ids]
        if len(listed) != len(diff_ids):
            raise BadArchiveError("its config and its manifest list different numbers of layers")
        _require_few(len(listed))
        for each in diff_ids:
            if not re.fullmatch("sha256:[0-9a-f]{64}", each):
                raise BadArchiveError(
                    f"its config gives {quoted(each)} as a layer's SHA-256 digest"
                )
        listed = [each._replace(diff_id=id_) for each, id_ in zip(listed, diff_ids, strict=True)]
        rank = max(rank, (listed_as and listed_as.rank()) or rank)
        return [Image(_digest_of(text), config, listed, rank)]

    def _rank(self, platform: _Platform) -> tuple[int, str] | None:
        if not (rank := platform.rank()) and platform.os != "unknown":
            self._foreign.append(f"{platform.os}/{platform.architecture}")
        return rank

    def _blob(self, descriptor: _Descriptor) -> str:
        name = "blobs/" + descriptor.digest.replace(":", "/")
        if (size := self._archive.member(name).size) != descriptor.size:
            how = "over" if size > descriptor.size else "under"
            raise BadArchiveError(f"{quoted(name)} is {how} its stated size of {descriptor.size}")
        return name

    def _read(self, name: str, digest: str = "") -> bytes:
        if len(text := self._archive.open(name).read(_MAX_JSON + 1)) > _MAX_JSON:
            raise BadArchiveError(f"{quoted(name)} is over the limit of 4Mi for JSON")
        if digest:
            check_digest(name, io.BytesIO(text), digest)
        return text

    def _json(self, name: str, kind: type[T], digest: str = "") -> T:
        return _decode(name, self._read(name, digest), kind)


def _best(images: list[Image]) -> list[Image]:
    """Returns those of the best rank. One that is there under several tags counts once."""
    rank = min((each.rank for each in images), default=None)
    best: dict[str, Image] = {}
    for each in images:
        if each.rank == rank:
            best.setdefault(each.digest or each.layers[-1].name, each)
    return [*best.values()]


def _decode(name: str, text: bytes, kind: type[T]) -> T:
    def fold(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {_valid(key).lower(): value for key, value in pairs if value is not None}

    try:
        unmarked = text.decode(errors="replace").removeprefix("\ufeff")
        return msgspec.convert(json.loads(unmarked, object_pairs_hook=fold), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadArchiveError(f"{quoted(name)} is malformed: {error}") from None


def _require_few(layers: int) -> None:
    if layers > _MAX_LAYERS:
        raise BadArchiveError(f"it has more than {_MAX_LAYERS} layers")


def _words(given: list[str] | str) -> list[str]:
    """Docker takes a string for one word, and a lone empty word for none."""
    words = [given] if isinstance(given, str) else given
    return [] if words == [""] else [*map(_text, words)]


def _text(text: str) -> str:
    if "\0" in text:
        raise BadArchiveError("its config holds a NUL character")
    return _valid(text)


def _valid(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
