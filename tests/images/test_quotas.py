"""What one team's images may take of the volume, the cache and the node's unpackers."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent.model import errors
from nodeagent.supervisor.images.importing import MAX_IMPORTS_OF_A_TEAM
from nodeagent.supervisor.images.unpacker_link import JOBS_FOR_EACH
from nodeagent.v1 import image_pb2 as pb
from nodeagent.v1.image_pb2_grpc import ImageServiceStub
from tests.images.layering import WatchedNode, base, layer
from tests.rigs.disks import mounted
from tests.rigs.images import cached, oci_files, tar_of, traces
from tests.rigs.nodes import Node, eventually
from tests.rigs.overrides import with_overrides
from tests.rigs.teams import TeamsNode

MI = 1 << 20
TEAMS = {"teams": {team: {"agents": [f"{team}-*"]} for team in ("red", "blue")}}


class WatchedTeamsNode(TeamsNode, WatchedNode):
    pass


def take(node, team, name, *layers, client=None, **config):
    path = node.account.directory() / "image.tar"
    path.write_bytes(tar_of(oci_files(*layers, **config)))
    return (client or node.client).import_image(path, name, team=team)


@contextlib.contextmanager
def only_stated(node, *sizes):
    """Imports of the team red that send no data while the block runs."""

    def unfinished(number, size):
        yield pb.ImportImageRequest(start={"name": f"{number}", "team": "red", "size_bytes": size})
        over.wait()

    over = threading.Event()
    with grpc.insecure_channel(node.address) as channel:
        api = ImageServiceStub(channel)
        calls = [api.ImportImage(unfinished(*each)) for each in enumerate(sizes)]
        try:
            assert {next(each).progress.step for each in calls} == {"receiving"}
            yield
        finally:
            over.set()


def test_a_team_has_images_of_its_own_within_its_quota(root):
    shared = layer("shared", 600_000)
    with TeamsNode(root, red={"disk": "2Mi"}) as node:
        assert take(node, "red", "one", shared, layer("one")).team == "red"
        take(node, "red", "two", shared, layer("two"))
        take(node, "blue", "one", large := layer("large", 1_600_000))
        before = traces(node)
        with pytest.raises(errors.LimitError, match="disk quota of 2Mi"):
            take(node, "red", "three", shared, large)
        with pytest.raises(errors.LimitError, match="left of its disk quota of 2Mi"):
            take(node, "red", "three", large)
        assert traces(node) == before
        with pytest.raises(errors.NodeFullError, match="disk quota of 2Mi"):
            node.sh("true", {"limits": {"disk": "1536Ki"}}, agent="red-1")
        assert node.sh("true", {"limits": {"disk": "1Mi"}}, agent="red-1").exit_code == 0

        take(node, "", "common", shared)
        with pytest.raises(errors.ConflictError):
            take(node, "red", "common", shared)
        listed = [(each.name, each.team) for each in node.client.images()]
        assert listed == [("common", ""), ("one", "blue"), ("one", "red"), ("two", "red")]
        with pytest.raises(errors.NotFoundError, match="two is the team red's; name that team"):
            node.client.delete_image("two")
        for name in ("one", "two"):
            node.client.delete_image(name, team="red")
        take(node, "red", "three", large)


def test_one_team_cannot_take_all_of_the_nodes_imports(root):
    with Node(root, TEAMS) as node, only_stated(node, *[1] * MAX_IMPORTS_OF_A_TEAM):
        with pytest.raises(errors.LimitError, match="the team red is at its limit"):
            take(node, "red", "more", {})
        assert take(node, "blue", "more", {}).team == "blue"


def test_a_size_that_is_only_stated_takes_no_room(root):
    with mounted(root, "tmpfs", "size=20m") as disk:
        config = TEAMS | {"state_dir": str(disk), "volume": {"min_free": "1Mi"}}
        with Node(root, config) as node:
            take(node, "blue", "first", layer("first", 2 * MI))
            with only_stated(node, 18 * MI):
                assert len(cached(node)) == 1
                take(node, "blue", "second", layer("second", 2 * MI))
            with pytest.raises(grpc.RpcError, match="no room"), only_stated(node, 20 * MI):
                pass
            assert len(cached(node)) == 2


def test_an_archive_is_refused_once_it_would_take_the_volume_under_its_floor(root):
    with mounted(root, "tmpfs", "size=40m") as disk:
        config = TEAMS | {"state_dir": str(disk), "volume": {"min_free": "1Mi"}}
        with Node(root, config) as node:
            (filler := disk / "filler").write_bytes(bytes(34 * MI))
            with pytest.raises(errors.VolumeFullError, match="no room for the archive"):
                take(node, "blue", "large", layer("large", 6 * MI))
            eventually(lambda: not traces(node))
            filler.unlink()
            assert take(node, "blue", "large", layer("large", 6 * MI))


def test_a_teams_archives_under_way_stay_within_its_quota(root):
    with TeamsNode(root, red={"disk": "2Mi"}) as node, only_stated(node, MI):
        with pytest.raises(errors.LimitError, match="with those that are under way"):
            take(node, "red", "large", layer("large", MI))
        assert take(node, "red", "small", layer("small"))


def test_a_teams_images_in_use_stay_within_its_quota_once_unpacked(root):
    def launch(image):
        spec = {"image": image, "limits": {"disk": "1Mi"}}
        return node.client.launch(["/busybox", "sleep", "999"], spec, agent="red-1")

    with TeamsNode(root, red={"disk": "16Mi"}) as node:
        with pytest.raises(errors.LimitError, match="unpacked, the image is over the team red's"):
            take(node, "red", "zeros", {"zeros": bytes(17 * MI)})
        for team, name in [("red", "a"), ("red", "b"), ("", "common")]:
            take(node, team, name, base(), {name: bytes(9 * MI)})
        *of_a, _ = [launch(name) for name in ("a", "a", "common")]
        with pytest.raises(errors.NodeFullError, match="its team's others in use"):
            launch("b")
        for each in of_a:
            each.stop(0)
        assert launch("b").info().state == "running"


def test_so_do_those_that_are_still_being_unpacked(root):
    slow = tar_of({"zeros": bytes(9 * MI)})
    with WatchedTeamsNode(root, red={"disk": "16Mi"}) as node, ThreadPoolExecutor() as threads:
        node.hold(slow)
        first = threads.submit(take, node, "red", "first", slow)
        node.wait_until_held(slow)
        with pytest.raises(errors.NodeFullError, match="its team's others in use"):
            take(node, "red", "second", {"more": bytes(9 * MI)})
        node.hold(None)
        assert first.result()
        assert take(node, "red", "second", {"more": bytes(9 * MI)})


def test_a_team_whose_unpackers_are_busy_holds_up_no_other(root):
    def run(team):
        command, spec = ["/busybox", "true"], {"image": "common"}
        return node.client.run(command, spec, agent=f"{team}-1").exit_code

    slow = layer("slow")
    with WatchedTeamsNode(root) as node, ThreadPoolExecutor(8) as threads:
        take(node, "", "common", base())
        shutil.rmtree(node.volume / "cache/layers")
        node.hold(slow)
        red = node.red
        imports = [
            threads.submit(take, node, "red", f"{n}", layer(f"{n}"), slow, client=red)
            for n in range(JOBS_FOR_EACH)
        ]
        node.wait_until_held(slow, JOBS_FOR_EACH)
        waiting = threads.submit(run, "red")
        eventually(lambda: [*node.volume.glob("images/common/users/*")])
        assert (run("blue"), any(each.done() for each in imports)) == (0, False)
        node.hold(None)
        assert [waiting.result(), *(each.result().team for each in imports)] == [0, *["red"] * 4]


def test_no_team_can_make_the_list_of_images_too_long_to_read(root):
    small_pages = with_overrides({"nodeagent.supervisor.api.image_service._PAGE_BYTES": 100_000})
    with Node(root, TEAMS, small_pages) as node, grpc.insecure_channel(node.address) as channel:
        with pytest.raises(errors.InvalidInputError, match="variables and command are over 256Ki"):
            take(node, "red", "huge", {}, config={"Env": ["A=" + "a" * 300_000]})
        wanted = [("a", "blue"), ("a", "red"), ("a-b", "")]
        for name, team in wanted:
            take(node, team, name, {}, config={"Env": ["A=" + "a" * 200_000]})
        assert len(ImageServiceStub(channel).ListImages(pb.ListImagesRequest()).images) == 1
        assert [(each.name, each.team) for each in node.client.images()] == wanted
