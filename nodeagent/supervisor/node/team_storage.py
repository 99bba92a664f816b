"""How much each team's agents keep on the volume, by the sizes that were last noted."""

import asyncio
import contextlib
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
    """These are the sizes of one team's workspaces and homes, by their paths."""

    by_path: dict[str, int] = field(default_factory=dict)
    total: int = 0
    changed: set[str] = field(default_factory=set)
    expires: float = 0
    refreshing: asyncio.Lock = field(default_factory=asyncio.Lock)


class TeamStorage:
    """This reads the notes that disk limits leave beside each directory. It walks no tree."""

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
            if time.monotonic() > sizes.expires:
                sizes.by_path = await self._storage.run(lambda: _read(self._directories_of(team)))
                sizes.expires = time.monotonic() + _FRESH_SECONDS
            elif changed:
                sizes.by_path |= await self._storage.run(_read, map(Path, changed))
            else:
                return False
            sizes.total = sum(sizes.by_path.values())
            return sizes.total < before

    def _directories_of(self, team: str) -> Iterable[Path]:
        layout, config = self._storage.layout, self._settings.config
        for agent in layout.agents():
            if config.team_of(agent) == team:
                yield layout.workspace(agent)
                yield from (layout.home(agent, session) for session in layout.sessions(agent))


def _read(directories: Iterable[Path]) -> dict[str, int]:
    sizes = {}
    for directory in directories:
        sizes[str(directory)] = 0
        with contextlib.suppress(OSError):  # It was never made, or has just been removed.
            sizes[str(directory)] = agents.last_size(directory) or 0
    return sizes
