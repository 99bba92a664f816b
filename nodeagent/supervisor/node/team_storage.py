"""How much each team keeps on the volume, by the sizes that were last noted."""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import team_sizes

_FRESH_SECONDS = 5
"""Another node's changes, a deleted session and an image show within this long."""


@dataclass
class _Sizes:
    """These are the sizes of one team's workspaces, homes, records, images and saved files."""

    by_path: dict[str, int] = field(default_factory=dict)
    stamps: dict[str, int] = field(default_factory=dict)
    """Each directory of records is summed up again only once a turn has been added or has ended."""
    total: int = 0
    changed: set[str] = field(default_factory=set)
    expires: float = 0
    times_outdated: int = 0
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

    def outdate(self, team: str) -> None:
        """Has the next `refresh` read all again, as after a snapshot was made or removed."""
        if sizes := self._teams.get(team):
            sizes.expires, sizes.times_outdated = 0, sizes.times_outdated + 1

    async def refresh(self, team: str) -> bool:
        """Returns whether the team keeps less than before."""
        sizes = self._teams[team]
        async with sizes.refreshing:
            changed, sizes.changed, before = sizes.changed, set(), sizes.total
            if changed:
                sizes.by_path |= await self._storage.run(team_sizes.read_changed, changed)
            if time.monotonic() > sizes.expires:
                storage, team_of = self._storage, self._settings.config.team_of
                read = functools.partial(team_sizes.read_all, storage.layout, storage.hibernated)
                outdated = sizes.times_outdated
                sizes.by_path, sizes.stamps = await storage.run(
                    read, team, team_of, sizes.by_path, sizes.stamps
                )
                if sizes.times_outdated == outdated:
                    sizes.expires = time.monotonic() + _FRESH_SECONDS
            elif not changed:
                return False
            sizes.total = sum(sizes.by_path.values())
            return sizes.total < before
