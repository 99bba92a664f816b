"""Archives as builders really write them, and archives that are damaged or hostile."""

import bz2
import gzip
import hashlib
import lzma
import os
import tarfile
from tarfile import LNKTYPE, SYMTYPE

import pytest

from nodeagent.model import errors
from nodeagent.unpacker.streams import zstd
from tests.rigs.images import (
    ARCHITECTURE,
    Blobs,
    config_of,
    digest_of,
    encoded,
    entry,
    oci_files,
    take_in,
    tar_of,
    traces,
)
from tests.rigs.nodes import Node

OURS, OTHER = tar_of({"which": b"ours"}), tar_of({"which": b"other"})
HERE = {"os": "linux", "architecture": ARCHITECTURE}
BASELINE, LATER = {"amd64": ("v1", "v3"), "arm64": ("v8", "v9")}[ARCHITECTURE]


@pytest.fixture(scope="module")
def small_node(root):
    with Node(root, {"images": {"max_size": "2Mi"}}) as node:
        yield node


def attestation(blobs, **fields):
    statement = blobs.blob({"predicate": {}}, mediaType="application/vnd.in-toto+json")
    return blobs.blob({"config": blobs.blob({}), "layers": [statement]}, **fields)


def of_the_containerd_store():
    blobs = Blobs()
    ours = blobs.image(OURS) | {"platform": HERE}
    unknown = {"os": "unknown", "architecture": "unknown"}
    absent = Blobs().image(OTHER) | {"platform": HERE | {"architecture": "s390x"}}
    inner = blobs.blob({"manifests": [absent, ours, attestation(blobs, platform=unknown)]})
    subject = {"io.containerd.manifest.subject": ours["digest"]}
    return blobs.indexed(inner, blobs.image(OTHER) | {"annotations": subject}, attestation(blobs))


def with_variants():
    blobs = Blobs()
    later = blobs.image(OTHER) | {"platform": HERE | {"variant": LATER}}
    return blobs.indexed(later, blobs.image(OURS) | {"platform": HERE | {"variant": BASELINE}})


def with_the_best_variant_absent():
    blobs = Blobs()
    best = blobs.image(OTHER, compress=bytes) | {"platform": HERE}
    del blobs[f"blobs/{digest_of(OTHER).replace(':', '/')}"]
    listed = [best, blobs.image(OURS) | {"platform": HERE | {"variant": LATER}}]
    return blobs.indexed(blobs.blob({"manifests": listed}))


def under_two_tags():
    blobs = Blobs()
    return blobs.indexed(blobs.image(OURS), blobs.image(OURS, compress=zstd.compress))


def two_images():
    blobs = Blobs()
    return blobs.indexed(blobs.image(OURS), blobs.image(OTHER))


def with_sha512():
    blobs, name = Blobs(), f"sha512:{hashlib.sha512(OURS).hexdigest()}"
    blobs[f"blobs/{name.replace(':', '/')}"] = OURS
    layers = [{"digest": name, "size": len(OURS)}]
    return blobs.indexed(blobs.blob({"config": blobs.blob(config_of([OURS])), "layers": layers}))


def out_of_order():
    blobs = Blobs()
    config, layers = blobs.blob(config_of([OTHER, OURS])), [blobs.blob(OURS), blobs.blob(OTHER)]
    return blobs.indexed(blobs.blob({"config": config, "layers": layers}))


def saved(config=None, layers=("a/layer.tar",), tags=1):
    manifest = [{"Config": "config.json", "RepoTags": None, "Layers": layers}] * tags
    files = {"config.json": encoded(config or config_of([OURS])), "a/layer.tar": OURS}
    return files | {"manifest.json": encoded(manifest)}


def with_a_repeated_layer():
    files = saved(config_of([OURS, OTHER, OURS]), [f"{each}/layer.tar" for each in "abc"])
    return files | {"b/layer.tar": OTHER, "c/layer.tar": (SYMTYPE, "../a/layer.tar")}


def of_the_first_docker(parent="base"):
    return {
        "repositories": encoded({"old": {"latest": "top"}}),
        "top/json": encoded({"id": "top", "parent": parent, "config": {"Cmd": ["sh"]}}),
        "top/layer.tar": OURS,
        "base/json": encoded({"id": "base", "config": None}),
        "base/layer.tar": OTHER,
    }


def in_two_frames(content):
    skippable = b"\x50\x2a\x4d\x18\x01\x00\x00\x00!"
    return skippable + zstd.compress(content[:99]) + zstd.compress(content[99:]) + skippable


GOOD = {
    "containerd store": (of_the_containerd_store(), [OURS]),
    "variants": (with_variants(), [OURS]),
    "absent variant": (with_the_best_variant_absent(), [OURS]),
    "two tags": (under_two_tags(), [OURS]),
    "two tags, saved": (saved(tags=2), [OURS]),
    "empty index": (saved() | {"index.json": b'{"manifests": null}'}, [OURS]),
    "out of order": (out_of_order(), [OTHER, OURS]),
    "sha512": (with_sha512(), [OURS]),
    "repeated layer": (with_a_repeated_layer(), [OURS, OTHER, OURS]),
    "first docker": (of_the_first_docker(), [OTHER, OURS]),
    "./": ({f"./{name}": each for name, each in saved().items()}, [OURS]),
    "/": ({f"/{name}": each for name, each in oci_files(OURS).items()}, [OURS]),
    "no end blocks": (tar_of(saved()).rstrip(b"\0") + bytes(512), [OURS]),
    "no layer": (oci_files(), [b""]),
    "empty layers": (oci_files(b"", OURS, tar_of({})), [b"", OURS, tar_of({})]),
    "zstd frames": (oci_files(OURS, compress=in_two_frames), [OURS]),
    **{
        f"{each.__name__} twice": (
            each.compress(tar_of(oci_files(OURS, compress=each.compress))),
            [OURS],
        )
        for each in (gzip, bz2, lzma, zstd)
    },
}


@pytest.mark.parametrize("kind", GOOD)
def test_an_archive_that_docker_or_containerd_loads_is_imported(small_node, kind):
    archive, layers = GOOD[kind]
    image = take_in(small_node, archive, "good")
    unpacked = {each.read_bytes() for each in small_node.volume.glob("cache/layers/*/root/which")}
    small_node.client.delete_image("good")
    assert image.layers == (*map(digest_of, layers),)
    assert unpacked == {text for text, tar in ((b"ours", OURS), (b"other", OTHER)) if tar in layers}
    assert traces(small_node) == []


ODD = {"cmd": "run it", "Entrypoint": [""], "Env": ["A=\ud800", "B", None], "WorkingDir": "app"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"config": ODD}, ((), ("run it",), {"A": "\ufffd"}, "/app")),
        ({"config": dict.fromkeys(ODD), "os": None, "architecture": ""}, ((), (), {}, "")),
    ],
)
def test_a_config_is_read_as_docker_reads_it(small_node, config, expected):
    text = b"\xef\xbb\xbf" + encoded(config_of([OURS]) | config)
    image = take_in(small_node, saved(text), "odd")
    small_node.client.delete_image("odd")
    assert (image.entry_point, image.command, image.env, image.cwd) == expected
    assert image.digest == digest_of(text)


def with_layer(change):
    files = oci_files({"a": os.urandom(9999)})
    name = next(iter(files))
    return files | {name: change(files[name])}


def with_size(size):
    header = tarfile.TarInfo("b")
    header.size = size
    return OURS[:1024] + header.tobuf(tarfile.GNU_FORMAT) + bytes(1024)


def nested(depth, width):
    blobs = Blobs()
    inner = blobs.image(OURS)
    for _ in range(depth):
        inner = blobs.blob({"manifests": [inner] * width})
    return blobs.indexed(inner)


def links_to_a_lower_file():
    names = [f"name{number}" for number in range(9)]
    lower = {"file": os.urandom(400_000)} | dict.fromkeys(names, (LNKTYPE, "file"))
    return oci_files(lower, {f"new-{name}": (LNKTYPE, name) for name in names})


BAD = {
    "cut short": ("cut short", tar_of(oci_files({"a": os.urandom(99999)}))[:50000]),
    "cut short, gzip": ("cut short", gzip.compress(tar_of(saved()))[:-20]),
    "empty": ("cut short", b""),
    "no tar": ("no tar archive", b"text" * 999),
    "no image": ("no image", {"a": b""}),
    "two images": ("holds 2 images", two_images()),
    "foreign": ("another architecture", oci_files({}, architecture="s390x")),
    "absent layer": ("lacks", dict([*oci_files(OURS).items()][1:])),
    "absent parent": ("lacks the layer", of_the_first_docker("gone")),
    "linked outside": ("lacks", saved() | {"a/layer.tar": (SYMTYPE, "../../../etc/passwd")}),
    "changed": ("does not match its digest", with_layer(lambda each: each[::-1])),
    "other layer": ("does not match its digest", saved(config_of([OTHER]))),
    "path as digest": ("SHA-256", saved({"rootfs": {"diff_ids": ["sha256:../../x"]}})),
    "longer": ("over its stated size", with_layer(lambda each: each + b"x")),
    "bad zstd": ("damaged", oci_files(OURS, compress=lambda each: zstd.compress(each)[:-3])),
    "bad header": ("bad header", oci_files(OTHER, OURS[:1024] + b"x" * 512 + OTHER)),
    "short file": ("ends within an entry", oci_files(with_size(9999))),
    "negative size": ("negative size|bad header", oci_files(with_size(-512))),
    "negative size, outside": ("negative size|bad header", with_size(-512)),
    "NUL": ("NUL", oci_files(OURS, config={"Cmd": ["a\0"]})),
    "large": ("images.max_size", oci_files({"a": os.urandom(3 << 20)})),
    "bomb": ("over the size limit", oci_files({"a": bytes(3 << 20)})),
    "bomb, outside": ("over the size limit", gzip.compress(tar_of({"a": bytes(3 << 20)}))),
    "bomb after the end": ("over the size limit", oci_files(OURS + bytes(3 << 20))),
    "bomb of repeats": ("over the size limit", oci_files(*[{"a": bytes(800_000)}] * 3)),
    "bomb of links": ("over the size limit", links_to_a_lower_file()),
    "bomb of manifests": ("too many manifests", nested(6, 20)),
    "many layers": ("more than 512 layers", oci_files(*[b""] * 513)),
    "deep": ("over the size limit", oci_files({"a/" * 300 + "b": b"", "c/" * 300: b""})),
    "long name": ("too long", oci_files({"a" * 300: entry(type=tarfile.DIRTYPE)})),
    "loop": ("levels of symbolic links", oci_files({"a": (SYMTYPE, "a")}, {"a/b": b""})),
    "hard link": ("leads to no file", oci_files({"a": (LNKTYPE, "../../../../../etc/passwd")})),
    "whiteout": ("leads outside", oci_files(OURS, {".wh...": b""})),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_archive_is_refused_by_name_and_leaves_nothing(small_node, kind):
    words, archive = BAD[kind]
    with pytest.raises(errors.InvalidInputError, match=words):
        take_in(small_node, archive, "bad")
    assert traces(small_node) == []
