"""How much each team's agents keep on the volume, by the sizes that were last noted."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents

_FRESH_SECONDS = 5
"""Another node's changes, and a deleted session, show within this long."""


@dataclass
class _Sizes:
    """These are the sizes of one team's workspaces, homes and records of turns, by their paths."""

    by_path: dict[str, int] = field(default_factory=dict)
    stamps: dict[str, int] = field(default_factory=dict)
    """Each directory of records is summed up again only once a turn has been added or has ended."""
    total: int = 0
    changed: set[str] = field(default_factory=set)
    expires: float = 0
    refreshing: asyncio.Lock = field(default_factory=asyncio.Lock)


class TeamStorage:
    """This reads the notes of size that lie beside each directory. It walks no user's tree."""

    def __init__(self, settings: LiveSettings, storage: Storage) -> None:
        self._settings = settings
        self._storage = storage
        self._teams: dict[str, _Sizes] = defaultdict(_Sizes)

    def total(self, team: str) -> int:
        return self._teams[team].total if team in self._teams else 0

    def size_of(self, team: str, directories: Iterable[str]) -> int:
        known = self._teams[team].by_path if team in self._teams else {}
        return sum(known.get(each, 0) for each in directories)

    def note_changed(self, team: str, directories: Iterable[str]) -> None:
        if team in self._teams:
            self._teams[team].changed.update(directories)

    async def refresh(self, team: str) -> bool:
        """Returns whether the team keeps less than before."""
        sizes = self._teams[team]
        async with sizes.refreshing:
            changed, sizes.changed, before = sizes.changed, set(), sizes.total
            if changed:
                sizes.by_path |= await self._storage.run(_read_changed, changed)
            if time.monotonic() > sizes.expires:
                sizes.by_path = await self._storage.run(self._read_all, team, sizes)
                sizes.expires = time.monotonic() + _FRESH_SECONDS
            elif not changed:
                return False
            sizes.total = sum(sizes.by_path.values())
            return sizes.total < before

    def _read_all(self, team: str, known: _Sizes) -> dict[str, int]:
        layout, config, sizes, stamps = self._storage.layout, self._settings.config, {}, {}
        for agent in (each for each in layout.agents() if config.team_of(each) == team):
            sizes[str(layout.workspace(agent))] = _noted_size(layout.workspace(agent))
            for session in layout.sessions(agent):
                sizes[str(layout.home(agent, session))] = _noted_size(layout.home(agent, session))
                with contextlib.suppress(OSError):
                    turns = str(layout.turns(agent, session))
                    stamps[turns] = os.stat(turns).st_mtime_ns
                    is_same = known.stamps.get(turns) == stamps[turns] and turns in known.by_path
                    sizes[turns] = known.by_path[turns] if is_same else _size_of_files(turns)
        known.stamps = stamps
        return sizes


def _read_changed(directories: Iterable[str]) -> dict[str, int]:
    sizes = {each: _noted_size(Path(each)) for each in directories}
    records = [str(path.with_name("turns")) for path in map(Path, sizes) if path.name == "home"]
    return sizes | {each: _size_of_files(each) for each in records}


def _noted_size(directory: Path) -> int:
    with contextlib.suppress(OSError):  # It was never made, or has just been removed.
        return agents.last_size(directory) or 0
    return 0


def _size_of_files(directory: str) -> int:
    """Sums up a session's records, which only supervisors write."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            size += entry.stat(follow_symlinks=False).st_blocks * 512
    return size
