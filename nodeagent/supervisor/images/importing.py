"""Takes in an image's archive, and has the unpacker make it a root filesystem."""

import asyncio
import contextlib
import json
import os
import socket
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.linux import aio
from nodeagent.linux.syscalls import CAP_SYS_CHROOT
from nodeagent.model.errors import InvalidInputError, LimitError, NodeagentError, VolumeFullError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.units import Size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.images.cache import LayerCache
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import images, writes

MAX_IMPORTS = 32


class _Line(msgspec.Struct):
    """This is one line of the unpacker's output: its progress, or at the last its result."""

    progress: tuple[int, int] | None = None
    image: dict[str, Any] | None = None
    error: str = "the unpacker ended on it"
    is_full: bool = False


class ImageImporter:
    """The importer stores an archive as it arrives, and keeps the image only if all goes well."""

    def __init__(
        self, settings: LiveSettings, storage: Storage, space: SpaceWatch, layers: LayerCache
    ) -> None:
        self._storage = storage
        self._space = space
        self._settings = settings
        self._unreceived: dict[Path, int] = {}
        """For each import under way, how many bytes of its archive are still to come."""
        self._unpacking = asyncio.Lock()
        """One archive is unpacked at a time, since each may take all the room that there is."""

    async def import_image(
        self,
        name: str,
        team: str,
        size: int,
        data: AsyncIterator[bytes],
        keeping: Callable[[ImageInfo], contextlib.AbstractAsyncContextManager[object]],
    ) -> AsyncGenerator[ImportProgress | ImageInfo]:
        """The image is put in place within `keeping`. A failure before that leaves nothing."""

        async def keep(info: ImageInfo) -> None:
            async with keeping(info):
                await storage.run(storage.images.finish_import, partial, info)

        async def abandon() -> None:
            with contextlib.suppress(NodeagentError):
                await storage.erase(await storage.run(storage.images.abandon_import, partial))

        storage, most = self._storage, self._settings.config.images.max_size
        if size > most:
            raise InvalidInputError(
                f"is over the size limit of {most}; see images.max_size", field="archive"
            )
        if len(self._unreceived) >= MAX_IMPORTS:
            raise LimitError(f"the node is at its limit of {MAX_IMPORTS} imports at once")
        self._unreceived[partial := storage.images.temporary_path()] = 0
        try:
            # A thread goes on when its caller is cancelled, and would race with the clean-up.
            await aio.seen_through(storage.run(storage.images.begin_import, partial, name))
            with await aio.seen_through(
                storage.run(tempfile.TemporaryFile, dir=partial)
            ) as archive:
                await self._space.make_room(size + sum(self._unreceived.values()))
                if self._room() <= size:
                    raise VolumeFullError("the volume has no room for the archive above its floor")
                self._unreceived[partial] = size
                yield ImportProgress("receiving", 0, size)
                async for chunk in data:
                    if len(chunk) > self._unreceived[partial]:
                        raise InvalidInputError(
                            f"is over its stated size of {Size(size)}", field="archive"
                        )
                    await fair_share.turn()
                    await aio.seen_through(storage.run(writes.write_all, archive.fileno(), chunk))
                    self._unreceived[partial] -= len(chunk)
                    yield ImportProgress("receiving", size - self._unreceived[partial], size)
                if self._unreceived[partial]:
                    raise InvalidInputError("was cut short on its way", field="archive")
                os.lseek(archive.fileno(), 0, os.SEEK_SET)
                async with self._unpacking:
                    await self._space.make_room(size)
                    room = max(min(most, self._room()), 1)
                    async with contextlib.aclosing(
                        self._unpack(archive.fileno(), partial, room)
                    ) as lines:
                        async for line in lines:
                            if line.progress:
                                yield ImportProgress("unpacking", *line.progress)
            if line.image is None:
                kind = VolumeFullError if line.is_full else InvalidInputError
                raise kind(line.error, field="archive")
            info = msgspec.convert(
                line.image | {"name": name, "imported": datetime.now(UTC)}, ImageInfo
            )
            await aio.seen_through(keep(info))
        except BaseException:
            await aio.seen_through(abandon())
            raise
        finally:
            del self._unreceived[partial]
        yield info

    async def delete(
        self, name: str, team: str, removing: contextlib.AbstractAsyncContextManager[object]
    ) -> None:
        """The image is taken out of use within `removing`, and then its files are erased."""
        async with removing:
            trashed = await self._storage.run(self._storage.images.move_to_trash, name)
        await self._storage.erase(trashed)

    def _room(self) -> int:
        """Returns the bytes above the floor that no archive on its way has been promised."""
        return self._space.latest.free - self._space.latest.floor - sum(self._unreceived.values())

    async def _unpack(self, archive: int, partial: Path, most: int) -> AsyncGenerator[_Line]:
        argv, root = python_command("nodeagent.unpacker", f"{most:d}"), partial / images.ROOT
        ours, theirs = socket.socketpair()
        with ours, theirs:
            streams = [archive, theirs.fileno()]
            async with self._storage.running_tool(argv, root, None, (CAP_SYS_CHROOT,), streams):
                theirs.close()
                yield _Line()
                unread = b""
                while True:
                    await aio.readable(ours.fileno())
                    if not (more := ours.recv(1 << 16)):
                        return
                    *lines, unread = (unread + more).split(b"\n")
                    for line in lines:
                        yield msgspec.convert(json.loads(line), _Line)
