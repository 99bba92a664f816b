"""Measures all sandboxes now and then, and adds what each has used since to the volume."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

from msgspec.structs import replace

from nodeagent.ipc.proxy import OTHER_HOSTS, HostBytes
from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, VolumeError, shortage
from nodeagent.model.status import Event, Usage
from nodeagent.model.usage import COUNTERS, HostTraffic, UsageTotal, added
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.usage import (
    DAY,
    HOSTS_IN_AN_ENTRY,
    Batch,
    Entry,
    Owner,
    UsageFiles,
    merged,
)

_log = logging.getLogger(__name__)

_MEASURE_SECONDS, _WRITE_SECONDS, _AFTER_AN_END_SECONDS = 10, 30, 1
_IDLE_MEASURE_SECONDS, _IDLE_CPU_SECONDS = 600, 0.05
"""A sandbox with no traffic and less CPU time than this since its last reading is idle."""
_STALLED_SECONDS = 5
"""A node that shuts down gives up once one owner's write has taken this long."""
_MEASURED_AT_ONCE = 16
_MAX_UNMERGED = 128
_ACCOUNT = "usage"

Hosts = Mapping[str, HostBytes]
IsWanted = Callable[[Owner], bool]


class Tally:
    """A tally turns one sandbox's running totals into what it has used between two readings."""

    def __init__(self) -> None:
        """A sandbox that wakes gets a new tally, since its counters start from zero again."""
        self._counted = dict.fromkeys(COUNTERS, 0)
        self._hosts: Hosts = {}
        self._peak = 0
        self._memory: int | None = None
        self._read_at = -math.inf

    def is_due(self, cpu_seconds: float | None, traffic: Mapping[str, int]) -> bool:
        """An idle sandbox is seldom read, so that thousands cost neither CPU nor writes."""
        return (
            cpu_seconds is None
            or cpu_seconds - self._counted["cpu_seconds"] >= _IDLE_CPU_SECONDS
            or any(traffic.get(name, 0) > was for name, was in self._counted.items())
            or time.monotonic() - self._read_at >= _IDLE_MEASURE_SECONDS
        )

    def advance(self, usage: Usage, hosts: Hosts, *, is_final: bool = False) -> UsageTotal:
        """Returns the use since the last reading. One that has been overtaken adds nothing."""
        now = {name: max(getattr(usage, name), was) for name, was in self._counted.items()}
        grown = {name: now[name] - was for name, was in self._counted.items()}
        new_peak = usage.memory_peak_bytes if usage.memory_peak_bytes > self._peak else 0
        if is_final:  # Its processes are gone, so its memory now says nothing of what it had.
            memory = usage.memory_peak_bytes if self._memory is None else self._memory
        else:
            memory = usage.memory_bytes
        # Until the last tick it was idle, or it would have been read then.
        idle_seconds = max(grown["wall_seconds"] - _MEASURE_SECONDS, 0)
        byte_seconds = memory * (grown["wall_seconds"] - idle_seconds)
        byte_seconds += (memory if self._memory is None else self._memory) * idle_seconds
        traffic = {
            host: HostTraffic(so_far.sent - before.sent, so_far.received - before.received)
            for host, so_far in hosts.items()
            if host != OTHER_HOSTS and (before := self._hosts.get(host, HostBytes())) != so_far
        }
        self._counted, self._hosts, self._peak = now, hosts, new_peak or self._peak
        if usage.wall_seconds:
            self._memory, self._read_at = memory, time.monotonic()
        total = UsageTotal(
            **grown,
            memory_byte_seconds=byte_seconds,
            memory_peak_bytes=max(new_peak, memory),
            hosts=traffic,
        )
        return added([total], HOSTS_IN_AN_ENTRY) if len(traffic) > HOSTS_IN_AN_ENTRY else total


class UsageRecorder:
    """The recorder counts each sandbox on the node that runs it, so no use is counted twice."""

    def __init__(self, sandboxes: SandboxRegistry, storage: Storage) -> None:
        self.files = UsageFiles(storage.layout)
        self.on_use: Callable[[str, UsageTotal], None] = lambda team, total: None
        self._sandboxes = sandboxes
        self._storage = storage
        self._live: dict[str, tuple[Sandbox, Tally]] = {}
        self._unwritten = defaultdict[Owner, list[Entry]](list)
        self._writing: dict[Owner, list[Batch]] = {}
        """A batch stays here, unchanged, until it is known to be on the volume."""
        self._one_write = asyncio.Lock()
        self._due: set[Owner] = set()
        self._is_any_due = asyncio.Event()
        self._problem = ""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with self._sandboxes.watched_by(self._on_event):
            with fair_share.charged_to(_ACCOUNT):
                loops = aio.spawn(self._keep_measuring()), aio.spawn(self._keep_writing())
            try:
                yield
            finally:
                await aio.cancel(*loops)
                with self._logging_failure():
                    await self._write(lambda _: True, patience=_STALLED_SECONDS)

    async def flush(self, is_wanted: IsWanted) -> None:
        """Returns once all that those owners have used on this node is on the volume."""
        await self._measure(lambda sandbox, _: is_wanted(_owner_of(sandbox)), asks_proxy=True)
        await self._write(is_wanted)

    def _on_event(self, event: Event) -> None:
        if not (info := event.sandbox):
            return
        if not info.outcome:
            if event.id not in self._live and isinstance(
                sandbox := self._sandboxes.get(event.id), Sandbox
            ):
                self._live[event.id] = sandbox, Tally()
        elif info.usage and event.id in self._live:
            sandbox, tally = self._live.pop(event.id)
            self._add(sandbox, tally.advance(info.usage, sandbox.egress.hosts, is_final=True))
            self._due.add(_owner_of(sandbox))
            self._is_any_due.set()

    def _add(self, sandbox: Sandbox, total: UsageTotal) -> None:
        if total != UsageTotal():
            owner, now = _owner_of(sandbox), time.time()
            (entries := self._unwritten[owner]).append(Entry(now, total))
            if len(entries) % _MAX_UNMERGED == 0:
                entries[:] = merged(entries, now)
            self.on_use(owner.team, total)

    async def _keep_measuring(self) -> None:
        written_at = -math.inf
        while True:
            await aio.next_tick(_MEASURE_SECONDS)
            with self._logging_failure():
                await self._measure(_is_due, asks_proxy=False)
            if time.monotonic() - written_at > _WRITE_SECONDS - _MEASURE_SECONDS / 2:
                written_at = time.monotonic()
                self._due |= self._unwritten.keys() | self._writing.keys()
                self._is_any_due.set()

    async def _keep_writing(self) -> None:
        while True:
            await self._is_any_due.wait()
            await asyncio.sleep(_AFTER_AN_END_SECONDS)  # So that many ends share a write.
            self._is_any_due.clear()
            due, self._due = self._due, set()
            with self._logging_failure():
                await self._write(due.__contains__)
                if not self._writing:
                    self._problem = ""  # So that it is logged again if it comes back.

    async def _measure(self, is_due: Callable[[Sandbox, Tally], bool], *, asks_proxy: bool) -> None:
        live = [*self._live.values()]
        for start in range(0, len(live), _MEASURED_AT_ONCE):
            some = [each for each in live[start : start + _MEASURED_AT_ONCE] if is_due(*each)]
            if not some:
                await asyncio.sleep(0)
                continue
            if asks_proxy:
                await asyncio.gather(*(sandbox.egress.refresh() for sandbox, _ in some))
            readings = await fair_share.run(_usages_of, [sandbox for sandbox, _ in some])
            for (sandbox, tally), usage in zip(some, readings, strict=True):
                if not sandbox.summary.outcome:  # Or its last reading is counted by itself.
                    # Its traffic is read anew, so that the totals agree with the hosts.
                    current = replace(usage, **sandbox.egress.totals)
                    self._add(sandbox, tally.advance(current, sandbox.egress.hosts))

    @contextlib.contextmanager
    def _logging_failure(self) -> Iterator[None]:
        """Nothing may end a loop. What failed is tried again, and is kept in memory till then."""
        try:
            yield
        except Exception as error:
            if str(error) != self._problem:
                is_bug = not (isinstance(error, NodeagentError) or shortage(error))
                _log.warning("cannot record usage: %s", error, exc_info=is_bug)
            self._problem = str(error)

    async def _write(self, is_wanted: IsWanted, patience: float | None = None) -> None:
        """One owner's failure is raised only once the others have been written."""
        failures = []
        for owner in filter(is_wanted, [*self._unwritten.keys() | self._writing.keys()]):
            # It goes on if its caller is cancelled, so that no two threads write one file.
            done, _ = await asyncio.wait([aio.spawn(self._write_one(owner))], timeout=patience)
            if not done:
                raise VolumeError("the volume does not answer")
            if failure := done.pop().result():
                failures.append(failure)
        if failures:
            raise failures[0]

    async def _write_one(self, owner: Owner) -> NodeagentError | None:
        def append(batch: Batch) -> None:
            self.files.append(owner, self._storage.liveness.slot, batch)

        async with self._one_write:
            for is_new in (False, True):
                if is_new:
                    self._writing[owner] = _batches(self._unwritten.pop(owner, []))
                while batches := self._writing.get(owner):
                    try:
                        await self._storage.run_for(_ACCOUNT, append, batches[0])
                    except NodeagentError as error:
                        return error
                    del batches[0]
            del self._writing[owner]
        return None


def _owner_of(sandbox: Sandbox) -> Owner:
    return Owner(sandbox.summary.team, sandbox.summary.agent)


def _is_due(sandbox: Sandbox, tally: Tally) -> bool:
    return tally.is_due(sandbox.cpu_seconds(), sandbox.egress.totals)


def _usages_of(sandboxes: list[Sandbox]) -> list[Usage]:
    return [each.usage() for each in sandboxes]


def _batches(entries: list[Entry]) -> list[Batch]:
    days = defaultdict[float, list[Entry]](list)
    for entry in entries:
        days[entry.time // DAY].append(entry)
    return [Batch(secrets.token_hex(8), each) for each in days.values()]
