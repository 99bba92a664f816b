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
from nodeagent.supervisor.sandbox.limits.meter import Meter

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
    not_before: float = 0


@dataclass
class _Group:
    """A group is the sandboxes beneath one cgroup, whose CPU time says whether any has run."""

    cgroup: Cgroup
    members: set[_Watched] = field(default_factory=set)
    cpu_seconds: float = 0


class SocketWatch:
    """One watch serves every sandbox, and looks only at those that have run since it last did.

    So while all are idle, it reads one counter for each team and nothing else.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._thread = ThreadPoolExecutor(1, "sockets")
        self._groups: dict[str, _Group] = {}
        self._due: set[_Watched] = set()
        self._is_running = False

    @contextlib.contextmanager
    def watching(self, meter: Meter, on_measured: Callable[[int], None]) -> Iterator[None]:
        """`on_measured` is given the bytes that the sandbox's sockets hold, after each look."""
        if (name := meter.cgroup.parent_name) not in self._groups:
            self._groups[name] = _Group(meter.cgroup.parent())
        self._groups[name].members.add(watched := _Watched(meter, on_measured))
        self._due.add(watched)
        if not self._is_running:
            self._is_running = True
            contextvars.Context().run(aio.spawn, self._run())  # Under no team's account.
        try:
            yield
        finally:
            self._groups[name].members.remove(watched)
            self._due.discard(watched)

    async def _run(self) -> None:
        seconds = 0.0
        try:
            while any(group.members for group in self._groups.values()):
                pause = _PAUSE_FOR_EACH_SECOND * seconds
                await asyncio.sleep(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
                seconds = await self._look_at_those_due()
        finally:
            self._is_running = False

    async def _look_at_those_due(self) -> float:
        """Returns the CPU time of its ordinary work."""
        for group in self._groups.values():
            if (used := _cpu_seconds_past(group.cgroup, group.cpu_seconds)) is not None:
                group.cpu_seconds = used
                self._due |= group.members
        now = time.monotonic()
        if not (ready := [each for each in self._due if each.not_before <= now]):
            return 0
        sizes, seconds = await self._loop.run_in_executor(self._thread, _measure, ready)
        for watched, size in sizes.items():
            if watched in self._due:
                watched.on_measured(size)
        self._due.difference_update(ready)
        return seconds


watch_on = functools.cache(SocketWatch)
"""Gives the one watch of an event loop."""


def _measure(watched: list[_Watched]) -> tuple[dict[_Watched, int], float]:
    """Returns the sizes of those that have run, and the CPU time of its ordinary work."""
    began, sizes = time.thread_time(), {}
    for each in watched:
        if (used := _cpu_seconds_past(each.meter.cgroup, each.cpu_seconds)) is not None:
            looked = time.thread_time()
            sizes[each] = each.meter.measure_sockets()
            excess = max(time.thread_time() - looked - _ORDINARY_LOOK_SECONDS, 0)
            each.cpu_seconds, each.not_before = used, time.monotonic() + 50 * excess
            began += excess
    return sizes, time.thread_time() - began


def _cpu_seconds_past(cgroup: Cgroup, before: float) -> float | None:
    """Returns None if it has hardly run since. One that has no counter may always have."""
    if (used := cgroup.cpu_seconds()) is None:
        return 0
    return used if used - before >= _WORTH_A_LOOK_SECONDS else None
