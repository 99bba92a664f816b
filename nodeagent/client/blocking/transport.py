"""The concurrency that the client needs, on threads. `asynchronous.transport` has it on asyncio."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Generic, ParamSpec, TypeVar

from nodeagent.client import calls
from nodeagent.client.calls import InputItem
from nodeagent.client.tls import Tls
from nodeagent.model.errors import NodeagentError

if TYPE_CHECKING:
    import grpc
    from grpc import Future as Future

    from nodeagent.client.blocking.channels import Channels

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

Input = bytes | str | Iterable[InputItem]
Content = calls.Content
Work = Callable[[Item], T]
Action = Callable[[], None]
Event = threading.Event
Queue = queue.Queue
sleep = time.sleep
input_items = calls.input_items

CALL_ERRORS = (NodeagentError,)
"""What a call may raise once gRPC has cancelled it."""
_MOST_THREADS = 64


class Once(Generic[T]):
    """This holds a value that is made at once, so that a client fails in its constructor."""

    def __init__(self, make: Callable[[], T]) -> None:
        self.value = make()

    def get(self) -> T:
        return self.value


def run_blocking(work: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> T:
    return work(*arguments, **options)


run_in_own_thread = run_blocking


def usable_in_with(launch: Callable[P, T]) -> Callable[P, T]:
    """Changes nothing, since what a blocking launch returns is already a context manager."""
    return launch


def blocking_channels(channels: "Channels", tls: Tls | None) -> "Channels":
    """Returns the channels for uploads, which here are those of every other call."""
    return channels


def for_a_thread(data: Content) -> calls.Content:
    return data


def begin_call(
    method: "grpc.UnaryUnaryMultiCallable[Item, T]", request: Item, timeout: float | None
) -> "Future[T]":
    return method.future(request, timeout=timeout, metadata=calls.METADATA)


def take(items: Queue[T], seconds: float | None) -> T | None:
    """Returns the next item, or None if there is none within that time."""
    try:
        return items.get(timeout=seconds)
    except queue.Empty:
        return None


def map_concurrently(work: Work[Item, T], items: Iterable[Item]) -> list[T]:
    """Lets all of the work finish, even if some of it fails, and then raises the first failure."""
    from concurrent.futures import ThreadPoolExecutor  # A client of one node never needs it.

    pool = ThreadPoolExecutor(_MOST_THREADS)
    try:
        futures = [pool.submit(work, each) for each in items]
        for each in futures:
            each.exception()
    finally:  # After a KeyboardInterrupt, this must not wait for a node that hangs.
        pool.shutdown(wait=False, cancel_futures=True)
    return [each.result() for each in futures]


def merge(
    streams: Sequence[Generator[T]],
    on_idle: Action | None = None,
    idle_seconds: float | None = None,
) -> Generator[T]:
    """Yields the items of all streams as they come. A failure of one ends them all.

    Afterwards the caller must cancel the calls behind the streams, to end their threads.
    """
    arrived, is_over = queue.Queue[T | Exception | None](len(streams)), threading.Event()

    def offer(item: T | Exception | None) -> None:
        while not is_over.is_set():
            with contextlib.suppress(queue.Full):
                arrived.put(item, timeout=1)
                return

    def read(stream: Generator[T]) -> None:
        try:
            for item in stream:
                if is_over.is_set():
                    return
                offer(item)
            offer(None)
        except Exception as error:
            offer(error)

    def next_arrival() -> T | Exception | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return arrived.get(timeout=idle_seconds)
            if on_idle:
                on_idle()

    for stream in streams:
        threading.Thread(target=read, args=[stream], daemon=True).start()
    try:
        for _ in streams:
            while (item := next_arrival()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        is_over.set()
