"""Saved files and file calls keep to the volume's floor, a team's quota and an agent's limit."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model import errors
from nodeagent.model.status import State
from nodeagent.model.units import MI
from nodeagent.supervisor.images.entries import ROOT
from nodeagent.supervisor.sandbox.commands.background import MAX_ENDED, MAX_RUNNING
from nodeagent.supervisor.snapshots.merging import MAX_LAYERS, to_merge
from tests.rigs import disks
from tests.rigs.nodes import Node, eventually
from tests.rigs.roots import small_image, stock
from tests.rigs.teams import TeamsNode
from tests.rigs.trees import sh


def leftovers(node):
    return [
        *node.volume.glob("images/.*"),
        *node.volume.glob("hibernated/*"),
        *node.volume.glob("agents/*/workspace.spare*"),
    ]


def test_a_full_volume_fails_a_save_and_harms_nothing(root, agent):
    with (
        disks.mounted(root, "tmpfs", "size=24m") as volume,
        Node(
            root,
            {
                "state_dir": str(volume),
                "cache_dir": str(root.directory()),
                "volume": {"min_free": "2Mi"},
            },
        ) as node,
    ):
        workspace = node.client.workspace(agent)
        workspace.write("file", os.urandom(6 * MI))
        workspace.snapshot("undo")
        workspace.write("new", b"1")
        box = node.client.launch(spec={"hibernate": True})
        sh(box, "head -c 6M /dev/urandom >file")
        process = box.spawn(["cat"])
        (volume / "filler").write_bytes(bytes(7 * MI))
        for call in (
            lambda: box.snapshot("base"),
            box.hibernate,
            lambda: workspace.snapshot("again"),
            lambda: workspace.restore("undo"),
            lambda: workspace.write("new", bytes(6 * MI)),
        ):
            with pytest.raises(errors.VolumeFullError, match="above its floor of 2Mi"):
                call()
        assert (leftovers(node), workspace.read("new")) == ([], b"1")
        assert (box.info().state, process.info().outcome) == (State.RUNNING, None)

        idle = node.client.launch(spec={"hibernate": True, "idle_timeout": "0.3s"})
        sh(idle, "head -c 6M /dev/urandom >file")
        assert (
            "cannot hibernate: the volume has no room"
            in eventually(lambda: idle.info().warnings)[0]
        )
        (volume / "filler").unlink()
        assert idle.wait().state is State.HIBERNATED
        idle.stop()
        assert box.snapshot("base").size_bytes > 6 * MI
        box.stop(0)


@pytest.mark.parametrize("kind", ["snapshot", "hibernated"])
def test_space_is_free_once_saved_files_are_removed_though_they_were_being_unpacked(root, kind):
    cache = root.directory()
    with (
        disks.mounted(root, "tmpfs", "size=512m") as volume,
        Node(root, {"state_dir": str(volume), "cache_dir": str(cache)}) as node,
    ):
        spec = {"hibernate": True, "idle_timeout": "0.5s"} if kind == "hibernated" else {}
        box = node.client.launch(spec=spec)
        sh(box, "head -c 6M /dev/urandom >file; seq 10000 | xargs touch")
        if kind == "snapshot":
            box.snapshot("base")
        eventually(lambda: [*cache.glob(f"layers/*/{ROOT}/1")])
        assert shutil.disk_usage(volume).used > 6 * MI
        node.client.delete_snapshot("base") if kind == "snapshot" else box.stop()
        assert shutil.disk_usage(volume).used < MI


def test_saved_files_count_against_their_teams_quota(root):
    spec = {"ephemeral": True, "hibernate": True, "limits": {"disk": "8Mi"}}
    with TeamsNode(root, red={"disk": "16Mi"}) as node:
        boxes = [
            node.red.launch(spec=spec, agent="red-a"),
            node.blue.launch(spec=spec, agent="blue-a"),
        ]
        for box in boxes:
            sh(box, "head -c 5M /dev/urandom >file")
            box.snapshot("one")
            sh(box, "head -c 5M /dev/urandom >file")
        red, blue = boxes
        blue.snapshot("two")
        with pytest.raises(
            errors.LimitError, match="team red has no room for it in its disk quota"
        ):
            red.snapshot("two")
        red.hibernate()
        with pytest.raises(errors.NodeFullError, match="left of its disk quota"):
            node.red.launch(spec=spec, agent="red-b")
        with pytest.raises(errors.LimitError, match="disk quota of 16Mi"):
            node.red.workspace("red-b").write("file", bytes(7 * MI))
        assert 10 * MI < node.use_of("red").disk_bytes < 11 * MI
        node.red.delete_snapshot("one")
        assert red.files.stat("file").size == 5 * MI
        node.client.sandbox(blue.id).stop(0)
        red.stop(0)


def test_a_policys_disk_limit_bounds_snapshots_taken_at_once(node, agent):
    node.client.set_agent(agent, {"ephemeral": True, "limits": {"disk": "5Mi"}})
    boxes = [node.client.launch(agent=agent) for _ in range(3)]
    for box in boxes:
        sh(box, "head -c 3M /dev/urandom >file")

    def take(box):
        try:
            return box.snapshot(box.id)
        except errors.LimitError as error:
            return str(error)

    with ThreadPoolExecutor(3) as threads:
        [*threads.map(take, boxes)]
    assert len(node.client.snapshots(agent)) <= 1
    if not node.client.snapshots(agent):  # Each may have stood in another's way.
        take(boxes[0])
    (kept,) = node.client.snapshots(agent)
    assert "over the disk limit of 5Mi in its policy" in take(
        next(b for b in boxes if b.id != kept.name)
    )
    node.client.delete_snapshot(kept.name)


def test_a_policys_disk_limit_bounds_hibernations_made_at_once(node, agent):
    node.client.set_agent(agent, {"ephemeral": True, "limits": {"disk": "3Mi"}})
    boxes = [node.client.launch(spec={"hibernate": True}, agent=agent) for _ in range(8)]
    for box in boxes:
        sh(box, "head -c 1100K /dev/urandom >file")

    def hibernate(box):
        with contextlib.suppress(errors.LimitError):
            box.hibernate()

    with ThreadPoolExecutor(8) as threads:
        [*threads.map(hibernate, boxes)]
    [*map(hibernate, boxes)]  # Each may have stood in another's way.
    assert [box.info().state for box in boxes].count(State.HIBERNATED) == 2
    for box in boxes:
        box.stop(0)


def test_what_is_saved_fits_its_bounds_once_it_is_unpacked(root):
    """Zeros take no room on the volume, but they do in the cache."""
    spec = {"ephemeral": True, "hibernate": True, "limits": {"disk": "4Mi"}}
    with TeamsNode(root, red={"disk": "8Mi"}) as node:
        box = node.red.launch(spec=spec, agent="red-a")
        for turn in range(4):
            sh(box, f"echo {turn} >file; head -c 3M /dev/zero >>file")
            box.hibernate()
        sh(box, "head -c 2M /dev/zero >more")
        with pytest.raises(errors.LimitError, match=r"in /workspace .* its disk limit of 4Mi"):
            box.hibernate()
        box.files.remove("more")
        box.hibernate()
        assert box.files.read("file")[:2] == b"3\n"
        box.stop(0)

        stock(node, "small", small_image)
        spec = {"image": "small", "ephemeral": True, "limits": {"disk": "4Mi"}}

        def grow(name, **base):
            with node.red.launch(spec=spec | base, agent="red-a") as fork:
                fork.files.write(f"/workspace/{name}", name.encode() + bytes(3 * MI))
                fork.snapshot(name)

        grow("one")
        grow("two", snapshot="one")
        with pytest.raises(errors.LimitError, match=r"unpacked, .* red's disk quota of 8Mi"):
            grow("three", snapshot="two")
        assert [each.name for each in node.red.snapshots()] == ["one", "two"]


def test_a_teams_changes_to_one_of_the_nodes_images_are_its_share_of_the_cache(root):
    with TeamsNode(root, red={"disk": "12Mi"}, allow_root=True) as node:
        stock(node, "small", small_image)
        spec = {"image": "small", "user": "root", "ephemeral": True}
        for name in ("one", "two", "three"):
            with node.red.launch(spec=spec | {"limits": {"disk": "6Mi"}}, agent="red-a") as box:
                box.files.write("/file", name.encode() + bytes(5 * MI))
                box.snapshot(name)

        def fork(name):
            small = {"snapshot": name, "limits": {"disk": "1Mi"}}
            return node.red.launch(spec=small, agent="red-a")

        with fork("one"), fork("two"), pytest.raises(errors.NodeFullError, match="others in use"):
            fork("three")
        fork("three").stop(0)


def test_writes_with_no_sandbox_keep_to_the_disk_limit(node, agent):
    node.client.set_agent(agent, {"limits": {"disk": "2Mi"}})
    workspace, piece = node.client.workspace(agent), bytes(600_000)
    for _ in range(6):
        workspace.write("replaced", piece)
    workspace.write("second", piece)
    workspace.write("third", piece)
    with pytest.raises(errors.LimitError, match="over its disk limit of 2Mi"):
        workspace.write("fourth", piece)
    workspace.remove("third")
    workspace.write("fourth", piece)
    assert [each.name for each in workspace.list()] == ["fourth", "replaced", "second"]


def test_background_processes_and_their_output_are_bounded(root):
    with Node(root, {"retention": {"output": "1Mi"}}) as node:
        box = node.client.launch()
        early = box.spawn(["head", "-c", "800K", "/dev/zero"])
        assert (len(early.wait().stdout), early.wait().truncated) == (800 * 1024, False)
        loud = box.spawn(["head", "-c", "20M", "/dev/zero"])
        eventually(lambda: loud.info().outcome)
        assert (loud.wait().truncated, early.wait().truncated) == (True, True)
        assert MI // 2 < len(loud.wait().stdout) + len(early.wait().stdout) < 2 * MI

        running = [box.spawn(["cat"]) for _ in range(MAX_RUNNING)]
        with pytest.raises(errors.LimitError, match=f"{MAX_RUNNING} background processes"):
            box.spawn(["true"])
        for process in running:
            process.close_stdin()
        eventually(lambda: all(each.outcome for each in box.processes()))
        assert {each.id for each in box.processes()} == {each.id for each in running[-MAX_ENDED:]}
        assert box.spawn(["true"]).wait().exit_code == 0


def test_only_a_long_list_of_layers_is_merged_and_a_large_base_stays():
    assert to_merge([1] * (MAX_LAYERS - 1)) == 0
    assert to_merge([1] * MAX_LAYERS) == to_merge([9] * 30) == MAX_LAYERS
    assert to_merge([1000, 100, *[1] * (MAX_LAYERS - 2)]) == MAX_LAYERS - 2
    assert to_merge([3**n for n in range(MAX_LAYERS, 0, -1)]) == 4
