"""Unpacks layers on the node's own disk, where sandboxes mount them."""

import asyncio
import contextlib
import functools
import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.ipc.launcher import Layers
from nodeagent.linux import aio
from nodeagent.linux.syscalls import CAP_DAC_READ_SEARCH
from nodeagent.model.errors import (
    InvalidInputError,
    LimitError,
    NodeagentError,
    NodeFullError,
    VolumeError,
)
from nodeagent.model.images import ImageInfo
from nodeagent.model.units import Size
from nodeagent.supervisor.images import entries
from nodeagent.supervisor.images.entries import Entries, Entry, Note, Part
from nodeagent.supervisor.images.eviction import Evictor
from nodeagent.supervisor.images.unpacker_link import Grant, Progress, Unpackers
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import images, layers, snapshots
from nodeagent.supervisor.volume.saved import ROOT, Base, Chains
from nodeagent.supervisor.volume.sweeps import rest_after

_POLL_SECONDS = 0.05
"""This is how often it looks whether another supervisor has finished an entry."""
_COPY = ("cp", "--recursive", "--no-dereference", "--preserve=mode,timestamps,links", "--")

Stopped = Callable[[], Coroutine[Any, Any, NodeagentError]]
"""Waits until a launch is to be given up, and returns the error to raise."""
_Fill = Callable[[Path, Grant], Awaitable[Note]]
"""Puts an entry's files in that directory."""


@dataclass
class _Use:
    """This is one entry as all who use it in this supervisor share it, with one descriptor."""

    key: str
    users: Counter[str] = field(default_factory=Counter)
    """They are counted by team, or under "" if it is of one of the node's images."""
    entry: Entry | None = None
    making: asyncio.Lock = field(default_factory=asyncio.Lock)
    unpacked: int = 0
    """This is its size so far, while it is being made."""

    @property
    def size(self) -> int:
        return self.entry.note.size if self.entry and self.entry.note else self.unpacked


class Source(msgspec.Struct, frozen=True):
    """A source is a directory of the volume, which holds the blobs of those layers."""

    directory: Path
    layers: tuple[str, ...]
    team: str
    max_size: int | None = None
    progress: Progress | None = None
    """This is told how far the whole image has come, in thousandths of a layer."""
    of_the_node: ImageInfo | None = None
    """The lowest layers may be one of the node's images, which no team's quota counts."""

    def team_of(self, count: int) -> str:
        """Says whose the entry is that ends after so many layers."""
        return "" if self.of_the_node and count <= len(self.of_the_node.layers) else self.team


class LayerCache:
    """The cache gives each sandbox the directories of its image's and its snapshot's layers."""

    def __init__(self, settings: LiveSettings, storage: Storage, directory: CacheDir) -> None:
        self.unpackers = Unpackers()
        self._settings = settings
        self._volume = storage
        self._directory = directory
        self._entries = Entries(directory.path)
        self._evictor = Evictor(settings, storage, directory, self._entries)
        self._uses: dict[str, _Use] = {}
        self._tidying: asyncio.Task[None] | None = None
        self._rests_until = 0.0
        directory.reclaim = self._reclaim

    @contextlib.asynccontextmanager
    async def holding(
        self, base: Base, tree: str, team: str, stopped: Stopped | None = None
    ) -> AsyncIterator[Layers]:
        """Keeps the unpacked layers of one of the base's trees in place while the block runs.

        Entering it takes long if the cache is cold. `stopped`, or cancelling, cuts that short.
        """
        chain, image = base.files.layers.get(tree), base.files.image
        async with contextlib.AsyncExitStack() as held:
            if chain:
                keys = [each.key for each in self._parts_of(chain)]
                of_the_node = image if image and not image.team and tree == ROOT else None
                source = Source(base.directory, chain, team, of_the_node=of_the_node)
                try:
                    await held.enter_async_context(self.unpacked(source, stopped))
                except InvalidInputError as error:
                    raise _cannot_unpack(base, error) from None
            else:  # The first release imported it.
                assert image
                if self._volume.is_local:
                    yield Layers(str(base.directory), (images.ROOT,))
                    return
                keys, copy = [entries.key_of_copy(image)], self._copy
                (use,) = await held.enter_async_context(self._using({keys[0]: image.team}))
                await self._obtain(use, functools.partial(copy, base.directory, image), stopped)
            yield Layers(
                str(self._entries.directory), (*(f"{key}/{entries.ROOT}" for key in keys),)
            )

    @contextlib.asynccontextmanager
    async def unpacked(
        self, source: Source, stopped: Stopped | None = None
    ) -> AsyncIterator[list[Note]]:
        """Unpacks what the cache lacks of an image, and keeps it all while the block runs."""
        parts = self._parts_of(source.layers)
        counts = itertools.accumulate(len(each.layers) for each in parts)
        teams = {each.key: source.team_of(n) for each, n in zip(parts, counts, strict=True)}
        async with self._using(teams) as uses:
            notes: list[Note] = []
            for number, use in enumerate(uses):
                below = sum(each.size for each in notes)
                fill = functools.partial(self._unpack, source, parts[: number + 1], below)
                notes.append(await self._obtain(use, fill, stopped))
            self._require_within(source, sum(each.size for each in notes))
            yield notes

    async def tidy(self) -> None:
        """Removes dead supervisors' imports, and the layers and entries that nothing needs."""
        volume, is_first = self._volume, self._tidying is None

        async def clear() -> None:
            for each in trashed:
                await volume.erase(each)
            if trashed or volume.is_local or time.monotonic() > self._rests_until:
                began = time.monotonic()
                await self.collect()  # It reads every agent's snapshots, and every node does it.
                self._rests_until = time.monotonic() + rest_after(time.monotonic() - began)
            if await self._exists():
                await self._evictor.trim()

        async def empty_trash() -> None:
            if await volume.run((self._directory.path / "trash").is_dir):
                await self._directory.storage.empty_trash()

        trashed = await volume.run(volume.images.tidy)
        if is_first:
            volume.in_background(empty_trash())
        if trashed or not self._tidying or self._tidying.done():
            self._tidying = volume.in_background(clear())

    async def collect(self) -> None:
        """Removes the layers that nothing names, from the volume and from the cache."""
        volume = self._volume
        await volume.run(layers.collect, volume.layout)
        # The cache is listed first, so that an import which ends meanwhile keeps its entries.
        if await self._exists() and (listed := await volume.run(self._entries.listed)):
            needed = await volume.run(self._needed_keys)
            for each in listed:
                is_ours = each.note and each.note.volume == str(volume.layout.root)
                if not each.note or (is_ours and each.key not in needed):
                    await self._evictor.remove(each)
        await self._evictor.until_erased()

    async def give_way_to_volume(self, size: int) -> int:
        """Frees about so many bytes if the cache is on the volume's disk. Returns how many."""

        def shares_disk() -> bool:
            return os.stat(self._directory.path).st_dev == os.stat(self._volume.layout.root).st_dev

        if not (await self._exists() and await self._volume.run(shares_disk)):
            return 0
        await (space := self._directory.space).refresh()
        before = space.latest.free
        await self._reclaim(size)
        return max(space.latest.free - before, 0)

    async def _reclaim(self, size: int) -> None:
        space = self._directory.space.latest
        await self._evictor.trim(max(space.free - space.floor + size, 0))

    async def _exists(self) -> bool:
        return await self._volume.run(os.path.isdir, self._entries.directory)

    def _parts_of(self, diff_ids: Sequence[str]) -> list[Part]:
        return entries.parts_of(diff_ids, can_stack=self._directory.can_hold_overlays)

    def _needed_keys(self) -> set[str]:
        needed = set()
        for image in self._volume.images.readable():
            if image.layers:
                needed |= {each.key for each in self._parts_of(image.layers)}
            else:
                needed.add(entries.key_of_copy(image))
        owners = snapshots.owners(self._volume.layout)
        chains: list[Chains] = [
            each.files.layers for owner in owners for each in snapshots.all_in(owner, None)
        ]
        chains += (each.record.files.layers for each in self._volume.hibernated.all())
        for chain in {chain for trees in chains for chain in trees.values() if chain}:
            needed |= {each.key for each in self._parts_of(chain)}
        return needed

    @contextlib.asynccontextmanager
    async def _using(self, teams: dict[str, str]) -> AsyncIterator[list[_Use]]:
        """Locks those that are whole at once, so that making room for the others spares them."""
        storage = self._directory.storage
        uses = [self._uses.setdefault(key, _Use(key)) for key in teams]
        for use in uses:
            use.users[teams[use.key]] += 1
        try:
            for use in uses:
                if not use.entry and (
                    entry := await storage.run_quick(self._entries.take, use.key)
                ):
                    use.entry = use.entry or entry
            yield uses
        finally:
            for use in uses:
                use.users[teams[use.key]] -= 1
            unused = [self._uses.pop(use.key).entry for use in uses if not use.users.total()]
            if locked := [*filter(None, unused)]:
                release = storage.run_for("takedown", lambda: [*map(Entry.release, locked)])
                await aio.seen_through(release)

    async def _obtain(self, use: _Use, fill: _Fill, stopped: Stopped | None) -> Note:
        """Returns once the entry is whole and locked. It is made here unless another is first."""
        if not use.entry:
            await _unless(stopped, self._make_or_wait(use, fill))
        assert use.entry
        assert use.entry.note
        return use.entry.note

    async def _make_or_wait(self, use: _Use, fill: _Fill) -> None:
        while True:
            async with use.making:  # Whoever only waits for another's work holds no slot.
                if use.entry:
                    return
            async with self.unpackers.slot():
                if not (use.entry or use.making.locked()):
                    async with use.making:
                        await self._make_or_take(use, fill)
            if not use.entry:
                await asyncio.sleep(_POLL_SECONDS)

    async def _make_or_take(self, use: _Use, fill: _Fill) -> None:
        storage = self._directory.storage
        if claimed := await aio.seen_through(storage.run(self._entries.claim, use.key)):
            await self._make(use, claimed, fill)
        elif entry := await storage.run_quick(self._entries.take, use.key):
            use.entry = use.entry or entry

    async def _make(self, use: _Use, entry: Entry, fill: _Fill) -> None:
        """Sets `use.entry`, or else discards the entry."""
        storage = self._directory.storage

        async def discard() -> None:
            self._evictor.erase(await storage.run(self._entries.discard, entry))

        try:
            if await aio.seen_through(storage.run(entry.begin)):
                with self._evictor.granting(use.key) as grant:
                    note = await fill(entry.path / entries.ROOT, grant)
                    await storage.run(entry.sync)
                    await aio.seen_through(storage.run(entry.finish, note))
        finally:
            use.unpacked = 0
            if entry.note:
                use.entry = entry
            else:
                await aio.seen_through(discard())

    async def _unpack(
        self, source: Source, parts: list[Part], size_below: int, root: Path, grant: Grant
    ) -> Note:
        """Unpacks the last of the parts, over the others."""

        async def grant_to_layer(needs: int) -> int:
            most = self._require_within(source, size_below + size + needs)
            self._uses[parts[-1].key].unpacked = size + needs
            return min(await grant(size + needs), most - size_below) - size

        def progress(done: int, total: int) -> None:
            if source.progress and total:
                source.progress(1000 * number + 1000 * done // total, 1000 * len(source.layers))

        *lower, part = parts
        size, root_home, number = 0, "", sum(len(each.layers) for each in lower)
        for diff_id in part.layers:
            with await self._volume.run(layers.open_blob, source.directory, diff_id) as blob:
                result = await self.unpackers.run(
                    self._directory.storage,
                    ("apply", diff_id),
                    blob,
                    root,
                    grant=grant_to_layer,
                    progress=progress,
                    lower=(*(f"../../{each.key}/{entries.ROOT}" for each in lower),),
                    work=f"../{entries.WORK}",
                )
            size, root_home, number = size + result.size, result.root_home, number + 1
        return Note(size, root_home, str(self._volume.layout.root))

    def _require_within(self, source: Source, size: int) -> int:
        """Raises if the image may not take so much once it is unpacked. Returns what it may."""
        if size > (most := source.max_size or sys.maxsize):
            raise InvalidInputError(
                f"unpacked, it is over the size limit of {Size(most)}; see images.max_size",
                field="archive",
            )
        if not (quota := self._settings.config.quota_of(source.team_of(len(source.layers))).disk):
            return most
        free = source.of_the_node.size_bytes if source.of_the_node else 0
        # What is in use cannot be evicted, so without this one team could hold the whole cache.
        own = {each.key for each in self._parts_of(source.layers)}
        held = (use for use in self._uses.values() if use.users[source.team] and use.key not in own)
        others = sum(use.size for use in held)
        problem = f"over the team {source.team}'s disk quota of {quota}"
        if size - free > quota:
            raise LimitError(f"unpacked, the image is {problem}")
        if size - free + others > quota:
            raise NodeFullError(f"unpacked, the image and its team's others in use are {problem}")
        return min(most, free + quota - others)

    async def _copy(self, directory: Path, image: ImageInfo, root: Path, grant: Grant) -> Note:
        """Copies an image of the first release from a volume that may have no idmapped mounts."""
        await grant(image.size_bytes)
        argv, kept = (*_COPY, f"{directory / images.ROOT}/.", "."), (CAP_DAC_READ_SEARCH,)
        with open(os.devnull, "r+b") as null:
            streams = [null.fileno()] * 2
            async with self._directory.storage.running_tool(argv, root, None, kept, streams) as cp:
                await cp.wait()
        if not (exited := cp.exited.result()) or exited.status:
            raise VolumeError(f"cannot copy {directory / images.ROOT} into {self._directory.path}")
        return Note(image.size_bytes, "", str(self._volume.layout.root))


def _cannot_unpack(base: Base, error: InvalidInputError) -> VolumeError:
    if base.is_snapshot:
        return VolumeError(f"cannot unpack the snapshot {base.directory.name}: {error.message}")
    if not (image := base.files.image) or base.files.layers != {ROOT: image.layers}:
        return VolumeError(f"cannot unpack the sandbox's saved files: {error.message}")
    problem = f"cannot unpack the image {image.name}: {error.message}"
    return VolumeError(f"{problem}; remove it and import it anew")


async def _unless(stopped: Stopped | None, work: Coroutine[Any, Any, None]) -> None:
    if not stopped:
        return await work
    working, stopping = aio.spawn(work), aio.spawn(stopped())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await aio.seen_through(aio.cancel(working, stopping))
    if working.cancelled():
        raise stopping.result()
    return working.result()
