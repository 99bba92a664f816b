"""Holds the leases of saved sandboxes.

Whoever runs, saves or discards a saved sandbox holds its lease, so two wakers never make two
sandboxes. A sandbox that has never hibernated has none, since no other node knows of it.
"""

import contextlib
import logging
from collections.abc import AsyncIterator

from msgspec.structs import replace

from nodeagent.model.errors import NodeagentError, NotFoundError, SessionBusyError
from nodeagent.model.status import Outcome, Reason, SandboxInfo
from nodeagent.supervisor.snapshots.hibernation import records
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import hibernated
from nodeagent.supervisor.volume.hibernated import Saved

_log = logging.getLogger(__name__)


class SandboxLeases:
    """This takes and releases those leases, and removes what is saved under one."""

    def __init__(self, storage: Storage, saver: Saver) -> None:
        self._storage = storage
        self._saver = saver
        self.of_live: dict[str, LeaseKeeper] = {}
        """Each of these is released when its sandbox ends."""
        self._storing: dict[str, tuple[SandboxInfo, Outcome, str] | None] = {}
        """The sandboxes whose records are being written, with how each has ended meanwhile."""

    async def take(self, sandbox_id: str) -> LeaseKeeper:
        store = self._storage.hibernated
        try:
            return await self._storage.take_lease_at(store.directory(sandbox_id) / hibernated.LEASE)
        except SessionBusyError:
            raise elsewhere(sandbox_id, await self._storage.run(store.find, sandbox_id)) from None

    @contextlib.asynccontextmanager
    async def held(self, sandbox_id: str) -> AsyncIterator[tuple[LeaseKeeper, Saved | None]]:
        """Holds the lease during the block, and afterwards if the block has woken the sandbox."""
        lease = await self.take(sandbox_id)
        try:
            if not (found := await self._storage.run(self._storage.hibernated.find, sandbox_id)):
                await self.remove(sandbox_id, lease)  # Taking the lease has made its directory.
            yield lease, found
        finally:
            if self.of_live.get(sandbox_id) is not lease:
                await lease.release()

    @contextlib.asynccontextmanager
    async def writing_record(self, sandbox_id: str) -> AsyncIterator[None]:
        """If the sandbox ends during the block, its lease is kept until the block is over."""
        self._storing[sandbox_id] = None
        try:
            yield
        finally:
            if end := self._storing.pop(sandbox_id):
                await self.on_end(*end)

    async def on_end(self, info: SandboxInfo, outcome: Outcome, stopped_by: str) -> None:
        sandbox_id = info.id
        if sandbox_id in self._storing:  # A halt must not wait for the volume.
            self._storing[sandbox_id] = info, outcome, stopped_by
            return
        if not (lease := self.of_live.pop(sandbox_id, None)):
            return
        try:
            if records.ends_for_good(outcome, stopped_by) and lease.is_held:
                await self.remove(sandbox_id, lease)
            elif info.budget_tokens and outcome.reason is not Reason.HALTED:
                await self._storage.run(self._keep_used_tokens, info, lease)
        except NodeagentError as error:
            _log.warning("cannot update saved files: %s", error, extra={"sandbox": sandbox_id})
        finally:
            await lease.release()

    def _keep_used_tokens(self, info: SandboxInfo, lease: LeaseKeeper) -> None:
        """Its files go back to its last save, but what it has spent since then stays spent."""
        found = (store := self._storage.hibernated).find(info.id)
        if found and found.record.info.used_tokens < info.used_tokens:
            saved = replace(found.record.info, used_tokens=info.used_tokens)
            store.replace_record(replace(found.record, info=saved), lambda: lease.is_held)

    async def remove(self, sandbox_id: str, lease: LeaseKeeper) -> None:
        storage, directory = self._storage, self._storage.hibernated.directory(sandbox_id)
        try:
            aside = await storage.run(storage.images.set_aside, directory, "it")
        finally:
            await lease.release()  # NFS cannot remove a file that is still open.
        await self._saver.remove(directory, aside)


def elsewhere(sandbox_id: str, found: Saved | None) -> NotFoundError:
    node = found.awake_on if found else ""
    problem = f"sandbox {sandbox_id} is awake on {f'the node {node}' if node else 'another node'}"
    wait = f"; if that has died, try in {found.claim.seconds_left + 1:.0f} s" if found else ""
    return NotFoundError(f"{problem}, so ask there{wait}", metadata={"node": node})
