"""Streams all that an agent keeps as one tar archive. docs/agent-data.md has its layout."""

import contextlib
import functools
import os
import tarfile
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import NamedTuple

from nodeagent.ipc.packer import TreeRequest
from nodeagent.linux import aio
from nodeagent.model.errors import NotFoundError
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.snapshots.packer_link import Packers, Requests
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents, hibernated, layers, lookups, marks, snapshots
from nodeagent.supervisor.volume.saved import SavedFiles


class _Part(NamedTuple):
    """A part is one directory of the volume, and how it goes into the archive."""

    path: Path
    request: TreeRequest


class Exporter:
    """The exporter has the packer read an agent's files. It stops no one from changing them."""

    def __init__(self, storage: Storage, packers: Packers, trail: Trail) -> None:
        self._storage = storage
        self._packers = packers
        self._trail = trail

    async def export(self, agent: str, actor: str) -> AsyncGenerator[bytes]:
        """What sandboxes wrote is read as the agent's uid, as an NFS server may let no other in."""
        uid, written, stored = await self._storage.run(_parts_of, self._storage, agent)
        await self._trail.record("agent.export", actor=actor, agent=agent).synced()
        for reader, parts in ((None, stored), (uid, written)):
            requests = functools.partial(_requests, self._storage, parts)
            async with contextlib.aclosing(
                self._packers.stream("export", reader, requests)
            ) as pieces:
                async for piece in pieces:
                    yield piece
        yield bytes(2 * tarfile.BLOCKSIZE)


def require_agent(storage: Storage, agent: str) -> None:
    lookups.refresh(storage.layout.root, directory := storage.layout.agent(agent))
    if not directory.is_dir():
        raise NotFoundError(f"the volume has nothing of an agent {agent}")


def _parts_of(storage: Storage, agent: str) -> tuple[int | None, list[_Part], list[_Part]]:
    """Returns the agent's uid, the parts that its sandboxes wrote, and those that nodes wrote."""
    layout = storage.layout
    require_agent(storage, agent)

    def in_place(path: Path) -> _Part:
        return _Part(path, TreeRequest(f"{agent}/{path.relative_to(layout.agent(agent))}"))

    def of_saved(kind: str, path: Path, files: SavedFiles) -> _Part:
        of_image = (
            layers.blob(Path(), each) for each in (files.image.layers if files.image else ())
        )
        skipped = [marks.USERS, hibernated.LEASE, *map(str, of_image)]
        return _Part(path, TreeRequest(f"{agent}/{kind}/{path.name}", skipped))

    sessions = layout.sessions(agent)
    written = [layout.workspace(agent), *(layout.home(agent, each) for each in sessions)]
    records = [layout.policy(agent), *(layout.turns(agent, each) for each in sessions)]
    stored = [*map(in_place, records)]
    for each in snapshots.taken_from(layout, agent):
        kind = f"teams/{each.info.team}/snapshots" if each.info.team else "snapshots"
        stored.append(of_saved(kind, each.directory, each.files))
    for sandbox in storage.hibernated.all(agent.__eq__):
        stored.append(of_saved("hibernated", sandbox.directory, sandbox.record.files))
    return agents.known_uid(layout, agent), [*map(in_place, written)], stored


async def _requests(storage: Storage, parts: list[_Part], output: int) -> Requests:
    def find(path: Path, held: contextlib.ExitStack) -> int | None:
        with contextlib.suppress(FileNotFoundError):  # It was never made, or has just been removed.
            held.callback(os.close, fd := os.open(path, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY))
            return fd
        return None

    for path, request in parts:
        with contextlib.ExitStack() as held:
            if (directory := await aio.seen_through(storage.run(find, path, held))) is not None:
                yield request, [directory, output]
