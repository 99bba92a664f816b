"""Grants room on the volume to what the node itself writes there for an agent."""

import collections
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from nodeagent.model.errors import LimitError, VolumeFullError
from nodeagent.model.units import MI, Size, rounded_size
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.team_storage import TeamStorage
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.space_watch import SpaceWatch

_MAX_AHEAD = 32 * MI
"""A job is granted up to so much more than it needs, so that it seldom has to ask."""


class Bound(NamedTuple):
    """A bound is how much more some set of files may take, by the sizes that are known."""

    key: Hashable
    """All jobs with one key draw on the same room."""
    left: int
    problem: str


Measure = Callable[[], Awaitable[list[Bound]]]


@dataclass
class _Drawn:
    """This counts what jobs have been granted under one key, which no known size includes yet."""

    ever: int = 0
    by_open_jobs: int = 0
    jobs: int = 0


class SpaceBudget:
    """The budget holds jobs that run side by side to the same bounds as one alone."""

    def __init__(
        self, settings: LiveSettings, space: SpaceWatch, admission: Admission, teams: TeamStorage
    ) -> None:
        self._settings = settings
        self._space = space
        self._admission = admission
        self._teams = teams
        self._drawn = collections.defaultdict[Hashable, _Drawn](_Drawn)
        self._missed: dict[object, collections.Counter[Hashable]] = {}
        """For each measuring that is under way, what the jobs that ended meanwhile had drawn."""

    async def of_team(self, agent: str, credit: int = 0) -> list[Bound]:
        """`credit` is room that the job itself sets free."""
        await self._admission.prepare(team := self._settings.config.team_of(agent))
        use = self._admission.team_use(team)
        if not team or use.max_disk_bytes is None:
            return []
        problem = (
            f"the team {team} has no room for it in its disk quota of {Size(use.max_disk_bytes)}"
        )
        return [Bound(("team", team), use.max_disk_bytes - use.disk_bytes + credit, problem)]

    def note_changed(self, agent: str) -> None:
        self._teams.outdate(self._settings.config.team_of(agent))
        self._admission.reconsider()

    @contextlib.asynccontextmanager
    async def granting(self, agent: str, measure: Measure) -> AsyncIterator[Grant]:
        """End the block only once what was written shows in the sizes that bounds are made from."""
        bounds = await self._measured(measure)
        counts = [self._drawn[bound.key] for bound in bounds]
        ends = [b.left + c.ever - c.by_open_jobs for b, c in zip(bounds, counts, strict=True)]
        had = 0

        def draw(size: int) -> None:
            for count in counts:
                count.ever += max(size, 0)
                count.by_open_jobs += size

        async def grant(needs: int) -> int:
            nonlocal had
            if (more := needs - had) <= 0:
                return had
            rooms = [await self._above_floor(more)]
            for bound, count, end in zip(bounds, counts, ends, strict=True):
                if (room := end - count.ever) < more:
                    raise LimitError(bound.problem)
                rooms.append(room)
            more += min(needs, (min(rooms) - more) // 4, _MAX_AHEAD)
            draw(more)
            had += more
            return had

        for count in counts:
            count.jobs += 1
        try:
            yield grant
        finally:
            self.note_changed(agent)
            draw(-had)
            for bound, count in zip(bounds, counts, strict=True):
                for missed in self._missed.values():
                    missed[bound.key] += had
                count.jobs -= 1
                if not count.jobs:
                    del self._drawn[bound.key]

    async def _measured(self, measure: Measure) -> list[Bound]:
        missed = self._missed[this := object()] = collections.Counter()
        try:
            return [each._replace(left=each.left - missed[each.key]) for each in await measure()]
        finally:
            del self._missed[this]

    async def _above_floor(self, more: int) -> int:
        await self._space.make_room(more)
        space = self._space.latest
        if not space.total:  # The filesystem does not say.
            return more + _MAX_AHEAD
        if space.margin < 1 or space.free - space.floor < more:
            raise VolumeFullError(
                f"the volume has no room for it above its floor of {rounded_size(space.floor)}; "
                "free some space, or enlarge it"
            )
        return space.free - space.floor
