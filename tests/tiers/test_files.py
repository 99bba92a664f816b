"""Uploads and downloads, which init serves in the same way on every backend."""

import os
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent.model import errors
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub
from tests.client.test_copy import contents
from tests.rigs.needs import need_program
from tests.rigs.nodes import PATIENCE, Node, eventually
from tests.rigs.overrides import with_overrides
from tests.tiers.conftest import BACKENDS


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    entry.type, entry.size = kind, len(content)
    return entry.tobuf() + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def send_archive(node, sandbox, archive):
    target = {"id": sandbox.id, "path": "tree", "directory": True}
    with grpc.insecure_channel(node.address) as channel:
        requests = [pb.UploadRequest(target=target, data=archive, last=True)]
        SandboxServiceStub(channel).Upload(iter(requests))


def test_120_uploads_at_once_into_one_workspace_are_all_right(either, agent):
    sandboxes = [either.client.launch(agent=agent) for _ in range(8)]
    contents = [os.urandom(200_000 + number) for number in range(120)]
    together = threading.Barrier(120)

    def upload(number, name):
        together.wait(PATIENCE)
        sandboxes[number % 8].write_file(name, contents[number])

    with ThreadPoolExecutor(120) as threads:
        [*threads.map(upload, range(120), (f"new/{number}" for number in range(120)))]
        [*threads.map(upload, range(120), ["same"] * 120)]
    workspace = either.volume / "agents" / agent / "workspace"
    assert {path.name: path.read_bytes() for path in workspace.glob("new/*")} == {
        str(number): content for number, content in enumerate(contents)
    }
    assert (workspace / "same").read_bytes() in contents
    assert sorted(os.listdir(workspace)) == ["new", "same"]


def stop_in_an_upload(node, agent, grace):
    """Writes `file`, and stops the sandbox halfway through an upload that would replace it."""

    def unfinished():
        yield pb.UploadRequest(target={"id": sandbox.id, "path": "file"})
        for _ in range(40):  # More than gRPC buffers, so some has been written when this is over.
            yield pb.UploadRequest(data=bytes(100_000))
        is_half_sent.set()
        is_over.wait(PATIENCE)

    is_half_sent, is_over = threading.Event(), threading.Event()
    sandbox = node.client.launch(agent=agent)
    sandbox.write_file("file", b"before")
    with grpc.insecure_channel(node.address) as channel:
        call = SandboxServiceStub(channel).Upload.future(unfinished())
        assert is_half_sent.wait(PATIENCE)
        assert sandbox.read_file("file") == b"before"
        sandbox.stop(grace)
        assert "cut off: stopped on request" in call.exception(PATIENCE).details()
        is_over.set()


@pytest.mark.parametrize("grace", [0, 100])
def test_a_sandbox_stopped_in_an_upload_leaves_nothing_that_blocks_the_retry(either, agent, grace):
    stop_in_an_upload(either, agent, grace)
    retry = either.client.launch(agent=agent)
    assert retry.read_file("file") == b"before"
    retry.write_file("file", b"after")
    assert retry.read_file("file") == b"after"
    if grace or either.backend == "bubblewrap":  # gVisor has only a moment to remove its file.
        assert retry.exec(["ls", "-A"]).stdout == b"file\n"


def test_a_stop_with_no_grace_lets_gvisor_remove_its_unfinished_file(root, agent):
    need_program("runsc")
    patient = with_overrides({"nodeagent.supervisor.sandbox.runtime._CLEAN_UP_SECONDS": PATIENCE})
    with Node(root, BACKENDS["gvisor"], before=patient) as node:
        for _ in range(10):  # Without the wait, init would still often be quicker than the kill.
            stop_in_an_upload(node, agent, grace=0)
        assert os.listdir(node.volume / "agents" / agent / "workspace") == ["file"]


def test_a_large_tree_goes_in_and_comes_back_the_same(any_init, tmp_path):
    tree = tmp_path / "tree"
    (deep := tree / "/".join(["d" * 60] * 5)).mkdir(parents=True)
    for number in range(400):  # Its listing takes several answers.
        (deep / f"{'n' * 40}{number}").write_text(str(number))
    (tree / os.fsdecode(b"not \xff UTF-8")).write_bytes(os.urandom(65536 * 3))
    (tree / "link").symlink_to("nowhere/" * 30)
    with any_init.client.launch() as sandbox:
        for _ in range(2):  # The second replaces all of the first.
            sandbox.upload(tree, ".")
        sandbox.download("tree", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tree)


def test_an_archive_is_unpacked_as_tar_would(any_init):
    archive = [
        member("locked", tarfile.DIRTYPE, mode=0o555, mtime=1000),
        member("locked/file", content=b"a", mode=0o6777, mtime=2000),
        member("/no/parents/hard", tarfile.LNKTYPE, linkname="locked/file"),
        member("kept", tarfile.DIRTYPE, mode=0o755),
        member("was-a-link", tarfile.DIRTYPE, mode=0o750, mtime=3000),
    ]
    prepare = (
        "mkdir -p tree; mkdir -m 700 tree/kept; touch -d @9 tree/kept; ln -s /tmp tree/was-a-link"
    )
    look = "cd tree; stat -c '%a %Y %F' locked locked/file no/parents/hard kept was-a-link"
    with any_init.client.launch() as sandbox:
        assert sandbox.exec(["sh", "-c", prepare]).exit_code == 0
        send_archive(any_init, sandbox, b"".join(archive))
        send_archive(any_init, sandbox, b"".join(archive))  # Now into a read-only directory.
        sandbox.exec(["touch", "-d", "@1000", "tree/locked"])
        assert sandbox.exec(["sh", "-c", look]).stdout.decode().splitlines() == [
            "555 1000 directory",
            *["777 2000 regular file"] * 2,
            "700 9 directory",
            "750 3000 directory",
        ]


WHOLE = member("file", content=b"x" * 2000)
_SPARSE = bytearray(member("file", tarfile.GNUTYPE_SPARSE))
_SPARSE[482], _SPARSE[148:156] = 1, b" " * 8  # Another block of the map is to follow.
CUT_SPARSE = bytes(_SPARSE[:148] + b"%06o\0 " % sum(_SPARSE) + _SPARSE[156:])
BAD_ARCHIVES = {
    "empty": (b"", "broken tar archive"),
    "text": (b"not an archive" * 100, "broken tar archive"),
    "cut in a file": (member("a") + WHOLE[:1500], "broken tar archive"),
    "cut in a header": (member("a") + WHOLE[:100], "broken tar archive"),
    "damaged header": (member("a") + b"!" + WHOLE[1:], "broken tar archive"),
    "endless header": (member("x", tarfile.GNUTYPE_LONGNAME, b"n" * 2_000_000), "too long"),
    "cut in a sparse map": (CUT_SPARSE, "broken tar archive"),
    "outside": (member("../file"), "has '..' in its name"),
    "device": (member("file", tarfile.CHRTYPE), "can have no device"),
}


@pytest.mark.parametrize(("archive", "words"), BAD_ARCHIVES.values(), ids=BAD_ARCHIVES)
def test_a_bad_archive_fails_by_name_and_leaves_no_part_of_a_file(node, archive, words):
    with node.client.launch() as sandbox:
        with pytest.raises(grpc.RpcError, match=words):
            send_archive(node, sandbox, archive)
        assert sandbox.exec(["find", "-name", "file", "-o", "-name", ".up*"]).stdout == b""
        send_archive(node, sandbox, WHOLE)
        assert sandbox.read_file("tree/file") == b"x" * 2000


def test_an_archives_global_headers_do_not_add_up_in_the_supervisor(node):
    def requests():
        yield pb.UploadRequest(target={"id": sandbox.id, "path": "tree", "directory": True})
        for number in range(500):
            header = tarfile.TarInfo.create_pax_global_header({f"key{number}": "x" * 200_000})
            yield pb.UploadRequest(data=header + member("file"))
        grown.append(node.supervisor.memory_info().rss - before)
        yield pb.UploadRequest(last=True)

    sandbox, grown, before = node.client.launch(), [], node.supervisor.memory_info().rss
    with grpc.insecure_channel(node.address) as channel:
        SandboxServiceStub(channel).Upload(requests())
    assert (sandbox.read_file("tree/file"), grown[0] < 40 << 20) == (b"", True)


def test_an_upload_to_the_volume_is_held_to_the_disk_limit_as_it_arrives(any_node, agent):
    def too_much():
        yield pb.UploadRequest(target={"id": sandbox.id, "path": "file"})
        for _ in range(20):
            yield pb.UploadRequest(data=bytes(1 << 20))
        eventually(lambda: sandbox.info().outcome)

    sandbox = any_node.client.launch(spec={"limits": {"disk": "8Mi"}}, agent=agent)
    sandbox.write_file("small", bytes(1 << 20))
    refused = pytest.raises(grpc.RpcError, match="over the disk limit of 8Mi")
    with grpc.insecure_channel(any_node.address) as channel, refused:
        SandboxServiceStub(channel).Upload(too_much())
    assert sandbox.wait().outcome.reason == "disk_full"


def test_a_copy_that_runs_out_of_memory_says_so(node):
    sandbox = node.client.launch(spec={"limits": {"memory": "32Mi", "disk": "128Mi"}})
    sandbox.write_file("small", bytes(1 << 20))
    with pytest.raises(errors.SandboxStateError, match="out of memory under the cap of 32Mi"):
        sandbox.write_file("large", bytes(64 << 20))


def test_each_failure_names_its_path_and_cause(any_init, tmp_path):
    with any_init.client.launch(spec={"limits": {"disk": "4Mi"}}) as sandbox:
        sandbox.exec(["sh", "-c", "mkdir -p d/locked; touch file; chmod 0 d/locked"])
        for path, size, words in [
            ("d", 1, "'d': it is a directory"),
            ("file/below", 1, "'file/below': Not a directory"),
            ("d/locked/a", 1, "'d/locked/a': Permission denied"),
            ("n" * 5000, 1, "File name too long"),
            ("large", 8 << 20, "'large': No space left"),
        ]:
            with pytest.raises(errors.SandboxStateError, match=words):
                sandbox.write_file(path, bytes(size))
        with pytest.raises(errors.SandboxStateError, match="d/locked': Permission denied"):
            sandbox.download("d", tmp_path)
        with pytest.raises(errors.NotFoundError, match="'file/below'"):
            sandbox.read_file("file/below")
        assert sandbox.exec(["ls", "-A"]).stdout.split() == [b"d", b"file"]
        assert b"Name:" in sandbox.read_file("/proc/self/status")


def test_a_copy_counts_as_use_of_an_idle_sandbox(node):
    def slowly():
        yield pb.UploadRequest(target={"id": sandbox.id, "path": "file"})
        eventually(lambda: control.info().outcome)
        yield pb.UploadRequest(last=True)

    sandbox = node.client.launch(spec={"idle_timeout": "2s"})
    with grpc.insecure_channel(node.address) as channel:
        control = node.client.launch(spec={"idle_timeout": "3s"})
        SandboxServiceStub(channel).Upload(slowly())
    assert [each.wait().outcome.reason for each in (control, sandbox)] == ["idle", "idle"]
