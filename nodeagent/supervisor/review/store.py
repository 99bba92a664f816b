"""Gives held changes to a sandbox, and to the calls that read, apply or discard them."""

import asyncio
import collections
import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.ipc.applier import APPLYING, Job, Request
from nodeagent.ipc.launcher import HELD_UPPER
from nodeagent.linux import aio
from nodeagent.model.changes import HeldChangesInfo
from nodeagent.model.errors import InUseError, LimitError, NodeagentError, NotFoundError, quoted
from nodeagent.model.plan import Plan
from nodeagent.model.spec import NEW_CHANGES
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.review import applier_link, records
from nodeagent.supervisor.review.applier_link import Send
from nodeagent.supervisor.review.records import Held
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.quota import Quota, Wording
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walks

_log = logging.getLogger(__name__)

MAX_FOR_EACH_AGENT = 1000
_JOBS_FOR_EACH = 4
_SETTLING_SECONDS = 10
"""A sandbox's end waits no longer for its bases to be stored. Their next use then does that."""
_WORDING = Wording("its held changes", "the disk of the held changes")


class HeldForSandbox(msgspec.Struct, frozen=True):
    """This is where a sandbox's writes to its workspace go, with the quota that bounds them."""

    directory: Path
    quota: Quota
    warnings: tuple[str, ...]


class HeldChangeStore:
    """The store lies on the volume or, since NFS can hold no upper layer, else in `cache_dir`."""

    def __init__(
        self,
        volume: tuple[Storage, SpaceWatch, Walks],
        cache_dir: CacheDir,
        team_of: Callable[[str], str],
    ) -> None:
        self._volume = volume
        self._storage = volume[0]
        self._cache_dir = cache_dir
        self._team_of = team_of
        is_local = self._storage.is_local
        self._root = (self._storage.layout.root if is_local else cache_dir.path) / "changes"
        self._jobs = collections.defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_JOBS_FOR_EACH)
        )

    async def listed(self, is_wanted: Callable[[Held], bool]) -> list[HeldChangesInfo]:
        found = [*filter(is_wanted, await self._storage.run(records.listed, self._root))]
        return await self._storage.run(lambda: [each.describe() for each in found])

    async def find(self, sandbox_id: str, may_see: Callable[[str], bool]) -> Held:
        for held in reversed(await self._storage.run(records.listed, self._root)):
            if sandbox_id in held.record.sandboxes and may_see(held.record.agent):
                return held
        raise NotFoundError(f"no changes are held for a sandbox {quoted(sandbox_id)}")

    async def read(self, held: Held, send: Send, job: Job, **how: Any) -> None:
        async with self._jobs[fair_share.current_account()]:
            await self._run(held, job, send, **how)

    @contextlib.asynccontextmanager
    async def locked(self, held: Held) -> AsyncIterator[Held]:
        """Gives them for `apply` or `discard`, or raises if they are in use."""
        async with contextlib.AsyncExitStack() as lock:
            if not (now := await self._lock(held, lock)):
                raise InUseError(f"sandbox {held.id}, or another call, is still using its changes")
            yield now

    async def apply(self, held: Held, send: Send, **how: Any) -> None:
        async with self._jobs[fair_share.current_account()]:
            if not await self._run(held, Job.APPLY, send, **how):
                await self._erase(held)

    async def discard(self, held: Held) -> None:
        if await self._storage.run((held.files / APPLYING).exists):
            with contextlib.suppress(NodeagentError):  # This removes a half-made file on the host.
                await self._run(held, Job.SETTLE)
        await self._erase(held)

    async def discard_all_of(self, agent: str) -> None:
        for held in await self._storage.run(records.listed, self._root):
            if held.record.agent == agent:
                async with self.locked(held) as now:
                    await self.discard(now)

    async def sweep(self) -> None:
        """Erases what dead nodes were making or erasing."""
        if self._root.is_dir():
            for path in await self._storage.run(records.abandoned, self._root):
                self._storage.in_background(self._erase_quietly(path))

    @contextlib.asynccontextmanager
    async def holding(self, sandbox_id: str, plan: Plan) -> AsyncIterator[HeldForSandbox]:
        """Gives a sandbox the changes that it goes on from, or new ones, until the block ends."""
        workspace = next(each.source for each in plan.mounts if each.at == plan.workspace)
        storage, space, walks = self._disk
        async with contextlib.AsyncExitStack() as lock:
            earlier = await storage.run(records.listed, self._root)
            own = [each for each in earlier if each.record.agent == plan.agent]
            held, warnings = await self._take_over(own, sandbox_id, workspace, plan, lock)
            if not held:
                held = await self._create(len(own), sandbox_id, workspace, plan, lock)
            try:
                quota = Quota(
                    storage,
                    space,
                    walks,
                    agent=plan.agent or sandbox_id,
                    uid=None,
                    paths=[held.files / HELD_UPPER],
                    limit=plan.limits.disk_bytes,
                    wording=_WORDING,
                )
                await quota.begin()
                self._storage.in_background(self._make_durable(held))
                yield HeldForSandbox(held.files, quota, warnings)
            finally:
                await aio.seen_through(self._settle(held))

    async def _take_over(
        self,
        own: list[Held],
        sandbox_id: str,
        workspace: str,
        plan: Plan,
        lock: contextlib.AsyncExitStack,
    ) -> tuple[Held | None, tuple[str, ...]]:
        found = [each for each in own if each.record.workspace == workspace]
        wanted = "" if plan.changes == NEW_CHANGES else plan.changes
        if of_itself := [each for each in found if sandbox_id in each.record.sandboxes]:
            found, wanted = of_itself, sandbox_id  # It is waking.
        elif plan.changes:
            found = [each for each in found if wanted in each.record.sandboxes]
        if wanted and not found:
            problem = f"none of this workspace and agent are held for a sandbox {quoted(wanted)}"
            raise NotFoundError(problem, field="changes")
        if not found:
            return None, ()
        if not (held := await self._lock(found[-1], lock)):
            problem = f"sandbox {found[-1].id} is still using its changes to this workspace"
            if wanted:
                raise InUseError(problem, field="changes")
            return None, (f"{problem}, so this one does not see them",)
        left, last = await self._run(held, Job.SETTLE), held.id
        held = await self._storage.run(records.hand_on, held, sandbox_id)
        told = f"it goes on from the changes held for {last}; for none, give `changes: new`"
        return held, (told,) * bool(left and not wanted)

    async def _create(
        self,
        count: int,
        sandbox_id: str,
        workspace: str,
        plan: Plan,
        lock: contextlib.AsyncExitStack,
    ) -> Held:
        async def create() -> Held:
            made = functools.partial(records.create, self._root, workspace, plan.agent, sandbox_id)
            held, fd = await self._storage.run(made)
            lock.callback(os.close, fd)
            return held

        if count >= MAX_FOR_EACH_AGENT:
            problem = f"the changes of {count:,} sandboxes are held already, which is the limit"
            raise LimitError(f"{problem}; apply or discard some", field="review")
        return await aio.seen_through(create())

    async def _lock(self, held: Held, lock: contextlib.AsyncExitStack) -> Held | None:
        async def take() -> Held | None:
            if locked := await self._storage.run(records.lock, held):
                lock.callback(os.close, locked[1])
            return locked[0] if locked else None

        return await aio.seen_through(take())

    async def _make_durable(self, held: Held) -> None:
        with contextlib.suppress(NodeagentError):  # It may have ended, and changed nothing.
            await self._storage.run(records.make_durable, held)

    async def _settle(self, held: Held) -> None:
        """Notes the host's side of each change as a sandbox ends, and forgets one with none."""
        try:
            async with asyncio.timeout(_SETTLING_SECONDS):
                is_empty = await self._storage.run(records.is_empty, held)
                if is_empty or not await self._run(held, Job.SETTLE):
                    withdrawn = await self._storage.run(records.withdraw, held)
                    self._storage.in_background(self._erase_quietly(withdrawn))
        except (NodeagentError, TimeoutError) as error:
            _log.info("the held changes of %s are settled at their next use: %r", held.id, error)

    async def _erase(self, held: Held) -> None:
        await self._storage.erase(await self._storage.run(records.withdraw, held))

    async def _erase_quietly(self, withdrawn: Path) -> None:
        with contextlib.suppress(NodeagentError):  # A sweep may be at it too.
            await self._storage.erase(withdrawn)

    async def _run(self, held: Held, job: Job, send: Send | None = None, **how: Any) -> int:
        request = Request(job, held.record.workspace, held.record.started_ns, **how)
        return await applier_link.run(self._storage, held, request, send)

    @functools.cached_property
    def _disk(self) -> tuple[Storage, SpaceWatch, Walks]:
        if self._storage.is_local:
            return self._volume
        storage, space = self._cache_dir.storage, self._cache_dir.space
        return storage, space, Walks(storage, space, self._team_of)
