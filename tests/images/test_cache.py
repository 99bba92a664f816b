"""The node's cache of unpacked layers: filling it, bounding it, and crashing while at it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model import errors
from nodeagent.supervisor.images.entries import parts_of
from tests.images.layering import WatchedNode, base, layer, said, stock
from tests.rigs.disks import mounted
from tests.rigs.images import cached, digest_of, oci_files, take_in, traces
from tests.rigs.nodes import Node, eventually
from tests.rigs.overrides import with_overrides
from tests.volume.test_formats import restored

MI = 1 << 20


def names_cached(node, cache=None):
    return {path.name for each in cached(node, cache) for path in each.glob("root/data/*")}


def beside(node, cache):
    return WatchedNode(node.account, {"state_dir": str(node.volume), "cache_dir": str(cache)})


def test_a_node_that_uses_no_image_makes_no_cache(root):
    with Node(root, {}) as node:
        assert node.out("echo on") == "on"
        assert not (node.volume / "cache").exists()
        take_in(node, oci_files(layer("one")), "one")
        assert (node.volume / "cache").stat().st_mode & 0o777 == 0o700


def test_the_volume_itself_cannot_be_the_cache(root):
    same = str(root.directory())
    config = root.file(root.directory() / "config.json", {"state_dir": same, "cache_dir": same})
    assert "cache_dir: is the volume" in root.cli("--config", config, "run", "true").stderr


def test_nor_can_a_second_mount_of_the_volume(root):
    volume, cache = str(root.directory()), str(root.directory())
    config = root.file(root.directory() / "config.json", {"state_dir": volume, "cache_dir": cache})
    bind = ["unshare", "--mount", "sh", "-c", f'mount --bind {volume} {cache} && exec "$@"', "-"]
    refused = root.cli("--config", config, "run", "true", before=bind)
    assert "cache_dir: is the volume" in refused.stderr


def test_a_cold_cache_is_filled_once_for_all_launches_and_supervisors(anyone):
    own, cache = layer("one"), anyone.directory() / "cache"
    with Node(anyone, {}) as node, ThreadPoolExecutor(8) as threads:
        stock(node, "one", own)
        with beside(node, cache) as first, beside(node, cache) as second:
            first.hold(own)
            launches = [threads.submit(said, first, "one")]
            first.wait_until_held(own)
            launches += [threads.submit(said, each, "one") for each in (first, second) * 3]
            eventually(lambda: len([*node.volume.glob("images/one/users/*")]) == 7)
            first.hold(None)
            assert [each.result() for each in launches] == ["one"] * 7
            counts = [it.count("apply", each) for it in (first, second) for each in (base(), own)]
            assert counts == [1, 1, 0, 0]

            for blob in node.volume.glob("layers/*"):  # A warm launch reads none.
                blob.write_bytes(b"")
            assert said(second, "one") == "one"
            node.client.delete_image("one")
            first.restart()
            eventually(lambda: not cached(node, cache))


def test_the_least_recently_used_go_first_and_never_those_in_use(anyone):
    size = f"{(len(base()) + 2 * MI + MI // 2) // 1024}Ki"
    with Node(anyone, {"images": {"cache_size": size}}) as node, node.sibling() as other:
        for name in "ab":
            stock(node, name, layer(name, MI))
        assert said(node, "a") == "a"
        stock(node, "c", layer("c", MI))
        assert names_cached(node) == {"a", "c"}
        with other.client.launch(spec={"image": "a"}) as held:
            assert (said(node, "c"), said(node, "b")) == ("c", "b")
            assert names_cached(node) == {"a", "b"}
            is_full = pytest.raises(errors.NodeFullError, match=r"images\.cache_size")
            with node.client.launch(spec={"image": "b"}), is_full:
                said(node, "c")
            assert held.exec(["/busybox", "cat", "/name"]).stdout == b"a"
        assert said(node, "c") == "c"


def test_the_cache_keeps_its_disk_above_the_floor(root):
    with (
        mounted(root, "tmpfs", "size=8m") as cache,
        Node(root, {"cache_dir": str(cache), "volume": {"min_free": "3Mi"}}) as node,
    ):
        for name in "abc":
            take_in(node, oci_files(layer(name, 2 * MI), compress=bytes), name)
        assert names_cached(node, cache) == {"b", "c"}
        with pytest.raises(errors.VolumeFullError, match="above its floor of 3Mi"):
            take_in(node, oci_files(layer("large", 6 * MI), compress=bytes), "large")
        assert [each.name for each in node.client.images()] == ["a", "b", "c"]


def test_a_cache_with_no_idmapped_mounts_still_serves_what_all_may_read(root):
    top = root.directory()
    for name in ("lower", "upper", "work"):
        (top / name).mkdir()
    layers = f"lowerdir={top}/lower,upperdir={top}/upper,workdir={top}/work"
    with mounted(root, "overlay", layers) as cache, Node(root, {"cache_dir": str(cache)}) as node:
        stock(node, "one", layer("one"))
        assert said(node, "one") == "one"


def test_a_cache_on_the_volume_gives_way_to_an_import_and_a_workspace(root):
    no_upkeep = with_overrides({"nodeagent.supervisor.governance.polling._UPKEEP_SECONDS": 10**9})
    with (
        mounted(root, "tmpfs", "size=12m") as disk,
        Node(root, {"state_dir": str(disk), "volume": {"min_free": "1Mi"}}, no_upkeep) as node,
    ):
        take_in(node, oci_files({"data/zeros": bytes(9 * MI)}), "zeros")
        take_in(node, oci_files(layer("next", 3 * MI), compress=bytes), "next")
        assert names_cached(node) == {"next"}
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - MI // 2))
        with node.client.launch(agent="writer") as sandbox:
            eventually(lambda: shutil.disk_usage(disk).free > 3 * MI)
            assert sandbox.exec(["sh", "-c", "head -c 1M /dev/zero >file"]).exit_code == 0
        assert cached(node) == []


def test_a_long_chain_is_flattened_at_the_bottom(root):
    layers = [{f"n/{n}": b"", f"n/.wh.{n - 2}": b"", "name": b"%d" % n} for n in range(34)]
    with Node(root, {}) as node:
        assert len(stock(node, "long", *layers).layers) == 35
        assert len(cached(node)) == 19
        assert (said(node, "long"), said(node, "long", "ls", "/n")) == ("33", "32\n33\n")


def test_every_chain_fits_in_the_options_of_one_mount():
    diff_ids = [digest_of(b"%d" % number) for number in range(512)]
    for length in range(1, 513):
        parts = parts_of(diff_ids[:length], can_stack=True)
        assert [id_ for each in parts for id_ in each.layers] == diff_ids[:length]
        assert sum(len(f"/tmp/image/{each.key}/root:") for each in parts) < 3500


@pytest.mark.parametrize("during", ["import", "launch"])
def test_a_kill_while_a_layer_is_unpacked_leaks_nothing(anyone, during):
    own = layer("one")
    with WatchedNode(anyone, {}) as node, ThreadPoolExecutor() as threads:
        if during == "launch":
            stock(node, "one", own)
            shutil.rmtree(node.volume / "cache/layers")
        node.hold(own)
        doomed = (said, node, "one") if during == "launch" else (stock, node, "one", own)
        call = threads.submit(*doomed)
        node.wait_until_held(own)
        assert len(cached(node)) == 2
        unpackers = node.sandbox_processes()
        node.process.kill()
        assert isinstance(call.exception(), errors.UnavailableError)
        eventually(lambda: not any(each.is_running() for each in unpackers))
        node.hold(None)
        node.crash()
        if during == "launch":
            assert said(node, "one") == "one"
            node.client.delete_image("one")
        eventually(lambda: not traces(node))


def test_neither_a_stop_nor_a_halt_waits_for_an_image_to_be_unpacked(root):
    own = layer("one")
    with WatchedNode(root, {}) as node, ThreadPoolExecutor() as threads:
        stock(node, "one", own)
        shutil.rmtree(node.volume / "cache/layers")
        node.hold(own)
        first = threads.submit(said, node, "one")
        node.wait_until_held(own)
        (starting,) = node.client.sandboxes()
        second = threads.submit(said, node, "one")
        node.client.sandbox(starting.id).stop()
        assert "stopped while its image was being unpacked" in str(first.exception())
        node.wait_until_held(own, times=2)
        node.client.halt("drill")
        assert isinstance(second.exception(), errors.HaltedError)
        assert (len(cached(node)), node.sandbox_processes()) == (1, [])
        node.client.lift("over")
        node.hold(None)
        assert said(node, "one") == "one"


def test_an_unpacker_that_is_killed_fails_its_import_by_name(root):
    own = layer("one")
    with WatchedNode(root, {}) as node, ThreadPoolExecutor() as threads:
        node.hold(own)
        call = threads.submit(stock, node, "one", own)
        node.wait_until_held(own)
        (unpacker,) = node.sandbox_processes()
        with open(f"/proc/{unpacker.pid}/status") as status:
            assert "CapPrm:\t0000000000000000\n" in status
        unpacker.kill()
        node.hold(None)
        assert "the unpacker ended" in str(call.exception())
        assert traces(node) == []


def test_an_image_of_format_1_is_copied_from_a_volume_that_is_not_local(root):
    remote = with_overrides({"nodeagent.supervisor.storage.storage._LOCAL": ()})
    config = restored(root, "1-governed") | {"cache_dir": str(cache := root.directory())}
    with Node(root, config, before=remote) as node:
        node.client.lift("over")
        shutil.copy(shutil.which("busybox"), node.volume / "images/team+data/root")
        with node.client.launch(spec={"image": "team/data"}) as sandbox:
            assert sandbox.exec(["/busybox", "ls", "/app"]).stdout == b"greeting\n"
        assert [each.suffix for each in cached(node, cache)] == [".copy"]
        node.client.delete_image("team/data")
        assert cached(node, cache) == []
