"""A pull that fails names its cause and leaves nothing."""

# ruff: noqa: F811

import contextlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent.model import errors
from nodeagent.supervisor.images.pulling import MAX_PULLS
from nodeagent.v1 import image_pb2 as pb
from nodeagent.v1.image_pb2_grpc import ImageServiceStub
from tests.images.pulling import (  # noqa: F401
    FIND_MARK,
    NAMES,
    config_digest,
    configured,
    downloads,
    names,
    puller,
    site,
    stored_files,
    until_no_pull_is_left,
)
from tests.rigs.disks import mounted
from tests.rigs.images import ARCHITECTURE
from tests.rigs.nodes import PATIENCE, Node, eventually
from tests.rigs.origins import RawOrigin, WebOrigin
from tests.rigs.pki import Pki
from tests.rigs.registries import BASIC, LOGIN, OCI, Front, begin_reply


def fails(node, reference, cause, kind=errors.RegistryError):
    before = stored_files(node)
    with pytest.raises(kind, match=cause) as raised:
        node.client.pull_image(reference)
    assert reference.partition("/")[0] in str(raised.value)
    assert (stored_files(node), downloads(node)) == (before, [])
    assert not node.processes_named("skopeo")
    return str(raised.value)


def test_an_unlisted_registry_is_refused_by_name_and_listing_it_loosens(puller, site):
    host, connections = f"blobs.test:{site.front.port}", site.front.connections
    reference = f"{host}/{site.push()}"
    fails(puller, reference, "is not listed", errors.RefusedError)
    with pytest.raises(errors.RefusedError, match=f"{host} is not listed"):
        puller.client.run(["true"], {"image": reference})
    with pytest.raises(errors.NotFoundError, match=r"no image python:3\.13"):
        puller.client.run(["true"], {"image": "python:3.13"})
    assert site.front.connections == connections
    assert any(host in row["reason"] for row in puller.rows("refuse") if row["call"] == "PullImage")
    with configured(puller, "images", registries=[{"host": host}]) as row:
        assert row["weakening"]
        fails(puller, reference, "wants a login")


@pytest.mark.parametrize("name", ["front.test", "localhost"])
def test_a_registry_that_is_down_untrusted_or_plain(puller, site, name, tmp_path):
    port = site.spare_port
    reference = f"{name}:{port}/{site.push()}"
    fails(puller, reference, "cannot connect to .*onnection refused")
    with pytest.raises(errors.RegistryError, match="cannot connect"):
        puller.client.run(["true"], {"image": reference})
    with WebOrigin(port=port, tls=Pki(tmp_path, [name]).server_context()) as stranger:
        fails(puller, reference, "certificate verification failed.*ca_files")
    with WebOrigin(port=port) as plain:
        fails(puller, reference, "plain HTTP")
    assert not stranger.requests
    assert not plain.requests
    with Front(site.registry, site.pki, port):
        assert puller.client.pull_image(reference)


def test_a_registry_that_lacks_the_image_or_the_platform(puller, site):
    host, repository = site.registry.host, site.push(site.image(architecture="s390x"))
    site.registry.push_index(f"{repository}:all", {"s390x": site.image(architecture="s390x")})
    for absent in (f"{repository}:timeout", "denied/timeout", f"{repository}@sha256:{'0' * 64}"):
        fails(puller, f"{host}/{absent}", "has no such image$", errors.NotFoundError)
    fails(puller, f"{host}/{repository}:all", f"platform.*{ARCHITECTURE}", errors.NotFoundError)
    fails(puller, f"{host}/{repository}", "s390x", errors.InvalidInputError)


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_content_that_does_not_match_its_digest(puller, site, part):
    repository = site.push()
    digest = site.registry.push(repository, site.image())["digest"]
    manifest = json.loads(site.registry.stored(digest).read_bytes())
    blobs = {"config": manifest["config"]["digest"], "layer": manifest["layers"][0]["digest"]}
    file = site.registry.stored(blobs.get(part, digest))
    true, reference = file.read_bytes(), f"{site.registry.host}/{repository}@{digest}"
    if part == "layer":  # Its time stamp, so that it still unpacks to the same files.
        file.write_bytes(true[:4] + bytes([true[4] ^ 1]) + true[5:])
    else:
        file.write_bytes(true.replace(b'": ', b'" :', 1))
    fails(
        puller, reference, f"a {'blob' if part in blobs else part} that does not match its digest"
    )
    file.write_bytes(true)
    assert puller.client.pull_image(reference)


def test_a_registry_that_stalls_or_trickles(puller, site):
    over = threading.Event()

    def dripping(size):
        def answer(request, _):
            begin_reply(request, 1 << 22)
            while not over.wait(0.1):
                request.wfile.write(bytes(size))

        return answer

    stalled, trickling = site.push(), site.push()
    _, released = site.front.hold(stalled)
    site.front.blobs[trickling] = dripping(10)
    try:
        with configured(puller, "images", stall_timeout="1s"):
            fails(puller, f"{site.front.host}/{stalled}", "too slow.*stall_timeout")
            fails(puller, f"{site.front.host}/{trickling}", "too slow.*stall_timeout")
            with RawOrigin(lambda _: over.wait(PATIENCE), port=site.spare_port):
                fails(puller, f"front.test:{site.spare_port}/silent", "too slow")
        with configured(puller, "images", pull_timeout="1s"):
            fails(puller, f"{site.front.host}/{trickling}", "too slow.*pull_timeout")
    finally:
        over.set()
        released.set()
    assert puller.client.pull_image(f"{site.front.host}/{stalled}")


def test_an_ordinary_users_node_ends_a_stalled_pull_from_loopback(user, site):
    over = threading.Event()
    with (
        Node(user, site.config(user, stall_timeout="1s")) as node,
        RawOrigin(lambda _: over.wait(PATIENCE), port=site.spare_port),
    ):
        fails(node, f"localhost:{site.spare_port}/silent", "too slow.*stall_timeout")
        over.set()


def test_a_reply_that_is_cut_short_or_quotes_the_login(puller, site):
    def cut(request, body):
        begin_reply(request, len(body))
        request.wfile.write(body[:20])
        request.close_connection = True

    def quote(request):
        said = {"errors": [{"code": "ODD", "message": f"{LOGIN} {BASIC} \x1b[2J"}]}
        request.reply(json.dumps(said).encode(), {"Content-Type": "application/json"}, 400)

    site.front.blobs[repository := site.push()] = cut
    fails(puller, f"{site.front.host}/{repository}", "broke the connection off")
    site.front.routes = {"/v2/quoting/": quote} | site.front.routes
    said = fails(puller, f"{site.front.host}/quoting", r"the registry failed: .*\*\*\*")
    assert not any(each in said for each in ("sesame", BASIC, "\x1b"))


def test_a_redirect_is_followed_only_to_https(puller, site):
    def redirecting_to(origin):
        def answer(request, body):
            origin.routes["/"] = lambda asked: (seen.append(asked.headers), asked.reply(body))
            request.reply(b"", {"Location": origin.url("blobs.test", "/blob?signed")}, 307)

        return answer

    repository, seen = site.push(), []
    with WebOrigin() as plain, WebOrigin(tls=site.pki.server_context()) as secure:
        site.front.blobs[repository] = redirecting_to(plain)
        fails(puller, f"{site.front.host}/{repository}", "plain HTTP")
        assert not plain.connections
        site.front.blobs[repository] = redirecting_to(secure)
        assert puller.client.pull_image(f"{site.front.host}/{repository}")
    assert [each["Authorization"] for each in seen] == [None]


def endless(request, _):
    begin_reply(request, 1 << 30)
    for _ in range(64):
        request.wfile.write(bytes(1 << 20))
    threading.Event().wait(PATIENCE)


def test_a_download_is_bounded_by_max_size_and_by_free_space(puller, site, root):
    site.front.blobs[repository := site.push()] = endless
    reference = f"{site.front.host}/{repository}"
    fails(puller, reference, "over the size limit of 8Mi", errors.InvalidInputError)
    with (
        mounted(root, "tmpfs", "size=4m") as small,
        Node(root, site.config(root) | {"cache_dir": str(small)}) as node,
    ):
        fails(node, reference, "cache_dir has no room", errors.VolumeFullError)
        assert not [*small.glob("pulls/*")]
        assert node.client.pull_image(f"{site.front.host}/{site.push()}")


def test_a_manifest_cannot_send_skopeo_to_the_nodes_loopback(puller, site):
    def manifest(request):
        request.reply(json.dumps(foreign).encode(), {"Content-Type": OCI["manifest"]})

    def pull_by_way_of(*urls):
        foreign["layers"][0]["urls"] = urls
        with contextlib.suppress(errors.RegistryError):
            puller.client.pull_image(f"{site.front.host}/{repository}:foreign")

    repository = site.push()
    asked = site.registry.ask("GET", f"/v2/{repository}/manifests/latest", Accept=OCI["manifest"])
    foreign = json.loads(asked[2])
    site.front.routes = {f"/v2/{repository}/manifests/foreign": manifest} | site.front.routes
    with WebOrigin() as plain, WebOrigin(tls=site.pki.server_context()) as secure:
        for host in ("127.0.0.1", "localhost", "LOCALHOST", "0.0.0.0"):
            pull_by_way_of(f"http://{host}:{plain.port}/", f"https://{host}:{secure.port}/")
        assert (plain.connections, secure.connections) == (0, 0)
        pull_by_way_of(f"http://blobs.test:{plain.port}/", f"https://blobs.test:{secure.port}/")
        assert (plain.connections, secure.connections > 0) == (0, True)


def test_a_name_with_a_digest_is_only_for_that_digest(puller, site, root):
    digest = site.registry.push("apps/pinned:latest", site.image())["digest"]
    pinned, other = f"{site.registry.host}/apps/pinned@{digest}", site.push()
    with pytest.raises(errors.InvalidInputError, match="only a pull of that digest"):
        puller.client.import_image(site.archive(root.directory()), pinned)
    with pytest.raises(errors.InvalidInputError, match="only a pull of that digest"):
        puller.client.pull_image(f"{site.registry.host}/{other}", pinned)
    assert puller.client.pull_image(f"{site.front.host}/apps/pinned@{digest}", pinned)


def test_a_node_without_skopeo_says_so(root, site):
    (programs := root.directory()).joinpath("bwrap").symlink_to(shutil.which("bwrap"))
    reference = f"{site.registry.host}/{site.push()}"
    with Node(root, site.config(root), env={"PATH": str(programs)}) as node:
        fails(node, reference, "apt-get install skopeo", errors.HostError)
        shutil.copy(shutil.which("skopeo"), programs)
        assert node.client.pull_image(reference)


def test_pulls_are_bounded_in_number_and_end_when_their_callers_leave(puller, site):
    repository, before = site.push(), stored_files(puller)
    _, released = site.front.hold(repository)
    reference = f"{site.front.host}/{repository}"
    with grpc.insecure_channel(puller.address) as channel:
        pull = ImageServiceStub(channel).PullImage
        calls = [pull(pb.PullImageRequest(reference=reference, name=f"n{n}")) for n in range(256)]
        assert len([next(call) for call in calls]) == MAX_PULLS
        with pytest.raises(errors.LimitError, match="256 pulls"):
            puller.client.pull_image(reference)
        eventually(lambda: len(puller.processes_named("skopeo")) == 4)
        assert len(downloads(puller)) == 4
    until_no_pull_is_left(puller)
    assert stored_files(puller) == before
    released.set()
    assert puller.client.pull_image(reference)


@contextlib.contextmanager
def held_launch(node, site):
    """Gives a launch whose pull has got halfway, and stays there until the block ends."""
    repository = site.push(site.image(runs=True))
    reached, released = site.front.hold(repository)
    with ThreadPoolExecutor(1) as threads:
        run = threads.submit(
            node.client.run, FIND_MARK, {"image": f"{site.front.host}/{repository}"}
        )
        try:
            assert reached.wait(PATIENCE)
            yield run
        finally:
            released.set()


def test_a_halt_a_reload_a_crash_and_a_drain_each_end_a_pull(root, site):
    with Node(root, site.config(root, stall_timeout="1h") | {"drain": "1h"}) as node:
        with held_launch(node, site) as run:
            node.client.halt("a drill")
            assert isinstance(run.exception(PATIENCE / 2), errors.HaltedError)
            until_no_pull_is_left(node)
        with pytest.raises(errors.HaltedError):
            node.client.pull_image(f"{site.front.host}/{site.push()}")
        node.client.lift("it is over")

        with held_launch(node, site) as run, configured(node, "images", registries=[]) as row:
            assert not row["weakening"]
            assert isinstance(run.exception(PATIENCE / 2), errors.RefusedError)
            until_no_pull_is_left(node)

        with held_launch(node, site):
            (left,) = downloads(node)
            node.crash()
            eventually(lambda: not left.exists())

        with held_launch(node, site) as run:
            node.supervisor.terminate()
            assert isinstance(run.exception(PATIENCE / 2), errors.DrainingError)
            assert (node.process.wait(PATIENCE / 2), downloads(node)) == (0, [])
        node.restart()
        assert names(node.client) == []
