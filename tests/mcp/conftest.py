import contextlib
import json
import subprocess

import mcp
import pytest
from anyio.from_thread import start_blocking_portal

from nodeagent import AsyncClient
from nodeagent.integrations.mcp.instructions import instructions
from nodeagent.integrations.mcp.keeper import Launch, SandboxKeeper
from nodeagent.integrations.mcp.server import make_server
from nodeagent.model.decode import decode
from nodeagent.model.spec import Spec


class Assistant:
    """The official client, for a test that has no event loop."""

    def __init__(self, portal, client, keeper):
        self.portal, self.client, self.keeper = portal, client, keeper

    @property
    def sandbox_id(self):
        return self.keeper.held.sandbox.id

    def start(self, tool, **arguments):
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def call(self, tool, **arguments):
        return self.start(tool, **arguments).result()

    def ok(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert not result.is_error, text_of(result)
        return text_of(result)

    def fails(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert result.is_error, result
        return text_of(result)

    def sh(self, command, **more):
        return self.ok("run_command", command=command, **more).removesuffix("\n[Exit status 0]")


def text_of(result):
    return "\n".join(each.text for each in result.content)


@pytest.fixture
def connect():
    """Runs the server in this process, which saves loading the SDK again for each test."""

    @contextlib.asynccontextmanager
    async def session(address, launch):
        keeper = SandboxKeeper(AsyncClient(address), launch, lambda _: None)
        try:
            server = make_server(keeper, instructions((await keeper.current()).plan))
            async with mcp.Client(server, mode="legacy") as client:
                yield client, keeper
        finally:
            await keeper.close()

    with start_blocking_portal() as portal, contextlib.ExitStack() as stack:

        def connect(node, spec=None, **identity):
            opening = session(node.address, Launch(decode(Spec, spec or {}), **identity))
            opened = stack.enter_context(portal.wrap_async_context_manager(opening))
            return Assistant(portal, *opened)

        yield connect


@pytest.fixture
def assistant(node, connect):
    return connect(node)


class ServerProcess:
    """The real command, with a client that writes its own lines and can misbehave."""

    def __init__(self, account, *arguments):
        self.process = account.start(*arguments)
        hello = {"name": "test", "version": "1"}
        self.send("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=hello)
        assert self.receive()["serverInfo"]["name"] == "nodeagent"
        self.send("notifications/initialized")

    def send(self, method, **params):
        identity = {} if method.startswith("notifications/") else {"id": 1}
        message = {"jsonrpc": "2.0", "method": method, "params": params, **identity}
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())["result"]

    def start(self, command):
        self.send("tools/call", name="run_command", arguments={"command": command})

    def sh(self, command):
        self.start(command)
        return "\n".join(each["text"] for each in self.receive()["content"])

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        subprocess.Popen.__exit__(self.process, *error)
