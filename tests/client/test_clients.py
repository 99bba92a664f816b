import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

import nodeagent
from nodeagent import AsyncClient, Client
from nodeagent.client import asynchronous, blocking, calls, sessions
from nodeagent.model.errors import InvalidInputError, NotFoundError, UnavailableError
from nodeagent.v1 import sandbox_pb2, sandbox_pb2_grpc


def test_classes_are_still_in_the_modules_that_were_released():
    assert (blocking.Client, asynchronous.AsyncClient) == (Client, AsyncClient)
    assert blocking.Sandbox is nodeagent.Sandbox
    assert asynchronous.AsyncSandbox is nodeagent.AsyncSandbox
    assert (sessions.Session, sessions.AsyncSession) == (nodeagent.Session, nodeagent.AsyncSession)
    assert calls.Result is nodeagent.Result


def test_the_blocking_client_makes_no_event_loop(node):
    program = """
import asyncio, sys
from nodeagent import Client
asyncio.BaseEventLoop.__init__ = None
with Client(sys.argv[1]) as client, client.launch() as sandbox:
    sandbox.write_file("a", b"written")
    print(sandbox.exec(["cat", "a", "-"], stdin=[b" and typed"]).stdout, len(client.sandboxes()))
"""
    said = node.account.cli("-c", program, node.address, program=sys.executable)
    assert said.stdout == "b'written and typed' 1\n", said.stderr


def test_the_async_client_does_every_job(node, tmp_path):
    async def typed():
        yield b"typed"

    async def use():
        async with AsyncClient(node.address) as client:
            results = await asyncio.gather(*(client.run(["cat"], stdin=f"{n}") for n in range(5)))
            assert [result.stdout for result in results] == [b"0", b"1", b"2", b"3", b"4"]
            async with client.launch(["sh", "-c", "echo up; sleep 1000"], {}) as sandbox:
                assert (await sandbox.exec(["cat"], stdin=typed())).stdout == b"typed"
                await sandbox.write_file("a/b", b"content")
                await sandbox.download("a", tmp_path)
                await sandbox.upload(tmp_path / "a/b", "c")
                assert await sandbox.read_file("c") == b"content"
                assert [info.id for info in await client.sandboxes()] == [sandbox.id]
                assert (await anext(sandbox.attach())).data == b"up\n"
                await sandbox.signal(2)
                assert (await sandbox.wait()).outcome.exit_code == 130
            assert [event.id async for event in client.watch(sandbox.id)] == [sandbox.id]
            idle = await client.launch()
            assert (await idle.stop()).outcome.reason == "stopped"
            assert (await client.plan(["x"])).command == ("x",)
            assert not (await client.check("a.test"))[0].allowed
            assert "bubblewrap" in (await client.describe()).backends
            with pytest.raises(InvalidInputError):
                await client.run(["cat"], stdin=[1])
            with pytest.raises(NotFoundError):
                await client.sandbox("gone").exec(["true"], stdin=b"x" * 10_000_000)

    asyncio.run(use())


def test_with_no_address_a_private_node_lasts_as_long_as_the_client(root, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := root.directory()))
    before = set(psutil.Process().children())
    with Client() as node:
        sandbox = node.launch(["sleep", "1000"])
        with Client(node.addresses()) as other:
            assert (node.has_private_node(), other.has_private_node()) == (True, False)
            assert [each.id for each in other.sandboxes()] == [sandbox.id]
        (supervisor,) = set(psutil.Process().children()) - before
        started = [supervisor, *supervisor.children(recursive=True)]
    assert len(started) > 5
    assert not any(process.is_running() for process in started)
    assert (state / "nodeagent").is_dir()


def test_a_stream_that_ends_with_no_exit_event_is_an_error(tmp_path):
    class Forgetful(sandbox_pb2_grpc.SandboxServiceServicer):
        def RunStream(self, requests, context):
            yield sandbox_pb2.RunStreamResponse(output={"stream": "STREAM_STDOUT", "data": b"a"})

    async def run():
        async with AsyncClient(address) as client:
            await client.run(["true"])

    server, address = grpc.server(ThreadPoolExecutor(2)), f"unix:{tmp_path}/s"
    sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(Forgetful(), server)
    server.add_insecure_port(address)
    server.start()
    with Client(address) as client, pytest.raises(UnavailableError, match="before the command"):
        client.run(["true"])
    with pytest.raises(UnavailableError, match="before the command"):
        asyncio.run(run())
    server.stop(None)


def test_mistakes_are_caught_before_the_call(node):
    with pytest.raises(InvalidInputError, match="give a list"):
        node.client.run("echo hello")
    with pytest.raises(InvalidInputError, match="did you mean limits"):
        node.client.run(["true"], {"limit": {}})
    with pytest.raises(InvalidInputError, match="stdin: takes bytes or text, not int"):
        node.client.run(["cat"], stdin=[1])
    with pytest.raises(InvalidInputError, match="a bad argument"):
        node.client.sandbox("any").stop("5s")
    with pytest.raises(UnavailableError, match="no node answers at unix:/nowhere"):
        Client("unix:/nowhere")


def test_endless_output_does_not_fill_the_callers_memory(node):
    result = node.sh("head -c 5M /dev/zero", max_output=100)
    assert (len(result.stdout), result.truncated, result.exit_code) == (100, True, 0)


def test_the_async_client_keeps_the_status_of_a_call_that_ends_during_its_input(node):
    much = b"x" * 5_000_000

    async def use():
        async with AsyncClient(node.address) as client, client.launch() as sandbox:
            for _ in range(20):
                assert (await sandbox.exec(["head", "-c1"], stdin=much)).stdout == b"x"
                with pytest.raises(NotFoundError):
                    await client.sandbox("gone").exec(["true"], stdin=much)
                with pytest.raises(NotFoundError):
                    await client.sandbox("gone").write_file("a", much)
                with pytest.raises(NotFoundError):
                    await anext(client.sandbox("gone").connect(80, much))

    asyncio.run(use())


def test_a_call_on_a_closed_client_is_an_error_and_no_crash(node):
    with Client(node.address) as client:
        assert client.describe().version
    with pytest.raises(UnavailableError, match="the client has been closed"):
        client.sandboxes()
