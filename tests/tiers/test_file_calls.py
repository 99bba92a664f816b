"""Single file calls, which are the same in a sandbox, a workspace and a session's home."""

import asyncio
import io
import os
import time

import grpc
import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from nodeagent.model.files import FileKind
from nodeagent.v1 import file_pb2 as pb
from nodeagent.v1.file_pb2_grpc import FileServiceStub
from tests.rigs.trees import sh

ODD = ["new\nline", os.fsdecode(b"\xff\xfe"), " ", "-rf", "*", "é" * 127]


def failure(call, *arguments, **options):
    with pytest.raises(errors.NodeagentError) as raised:
        call(*arguments, **options)
    return type(raised.value), raised.value.metadata.get("errno")


@pytest.fixture
def places(everywhere, agent):
    """Each handle, with a function that runs a script where that handle's paths start."""
    client, box = everywhere.client, everywhere.client.launch()

    def in_workspace(script):
        return everywhere.sh(script, agent=agent)

    def in_home(script):
        return everywhere.sh(f"cd; {script}", agent=agent, session="s")

    kept = [(client.workspace(agent), in_workspace), (client.session(agent, "s").home, in_home)]
    return [(box.files, box.shell), *kept]


def test_files_are_written_listed_moved_and_removed(places):
    large = os.urandom(1_300_000)
    for files, shell in places:
        files.mkdir("d/e")
        files.mkdir("d")
        files.write("d/a", b"12")
        files.write("d/made/text", "é", 0o600)
        files.write("d/empty", b"")
        files.write("large", io.BytesIO(large))
        for name in ODD:
            files.write(f"odd/{name}", iter([b"x", "y"]))
        made = shell("ln -s a d/link; stat -c '%a %s' d/a d/made/text; cat d/a; echo 3 >>d/a")
        assert made.stdout == b"644 2\n600 2\n12"

        assert [(each.name, each.kind, each.target) for each in files.list("d")] == [
            ("a", FileKind.FILE, ""),
            ("e", FileKind.DIRECTORY, ""),
            ("empty", FileKind.FILE, ""),
            ("link", FileKind.LINK, "a"),
            ("made", FileKind.DIRECTORY, ""),
        ]
        assert {each.name: each.size for each in files.list("odd")} == dict.fromkeys(ODD, 2)
        info = files.stat("d/link", follow=True)
        assert (info.kind, info.size, info.mode) == (FileKind.FILE, 4, 0o644)
        assert abs(info.modified.timestamp() - time.time()) < 600
        assert (files.read("d/link"), files.read("d/empty")) == (b"123\n", b"")
        assert files.read("large") == b"".join(files.stream("large")) == large

        files.write("d/link", b"through")
        files.write("d/made/text", b"again")
        assert (files.read("d/a"), files.stat("d/made/text").mode) == (b"through", 0o600)
        files.move("d", "new/parent/d")
        files.move("large", "new/parent/d/a")
        files.remove("new/parent/d/link")
        files.remove("new/parent/d/e")
        assert files.stat("new/parent/d/a").size == len(large)
        files.remove("new", recursive=True)
        assert (files.exists("new"), files.exists("odd")) == (False, True)


def test_errors_tell_their_causes_apart(places):
    for files, shell in places:
        files.write("d/file", b"kept")
        script = "echo x >ro; chmod 444 ro; echo x >shut; chmod 0 shut; mkdir -m 555 rd; ln -s o o"
        assert shell(script).exit_code == 0
        missing, denied = (errors.NotFoundError, "ENOENT"), (errors.FileAccessError, "EACCES")
        for call in (files.read, files.stat, files.list, files.remove):
            assert failure(call, "absent") == missing
        assert failure(files.move, "absent", "other") == missing
        assert failure(files.read, "shut") == failure(files.write, "ro", b"new") == denied
        assert failure(files.write, "rd/new", b"") == failure(files.mkdir, "rd/new") == denied
        assert failure(files.write, "/elsewhere", b"")[0] is errors.FileAccessError
        is_directory = (errors.IsDirectoryError, "EISDIR")
        assert failure(files.read, "d") == failure(files.write, "d", b"") == is_directory
        assert (
            failure(files.write, "absent/", b"") == failure(files.move, "ro", "d") == is_directory
        )
        assert failure(files.remove, "d") == (errors.FileError, "ENOTEMPTY")
        assert failure(files.list, "ro") == (errors.FileError, "ENOTDIR")
        assert failure(files.write, "o", b"") == failure(files.read, "o")
        assert failure(files.read, "o") == (errors.FileError, "ELOOP")
        assert failure(files.remove, ".", recursive=True) == (errors.FileError, "EINVAL")
        assert failure(files.read, "d/file", max_size=3)[0] is errors.InvalidInputError
        assert (files.read("ro"), files.read("d/file")) == (b"x\n", b"kept")


def test_a_write_whose_data_fails_leaves_the_old_file(places):
    def failing():
        yield bytes(600_000)
        raise KeyError("the caller's own")

    for files, _ in places:
        files.write("file", b"old")
        with pytest.raises(KeyError, match="the caller's own"):
            files.write("file", failing())
        assert [(each.name, each.size) for each in files.list()] == [("file", 3)]


def test_what_a_sandbox_left_leads_nowhere(everywhere, places):
    outside = everywhere.account.file(everywhere.workspace() / "secret", "of the host")
    deep = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)"
    script = f"""
        ln -s {outside} absolute; ln -s ../../../format up; ln -s {outside.parent} folder
        mkdir tree; ln -s ../kept tree/link; mkdir kept; echo 1 >kept/file; mkfifo pipe
        cd tree; python3 -c "{deep}"
    """
    for files, shell in places:
        assert shell(script).exit_code == 0
        for path in ("absolute", "up", "folder/secret", "../../../format"):
            assert failure(files.read, path)[0] is errors.NotFoundError
        if files.exists("pipe"):  # One that was made in gVisor lives only as long as its kernel.
            assert failure(files.read, "pipe") == (errors.FileError, "EINVAL")
            assert failure(files.write, "pipe", b"x") == (errors.FileError, "EINVAL")
        files.remove("tree", recursive=True)
        files.remove("folder/", recursive=True)
        assert (files.exists("tree"), files.read("kept/file")) == (False, b"1\n")
    assert outside.read_text() == "of the host"


def test_a_move_between_mounts_keeps_the_tree(everywhere):
    box = everywhere.client.launch()
    box.shell("mkdir -p /tmp/t/sub; cd /tmp; echo 1 >t/sub/f; chmod 750 t/sub/f; ln -s sub t/l")
    box.shell("cd /tmp; echo 2 >file; ln -s nowhere link")
    for name in ("t", "file", "link"):
        box.files.move(f"/tmp/{name}", f"~/{name}")
    listed = box.shell("ls -A /tmp; cd; cat t/l/f file; stat -c %a t/sub/f; readlink link")
    assert listed.stdout == b"1\n2\n750\nnowhere\n"


def test_a_long_listing_comes_in_pages(everywhere):
    box = everywhere.client.launch()
    box.shell("touch {0..4}{0..9}")
    pages, request = [], pb.ListFilesRequest(id=box.id, path=".", page_size=20)
    with grpc.insecure_channel(everywhere.address) as channel:
        while not pages or request.page_token:
            page = FileServiceStub(channel).ListFiles(request)
            pages.append([each.name for each in page.files])
            request.page_token = page.next_page_token
    assert [*map(len, pages)] == [20, 20, 10]
    assert [name for page in pages for name in page] == [f"{n:02}" for n in range(50)]
    assert [len(box.files.list(limit=each)) for each in (0, 3, 50, 2**40)] == [0, 3, 50, 50]
    with pytest.raises(errors.InvalidInputError, match="limit: must be"):
        box.files.list(limit=-1)


def test_the_async_client_has_the_same_calls(everywhere):
    async def use():
        async with AsyncClient(everywhere.address) as node, node.launch() as box:
            await box.files.write("small", "1")
            await box.files.write("large", bytes(700_000))
            with pytest.raises(errors.IsDirectoryError):
                await box.files.write("/tmp", bytes(700_000))
            process = await box.spawn(["cat", "small", "-"])
            await process.write("2")
            await process.close_stdin()
            sizes = [each.size for each in await box.files.list()]
            return sizes, (await process.wait()).stdout, [each.path for each in await box.diff()]

    assert asyncio.run(use()) == ([700_000, 1], b"12", ["/workspace/large", "/workspace/small"])


def test_calls_in_a_row_share_a_process_that_no_command_sees(everywhere):
    box = everywhere.client.launch()
    count = "set -- /proc/[0-9]*; echo $#"
    alone = sh(box, count)
    box.files.write("file", b"1")
    for _ in range(100):
        assert box.files.read("file") == b"1"
    if everywhere.backend == "bubblewrap":
        assert max(each.num_fds() for each in everywhere.sandbox_processes(box.id)) < 50
    assert sh(box, count) == alone
