"""Sends each call to the node that its route names, and to the next one where that is safe."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import Message

from nodeagent.client import calls, placement, uploads
from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.attempts import AsyncAttempts
from nodeagent.client.asynchronous.channels import AsyncChannels
from nodeagent.client.asynchronous.nodes import AsyncNodes
from nodeagent.client.asynchronous.reading import AsyncReading
from nodeagent.client.asynchronous.stubs import Request, Response
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route, ToAgent, ToSandbox
from nodeagent.client.uploads import UploadMethod
from nodeagent.model.errors import NodeagentError, UnavailableError
from nodeagent.v1 import sandbox_pb2, status_pb2

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Streaming, TwoWay, Unary

T = TypeVar("T")

_RECONNECT_SECONDS = 30
_BRIEF_RECONNECT_SECONDS = 5
"""This is for a call that a caller expects to return at once."""


class AsyncConnection:
    """A client shares one connection with the sandbox and session handles that it makes."""

    def __init__(self, find: Callable[[], FoundNode], reconnect: float | None = None) -> None:
        self._reconnect = reconnect
        self._nodes = transport.Once(lambda: _open(find))

    async def nodes(self) -> AsyncNodes:
        return await self._nodes.get()

    async def close(self) -> None:
        if self._nodes.value:
            await self._nodes.value.close()

    async def reading(self, route: Route, *, follows: bool = False) -> AsyncReading:
        """Prepares a call that changes nothing. One that `follows` lasts until something ends."""
        nodes = await self._nodes.get()
        if isinstance(route, ToSandbox):
            usual = _RECONNECT_SECONDS if follows else _BRIEF_RECONNECT_SECONDS
        else:  # Callers of a lone node rely on hearing at once that their turn was cut off.
            usual = _RECONNECT_SECONDS if follows and not nodes.only else 0
        return AsyncReading(nodes, route, usual if self._reconnect is None else self._reconnect)

    async def read(
        self,
        route: Route,
        method: Unary[Request, Response],
        request: Request,
        *,
        follows: bool = False,
    ) -> Response:
        reading = await self.reading(route, follows=follows)
        return await reading.call(method, request)

    async def read_stream(
        self,
        route: Route,
        method: Streaming[Request, Response],
        request_now: Callable[[], Request | None],
        *,
        follows: bool = False,
    ) -> AsyncGenerator[Response]:
        reading = await self.reading(route, follows=follows)
        async with contextlib.aclosing(reading.stream(method, request_now)) as responses:
            async for response in responses:
                yield response

    async def call(
        self, route: Route, method: Unary[Request, Response], request: Request
    ) -> Response:
        _, response = await self.call_and_locate(route, method, request)
        return response

    async def call_and_locate(
        self, route: Route, method: Unary[Request, Response], request: Request
    ) -> tuple[NodeEndpoint, Response]:
        """Returns the node that took the call, and its response."""

        async def begin(
            channels: AsyncChannels, node: NodeEndpoint, sent: Request
        ) -> AsyncGenerator[tuple[NodeEndpoint, Response]]:
            yield node, await channels.call(node, method, sent)

        (answer,) = [each async for each in self._first_to_respond(route, request, begin)]
        return answer

    def stream(
        self, route: Route, method: Streaming[Request, Response], request: Request
    ) -> AsyncGenerator[Response]:
        return self._first_to_respond(
            route, request, lambda channels, node, sent: channels.stream([node], method, sent)
        )

    def exchange(
        self,
        route: Route,
        method: TwoWay[Request, Response],
        first: Request,
        rest: AsyncIterator[Request] | None,
    ) -> AsyncGenerator[Response]:
        return self._first_to_respond(
            route, first, lambda channels, node, sent: channels.exchange(node, method, sent, rest)
        )

    async def upload(self, route: Route, method: UploadMethod, requests: Iterator[Message]) -> None:
        """Makes a call whose requests can be sent only once, and so is tried at only one node."""
        nodes = await self._nodes.get()
        if isinstance(route, ToSandbox) and not nodes.only:
            # These calls can be repeated until one finds the node that has it, or that can wake it.
            asked = sandbox_pb2.GetRequest(id=route.id)
            found = await self.read(route, lambda api: api.sandbox.Get, asked)
            if (
                found.sandbox.state == status_pb2.STATE_HIBERNATED
                and not found.sandbox.explicit_wake
            ):
                waking = sandbox_pb2.UnpauseRequest(id=route.id)
                await self.call(route, lambda api: api.sandbox.Unpause, waking)
        node = await AsyncAttempts(nodes).first(route)
        with contextlib.closing(Cancellation()) as cancellation:
            await transport.run_in_own_thread(
                uploads.send_files, nodes.upload_channels, node, method, requests, cancellation
            )

    async def _first_to_respond(
        self,
        route: Route,
        request: Request,
        begin: Callable[[AsyncChannels, NodeEndpoint, Request], AsyncGenerator[T]],
    ) -> AsyncGenerator[T]:
        nodes = await self._nodes.get()
        may_wait = route.wait_for_room if isinstance(route, ToAgent) else 0
        patience = _BRIEF_RECONNECT_SECONDS if self._reconnect is None else self._reconnect
        attempts = AsyncAttempts(nodes, patience, is_strict=self._reconnect is not None)
        places = _just((nodes.only, may_wait)) if nodes.only else attempts.each(route)
        async with contextlib.aclosing(places):
            async for node, wait in places:
                sent, has_acted = calls.waiting_for_room(request, wait), False
                nodes.note_request(route.request_id if isinstance(route, ToAgent) else "", node)
                try:
                    async with contextlib.aclosing(begin(nodes.channels, node, sent)) as responses:
                        async for response in responses:
                            has_acted = True
                            yield response
                    return
                except NodeagentError as error:
                    if isinstance(error, UnavailableError):
                        nodes.note_lost(node)
                    if has_acted or not placement.may_try_next(route, error):
                        raise
                    attempts.refusals[node] = error
        raise placement.most_telling(attempts.refusals)


async def _just(item: T) -> AsyncGenerator[T]:
    yield item


async def _open(find: Callable[[], FoundNode]) -> AsyncNodes:
    found = await transport.run_blocking(find)
    nodes = AsyncNodes(found)
    try:
        if found.private and nodes.only:
            # gRPC sets itself up while the node starts. It connects only at the first call.
            nodes.channels.stubs(nodes.only)
        await transport.run_blocking(found.wait_until_ready)
        if found.expected_config:
            for node, described in (await nodes.describe_each()).by_node.items():
                if node.address == found.addresses[0]:  # Any others are private nodes.
                    found.require_config(described.node.config)
    except BaseException:
        await nodes.close()
        raise
    return nodes
