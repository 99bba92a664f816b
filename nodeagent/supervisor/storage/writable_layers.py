"""Keeps what sandboxes write over their images on the node's disk, until each of them ends."""

import asyncio
import contextlib
import fcntl
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

import msgspec

from nodeagent.model.plan import Plan
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.quota import Quota, Wording
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walks
from nodeagent.supervisor.volume import writes

_WORDING = Wording("its changes to the image", "the disk of cache_dir")
_ERASING_SECONDS = 1
"""A sandbox's end waits this long for its layer to be erased, and the rest happens behind it."""


class WritableLayer(msgspec.Struct, frozen=True):
    """This is one sandbox's directory, with the quota that holds it to `limits.disk`."""

    path: Path
    quota: Quota


class WritableLayers:
    """This makes and erases the layers. Each is locked in use, so one with no lock is left over."""

    def __init__(self, cache_dir: CacheDir, volume: Storage, team_of: Callable[[str], str]) -> None:
        self._cache_dir = cache_dir
        self._volume = volume
        self._team_of = team_of
        self._directory = cache_dir.path / "uppers"

    @contextlib.asynccontextmanager
    async def new(
        self, sandbox_id: str, plan: Plan, uid: int | None
    ) -> AsyncIterator[WritableLayer | None]:
        """Gives None where the disk cannot hold an overlay. The layer is then kept in memory."""
        if not self._cache_dir.can_hold_overlays:
            yield None
            return
        # A sandbox may wake while its last layer is still being erased.
        name = f"{sandbox_id}.{secrets.token_hex(4)}" if plan.hibernate else sandbox_id
        storage, own = self._cache_dir.storage, self._directory / name
        lock = await storage.run(self._create, own)
        try:
            quota = Quota(
                storage,
                self._cache_dir.space,
                self._walks,
                agent=plan.agent or sandbox_id,
                uid=uid,
                paths=[own / "layer"],
                limit=plan.limits.disk_bytes,
                wording=_WORDING,
            )
            await quota.begin()
            yield WritableLayer(own / "layer", quota)
        finally:
            erasing = self._volume.in_background(self._erase(own, lock))
            await asyncio.wait([erasing], timeout=_ERASING_SECONDS)

    async def sweep(self) -> None:
        """Erases those that dead supervisors have left."""
        if self._directory.is_dir():
            for path, lock in await self._cache_dir.storage.run(self._lock_abandoned):
                self._volume.in_background(self._erase(path, lock))

    @functools.cached_property
    def _walks(self) -> Walks:
        return Walks(self._cache_dir.storage, self._cache_dir.space, self._team_of)

    async def _erase(self, path: Path, lock: int) -> None:
        try:
            await self._cache_dir.storage.erase(path)
        finally:
            os.close(lock)

    def _create(self, path: Path) -> int:
        """Only the node can enter it, so a setuid file in the layer is out of everyone's reach."""
        writes.make_directories(self._directory)
        with _locked(self._directory, fcntl.LOCK_SH):  # A sweep must not find it unlocked.
            path.mkdir(mode=0o700)
            (path / "layer").mkdir(mode=0o700)
            return _lock(path, fcntl.LOCK_EX)

    def _lock_abandoned(self) -> list[tuple[Path, int]]:
        found = []
        with _locked(self._directory, fcntl.LOCK_EX):
            for path in self._directory.iterdir():
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    found.append((path, _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)))
        return found


def _lock(directory: Path, operation: int) -> int:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, operation)
    except OSError:
        os.close(fd)
        raise
    return fd


@contextlib.contextmanager
def _locked(directory: Path, operation: int) -> Iterator[None]:
    fd = _lock(directory, operation)
    try:
        yield
    finally:
        os.close(fd)
