"""Shares the supervisor's own time out among those who cause its work.

Each call runs under an *account*, which is its team or else its caller, and so does every task that
the call starts, such as a sandbox's. An account is charged the CPU time of those tasks, and has one
thread for work that grows with its input. A second does such work on the volume, which may stall.

An account that has used much of late waits at each `turn` while a lighter one is active. So a busy
team has the whole supervisor when no other wants it, and gives way as soon as one does. It is never
held back for more than two thirds of the time, so a trickle of calls cannot starve it.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, Self, TypeVar

from nodeagent.model import pausing

P = ParamSpec("P")
T = TypeVar("T")

_DECAY_SECONDS = 1.0
_LIGHT_USE = 0.05
"""An account that has used less than this part of a core never waits."""
_ACTIVE_FACTOR, _ACTIVE_SECONDS = 4, 0.015
"""A step makes its account active for some times its length, up to as long as a new call does."""
_MOST_HELD, _LONGEST_HOLD_SECONDS = 2 / 3, 0.3
"""An account is held back for at most this part of the time, whatever the others do."""
_TIMER_SECONDS, _LOOK_SECONDS = 0.001, 0.005
_USUAL_SWITCH_SECONDS, _SHORT_SWITCH_SECONDS = sys.getswitchinterval(), 0.0001


class _Thread:
    """This is one thread of an account, for which its jobs queue on the event loop."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "account")
        self.is_taken = asyncio.Lock()


class Account:
    """An account is what one team, or one caller with no team, has used of the supervisor."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_metered = False
        self._use = 0.0
        self._charged_at = self._active_until = self._held_until = 0.0
        self._patience = _LONGEST_HOLD_SECONDS
        self._launches = 0
        self._queue = asyncio.Lock()
        self._waiting = 0
        self._thread, self._volume_thread = _Thread(), _Thread()

    def use(self, now: float) -> float:
        """Returns the part of a core that it has used of late."""
        return self._use * math.exp((self._charged_at - now) / _DECAY_SECONDS)

    def charge(self, seconds: float) -> None:
        """The account's thread calls this too. If two charges collide, one may be lost."""
        now = time.monotonic()
        self._use, self._charged_at = self.use(now) + seconds / _DECAY_SECONDS, now
        active_until = max(self._active_until, now) + _ACTIVE_FACTOR * seconds
        self._active_until = min(active_until, now + _ACTIVE_SECONDS)

    def begin_call(self, seconds: float) -> None:
        self.charge(seconds)
        self._active_until = time.monotonic() + _ACTIVE_SECONDS

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        self._launches += 1
        try:
            yield
        finally:
            self._launches -= 1
            self.begin_call(0)

    async def turn(self) -> None:
        if not self._waiting and self.use(time.monotonic()) < _LIGHT_USE:
            return
        self._waiting += 1
        try:
            async with self._queue:  # One at a time, so that others get the loop in between.
                await self.give_way()
        finally:
            self._waiting -= 1

    async def give_way(self) -> None:
        await asyncio.sleep(0)
        while seconds := self._time_to_give_way():
            await asyncio.sleep(seconds)

    async def run(self, work: Callable[[], T], *, on_volume: bool = False) -> T:
        thread = self._volume_thread if on_volume else self._thread
        async with thread.is_taken:
            await self.turn()
            context, loop = contextvars.copy_context(), asyncio.get_running_loop()
            job = functools.partial(self._run_metered, work) if self.is_metered else work
            return await loop.run_in_executor(
                thread.executor, _switching_often, thread, context.run, job
            )

    def _run_metered(self, work: Callable[[], T]) -> T:
        """Runs in the account's thread, and gives way at the work's checkpoints."""
        charged, due = time.thread_time(), time.monotonic() + _TIMER_SECONDS

        def settle() -> None:
            nonlocal charged
            spent, charged = time.thread_time() - charged, time.thread_time()
            self.charge(spent)

        def give_way() -> None:
            nonlocal due
            if time.monotonic() > due:
                settle()
                while seconds := self._time_to_give_way():
                    time.sleep(seconds)
                due = time.monotonic() + _TIMER_SECONDS

        pausing.hook.set(give_way)
        try:
            return work()
        finally:
            settle()

    def _time_to_give_way(self) -> float:
        """Returns for how long to wait before asking again, or 0 to go on."""
        if (own := self.use(now := time.monotonic())) < _LIGHT_USE:
            return 0
        lighter = (each for each in list(_accounts.values()) if each.use(now) < own)
        seconds = max((each._active_for(now) for each in lighter), default=0)
        if seconds <= 0 or now < self._held_until:  # Its thread and the loop wait together.
            return max(self._held_until - now, 0) if seconds > 0 else 0
        seconds = min(max(seconds, _TIMER_SECONDS), _LOOK_SECONDS)
        earned = (now - self._held_until) * _MOST_HELD / (1 - _MOST_HELD)
        if (patience := min(self._patience + earned, _LONGEST_HOLD_SECONDS)) < seconds:
            return 0
        self._patience, self._held_until = patience - seconds, now + seconds
        return seconds

    def _active_for(self, now: float) -> float:
        return _LOOK_SECONDS if self._launches else self._active_until - now


def _switching_often(thread: _Thread, work: Callable[..., T], *args: object) -> T:
    """The loop waits one switch interval for the interpreter each time that a busy thread has it.

    A short one slows every launch a little, so it holds only while such a thread runs.
    """
    with _working_lock:
        _working.add(thread)
        sys.setswitchinterval(_SHORT_SWITCH_SECONDS)
    try:
        return work(*args)
    finally:
        with _working_lock:
            _working.remove(thread)
            if not _working:
                sys.setswitchinterval(_USUAL_SWITCH_SECONDS)


_working: set[_Thread] = set()
_working_lock = threading.Lock()
_accounts: dict[str, Account] = {}
_current = contextvars.ContextVar("account", default="")
"""The node's own work has the empty name, and is never metered."""


def current_account() -> str:
    return _current.get()


def is_metered() -> bool:
    """Says whether the current account shares the node with teams."""
    return _account(_current.get()).is_metered


def _account(name: str) -> Account:
    if name not in _accounts:
        _accounts[name] = Account(name)
    return _accounts[name]


@contextlib.contextmanager
def charged_to(name: str, *, is_metered: bool = False) -> Iterator[None]:
    """Puts the block, and the tasks that it starts, under that account."""
    _account(name).is_metered = is_metered
    token = _current.set(name)
    try:
        yield
    finally:
        _current.reset(token)


async def turn() -> None:
    """Waits while the current account has to give way. Hold nothing here that others need."""
    await _account(_current.get()).turn()


async def give_way() -> None:
    """Is `turn` for a single task that must not queue behind all of its account's others."""
    await _account(_current.get()).give_way()


def charge(seconds: float) -> None:
    """Charges the current account for work that is done outside its tasks."""
    if (account := _account(_current.get())).is_metered:
        account.charge(seconds)


def begin_call(seconds: float) -> None:
    """Is `charge` at the start of a call, to which heavier accounts then give way for a moment."""
    if (account := _account(_current.get())).is_metered:
        account.begin_call(seconds)


def launching(seconds: float) -> contextlib.AbstractContextManager[None]:
    """Is `begin_call` for a launch, which stays active while it waits for other processes."""
    begin_call(seconds)
    account = _account(_current.get())
    return account.launching() if account.is_metered else contextlib.nullcontext()


async def run(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Does work that grows with a caller's input in the current account's own thread."""
    return await _account(_current.get()).run(lambda: work(*args, **kwargs))


async def run_on_volume(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Is `run` for work that reads the volume, so that a stall there holds up no other."""
    return await _account(_current.get()).run(lambda: work(*args, **kwargs), on_volume=True)


async def run_if(is_large: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Is `run` for large input. Small input takes less time than a thread needs to wake."""
    return await run(work, *args, **kwargs) if is_large else work(*args, **kwargs)


def metered(work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """Has each step of the coroutine charged to the current account."""
    account = _account(_current.get())
    return _Metered(work, account) if account.is_metered else work


def meter_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Has every task that starts from now on charged to the account under which it starts."""

    def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        return asyncio.Task(metered(work), loop=loop, **options)

    loop.set_task_factory(create_task)


class _Metered(Coroutine[Any, Any, T], Generator[Any, Any, T]):
    """This wraps a coroutine, and charges the CPU time of each of its steps to an account."""

    def __init__(self, work: Coroutine[Any, Any, T], account: Account) -> None:
        self._work = work
        self._account = account

    def __await__(self) -> Self:
        return self

    def send(self, value: Any) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def _step(self, resume: Callable[..., Any], *args: Any) -> Any:
        began = time.thread_time()
        try:
            return resume(*args)
        finally:
            self._account.charge(time.thread_time() - began)
