"""Sends each call to the node that its route names, and to the next one where that is safe."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TYPE_CHECKING

from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.channels import AsyncChannels
from nodeagent.client.asynchronous.nodes import AsyncNodes
from nodeagent.client.asynchronous.stubs import Request, Response
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route, may_try_next
from nodeagent.model.errors import NodeagentError, UnreachableError

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Streaming, TwoWay, Unary


class AsyncConnection:
    """A client shares one connection with the sandbox and session handles that it makes."""

    def __init__(self, find: Callable[[], FoundNode]) -> None:
        self._nodes = transport.Once(lambda: _open(find))

    async def nodes(self) -> AsyncNodes:
        return await self._nodes.get()

    async def close(self) -> None:
        if self._nodes.value:
            await self._nodes.value.close()

    async def call(
        self, route: Route, method: Unary[Request, Response], request: Request
    ) -> Response:
        nodes = await self._nodes.get()
        untried = [*await nodes.candidates(route)]
        while True:
            node = untried.pop(0)
            try:
                return await nodes.channels.call(node, method, request)
            except NodeagentError as error:
                if isinstance(error, UnreachableError):
                    nodes.note_unreachable(node)
                if not (untried and may_try_next(route, error)):
                    raise

    def stream(
        self, route: Route, method: Streaming[Request, Response], request: Request
    ) -> AsyncGenerator[Response]:
        return self._first_to_respond(
            route, lambda channels, node: channels.stream([node], method, request)
        )

    def exchange(
        self,
        route: Route,
        method: TwoWay[Request, Response],
        first: Request,
        rest: AsyncIterator[Request] | None,
    ) -> AsyncGenerator[Response]:
        return self._first_to_respond(
            route, lambda channels, node: channels.exchange(node, method, first, rest)
        )

    async def _first_to_respond(
        self, route: Route, begin: Callable[[AsyncChannels, NodeEndpoint], AsyncGenerator[Response]]
    ) -> AsyncGenerator[Response]:
        nodes = await self._nodes.get()
        untried = [*await nodes.candidates(route)]
        while True:
            node = untried.pop(0)
            try:
                async with contextlib.aclosing(begin(nodes.channels, node)) as responses:
                    async for response in responses:
                        untried.clear()  # This node has acted, so no other may.
                        yield response
                return
            except NodeagentError as error:
                if isinstance(error, UnreachableError):
                    nodes.note_unreachable(node)
                if not (untried and may_try_next(route, error)):
                    raise


async def _open(find: Callable[[], FoundNode]) -> AsyncNodes:
    found = await transport.run_blocking(find)
    nodes = AsyncNodes(found)
    try:
        await transport.run_blocking(found.wait_until_ready)
        if found.expected_config:
            (described,) = (await nodes.describe_each()).by_node.values()
            found.require_config(described.node.config)
    except BaseException:
        await nodes.close()
        raise
    return nodes
