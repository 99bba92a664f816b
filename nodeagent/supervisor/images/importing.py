"""Takes in an image's archive, stores its layers on the volume, and warms the cache with them."""

import asyncio
import collections
import contextlib
import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import msgspec

from nodeagent.linux import aio
from nodeagent.model.errors import InvalidInputError, LimitError, NodeagentError, VolumeFullError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.units import Size, rounded_size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.images.cache import LayerCache, Source
from nodeagent.supervisor.images.unpacker_link import Result
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import layers, team_sizes, writes

MAX_IMPORTS = 32
MAX_IMPORTS_OF_A_TEAM = 8
_MAX_SETTINGS_OF_A_TEAM = 256 * 1024
_RECEIVING_STEP = 4 * 1024 * 1024
"""An archive gets its room in such steps, so that a size which is only stated takes none."""
_PROGRESS_SECONDS = 0.1

Keeping = Callable[[ImageInfo], contextlib.AbstractAsyncContextManager[object]]


@dataclass(eq=False)
class _Import:
    """This is one import that is under way."""

    name: str
    team: str
    size: int
    partial: Path
    promised: int = 0
    """It has been given room on the volume for so many bytes, which it may not have written."""
    done: float = 0
    """This is the share of the unpacking that is done. Checking the layers is the first half."""


class ImageImporter:
    """The importer stores an archive as it arrives, and keeps the image only if all goes well."""

    def __init__(
        self, settings: LiveSettings, storage: Storage, space: SpaceWatch, layers: LayerCache
    ) -> None:
        self._storage = storage
        self._space = space
        self._settings = settings
        self._cache = layers
        self._imports: set[_Import] = set()
        self._keeping = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)
        """A team with a quota keeps one image at a time, since each may take all that is left."""

    async def import_image(
        self, name: str, team: str, size: int, data: AsyncIterator[bytes], keeping: Keeping
    ) -> AsyncGenerator[ImportProgress | ImageInfo]:
        """The image is put in place within `keeping`. A failure before that leaves nothing."""
        storage = self._storage
        self._admit(team, size)
        self._imports.add(job := _Import(name, team, size, storage.images.temporary_path()))
        try:
            # A thread goes on when its caller is cancelled, and would race with the clean-up.
            await aio.seen_through(
                storage.run(storage.images.begin_import, job.partial, name, team)
            )
            with await aio.seen_through(
                storage.run(lambda: tempfile.TemporaryFile(dir=job.partial))
            ) as archive:
                yield ImportProgress("receiving", 0, size)
                left = size
                async for chunk in data:
                    if len(chunk) > left:
                        raise InvalidInputError(
                            f"is over its stated size of {Size(size)}", field="archive"
                        )
                    if len(chunk) > job.promised:
                        step = min(max(_RECEIVING_STEP, len(chunk)), left)
                        await self._promise(job, step, "the archive")
                    await fair_share.turn()
                    await aio.seen_through(storage.run(writes.write_all, archive.fileno(), chunk))
                    job.promised -= len(chunk)
                    left -= len(chunk)
                    yield ImportProgress("receiving", size - left, size)
                if left:
                    raise InvalidInputError("was cut short on its way", field="archive")
                # It has a task of its own, so that a caller who stops reading holds up no one.
                storing = aio.spawn(self._store(job, archive, keeping))
                try:
                    told = None
                    while not storing.done():
                        if told != (told := job.done):
                            yield ImportProgress("unpacking", int(told * size), size)
                        await asyncio.wait([storing], timeout=_PROGRESS_SECONDS)
                finally:
                    await aio.seen_through(aio.cancel(storing))
                info = storing.result()
        except BaseException:
            await aio.seen_through(self._abandon(job))
            raise
        finally:
            self._imports.remove(job)
        yield ImportProgress("unpacking", size, size)
        yield info

    async def delete(
        self, name: str, team: str, removing: contextlib.AbstractAsyncContextManager[object]
    ) -> None:
        """The image is taken out of use within `removing`, and then its files are erased."""
        async with removing:
            trashed = await self._storage.run(self._storage.images.move_to_trash, name, team)
        await self._storage.erase(trashed)
        with contextlib.suppress(NodeagentError):  # The image is gone, and `tidy` tries again.
            await self._cache.collect()

    def _admit(self, team: str, size: int) -> None:
        config, space = self._settings.config, self._space.latest
        if size > (most := config.images.max_size):
            raise InvalidInputError(
                f"is over the size limit of {most}; see images.max_size", field="archive"
            )
        if space.total and size > space.total - space.floor:
            raise VolumeFullError("the volume has no room for the archive above its floor")
        if len(self._imports) >= MAX_IMPORTS:
            raise LimitError(f"the node is at its limit of {MAX_IMPORTS} imports at once")
        under_way = [each.size for each in self._imports if each.team == team]
        if team and len(under_way) >= MAX_IMPORTS_OF_A_TEAM:
            raise LimitError(
                f"the team {team} is at its limit of {MAX_IMPORTS_OF_A_TEAM} imports at once"
            )
        if (quota := config.quota_of(team).disk) and size + sum(under_way) > quota:
            beside = ", with those that are under way," if size <= quota else ""
            raise LimitError(
                f"the archive{beside} is larger than the team {team}'s disk quota of {quota}"
            )

    async def _abandon(self, job: _Import) -> None:
        storage = self._storage
        with contextlib.suppress(NodeagentError):
            await storage.erase(await storage.run(storage.images.abandon_import, job.partial))
            await self._cache.collect()

    async def _store(self, job: _Import, archive: IO[bytes], keeping: Keeping) -> ImageInfo:
        def progress(done: int, total: int) -> None:
            job.done = max(job.done, (1 + done / total) / 2)

        async def keep(info: ImageInfo) -> None:
            async with keeping(info):
                await self._storage.run(self._storage.images.finish_import, job.partial, info)

        found = await self._split(job, archive)
        if job.team and len(msgspec.json.encode(found.image)) > _MAX_SETTINGS_OF_A_TEAM:
            raise InvalidInputError(
                f"its config's variables and command are over {Size(_MAX_SETTINGS_OF_A_TEAM)}",
                field="archive",
            )
        # The archive's room is free for the cache, and NFS lets its directory go only once closed.
        await aio.seen_through(self._storage.run(archive.close))
        for diff_id, length in found.lengths.items():
            await self._share(job, diff_id, length)
        await self._require_within_quota(job)
        most = self._settings.config.images.max_size
        source = Source(job.partial, (*found.image["layers"],), job.team, most, progress)
        async with self._cache.unpacked(source) as notes:
            ours = {"name": job.name, "team": job.team, "imported": datetime.now(UTC)}
            ours |= {"size_bytes": sum(each.size for each in notes)}
            ours |= {"root_home": notes[-1].root_home}
            info = await fair_share.run(msgspec.convert, found.image | ours, ImageInfo)
            has_quota = self._settings.config.quota_of(job.team).disk
            async with self._keeping[job.team] if has_quota else contextlib.nullcontext():
                await self._require_within_quota(job)
                await aio.seen_through(keep(info))
        return info

    async def _split(self, job: _Import, archive: IO[bytes]) -> Result:
        """Has the layers copied out and checked, even those that the volume already has.

        Otherwise a team could get at another's layer by naming its digest.
        """
        granted = 0

        async def grant(needs: int) -> int:
            nonlocal granted
            await self._promise(job, needs - granted, "the image's layers")
            return (granted := needs)

        def progress(done: int, total: int) -> None:
            job.done = max(job.done, done / max(total, 1) / 2)

        os.lseek(archive.fileno(), 0, os.SEEK_SET)
        command = ("split", f"{self._settings.config.images.max_size:d}")
        directory = job.partial / layers.DIRECTORY
        async with self._cache.unpackers.slot():
            found = await self._cache.unpackers.run(
                self._storage, command, archive, directory, grant=grant, progress=progress
            )
        job.promised = 0
        return found

    async def _share(self, job: _Import, diff_id: str, length: int) -> None:
        """Leaves the volume with one blob for the layer, unless the one that it had is unfit."""
        storage, own = self._storage, layers.blob(job.partial, diff_id)

        async def is_fit(stored: Path) -> bool:
            if await storage.run(layers.are_identical, own, stored):
                return True
            # Whoever stored it may have padded it, and it may have been damaged since.
            if (await storage.run(stored.stat)).st_size > length + length // 64 + 1024:
                return False
            with (
                contextlib.suppress(InvalidInputError),
                await storage.run(open, stored, "rb") as blob,
            ):
                async with self._cache.unpackers.slot():
                    await self._cache.unpackers.run(storage, ("check", diff_id), blob, own.parent)
                return True
            return False

        if stored := await aio.seen_through(storage.run(layers.offer, storage.layout, own)):
            if await is_fit(stored):
                await aio.seen_through(storage.run(layers.adopt, own, stored))
            else:
                await aio.seen_through(storage.run(layers.supplant, storage.layout, own, stored))

    async def _require_within_quota(self, job: _Import) -> None:
        config, layout = self._settings.config, self._storage.layout

        def measure() -> tuple[int, int]:
            hibernated = self._storage.hibernated
            sizes, _ = team_sizes.read_all(layout, hibernated, job.team, config.team_of, {}, {})
            with_it = layers.size_of([*team_sizes.images_of(layout, job.team), job.partial])
            return sum(sizes.values()), with_it - sizes.get(str(layout.images_of(job.team)), 0)

        if quota := config.quota_of(job.team).disk:
            kept, more = await self._storage.run(measure)
            if kept + more > quota:
                left = rounded_size(max(quota - kept, 0), down=True)
                raise LimitError(
                    f"the team {job.team} has {left} left of its disk quota of {quota}, "
                    f"and this image needs {rounded_size(more)}"
                )

    async def _promise(self, job: _Import, size: int, what: str) -> None:
        """Gives the import room for so many more bytes, above the volume's floor."""

        def lacking() -> int:
            return self._space.latest.floor + size + promised() - self._space.latest.free

        def promised() -> int:
            return sum(each.promised for each in self._imports)

        job.promised = 0
        await self._space.make_room(size + promised())
        if lacking() >= 0:
            await self._cache.give_way_to_volume(lacking() + 1)
            await self._space.refresh()
        if lacking() >= 0:
            raise VolumeFullError(f"the volume has no room for {what} above its floor")
        job.promised = size
