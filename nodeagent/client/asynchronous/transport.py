"""The concurrency that the client needs, on asyncio. `blocking.transport` has it on threads."""

import asyncio
import atexit
import functools
import gc
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, TypeVar

import grpc

from nodeagent.client import calls
from nodeagent.client.blocking.channels import Channels
from nodeagent.client.calls import InputItem
from nodeagent.client.tls import Tls
from nodeagent.model.errors import NodeagentError

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")
Handle = TypeVar("Handle", bound=AbstractAsyncContextManager[Any, None])

Input = bytes | str | Iterable[InputItem] | AsyncIterable[InputItem]
Content = calls.Content | AsyncIterable[bytes | str]
Work = Callable[[Item], Awaitable[T]]
Action = Callable[[], Awaitable[None]]
Event = asyncio.Event
Future = asyncio.Future
Queue = asyncio.Queue
sleep = asyncio.sleep
run_blocking = asyncio.to_thread

CALL_ERRORS = (NodeagentError, asyncio.CancelledError)
"""What a call may raise once gRPC has cancelled it."""

# grpc.aio joins its polling thread when its last object is freed. A reference cycle can put that
# off until Python has begun to stop such threads, and the join may then never return.
atexit.register(gc.collect)


class Once(Generic[T]):
    """This holds a value that is made when first needed, since a constructor cannot await."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self._making = asyncio.Lock()
        self.value: T | None = None

    async def get(self) -> T:
        if self.value is None:
            async with self._making:
                if self.value is None:
                    self.value = await self._make()
        return self.value


class Launching(Generic[Handle]):
    """This is a launch that has yet to happen. Await it, or use it in `async with`."""

    def __init__(self, launch: Awaitable[Handle]) -> None:
        self._launch = launch

    def __await__(self) -> Generator[Any, None, Handle]:
        return self._launch.__await__()

    async def __aenter__(self) -> Handle:
        self._handle = await self
        return self._handle

    async def __aexit__(self, *_: object) -> None:
        await self._handle.__aexit__(None, None, None)


def usable_in_with(launch: Callable[P, Awaitable[Handle]]) -> Callable[P, Launching[Handle]]:
    """Lets a caller write `async with launch()` as well as `await launch()`."""

    @functools.wraps(launch)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Launching[Handle]:
        return Launching(launch(*arguments, **options))

    return wrapper


async def run_in_own_thread(work: Callable[..., T], /, *arguments: object) -> T:
    """Is for work that waits on a caller's data, and so could use up the loop's threads."""
    threads = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work, *arguments)
    finally:
        threads.shutdown(wait=False)


def blocking_channels(channels: object, tls: Tls | None) -> Channels:
    """Returns the channels for uploads, which here are a second set.

    grpc.aio loses the status of a call that ends during a write, and with it the cause of a failed
    upload. So uploads use blocking channels, in a thread.
    """
    return Channels(tls)


async def input_items(given: Input) -> AsyncIterator[object]:
    if isinstance(given, AsyncIterable):
        async for item in given:
            yield item
    else:
        for each in calls.input_items(given):
            yield each


def for_a_thread(data: Content) -> calls.Content:
    """Lets an upload's thread take the pieces of an async iterable from the current loop."""
    if not isinstance(data, AsyncIterable):
        return data
    loop, pieces = asyncio.get_running_loop(), aiter(data)

    async def take_next() -> list[bytes | str]:
        try:
            return [await anext(pieces)]
        except StopAsyncIteration:
            return []

    def each() -> Iterator[bytes | str]:
        while taken := asyncio.run_coroutine_threadsafe(take_next(), loop).result():
            yield from taken

    return each()


def begin_call(
    method: "grpc.aio.UnaryUnaryMultiCallable[Item, T]", request: Item, timeout: float | None
) -> Future[T]:
    async def call() -> T:
        return await method(request, timeout=timeout, metadata=calls.METADATA)

    return asyncio.ensure_future(call())


async def take(items: Queue[T], seconds: float | None) -> T | None:
    """Returns the next item, or None if there is none within that time."""
    if not items.empty():
        return items.get_nowait()
    getting = asyncio.ensure_future(items.get())
    try:
        await asyncio.wait([getting], timeout=seconds)
        return getting.result() if getting.done() else None
    finally:
        getting.cancel()


async def map_concurrently(work: Work[Item, T], items: Iterable[Item]) -> list[T]:
    """Lets all of the work finish, even if some of it fails, and then raises the first failure."""
    tasks = [asyncio.ensure_future(work(each)) for each in items]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [each.result() for each in tasks]


async def merge(
    streams: Sequence[AsyncGenerator[T]],
    on_idle: Action | None = None,
    idle_seconds: float | None = None,
) -> AsyncGenerator[T]:
    """Yields the items of all streams as they come. A failure of one ends them all."""
    reading = {asyncio.ensure_future(anext(each, None)): each for each in streams}
    try:
        while reading:
            done, _ = await asyncio.wait(
                reading, timeout=idle_seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if on_idle and not done:
                await on_idle()
            for task in done:
                if (item := task.result()) is None:
                    del reading[task]
                    continue
                yield item
                stream = reading.pop(task)
                reading[asyncio.ensure_future(anext(stream, None))] = stream
    finally:
        for task in reading:
            task.cancel()
        await asyncio.gather(*reading, return_exceptions=True)
        await asyncio.gather(*(each.aclose() for each in reading.values()))
