"""Measures directories on the volume, each once for all who ask, and fairly between teams.

A walk cannot be interrupted, so room is kept for short ones: an agent has one walk at a time, and a
walk that turns out to be long stops counting against the few that its team may start.
"""

import asyncio
import collections
import functools
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from nodeagent.supervisor import fair_share
from nodeagent.supervisor.storage.space_watch import Losses, SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents

_WALKS_AT_ONCE, _MAX_WALKS = 4, 16
"""For each team: how many that are short or are known to be long, and how many in all."""
_LONG_SECONDS = 0.25
_REST_FACTOR, _LONGEST_REST = 10, 30
"""A walk that is not urgent waits this many times as long as the last one took, in seconds."""
_HEAD_START_SECONDS = 5
"""An urgent walk goes before others that have waited for up to this long."""


class Measurement(msgspec.Struct, frozen=True):
    """A measurement is what one walk found, and how much the volume had lost when it began."""

    amount: int
    losses: Losses


@dataclass(eq=False)
class Directory:
    """This is a workspace or a home, as all of this node's sandboxes that use it know it."""

    path: Path
    agent: str
    uid: int | None
    size: int | None = None
    walks: int = 0
    walk_seconds: float = 0
    rests_until: float = 0

    @property
    def is_large(self) -> bool:
        return self.walk_seconds > _LONG_SECONDS


@dataclass(eq=False)
class Walk:
    """A walk is one measurement of a directory, which all share who ask before it starts."""

    directory: Directory
    counts_files: bool
    asked_at: float
    is_urgent: bool = False
    began_at: float = math.inf
    result: asyncio.Future[Measurement | Exception] = field(default_factory=asyncio.Future)

    async def measurement(self) -> Measurement:
        if isinstance(result := await asyncio.shield(self.result), Exception):
            raise result.with_traceback(None)
        return result

    @property
    def rank(self) -> float:
        """The lowest goes first: short walks before long ones, but none waits for ever."""
        return self.asked_at + self.directory.walk_seconds - _HEAD_START_SECONDS * self.is_urgent


class _TeamQueue:
    """This holds one team's walks, and starts each when its turn has come."""

    def __init__(self, start: Callable[[Walk], None]) -> None:
        self.waiting: dict[tuple[Path, bool], Walk] = {}
        self.running: dict[str, Walk] = {}
        """By agent."""
        self._start = start
        self._timer: asyncio.Handle | None = None

    def advance_soon(self) -> None:
        """Lets all who ask in this round of the event loop share the next walk."""
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        now, next_try = time.monotonic(), math.inf
        free = (each for each in self.waiting.values() if each.directory.agent not in self.running)
        for walk in sorted(free, key=lambda each: each.rank):
            if (start := self._earliest_start(walk)) > now:
                next_try = min(next_try, start)
            else:
                walk.began_at = now
                del self.waiting[walk.directory.path, walk.counts_files]
                self.running[walk.directory.agent] = walk
                self._start(walk)
        if next_try < math.inf:
            self._timer = asyncio.get_running_loop().call_later(next_try - now, self._advance)

    def _earliest_start(self, walk: Walk) -> float:
        """Gives infinity if another walk must end first."""
        directory, running = walk.directory, self.running
        if directory.agent in running or len(running) >= _MAX_WALKS:
            return math.inf
        rested = 0 if walk.is_urgent else directory.rests_until
        rivals = [
            each for each in running.values() if each.directory.is_large == directory.is_large
        ]
        if len(rivals) < _WALKS_AT_ONCE:
            return rested
        if directory.is_large:
            return math.inf
        return max(
            rested, sorted(each.began_at for each in rivals)[-_WALKS_AT_ONCE] + _LONG_SECONDS
        )


class Walks:
    """This runs every walk of the node, and notes on the volume each size that it finds."""

    def __init__(self, storage: Storage, watch: SpaceWatch, team_of: Callable[[str], str]) -> None:
        self._storage = storage
        self._watch = watch
        self._team_of = team_of
        self._directories = weakref.WeakValueDictionary[Path, Directory]()
        self._queues: dict[str, _TeamQueue] = {}
        self._large = collections.deque[Directory](maxlen=1000)
        """Kept after their last sandbox has ended, so that the next one knows them to be large."""
        storage.before_finishing(self._hurry_all)

    def directory(self, path: Path, agent: str, uid: int | None) -> Directory:
        directory = self._directories.setdefault(path, Directory(path, agent, uid))
        directory.uid = uid
        return directory

    def ask(self, directory: Directory, *, is_urgent: bool, counts_files: bool = False) -> Walk:
        """Returns a walk that has not yet begun, and so sees all that has been written by now."""
        queue, key = self._queue_of(directory), (directory.path, counts_files)
        if not (walk := queue.waiting.get(key)):
            walk = queue.waiting[key] = Walk(directory, counts_files, time.monotonic(), is_urgent)
            queue.advance_soon()
        elif is_urgent:
            self.hurry(walk)
        return walk

    def hurry(self, walk: Walk) -> None:
        if not walk.is_urgent:
            walk.is_urgent = True
            self._queue_of(walk.directory).advance_soon()

    def owner_of(self, agent: str) -> tuple[str, str]:
        """Names the threads that measure for this agent, which no caller can fill."""
        return "measuring", self._team_of(agent)

    def _hurry_all(self) -> None:
        for queue in [*self._queues.values()]:
            for walk in queue.waiting.values():
                self.hurry(walk)

    def _queue_of(self, directory: Directory) -> _TeamQueue:
        if (team := self._team_of(directory.agent)) not in self._queues:
            self._queues[team] = _TeamQueue(functools.partial(self._start, team))
        return self._queues[team]

    def _start(self, team: str, walk: Walk) -> None:
        with fair_share.charged_to(""):  # Not to whoever happened to wake the queue.
            self._storage.in_background(self._run(self._queues[team], walk))

    async def _run(self, queue: _TeamQueue, walk: Walk) -> None:
        """Is cancelled only as the node stops, and then starts no further walk."""
        losses = self._watch.losses
        try:
            walk.result.set_result(Measurement(await self._measure(walk), losses))
        except Exception as error:
            walk.result.set_result(error)
        del queue.running[walk.directory.agent]
        queue.advance_soon()

    async def _measure(self, walk: Walk) -> int:
        storage, directory = self._storage, walk.directory
        owner, path = self.owner_of(directory.agent), directory.path
        amount = 0
        if not await storage.run_for(owner, agents.is_surely_empty, path):
            amount = await storage.measure(path, directory.uid, counts_files=walk.counts_files)
        now, was_large = time.monotonic(), directory.is_large
        directory.walk_seconds = seconds = now - walk.began_at
        directory.rests_until = now + min(_REST_FACTOR * seconds, _LONGEST_REST)
        if directory.is_large and not was_large:
            self._large.append(directory)
        if not walk.counts_files:
            await storage.run_for(owner, agents.note_size, path, amount)
            directory.size, directory.walks = amount, directory.walks + 1
        return amount
