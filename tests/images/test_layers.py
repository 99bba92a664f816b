"""Layers are stored once on the volume, and go when no image names them."""

import gzip
import shutil
import subprocess

import pytest

from nodeagent.model import errors
from nodeagent.supervisor.images.entries import parts_of
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.unpacker.streams import zstd
from tests.images.layering import WatchedNode, base, layer, said, stock
from tests.rigs.images import cached, digest_of, oci_files, take_in, traces
from tests.rigs.nodes import Node, eventually
from tests.rigs.released import released_env


@pytest.fixture(scope="module", params=["root", "user"])
def shared_node(request):
    with WatchedNode(request.getfixturevalue(request.param), {}) as node:
        yield node


@pytest.fixture
def empty(shared_node):
    yield shared_node
    for each in shared_node.client.images():
        shared_node.client.delete_image(each.name)
    eventually(lambda: not traces(shared_node))


def size_of(*paths):
    command = ["du", "--summarize", "--total", "--block-size=1", *paths]
    return int(subprocess.check_output(command).split()[-2])


def blob_of(node, tar):
    return node.volume / "layers" / digest_of(tar).removeprefix("sha256:")


def test_two_images_that_share_a_base_take_its_space_once_until_both_are_gone(empty):
    def sizes():
        volume = empty.volume
        return size_of(volume / "images", volume / "layers"), size_of(volume / "cache/layers")

    unpacked_before = empty.count("apply", base())
    one = stock(empty, "one", own := layer("one"))
    alone = sizes()
    two = stock(empty, "two", layer("two"))
    assert one.layers == (two.layers[0], digest_of(own))
    for before, after in zip(alone, sizes(), strict=True):
        assert after - before < 100_000 < len(base()) < before
    assert (said(empty, "one"), said(empty, "two")) == ("one", "two")
    assert empty.count("apply", base()) == unpacked_before + 1

    empty.client.delete_image("one")
    assert (blob_of(empty, base()).exists(), blob_of(empty, own).exists()) == (True, False)
    assert (len(cached(empty)), said(empty, "two")) == (2, "two")


def test_a_layer_is_shared_however_it_was_compressed(empty):
    own = layer("one")
    stock(empty, "zstd", own, compress=zstd.compress)
    stock(empty, "plain", own)
    assert blob_of(empty, own).stat().st_nlink == 3
    assert blob_of(empty, own).read_bytes() == zstd.compress(own)


def test_an_import_must_supply_a_layer_that_the_node_already_has(empty):
    secret, other = layer("secret"), layer("others")
    take_in(empty, oci_files(secret), "first")
    before = traces(empty)
    with pytest.raises(errors.InvalidInputError, match="does not match its digest"):
        take_in(empty, oci_files(secret, compress=lambda _: other), "thief")
    with pytest.raises(errors.InvalidInputError, match="lacks"):
        take_in(empty, dict([*oci_files(secret).items()][1:]), "thief")
    assert traces(empty) == before
    assert take_in(empty, oci_files(secret), "honest").layers == (digest_of(secret),)


def test_no_layer_can_take_the_name_of_anothers_entry_in_the_cache(empty):
    stock(empty, "first", secret := layer("secret"))
    lowest, _ = parts_of([digest_of(base()), digest_of(secret)], can_stack=True)
    for below in (digest_of(base()), lowest.key, f"sha256:{lowest.key}"):
        with pytest.raises(errors.InvalidInputError):
            take_in(empty, oci_files(f"{below} {digest_of(secret)}".encode(), base()), "thief")
    assert said(empty, "first") == "secret"


def test_a_damaged_or_padded_blob_is_never_passed_on_to_a_new_image(empty):
    damaged, padded = layer("damaged"), layer("padded")
    stock(empty, "damaged", damaged)
    blob_of(empty, damaged).write_bytes(damaged.replace(b"damaged\0\0", b"changed\0\0", 1))
    for each in cached(empty):
        shutil.rmtree(each)
    with pytest.raises(errors.VolumeError, match=r"does not match its digest.*import it anew"):
        said(empty, "damaged")
    assert len(cached(empty)) == 1
    take_in(
        empty, oci_files(padded, compress=lambda it: gzip.compress(it) + bytes(99999)), "padded"
    )

    stock(empty, "sound", padded, damaged)
    assert [blob_of(empty, each).read_bytes() for each in (padded, damaged)] == [padded, damaged]
    assert said(empty, "sound") == "damaged"


def test_every_name_has_a_directory_of_its_own_and_a_released_name_keeps_its(tmp_path):
    layout, digest = Layout(tmp_path), f"@sha256:{'0' * 64}"
    assert layout.image("team/tool:1.2") == tmp_path / "images/team+tool:1.2"
    long = f"registry.example.com:5000/{'a' * 150}"
    names = [f"{long}/b{digest}", f"{long}/c{digest}", f"{long}:1", f"example.com/a{digest}"]
    for name in names:
        layout.image(name).mkdir(parents=True)
    assert len([*layout.images.iterdir()]) == len(names)


def released_node(account, volume):
    return Node(account, {"state_dir": str(volume)}, env=released_env(account))


def test_a_released_node_shares_the_volume(root):
    with Node(root, {}) as node:
        stock(node, "new", own := layer("new"))
        with released_node(root, node.volume) as old:
            assert stock(old, "old", layer("old")).layers == ()
            assert (node.volume / "images/old/root/name").exists()
            assert (said(old, "old"), said(node, "old"), old.out("echo on")) == ("old", "old", "on")
            assert [each.name for each in old.client.images()] == ["new", "old"]
            with pytest.raises(errors.HostError, match="images/new/root"):
                said(old, "new")
            with node.client.launch(spec={"image": "new"}), pytest.raises(errors.InUseError):
                old.client.delete_image("new")
            old.client.delete_image("new")
            node.client.delete_image("old")
        assert not blob_of(node, own).exists()
        assert (traces(node), (node.volume / "format").read_text()) == ([], "1\n")
