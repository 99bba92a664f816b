import io
import os
import tarfile

import grpc
import pytest

from nodeagent import NodeagentError
from nodeagent.client.unpacking import unpack
from nodeagent.model.errors import NotFoundError, SandboxStateError
from nodeagent.v1 import sandbox_pb2, sandbox_pb2_grpc
from tests.rigs.nodes import eventually


@pytest.fixture
def sandbox(any_node):
    with any_node.client.launch(spec={"limits": {"disk": "32Mi"}}) as launched:
        yield launched


def contents(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_file() and path.read_bytes(), path.stat().st_mode

    return {path.relative_to(root): describe(path) for path in root.rglob("*")}


def test_a_tree_goes_in_and_comes_back_the_same(sandbox, tmp_path):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(0o700, parents=True)
    (tree / "-odd name\nü").write_bytes(os.urandom(5_000_000))
    (tree / "run").write_text("#!/bin/sh\necho ran")
    (tree / "run").chmod(0o755)
    (tree / "nothing").touch()
    (tree / "link").symlink_to("/etc/passwd")
    os.link(tree / "run", tree / "hard")
    sandbox.upload(tree, ".")
    sandbox.upload(f"{tree}/.", "/tmp/a/b")
    assert sandbox.exec(["sh", "-c", "tree/run; /tmp/a/b/run"]).stdout == b"ran\nran\n"
    sandbox.download("tree", tmp_path / "back")
    sandbox.download("/tmp/a/b", tmp_path)
    assert contents(tree) == contents(tmp_path / "back") == contents(tmp_path / "b")


def test_a_file_goes_to_a_name_or_into_a_directory(sandbox, tmp_path):
    (tmp_path / "f").write_text("text")
    for destination in ("-renamed", "/tmp", "new/"):
        sandbox.upload(tmp_path / "f", destination)
    assert sandbox.exec(["cat", "./-renamed", "/tmp/f", "new/f"]).stdout == b"text" * 3
    sandbox.write_file("empty", b"", mode=0o600)
    sandbox.download("empty", tmp_path)
    assert ((tmp_path / "empty").read_bytes(), (tmp_path / "empty").stat().st_mode) == (
        b"",
        0o100600,
    )


def test_a_link_made_inside_leads_nowhere_on_the_host(sandbox, any_node):
    secret = any_node.account.file(any_node.account.directory() / "secret", "host")
    sandbox.exec(["sh", "-c", f"ln -s {secret} file; ln -s {secret.parent} dir; ln -s /etc etc"])
    assert b"agent:x:1000" in sandbox.read_file("etc/passwd")
    with pytest.raises(NotFoundError):
        sandbox.read_file("file")
    with pytest.raises(SandboxStateError):
        sandbox.write_file("dir/planted", b"x")
    sandbox.write_file("file", b"inside")
    assert [path.read_text() for path in secret.parent.iterdir()] == ["host"]


def test_a_failed_copy_says_why_and_loses_nothing(sandbox, tmp_path):
    sandbox.write_file("file", b"before")
    with pytest.raises(SandboxStateError, match="No space left"):
        sandbox.write_file("file", bytes(40 << 20))
    with pytest.raises(SandboxStateError, match="Read-only"):
        sandbox.write_file("/usr/file", b"")
    assert sandbox.exec(["sh", "-c", "ls -A; cat file; mkfifo pipe"]).stdout == b"file\nbefore"
    (tmp_path / "local").write_text("before")
    for path, words in (("pipe", "neither a file"), ("/dev/zero", "neither"), ("no", "no such")):
        with pytest.raises(NodeagentError, match=words):
            sandbox.download(path, tmp_path / "local")
    assert (tmp_path / "local").read_text() == "before"


def test_an_upload_that_is_cut_off_changes_nothing(sandbox, any_node):
    def requests():
        yield sandbox_pb2.UploadRequest(target={"id": sandbox.id, "path": "file"}, data=b"half")
        eventually(lambda: sandbox.exec(["pgrep", "-P", "1", "-x", "init"]).stdout)

    sandbox.write_file("file", b"before")
    with grpc.insecure_channel(any_node.address) as channel, pytest.raises(grpc.RpcError) as raised:
        sandbox_pb2_grpc.SandboxServiceStub(channel).Upload(requests())
    assert "cut off" in raised.value.details()
    eventually(lambda: sandbox.exec(["sh", "-c", "ls -A; cat file"]).stdout == b"file\nbefore")


def archive(*entries):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, kind, target in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode = kind, str(target), 0o6755
            tar.addfile(entry, io.BytesIO())
    content.seek(0)
    return content


FILE, LINK = tarfile.REGTYPE, tarfile.SYMTYPE


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside/victim", FILE, "")],
        [("link", LINK, "../outside"), ("link/victim", FILE, "")],
        [("link", LINK, "../outside"), ("link/new", tarfile.DIRTYPE, "")],
        [("hard", tarfile.LNKTYPE, "../outside/victim")],
    ],
)
def test_a_hostile_archive_cannot_reach_outside_its_destination(tmp_path, entries):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/victim").write_text("whole")
    with pytest.raises((NodeagentError, NotADirectoryError)):
        unpack(archive(*entries), str(tmp_path / "inside"))
    assert [path.read_text() for path in (tmp_path / "outside").iterdir()] == ["whole"]


def test_an_archive_makes_no_setuid_file_or_device_and_writes_through_no_link(tmp_path):
    (tmp_path / "victim").write_text("whole")
    entries = [("a", LINK, tmp_path / "victim"), ("a", FILE, ""), ("b", tarfile.CHRTYPE, "")]
    unpack(archive(*entries), str(tmp_path / "inside"))
    assert [path.lstat().st_mode for path in (tmp_path / "inside").iterdir()] == [0o100755]
    assert (tmp_path / "victim").read_text() == "whole"
