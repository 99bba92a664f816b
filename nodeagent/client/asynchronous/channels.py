"""Makes calls to a given node, over one gRPC channel for each node."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING, Generic

import grpc

from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.stubs import AsyncStubs, Request, Response
from nodeagent.client.calls import METADATA
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.endpoints import NodeEndpoint, channel_settings
from nodeagent.client.statuses import error_from
from nodeagent.client.tls import Tls
from nodeagent.model.errors import NodeagentError, UnavailableError, UnreachableError

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Streaming, TwoWay, Unary

_CLOSED = "the client has been closed"


class AsyncChannels:
    """This holds a channel to each node called so far. Its calls raise `NodeagentError`."""

    def __init__(self, tls: Tls | None) -> None:
        self._tls = tls
        self._lock = threading.Lock()
        self._open: dict[NodeEndpoint, AsyncStubs] = {}
        self._is_closed = False

    def stubs(self, node: NodeEndpoint) -> AsyncStubs:
        with self._while_open():
            if not (stubs := self._open.get(node)):
                stubs = self._open[node] = AsyncStubs(self._connect(node), self._while_open)
        return stubs

    def forget(self, node: NodeEndpoint) -> None:
        """Makes the next call connect at once, with the certificates as they then are."""
        with self._lock:
            self._open.pop(node, None)

    async def close(self) -> None:
        with self._lock:
            self._is_closed, every = True, [*self._open.values()]
        for stubs in every:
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
        except ValueError:
            with self._while_open():  # Another thread may have just closed the channel.
                raise

    async def stream(
        self,
        nodes: Sequence[NodeEndpoint],
        method: Streaming[Request, Response],
        request: Request,
        cancellation: Cancellation | None = None,
        on_idle: transport.Action | None = None,
        idle_seconds: float | None = None,
    ) -> AsyncGenerator[Response]:
        """Makes the same call to each of the nodes, and yields their responses as they come.

        `on_idle` is called whenever `idle_seconds` have passed without one, and may raise.
        """
        with contextlib.ExitStack() as calls:
            streams = []
            for node in nodes:
                call = method(self.stubs(node))(request, metadata=METADATA)
                calls.enter_context((cancellation or Cancellation()).covering(call.cancel))
                streams.append(self._responses(node, call))
            is_plain = len(streams) == 1 and not on_idle
            merged = streams[0] if is_plain else transport.merge(streams, on_idle, idle_seconds)
            async with contextlib.aclosing(merged):
                async for response in merged:
                    yield response

    async def exchange(
        self,
        node: NodeEndpoint,
        method: TwoWay[Request, Response],
        first: Request,
        rest: AsyncIterator[Request] | None,
        cancellation: Cancellation | None = None,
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
            with cancellation.covering(call.cancel) if cancellation else contextlib.nullcontext():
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

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise UnavailableError(_CLOSED)
            yield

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


class AsyncPendingCalls(Generic[Request, Response]):
    """These are calls with one request to several nodes. Closing cancels the unanswered ones."""

    def __init__(
        self, channels: AsyncChannels, method: Unary[Request, Response], request: Request
    ) -> None:
        self._channels = channels
        self._method = method
        self._request = request
        self._futures: dict[NodeEndpoint, transport.Future[Response]] = {}
        self._finished = transport.Queue[NodeEndpoint]()

    @property
    def nodes(self) -> list[NodeEndpoint]:
        """The nodes whose outcome has yet to be taken."""
        return [*self._futures]

    def begin(self, node: NodeEndpoint, timeout: float | None = None) -> None:
        method, finished = self._method(self._channels.stubs(node)), self._finished
        self._futures[node] = future = transport.begin_call(method, self._request, timeout)
        future.add_done_callback(lambda _: finished.put_nowait(node))

    async def next(
        self, seconds: float | None
    ) -> tuple[NodeEndpoint, Response | NodeagentError] | None:
        """Returns the outcome of the next call to finish, or None if none does in that time."""
        if not (node := await transport.take(self._finished, seconds)):
            return None
        try:
            with self._channels.translating_errors(node):
                return node, self._futures.pop(node).result()
        except NodeagentError as error:
            return node, error

    def close(self) -> None:
        for future in self._futures.values():
            if not future.cancel() and not future.cancelled():
                future.exception()  # Or asyncio would report that nobody took it.
