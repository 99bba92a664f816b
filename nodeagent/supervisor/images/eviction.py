"""Keeps the cache within `images.cache_size`, and its disk above the floor of free space."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, NodeFullError, VolumeFullError
from nodeagent.model.units import rounded_size
from nodeagent.supervisor.images.entries import Entries, Listed
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.storage import Storage

_MAX_AHEAD = 64 * 1024 * 1024
"""An unpacker is granted up to so much more than it needs, so that it seldom has to ask."""


class _Granted(NamedTuple):
    """This is what an entry that is being made may take."""

    total: int = 0
    last: int = 0
    """This much of it may not have been written yet."""


class _Room(NamedTuple):
    """This is how much more the cache may take, by each of its two bounds."""

    in_cache: int
    on_disk: int


class Evictor:
    """The evictor makes room by removing the least recently used entries that are not in use."""

    def __init__(
        self, settings: LiveSettings, volume: Storage, directory: CacheDir, entries: Entries
    ) -> None:
        self._settings = settings
        self._volume = volume
        self._directory = directory
        self._entries = entries
        self._granted: dict[str, _Granted] = {}
        self._deciding = asyncio.Lock()
        self._erasing: set[asyncio.Task[None]] = set()

    @contextlib.contextmanager
    def granting(self, key: str) -> Iterator[Grant]:
        """Gives the function through which a new entry gets its room, while the block runs."""

        async def grant(needs: int) -> int:
            async with self._deciding:
                had = self._granted[key].total
                if (more := needs - had) <= 0:
                    return had
                self._granted[key] = _Granted(had)
                room = await self._evict(more, more)
                self._require(room, more)
                more += min((min(room) - more) // 2, _MAX_AHEAD)
                self._granted[key] = _Granted(had + more, more)
                return had + more

        self._granted[key] = _Granted()
        try:
            yield grant
        finally:
            del self._granted[key]

    async def trim(self, free: int = 0) -> None:
        """Evicts until the cache is within its size, and `free` bytes lie above the floor."""
        async with self._deciding:
            await self._evict(0, free)

    async def remove(self, listed: Listed) -> bool:
        """Removes an entry unless it is in use, and says whether it did."""

        async def remove() -> bool:
            trashed = await self._directory.storage.run(self._entries.discard_if_unused, listed)
            if trashed:
                await self.erase(trashed)
            return bool(trashed)

        return await asyncio.shield(aio.spawn(remove()))

    def erase(self, trashed: Path) -> asyncio.Task[None]:
        async def erase() -> None:
            with contextlib.suppress(NodeagentError):  # A node that starts empties the trash too.
                await self._directory.storage.erase(trashed)

        self._erasing.add(task := self._volume.in_background(erase()))
        task.add_done_callback(self._erasing.discard)
        return task

    async def until_erased(self) -> None:
        """Waits for what is now being erased."""
        if self._erasing:
            await asyncio.wait(self._erasing)

    async def _evict(self, in_cache: int, on_disk: int) -> _Room:
        listed = await self._directory.storage.run(self._entries.listed)
        sizes = {each.key: each.note.size for each in listed if each.note}
        room = await self._room(sizes)
        if in_cache > self._settings.config.images.cache_size:
            return room  # No eviction could help.
        for each in listed:
            if room.in_cache >= in_cache and room.on_disk >= on_disk:
                break
            if await self.remove(each):
                sizes.pop(each.key, None)
                room = await self._room(sizes)
        return room

    async def _room(self, sizes: dict[str, int]) -> _Room:
        await self._directory.space.refresh()
        space = self._directory.space.latest
        taken = sizes | {key: each.total for key, each in self._granted.items()}
        in_cache = self._settings.config.images.cache_size - sum(taken.values())
        if space.margin < 1 and space.is_shorter_of_files:
            return _Room(in_cache, -1)
        promised = sum(each.last for each in self._granted.values())
        return _Room(in_cache, space.free - space.floor - promised if space.total else sys.maxsize)

    def _require(self, room: _Room, more: int) -> None:
        if room.in_cache < more:
            most = self._settings.config.images.cache_size
            raise NodeFullError(
                f"the image, with those that are in use, does not fit in the node's cache of "
                f"{most}; see images.cache_size"
            )
        if room.on_disk < more:
            floor = rounded_size(self._directory.space.latest.floor)
            raise VolumeFullError(
                f"the disk of {self._directory.path} has no room to unpack the image above its "
                f"floor of {floor}; free some space, or move cache_dir"
            )
