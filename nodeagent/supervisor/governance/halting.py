"""The emergency halt."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime
from typing import Any

from nodeagent.linux import aio, quick_reads
from nodeagent.model.errors import NodeagentError, VolumeError
from nodeagent.model.status import Halt
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.egress.proxies import Proxies
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.storage.auditing import Change, audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import halt

_log = logging.getLogger(__name__)


class HaltController:
    """The controller imposes and lifts halts, and follows those that other nodes store."""

    def __init__(
        self,
        availability: Availability,
        sandboxes: SandboxRegistry,
        pool: WarmPool,
        proxies: Proxies,
        storage: Storage,
        trail: Trail,
    ) -> None:
        self._availability = availability
        self._sandboxes = sandboxes
        self._pool = pool
        self._proxies = proxies
        self._storage = storage
        self._trail = trail
        self._file = bytes(storage.layout.halt)
        self._changing = asyncio.Lock()
        self._is_unstored = False
        """Whether the halt has yet to reach the volume, so that its absence there lifts nothing."""

    async def impose(self, reason: str, actor: str) -> int:
        """Cuts egress first and writes the volume last. Returns how many sandboxes it stopped."""
        order = Halt(reason, actor, datetime.now(UTC))
        self._is_unstored = True
        self._availability.set_halt(order)
        stopped = len(self._sandboxes.live())
        # The order cannot wait for the cut, or a command that dies of it would seem to have exited.
        cutting, stopping = self._proxies.cut(), aio.spawn(self._stop_all(order))
        await cutting
        try:
            await self._store(order, stopped)
        finally:
            await stopping
        return stopped

    async def _store(self, order: Halt, stopped: int) -> None:
        fields = {"actor": order.actor, "reason": order.reason, "lifted": False, "stopped": stopped}
        async with self._audited(**fields) as row:
            row.record()
            try:
                async with self._changing:
                    await self._storage.run_urgent(halt.impose, self._storage.layout, order)
                    self._is_unstored = False
            except NodeagentError as error:
                raise VolumeError(
                    f"this node is halted, but no other is, nor this one after a restart: {error}"
                ) from None

    async def lift(self, reason: str, actor: str) -> None:
        async with self._changing:
            seen = self._availability.halt
            if seen or await self._storage.run_urgent(halt.current, self._storage.layout):
                async with (
                    self._audited(actor=actor, reason=reason, lifted=True) as row,
                    row.once_recorded(),
                ):
                    await self._storage.run_urgent(halt.lift, self._storage.layout)
            if self._availability.halt is seen:  # Or a new halt has come meanwhile.
                self._is_unstored = False
                self._reopen()

    async def poll(self) -> None:
        """Is `follow_volume`, but costs one system call while a local volume has no halt."""
        if self._availability.halt or not self._storage.is_local or quick_reads.exists(self._file):
            await self.follow_volume()

    async def follow_volume(self) -> None:
        async with self._changing:
            stored = await self._storage.poll_urgent(halt.current, self._storage.layout)
            if self._is_unstored:
                return
            if not stored:
                self._reopen()
                return
            was_halted = bool(self._availability.halt)
            self._availability.set_halt(stored)
            if not was_halted:
                cutting = self._proxies.cut()
                aio.spawn(self._stop_all(stored))
                await cutting

    def _audited(self, **fields: Any) -> contextlib.AbstractAsyncContextManager[Change]:
        path = self._storage.layout.halt
        return audited(self._storage, self._trail, "halt", path, is_urgent=True, **fields)

    async def _stop_all(self, order: Halt) -> None:
        # All the kills come first. Nothing waits until the order is given, so it is their reason.
        for sandbox in self._sandboxes.live():
            sandbox.kill_ahead_of_stop()
        _log.info("halted by %s: %s", order.actor or "a file on the volume", order.reason)
        self._pool.trim()
        await self._sandboxes.stop_all(outcomes.halted(order.reason), 0, order.actor)

    def _reopen(self) -> None:
        if self._availability.halt:
            _log.info("the halt is lifted")
        self._availability.set_halt(None)
        self._proxies.restore()
