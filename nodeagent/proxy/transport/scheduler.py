"""This module shares the event loop fairly among sandboxes."""

import asyncio
import functools
import select
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Self, TypeVar

from nodeagent.policy.steps import Steps
from nodeagent.proxy.transport.buckets import TokenBucket
from nodeagent.proxy.transport.deadlines import NEVER, DeadlineTimer

T = TypeVar("T")

_MOST_LAST_ROUNDS, _QUIET_ROUNDS = 100, 4
_SLICE_SECONDS, _SLICE_PAUSE = 0.0003, 0.001
_ACTIVE_SECONDS = 0.05
"""A sandbox counts as active for this long after one of its sockets was read."""
_LONG_STEP = 0.001
"""The CPU time by which a step exceeds this is taken from the sandbox's allowance."""
_ALLOWANCE_SECONDS, _ALLOWANCE_RATE = 0.05, 0.02
_PAUSE_FACTOR = 8
"""Past its allowance, a sandbox pauses for this many times as long as it overran."""


class Neighbourhood:
    """This is what the schedulers of one event loop know of each other."""

    def __init__(self) -> None:
        self.sandboxes = 0
        self.connections = 0
        self.slicing = asyncio.Lock()
        self.pauses_end = 0.0
        self._latest = 0
        self._latest_at = self._other_at = -_ACTIVE_SECONDS

    def note_activity(self, scheduler: object, now: float) -> None:
        if self._latest != id(scheduler):
            self._latest, self._other_at = id(scheduler), self._latest_at
        self._latest_at = now

    def is_another_active(self, scheduler: object, now: float) -> bool:
        other_at = self._other_at if self._latest == id(scheduler) else self._latest_at
        return now - other_at < _ACTIVE_SECONDS


class FairScheduler:
    """Each sandbox has a scheduler, which lets one of its sockets be read in each loop iteration.

    So 256 busy connections delay a neighbour no more than one does. A socket stays registered
    between reads, since to add and remove it costs more than the read.

    That is fair only while turns are short. So work that grows with the rules is done in slices,
    and a sandbox that keeps causing long steps in any other way is paused in proportion.
    """

    def __init__(self, neighbourhood: Neighbourhood) -> None:
        self.neighbourhood = neighbourhood
        neighbourhood.sandboxes += 1
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._slicing = asyncio.Lock()
        self._allowance = TokenBucket(_ALLOWANCE_SECONDS, _ALLOWANCE_RATE)
        self._pause: asyncio.TimerHandle | None = None
        self._unpaused = asyncio.Event()
        self._deadlines = DeadlineTimer(self._loop)
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], object] | None] = {}
        self._passes = 0
        self._loop.add_reader(self._epoll.fileno(), self._pass_one)

    def close(self) -> None:
        self.neighbourhood.sandboxes -= 1
        if self._pause:
            self._pause.cancel()
        self._deadlines.stop()
        self._loop.remove_reader(self._epoll.fileno())
        self._epoll.close()
        self._callbacks.clear()

    async def enter(self) -> None:
        """Waits for a turn to work on bytes already read. One task passes in each iteration."""
        await self._lock.acquire()
        try:
            if self._pause:
                await self._wait_out_pause()
        finally:
            self._loop.call_soon(self._lock.release)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts a task whose long steps are charged to the sandbox."""
        return self._loop.create_task(_Charged(work, self))

    def charged(self, step: Callable[..., T], *args: Any) -> T:
        """Takes one step of the sandbox's work."""
        began = time.thread_time()
        try:
            return step(*args)
        finally:
            if (overrun := time.thread_time() - began - _LONG_STEP) > 0:
                self._charge(overrun)

    async def in_slices(self, steps: Steps[T]) -> T:
        """Does long work a slice at a time. Short work is done at once, with no wait."""
        try:
            _run_slice(steps)
            while True:
                # The sandbox's own lock comes first, so that it has one place in the shared queue.
                async with self._slicing:
                    await asyncio.sleep(0)
                    await self._wait_out_pause()
                    await self._next_slice(steps)
        except _Finished as finished:
            result: T = finished.args[0]
            return result

    async def _next_slice(self, steps: Steps[T]) -> None:
        shared = self.neighbourhood
        await shared.slicing.acquire()
        try:
            _run_slice(steps)
        finally:
            # A neighbour's request takes many iterations, and should not meet a slice in each.
            pause = _SLICE_PAUSE if shared.is_another_active(self, self._loop.time()) else 0
            self._loop.call_later(pause, shared.slicing.release)

    def _charge(self, overrun: float) -> None:
        shared, now = self.neighbourhood, self._loop.time()
        if self._allowance.take(overrun, now) or shared.sandboxes < 2 or self._epoll.closed:
            return
        # Pauses follow one another, so many such sandboxes take no more of the loop than one.
        shared.pauses_end = max(shared.pauses_end, now) + _PAUSE_FACTOR * overrun
        if self._pause:
            self._pause.cancel()
        self._pause = self._loop.call_later(shared.pauses_end - now, self._unpause)
        self._unpaused.clear()
        self._loop.remove_reader(self._epoll.fileno())

    async def _wait_out_pause(self) -> None:
        while self._pause:
            await self._unpaused.wait()

    def _unpause(self) -> None:
        self._pause = None
        self._unpaused.set()
        self._loop.add_reader(self._epoll.fileno(), self._pass_one)

    async def drain(self) -> None:
        """Gives what is already queued its turns, so that a sandbox's last request is judged."""
        rounds_left, quiet_rounds = _MOST_LAST_ROUNDS, 0
        while rounds_left and quiet_rounds < _QUIET_ROUNDS and not self._epoll.closed:
            passes = self._passes
            await asyncio.sleep(0)
            rounds_left -= 1
            quiet_rounds = quiet_rounds + 1 if passes == self._passes else 0

    def after(self, seconds: float) -> float:
        """Returns the deadline that is so far from now."""
        return self._loop.time() + seconds

    async def readable(self, *fds: int, deadline: float = NEVER) -> int:
        """Waits until one of the descriptors is readable, and returns it."""
        ready: asyncio.Future[int] = self._loop.create_future()
        if is_limited := deadline < NEVER:
            self._deadlines.add(ready, deadline)
        try:
            for fd in fds:
                self.watch(fd, functools.partial(_settle, ready, fd))
            return await ready
        finally:
            if is_limited:
                self._deadlines.remove(ready)
            for fd in fds:
                if fd in self._callbacks:
                    self._callbacks[fd] = None

    async def connected(self, fd: int, deadline: float) -> None:
        """Waits until a new socket's attempt to connect has succeeded or failed."""
        self._epoll.register(fd, select.EPOLLOUT)
        self._callbacks[fd] = None
        try:
            await self.readable(fd, deadline=deadline)
        finally:
            self.forget(fd)

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        if fd not in self._callbacks:
            self._epoll.register(fd, select.EPOLLIN)
        self._callbacks[fd] = on_readable

    def pause(self, fd: int) -> None:
        if fd in self._callbacks:
            self._callbacks[fd] = None

    def forget(self, fd: int) -> None:
        """Unregisters a descriptor. This must be done before it is closed."""
        if fd in self._callbacks:
            del self._callbacks[fd]
            self._epoll.unregister(fd)

    def _pass_one(self) -> None:
        self._passes += 1
        self.neighbourhood.note_activity(self, self._loop.time())
        for fd, _ in self._epoll.poll(0, 1):  # The kernel gives those that are ready in turn.
            if on_readable := self._callbacks[fd]:
                on_readable()
            else:
                self.forget(fd)


class _Finished(Exception):
    """This carries the result of sliced work, since no coroutine may let StopIteration out."""


def _run_slice(steps: Steps[T]) -> None:
    end = time.perf_counter() + _SLICE_SECONDS
    try:
        next(steps)
        while time.perf_counter() < end:
            next(steps)
    except StopIteration as stop:
        raise _Finished(stop.value) from None


class _Charged(Coroutine[Any, Any, T], Generator[Any, Any, T]):
    """This wraps a coroutine, so that a scheduler sees how long each of its steps takes."""

    def __init__(self, work: Coroutine[Any, Any, T], scheduler: FairScheduler) -> None:
        self._work = work
        self._scheduler = scheduler

    def __await__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._scheduler.charged(self._work.send, None)

    def send(self, value: Any) -> Any:
        return self._scheduler.charged(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()


def _settle(ready: asyncio.Future[int], fd: int) -> None:
    if not ready.done():
        ready.set_result(fd)
