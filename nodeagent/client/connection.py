"""Calls to one node or to many, blocking and for asyncio.

A call with input sends none until a node has accepted it, so that another node can still be tried.
That also spares grpc.aio, which loses a call's status if the call ends during a write.
"""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from nodeagent.client import calls
from nodeagent.client.channels import Channels, Member
from nodeagent.client.finding import FoundNode
from nodeagent.client.placement import Placement, may_move_on
from nodeagent.model.errors import NodeagentError, UnreachableError
from nodeagent.v1 import node_pb2

T = TypeVar("T")


class Connection:
    def __init__(self, node: FoundNode) -> None:
        self._node = node
        node.wait_until_ready()
        self.placement = Placement(node)
        if node.expected_config:
            with contextlib.ExitStack() as if_refused:
                if_refused.callback(self.close)
                described = self.call("Node.Describe", node_pb2.DescribeRequest())
                node.require_config(described.node.config)
                if_refused.pop_all()

    def close(self) -> None:
        self.placement.close()
        self._node.close()

    def call(self, method: str, request: Any) -> Any:
        for attempt in self.attempts(method, request):
            with attempt:
                return self.placement.ask(attempt.member, method, request)
        raise AssertionError

    def upload(self, requests: Iterator[Any]) -> None:
        (member,) = self.placement.candidates("Sandbox.Upload", first := next(requests))
        self.placement.ask(member, "Sandbox.Upload", itertools.chain([first], requests))

    def stream(
        self, method: str, request: Any, rest: Iterator[Any] | None = None
    ) -> Generator[Any, None, None]:
        """`rest` are the requests after the first, for a call that has them."""
        for attempt in self.attempts(method, request):
            with attempt:
                yield from self.stream_from(attempt, request, rest)
                return

    def stream_from(
        self, attempt: "Attempt", request: Any, rest: Iterator[Any] | None = None
    ) -> Generator[Any, None, None]:
        decided = threading.Event()

        def requests(rest: Iterator[Any]) -> Iterator[Any]:
            yield request
            decided.wait()
            yield from rest if attempt.is_accepted else ()

        begin = self.placement.channels.method(
            attempt.member, attempt.method, streams_requests=rest is not None
        )
        call = begin(request if rest is None else requests(rest))
        try:
            with calls.translated_errors():
                for response in call:
                    attempt.is_accepted = True
                    decided.set()
                    yield response
        finally:
            call.cancel()
            decided.set()

    def attempts(self, method: str, request: Any) -> list["Attempt"]:
        *others, last = self.placement.candidates(method, request)
        return [
            Attempt(self.placement, each, method, is_last=each is last) for each in (*others, last)
        ]


@dataclass
class Attempt:
    """As a context manager it swallows an error after which the next node may be tried."""

    placement: Placement
    member: Member
    method: str
    is_last: bool = True
    is_accepted: bool = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, UnreachableError):
            self.placement.note_failure(self.member)
            error.source = self.member.address
        may_move = isinstance(error, NodeagentError) and may_move_on(self.method, error)
        return may_move and not (self.is_last or self.is_accepted)


class AsyncConnection:
    """Made at its first use, and tied to that event loop."""

    def __init__(self, find: Callable[[], FoundNode]) -> None:
        self._find = find
        self._connecting = asyncio.Lock()
        self._opened: tuple[Connection, Channels] | None = None

    async def open(self) -> tuple[Connection, Channels]:
        async with self._connecting:
            if not self._opened:
                found = await asyncio.to_thread(self._find)
                blocking = await asyncio.to_thread(Connection, found)
                self._opened = blocking, Channels(grpc.aio, found.tls)
        return self._opened

    async def close(self) -> None:
        if self._opened:
            blocking, channels = self._opened
            await asyncio.gather(*(channel.close() for channel in channels.all()))
            await asyncio.to_thread(blocking.close)

    async def in_thread(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """For what is written once, against a blocking connection."""
        return await asyncio.to_thread(work, (await self.open())[0], *arguments, **options)

    async def call(self, method: str, request: Any) -> Any:
        for attempt in await self._attempts(method, request):
            with attempt:
                async with self._begun(attempt, request) as call:
                    return await call
        raise AssertionError

    async def stream(
        self, method: str, request: Any, rest: AsyncIterator[Any] | None = None
    ) -> AsyncGenerator[Any]:
        for attempt in await self._attempts(method, request):
            with attempt:
                async with contextlib.aclosing(self.stream_from(attempt, request, rest)) as stream:
                    async for response in stream:
                        yield response
                return

    async def stream_from(
        self, attempt: Attempt, request: Any, rest: AsyncIterator[Any] | None = None
    ) -> AsyncGenerator[Any]:
        decided = asyncio.Event()

        async def requests(rest: AsyncIterator[Any]) -> AsyncIterator[Any]:
            yield request
            await decided.wait()
            if attempt.is_accepted:
                async for each in rest:
                    yield each

        try:
            async with self._begun(attempt, request if rest is None else requests(rest)) as call:
                async for response in call:
                    attempt.is_accepted = True
                    decided.set()
                    yield response
        finally:
            decided.set()

    async def _attempts(self, method: str, request: Any) -> list[Attempt]:
        blocking, _ = await self.open()
        if blocking.placement.only:
            return blocking.attempts(method, request)
        return await asyncio.to_thread(blocking.attempts, method, request)

    @contextlib.asynccontextmanager
    async def _begun(self, attempt: Attempt, request: Any) -> AsyncIterator[Any]:
        _, channels = await self.open()
        streams = isinstance(request, AsyncIterator)
        call = channels.method(attempt.member, attempt.method, streams_requests=streams)(request)
        try:
            with calls.translated_errors():
                yield call
        except UnreachableError:
            channels.forget(attempt.member)
            raise
        finally:
            call.cancel()
