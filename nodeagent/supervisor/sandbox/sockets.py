"""Measures the memory that sandboxes hold in sockets, and reports one that holds too much.

A cgroup does not bound all of it. The kernel lets every TCP socket have a little whatever the cap
says, and for some sockets it charges no one.
"""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from nodeagent.linux import aio
from nodeagent.supervisor.cgroups.base import Cgroup
from nodeagent.supervisor.sandbox.meter import Meter

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_PAUSE_FOR_EACH_SECOND = 100
"""Within those bounds, the watch keeps its ordinary work to a hundredth of a core."""
_ORDINARY_LOOK_SECONDS = 0.0005
"""A look that takes longer puts off the next look at that sandbox alone."""
_WORTH_A_LOOK_SECONDS = 0.01
"""The CPU time in which a sandbox can fill some ten megabytes."""


@dataclass(eq=False)
class _Watched:
    """This is one sandbox under watch."""

    meter: Meter
    on_measured: Callable[[int], None]
    cpu_seconds: float = 0
    not_before: float = field(default_factory=time.monotonic)
    """When it is next due a look, or 0 if that can wait until its team has run."""


class SocketWatch:
    """One watch serves every sandbox, and looks only at those that have run since it last did.

    So while all are idle, it reads one counter for each team and nothing else.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread = ThreadPoolExecutor(1, "sockets")
        self._watched: set[_Watched] = set()
        self._is_running = False

    @contextlib.contextmanager
    def watching(self, meter: Meter, on_measured: Callable[[int], None]) -> Iterator[None]:
        """`on_measured` is given the bytes that the sandbox's sockets hold, after each look."""
        self._watched.add(watched := _Watched(meter, on_measured))
        if not self._is_running:
            self._is_running = True
            contextvars.Context().run(aio.spawn, self._run())  # Under no team's account.
        try:
            yield
        finally:
            self._watched.remove(watched)

    async def _run(self) -> None:
        pause, groups = _SHORTEST_PAUSE, dict[str, float]()
        try:
            while self._watched:
                await asyncio.sleep(pause)
                sweep = functools.partial(_sweep, [*self._watched], groups)
                sizes, seconds = await self._loop.run_in_executor(self._thread, sweep)
                for watched, size in sizes.items():
                    if watched in self._watched:
                        watched.on_measured(size)
                pause = min(max(_PAUSE_FOR_EACH_SECOND * seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        finally:
            self._is_running = False


@functools.cache
def watch_on(loop: asyncio.AbstractEventLoop) -> SocketWatch:
    return SocketWatch(loop)


def _sweep(watched: list[_Watched], groups: dict[str, float]) -> tuple[dict[_Watched, int], float]:
    """Returns the sizes and its ordinary CPU time. It keeps the parents' CPU times in `groups`."""
    began, sizes, group_has_run = time.thread_time(), {}, dict[str, bool]()
    for each in watched:
        cgroup = each.meter.cgroup
        with contextlib.suppress(OSError):
            if (group := cgroup.parent_name) not in group_has_run:
                used = _cpu_seconds_past(cgroup.parent(), groups.get(group, 0))
                group_has_run[group] = used is not None
                groups[group] = used or groups.get(group, 0)
            if not (group_has_run[group] or each.not_before):
                continue
            if (now := time.monotonic()) < each.not_before:
                continue
            each.not_before = 0
            if (used := _cpu_seconds_past(cgroup, each.cpu_seconds)) is not None:
                looked = time.thread_time()
                sizes[each] = each.meter.measure_sockets()
                excess = max(time.thread_time() - looked - _ORDINARY_LOOK_SECONDS, 0)
                each.cpu_seconds, each.not_before = used, now + 50 * excess
                began += excess
    return sizes, time.thread_time() - began


def _cpu_seconds_past(cgroup: Cgroup, before: float) -> float | None:
    """Returns None if it has hardly run since. One that has no counter may always have."""
    if (used := cgroup.cpu_seconds()) is None:
        return 0
    return used if used - before >= _WORTH_A_LOOK_SECONDS else None
