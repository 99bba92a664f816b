"""Whether the node, and a team's quota, have room for one more sandbox, and who gets it next.

Launches that wait stand in one queue for each team. Room goes to the team that would then have the
smallest part of the node, in sandboxes or in memory, whichever part is larger. If its launch does
not fit yet, the others wait for it, so that small launches cannot starve a large one.
"""

import asyncio
import contextlib
import itertools
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nodeagent.linux import aio
from nodeagent.model.errors import LimitError, NodeagentError, NodeFullError
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.status import Capacity, Caps, TeamUse
from nodeagent.model.units import Duration, Size, rounded_size
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.team_storage import TeamStorage
from nodeagent.supervisor.sandbox.limits import open_files
from nodeagent.supervisor.settings import LiveSettings

MAX_WAITING = 1000
"""This is how many launches of one team may wait for room."""
_VOLUME_SECONDS = 1
_LEEWAY = 16
_KEPT_FOR_OTHERS = "the node is full: the room that is left is kept for a launch that waits for it"


class Demand(msgspec.Struct, frozen=True):
    """A demand is the room that one sandbox needs."""

    team: str
    memory: int
    disk: int
    directories: tuple[str, ...]
    """Those that it keeps on the volume."""

    @classmethod
    def of(cls, plan: Plan) -> "Demand":
        kept = tuple(mount.source for mount in plan.mounts if mount.kind is MountKind.VOLUME)
        return cls(plan.team, plan.limits.memory_bytes, plan.limits.disk_bytes, kept)


@dataclass
class Reservation:
    """A reservation is room that has been given to one launch."""

    demand: Demand
    disk: int
    """Its disk limit, or what its directories already hold if that is more."""
    admission: "Admission | None"

    def release(self) -> None:
        admission, self.admission = self.admission, None
        if admission:
            admission.take_back(self)


@dataclass(eq=False)
class _Waiter:
    """A waiter is a launch in a queue. It is given None if the node closes."""

    demand: Demand
    room: asyncio.Future[Reservation | None]


@dataclass
class _Use:
    """This is what one team has, where all sandboxes with no team count as one team."""

    sandboxes: int = 0
    memory: int = 0
    disk: int = 0
    directories: Counter[str] = field(default_factory=Counter)
    queue: deque[_Waiter] = field(default_factory=deque)
    last_served: int = 0
    least_over_quota: float = math.inf
    """This is the least that it has kept on the volume since that went over its quota."""
    follows_volume: bool = False


class Admission:
    """Admission counts sandboxes against the node's ceilings and their teams' quotas."""

    def __init__(
        self, settings: LiveSettings, availability: Availability, stored: TeamStorage
    ) -> None:
        self._settings = settings
        self._availability = availability
        self._stored = stored
        self._sandboxes = self._memory = self._waiting = 0
        self._teams: dict[str, _Use] = defaultdict(_Use)
        self._served = itertools.count(1)

    @property
    def _max_sandboxes(self) -> int:
        return int(self._settings.config.ceilings.sandboxes)

    @property
    def _max_memory(self) -> int:
        return int(self._settings.host.memory_bytes * self._settings.config.overcommit)

    async def prepare(self, team: str) -> None:
        """Brings up to date what the team keeps on the volume, if its quota counts that."""
        if quota := self._settings.config.quota_of(team).disk:
            has_shrunk = await self._stored.refresh(team)
            use, kept = self._teams[team], self._stored.total(team)
            use.least_over_quota = min(use.least_over_quota, kept) if kept > quota else math.inf
            if has_shrunk:
                self.reconsider()

    def admit(self, demand: Demand) -> Reservation:
        open_files.require_room_for_launch()
        if problem := self._why_no_room(demand):
            raise NodeFullError(problem)
        return self._reserve(demand)

    async def wait_for(
        self, demand: Demand, seconds: float, give_up: asyncio.Event
    ) -> Reservation | None:
        """Queues for that long at most. It returns None if it gives up, or the node closes."""
        open_files.require_room_for_launch()
        queue = (use := self._teams[demand.team]).queue
        if len(queue) >= MAX_WAITING:
            raise LimitError(f"the limit of {MAX_WAITING:,} launches already wait for room")
        queue.append(waiter := _Waiter(demand, asyncio.get_running_loop().create_future()))
        self._waiting += 1
        self.reconsider()
        if self._settings.config.quota_of(demand.team).disk and not use.follows_volume:
            use.follows_volume = True
            aio.spawn(self._follow_volume(demand.team, use))
        giving_up = asyncio.create_task(give_up.wait())
        ends: list[asyncio.Future[Any]] = [waiter.room, giving_up]
        try:
            has_ended, _ = await asyncio.wait(ends, timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            giving_up.cancel()
            if not waiter.room.done():
                problem = self._why_over_quota(demand) or self._why_node_is_full(demand)
                queue.remove(waiter)
                self._waiting -= 1
                self.reconsider()
        if waiter.room.done():
            return waiter.room.result()
        if has_ended:
            return None
        waited = Duration(round(seconds, 1))
        raise NodeFullError(f"no room came within {waited}: {problem or _KEPT_FOR_OTHERS}")

    def reconsider(self) -> None:
        """Gives out what room there is. Call it when the config or the node's state has changed."""
        while self._waiting and (waiter := self._next_waiter()):
            is_open = self._availability.is_open
            if is_open and self._why_node_is_full(waiter.demand):
                return
            self._teams[waiter.demand.team].queue.popleft()
            self._waiting -= 1
            waiter.room.set_result(self._reserve(waiter.demand) if is_open else None)

    def take_back(self, room: Reservation) -> None:
        self._count(room, -1)
        self._stored.note_changed(room.demand.team, room.demand.directories)
        self.reconsider()

    def has_room_for(self, more: list[Caps]) -> bool:
        memory = self._memory + sum(caps.memory_bytes for caps in more)
        return self._sandboxes + len(more) <= self._max_sandboxes and memory <= self._max_memory

    def capacity(self, ready: int) -> Capacity:
        most = self._max_sandboxes, self._max_memory
        return Capacity(self._sandboxes, most[0], self._memory, most[1], ready, self._waiting)

    def team_use(self, team: str) -> TeamUse:
        """Any thread may call this."""
        use, quota = self._teams.get(team, _Use()), self._settings.config.quota_of(team)
        bounds = (quota.sandboxes, quota.memory, quota.disk)
        taken = use.sandboxes, use.memory, self._disk_of(team, use), len(use.queue)
        return TeamUse(team, *taken, *(None if each is None else int(each) for each in bounds))

    async def _follow_volume(self, team: str, use: _Use) -> None:
        """Room on the volume may come free with no sandbox ending, as when a session is deleted."""
        while use.queue:
            with contextlib.suppress(NodeagentError):
                await self.prepare(team)
            await asyncio.sleep(_VOLUME_SECONDS)
        use.follows_volume = False

    def _next_waiter(self) -> _Waiter | None:
        heads = (use.queue[0] for use in self._teams.values() if use.queue)
        if not self._availability.is_open:
            return next(heads, None)
        eligible = (each for each in heads if not self._why_over_quota(each.demand))
        return min(eligible, key=lambda each: self._rank(each.demand), default=None)

    def _rank(self, demand: Demand) -> tuple[float, int]:
        use = self._teams[demand.team]
        memory = (use.memory + demand.memory) / max(self._max_memory, 1)
        return max((use.sandboxes + 1) / self._max_sandboxes, memory), use.last_served

    def _why_no_room(self, demand: Demand) -> str:
        if problem := self._why_over_quota(demand) or self._why_node_is_full(demand):
            return problem
        if not self._waiting:
            return ""
        first = self._next_waiter()
        is_behind = first and self._rank(first.demand) <= self._rank(demand)
        return _KEPT_FOR_OTHERS if is_behind or self._teams[demand.team].queue else ""

    def _why_node_is_full(self, demand: Demand) -> str:
        if self._sandboxes >= self._max_sandboxes:
            return f"the node is full: it has its ceiling of {self._max_sandboxes} sandboxes"
        if self._memory + demand.memory > self._max_memory:
            left = rounded_size(max(self._max_memory - self._memory, 0), down=True)
            return (
                f"the node is full: {left} of memory is left to admit, "
                f"not {Size(demand.memory)}; ask for less, or raise overcommit"
            )
        return open_files.why_no_more_than(self._sandboxes)

    def _why_over_quota(self, demand: Demand) -> str:
        if not demand.team:
            return ""
        use, quota = self._teams[demand.team], self._settings.config.quota_of(demand.team)
        whose = f"the team {demand.team} has"
        if quota.sandboxes is not None and use.sandboxes >= quota.sandboxes:
            return f"{whose} its quota of {quota.sandboxes:d} sandboxes on this node"
        needs = [("memory", quota.memory, use.memory, demand.memory)]
        if quota.disk:
            # What its directories hold is counted already, so a team can clean them up.
            unused = (each for each in demand.directories if each not in use.directories)
            more = self._disk_for(demand) - self._stored.size_of(demand.team, unused)
            needs.append(("disk", quota.disk, self._disk_of(demand.team, use), more))
            if (
                kept := self._stored.total(demand.team)
            ) > use.least_over_quota + quota.disk // _LEEWAY:
                return (
                    f"{whose} {rounded_size(kept)} on the volume, and has gone on adding to that "
                    f"beyond its disk quota of {quota.disk}; an operator must make room"
                )
        for name, most, taken, more in needs:
            if most and more and taken + more > most:
                left = rounded_size(max(most - taken, 0), down=True)
                return (
                    f"{whose} {left} left of its {name} quota of {most} on this node, "
                    f"and this launch needs {rounded_size(more)} for its limits.{name}"
                )
        return ""

    def _disk_for(self, demand: Demand) -> int:
        return max(demand.disk, self._stored.size_of(demand.team, demand.directories))

    def _disk_of(self, team: str, use: _Use) -> int:
        in_use = self._stored.size_of(team, list(use.directories))
        return use.disk + self._stored.total(team) - in_use

    def _reserve(self, demand: Demand) -> Reservation:
        self._count(room := Reservation(demand, self._disk_for(demand), self), 1)
        self._teams[demand.team].last_served = next(self._served)
        return room

    def _count(self, room: Reservation, sign: int) -> None:
        use = self._teams[room.demand.team]
        self._sandboxes += sign
        self._memory += sign * room.demand.memory
        use.sandboxes += sign
        use.memory += sign * room.demand.memory
        use.disk += sign * room.disk
        for directory in room.demand.directories:
            use.directories[directory] += sign
            if not use.directories[directory]:
                del use.directories[directory]
