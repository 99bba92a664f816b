"""A channel to one node, blocking and for asyncio. A method is named like "Sandbox.Launch"."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

import grpc

from nodeagent.client import calls
from nodeagent.client.finding import FoundNode
from nodeagent.v1 import node_pb2


class _Stubs:
    def __init__(self, node: FoundNode, library: Any) -> None:
        self.channel = library.insecure_channel(node.address.target, calls.CHANNEL_OPTIONS)
        self._stubs: dict[str, Any] = {}

    def begin(self, method: str, request: object) -> Any:
        service, _, name = method.partition(".")
        if service not in self._stubs:  # Loaded only now, so that a command pays for what it uses.
            module = importlib.import_module(f"nodeagent.v1.{service.lower()}_pb2_grpc")
            self._stubs[service] = getattr(module, f"{service}ServiceStub")(self.channel)
        return getattr(self._stubs[service], name)(request)


class Connection:
    def __init__(self, node: FoundNode) -> None:
        self._node = node
        node.wait_until_ready()
        self._stubs = _Stubs(node, grpc)
        if node.expected_config:
            with contextlib.ExitStack() as if_refused:
                if_refused.callback(self.close)
                described = self.call("Node.Describe", node_pb2.DescribeRequest())
                node.require_config(described.node.config)
                if_refused.pop_all()

    def close(self) -> None:
        self._stubs.channel.close()
        self._node.close()

    def call(self, method: str, request: object) -> Any:
        with calls.translated_errors():
            return self._stubs.begin(method, request)

    def stream(self, method: str, request: object) -> Generator[Any, None, None]:
        call = self._stubs.begin(method, request)
        try:
            with calls.translated_errors():
                yield from call
        finally:
            call.cancel()


class AsyncConnection:
    """Made at its first use, and tied to that event loop."""

    def __init__(self, find: Callable[[], FoundNode]) -> None:
        self._find = find
        self._connecting = asyncio.Lock()
        self._node: FoundNode | None = None
        self._stubs: _Stubs | None = None

    async def open(self) -> _Stubs:
        async with self._connecting:
            if self._stubs is None:
                self._node = node = await asyncio.to_thread(self._find)
                await asyncio.to_thread(node.wait_until_ready)
                stubs = _Stubs(node, grpc.aio)
                if node.expected_config:
                    with calls.translated_errors():
                        described = await stubs.begin("Node.Describe", node_pb2.DescribeRequest())
                    node.require_config(described.node.config)
                self._stubs = stubs
        return self._stubs

    async def close(self) -> None:
        if self._stubs:
            await self._stubs.channel.close()
        if self._node:
            await asyncio.to_thread(self._node.close)

    async def call(self, method: str, request: object) -> Any:
        async with self.stream(method, request) as call:
            return await call

    async def call_in_thread(self, method: str, requests: object) -> Any:
        await self.open()
        assert self._node
        stubs = _Stubs(self._node, grpc)
        with stubs.channel, calls.translated_errors():
            return await asyncio.to_thread(stubs.begin, method, requests)

    @contextlib.asynccontextmanager
    async def stream(self, method: str, request: object) -> AsyncIterator[Any]:
        call = (await self.open()).begin(method, request)
        try:
            with calls.translated_errors():
                yield call
        finally:
            call.cancel()
