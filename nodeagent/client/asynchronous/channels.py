"""Makes calls to a given node, over one gRPC channel for each node."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING

import grpc

from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.stubs import AsyncStubs, Request, Response
from nodeagent.client.calls import METADATA
from nodeagent.client.endpoints import NodeEndpoint, channel_settings
from nodeagent.client.statuses import error_from
from nodeagent.client.tls import Tls
from nodeagent.model.errors import NodeagentError, UnreachableError

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Streaming, TwoWay, Unary


class AsyncChannels:
    """This holds a channel to each node called so far. Its calls raise `NodeagentError`."""

    def __init__(self, tls: Tls | None) -> None:
        self._tls = tls
        self._lock = threading.Lock()
        self._open: dict[NodeEndpoint, AsyncStubs] = {}

    def stubs(self, node: NodeEndpoint) -> AsyncStubs:
        with self._lock:
            if not (stubs := self._open.get(node)):
                stubs = self._open[node] = AsyncStubs(self._connect(node))
        return stubs

    def forget(self, node: NodeEndpoint) -> None:
        """Makes the next call connect at once, with the certificates as they then are."""
        with self._lock:
            self._open.pop(node, None)

    async def close(self) -> None:
        for stubs in [*self._open.values()]:
            await stubs.channel.close()

    async def call(
        self,
        node: NodeEndpoint,
        method: Unary[Request, Response],
        request: Request,
        timeout: float | None = None,
    ) -> Response:
        try:
            return await method(self.stubs(node))(request, timeout=timeout, metadata=METADATA)
        except grpc.RpcError as failure:
            raise self._error_from(node, failure) from None

    async def stream(
        self, nodes: Sequence[NodeEndpoint], method: Streaming[Request, Response], request: Request
    ) -> AsyncGenerator[Response]:
        """Makes the same call to each of the nodes, and yields their responses as they come."""
        with contextlib.ExitStack() as calls:
            streams = []
            for node in nodes:
                call = method(self.stubs(node))(request, metadata=METADATA)
                calls.callback(call.cancel)
                streams.append(self._responses(node, call))
            merged = streams[0] if len(streams) == 1 else transport.merge(streams)
            async with contextlib.aclosing(merged):
                async for response in merged:
                    yield response

    async def exchange(
        self,
        node: NodeEndpoint,
        method: TwoWay[Request, Response],
        first: Request,
        rest: AsyncIterator[Request] | None,
    ) -> AsyncGenerator[Response]:
        """Makes a two-way call, and sends `rest` only once the node has answered `first`.

        So after a refusal the input is still unread, and another node can be tried.
        """
        decided, has_responded = transport.Event(), False

        async def requests(rest: AsyncIterator[Request]) -> AsyncIterator[Request]:
            yield first
            await decided.wait()
            if has_responded:
                async for request in rest:
                    yield request

        stubs = self.stubs(node)
        call = (
            stubs.for_one_request(method)(first, metadata=METADATA)
            if rest is None
            else method(stubs)(requests(rest), metadata=METADATA)
        )
        try:
            async for response in call:
                if not has_responded:
                    has_responded = True
                    decided.set()
                yield response
        except grpc.RpcError as failure:
            raise self._error_from(node, failure) from None
        finally:
            call.cancel()
            decided.set()

    @contextlib.contextmanager
    def translating_errors(self, node: NodeEndpoint) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            raise self._error_from(node, failure) from None

    async def _responses(
        self, node: NodeEndpoint, call: AsyncIterable[Response]
    ) -> AsyncGenerator[Response]:
        with self.translating_errors(node):
            async for response in call:
                yield response

    def _error_from(self, node: NodeEndpoint, failure: grpc.RpcError) -> NodeagentError:
        error = error_from(failure)
        if isinstance(error, UnreachableError):
            self.forget(node)
            error.source = node.address
        return error

    def _connect(self, node: NodeEndpoint) -> grpc.aio.Channel:
        credentials, options = channel_settings(node, self._tls)
        if credentials is None:
            return grpc.aio.insecure_channel(node.address.target, options)
        return grpc.aio.secure_channel(node.address.target, credentials, options)
