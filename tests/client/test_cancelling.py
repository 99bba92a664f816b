"""A call that its caller gives up leaves nothing behind on the node."""

import asyncio
import contextlib
import os
import signal
import threading

import grpc
import pytest

from nodeagent import AsyncClient
from nodeagent.client import uploads
from nodeagent.client.transfer import Upload
from nodeagent.model import errors
from nodeagent.supervisor.images.importing import MAX_IMPORTS
from nodeagent.v1 import image_pb2
from nodeagent.v1.image_pb2_grpc import ImageServiceStub
from tests.rigs.images import oci_files, tar_of
from tests.rigs.nodes import PATIENCE, Node, eventually


@pytest.fixture(scope="module")
def archive(root):
    (path := root.directory() / "image.tar").write_bytes(tar_of(oci_files({"a": os.urandom(9999)})))
    return path


@pytest.fixture
def held_at_the_start(monkeypatch):
    """Holds back each import's data. Returns the events that it has begun, and may go on."""
    begun, goes_on = threading.Event(), threading.Event()

    def hold(path, mode):
        if threading.current_thread().daemon:  # gRPC's, which sends the requests.
            begun.set()
            goes_on.wait(PATIENCE)
        return open(path, mode)

    monkeypatch.setattr("nodeagent.client.uploads.open", hold, raising=False)
    yield begun, goes_on
    goes_on.set()


def settled_images(node):
    eventually(lambda: not any(node.volume.glob("images/.importing-*")))
    return [each.name for each in node.client.images()]


async def cancel_once(begun, work, goes_on, *, is_cancelled=True):
    task = asyncio.create_task(work)
    await asyncio.to_thread(begun.wait, PATIENCE)
    if is_cancelled:
        task.cancel()
        await asyncio.wait([task])
    goes_on.set()
    await asyncio.wait([task])
    assert task.cancelled() if is_cancelled else not task.exception()


@contextlib.contextmanager
def interrupted_once(begun):
    """Sends SIGINT while gRPC waits for the node, as it does again every 0.1 s.

    At an arbitrary moment it could leave one of gRPC's locks held, and hang the tests that follow.
    """
    wait = threading.Condition.wait

    def interrupt_or_wait(condition, timeout=None):
        if begun.is_set() and threading.current_thread() is threading.main_thread():
            patch.undo()
            signal.raise_signal(signal.SIGINT)
        return wait(condition, timeout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Condition, "wait", interrupt_or_wait)
        with pytest.raises(KeyboardInterrupt):
            yield


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_cancelled_import_makes_no_image(node, archive, agent, held_at_the_start, is_cancelled):
    begun, goes_on = held_at_the_start

    async def use():
        async with AsyncClient(node.address) as client:
            work = client.import_image(archive, agent)
            await cancel_once(begun, work, goes_on, is_cancelled=is_cancelled)
            return await asyncio.to_thread(settled_images, node)  # While the client is open.

    assert (agent in asyncio.run(use())) != is_cancelled
    if not is_cancelled:
        node.client.delete_image(agent)


def test_an_interrupted_import_makes_no_image(node, archive, agent, held_at_the_start):
    begun, goes_on = held_at_the_start
    with interrupted_once(begun):
        node.client.import_image(archive, agent)
    goes_on.set()
    assert agent not in settled_images(node)


@pytest.mark.parametrize("how", ["cancelled", "interrupted", "left alone"])
def test_a_cancelled_upload_writes_no_file(node, monkeypatch, how):
    begun, goes_on, is_over, is_sent = (threading.Event() for _ in range(4))
    requests, send_files = Upload.requests, uploads.send_files

    def send_and_tell(*arguments):
        try:
            send_files(*arguments)
        finally:
            is_sent.set()

    def held_before_the_last(upload):
        *most, last = requests(upload)
        yield from most
        begun.set()
        goes_on.wait(PATIENCE)
        is_over.set()
        yield last

    def names():
        is_over.wait(PATIENCE)
        return sandbox.exec(["ls"]).stdout.split()

    async def use():
        async with AsyncClient(node.address) as client:
            work = client.sandbox(sandbox.id).write_file("file", b"data")
            await cancel_once(begun, work, goes_on, is_cancelled=how == "cancelled")
            await asyncio.to_thread(is_sent.wait, PATIENCE)  # While the client is open.
            return names()

    monkeypatch.setattr(Upload, "requests", held_before_the_last)
    monkeypatch.setattr(uploads, "send_files", send_and_tell)
    with node.client.launch() as sandbox:
        if how == "interrupted":
            with interrupted_once(begun):
                sandbox.write_file("file", b"data")
            goes_on.set()
        found = names() if how == "interrupted" else asyncio.run(use())
        assert found == ([b"file"] if how == "left alone" else [])


@pytest.mark.soak
def test_imports_are_bounded_in_number(root, archive):
    is_over = threading.Event()

    def begin(name):
        def requests():
            yield image_pb2.ImportImageRequest(start={"name": name, "size_bytes": 1})
            is_over.wait(PATIENCE)

        stack.callback((call := ImageServiceStub(channel).ImportImage(requests())).cancel)
        return next(call)

    with Node(root, {}) as node, grpc.insecure_channel(node.address) as channel:
        with contextlib.ExitStack() as stack:
            stack.callback(is_over.set)
            for n in range(MAX_IMPORTS - 1):
                begin(f"small-{n}")
            node.client.import_image(archive, "fits")
            begin("last")
            with pytest.raises(errors.LimitError, match=f"limit of {MAX_IMPORTS} imports"):
                node.client.import_image(archive, "more")
        assert settled_images(node) == ["fits"]
        eventually(lambda: not any(node.volume.glob("trash/*")))
        assert node.client.import_image(archive, "more").name == "more"
