"""Importing images, and running them on both backends."""

import json
import os
import subprocess
import time
from tarfile import SYMTYPE

import grpc
import pytest

from nodeagent.model import errors
from nodeagent.v1 import image_pb2 as pb
from nodeagent.v1.image_pb2_grpc import ImageServiceStub
from tests.rigs.images import build_with_buildah, cached, oci_files, take_in, tar_of
from tests.rigs.nodes import Node, eventually

IMAGE = {"image": "made"}


@pytest.fixture(scope="session")
def archives(root):
    return build_with_buildah(root.directory())


@pytest.fixture
def stocked(either, archives):
    if "made" not in {each.name for each in either.client.images()}:
        either.client.import_image(archives[0], "made")
    return either


def ask(node, *words, spec=IMAGE, **options):
    result = node.client.run(words, spec, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().split()


def test_it_runs_with_its_own_settings_and_its_setuid_program_gains_nothing(stocked):
    assert ask(stocked) == ["1000", "hello", "/app"]
    assert ask(stocked, "who", spec=IMAGE | {"env": {"GREETING": "own"}})[1] == "own"
    assert ask(stocked, "find", "/app/source", "/bin/sh", "/usr/bin") == ["/app/source"]
    isolation = stocked.client.run([], IMAGE).isolation
    (made,) = (each for each in stocked.client.images() if each.name == "made")
    assert isolation.image == f"made@{made.digest}"
    assert isolation.backend == stocked.backend


def test_only_writes_to_the_workspace_and_home_stay(stocked, agent):
    places = ["/app/new", "/new", "/tmp/new", "/workspace/new", "/home/agent/new"]
    assert ask(stocked, "write", *places, agent=agent, session="s") == places
    assert ask(stocked, "find", *places, agent=agent, session="s") == places[3:]


def test_an_image_needs_no_shell_and_gets_no_program_of_the_nodes(stocked, tmp_path):
    sandbox = stocked.client.launch(spec=IMAGE)
    assert sandbox.exec(["program", "write", "new"]).stdout == b"new\n"
    sandbox.write_file("dir/file", b"data")
    sandbox.download("/workspace", tmp_path)
    sandbox.upload(tmp_path / "workspace", "/app/copy")
    assert sandbox.read_file("/app/copy/dir/file") == b"data"
    sandbox.download("/run", tmp_path)
    assert (tmp_path / "run/nodeagent").is_dir()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path for path in files if path.read_bytes().startswith((b"\x7fELF", b"#!"))]
    assert "system" not in {each.kind for each in stocked.client.plan(spec=IMAGE).mounts}
    assert "system" in {each.kind for each in stocked.client.plan().mounts}


def test_an_mcp_server_is_driven_over_standard_streams(stocked):
    command = ("--address", stocked.address, "run", "-i", "--image", "made", "serve")
    with stocked.account.start(*command, stdin=subprocess.PIPE) as server:
        for number, method in enumerate(["initialize", "tools/list"]):
            request = {"jsonrpc": "2.0", "id": number, "method": method}
            print(json.dumps(request), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline())["id"] == number
        server.stdin.close()
        assert server.wait() == 0


def test_both_kinds_of_archive_from_the_command_line(any_node, archives):
    for name, archive in zip(("oci", "docker"), archives, strict=True):
        copy = any_node.workspace() / "image.tar"
        copy.write_bytes(archive.read_bytes())
        imported = any_node.cli("image", "import", copy, name)
        assert (imported.returncode, "100%" in imported.stderr) == (0, True), imported
        assert any_node.cli("run", "--image", name).stdout == "1000 hello /app\n"
    listed = json.loads(any_node.cli("image", "ls", "--json").stdout)
    digests = [each["digest"] for each in listed if each["name"] in ("oci", "docker")]
    assert digests == [imported.stdout.strip()] * 2
    assert "already is an image" in any_node.cli("image", "import", copy, "oci").stderr
    assert [any_node.cli("image", "rm", name).returncode for name in ("oci", "docker")] == [0, 0]
    assert "has no image oci" in any_node.cli("run", "--image", "oci").stderr
    rows = any_node.rows("image.import", "image.delete")
    assert len([row for row in rows if row["image"] in ("oci", "docker")]) == 4


def test_an_image_in_use_on_any_node_cannot_be_removed(root, archives):
    with Node(root, {}) as node, node.sibling() as other:
        node.client.import_image(archives[0], "made")
        with other.client.launch(spec=IMAGE) as sandbox:
            with pytest.raises(errors.InUseError, match=sandbox.id):
                node.client.delete_image("made")
            assert sandbox.exec(["program", "who"]).exit_code == 0
        other.client.launch(spec=IMAGE)
        other.crash()
        node.client.delete_image("made")
        assert other.client.images() == []


def test_links_in_an_image_do_not_move_the_sandboxs_own_places(stocked, archives):
    lure = stocked.workspace()
    names = ["etc", "workspace", "run", "home", "tmp", "var", "proc", "dev", "sys"]
    links = dict.fromkeys(names, (SYMTYPE, str(lure)))
    program = (archives[0].parent / "program").read_bytes()
    take_in(stocked, tar_of(oci_files(links | {"program": program})), "sly")
    places = ["/workspace/a", "/tmp/a", "/var/tmp/a", "/dev/shm/a", "/home/agent/a"]
    assert ask(stocked, "/program", "write", *places, spec={"image": "sly"}) == places
    assert os.listdir(lure) == []
    stocked.client.delete_image("sly")


def test_a_cancelled_import_leaves_nothing_or_else_an_audited_image(root):
    def requests(name):
        archive = tar_of(oci_files({"a": os.urandom(99999)}))
        yield pb.ImportImageRequest(start={"name": name, "size_bytes": len(archive)})
        for offset in range(0, len(archive), 1024):
            yield pb.ImportImageRequest(data=archive[offset : offset + 1024])

    def is_settled():
        kept = {each.name for each in node.volume.glob("images/*")}
        audited = {row["image"] for row in node.rows("image.import")}
        counts = {len(kept), len([*node.volume.glob("layers/*")]), len(cached(node))}
        trash = [*node.volume.glob("trash/*"), *node.volume.glob("cache/trash/*")]
        return kept == audited and len(counts) == 1 and not trash

    with Node(root, {}) as node, grpc.insecure_channel(node.address) as channel:
        api = ImageServiceStub(channel)
        assert [*api.ImportImage(requests("whole"))][-1].image.name == "whole"
        for step in range(16):
            call = api.ImportImage(requests(f"cut-{step}"))
            time.sleep(0.001 * 1.5**step)
            call.cancel()
        eventually(is_settled)
