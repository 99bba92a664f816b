"""The emergency halt."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime

from nodeagent.linux import aio
from nodeagent.model.errors import AuditError, NodeagentError, VolumeError
from nodeagent.model.status import Halt
from nodeagent.supervisor.node.node import Node
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.volume import halt

_log = logging.getLogger(__name__)


class Halter:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._storage = node.machinery.storage
        node.on_halt_lifted = self.follow_volume
        self._changing = asyncio.Lock()
        self._is_unstored = False
        """The volume does not know of the halt, so its silence lifts nothing."""

    async def impose(self, reason: str, actor: str) -> int:
        """Egress first, and the volume last. Returns how many sandboxes it stopped."""
        node, order = self._node, Halt(reason, actor, datetime.now(UTC))
        self._is_unstored = True
        node.halt, stopped = order, len(node.live)
        await node.machinery.proxy.cut()
        receipt = node.trail.record(
            "halt", actor=actor, reason=reason, lifted=False, stopped=stopped
        )
        stopping = asyncio.create_task(self._stop_all(order))
        try:
            async with self._changing:
                await self._storage.run(halt.impose, self._storage.layout, order)
                self._is_unstored = False
        except NodeagentError as error:
            raise VolumeError(
                f"this node is halted, but no other is, nor this one after a restart: {error}"
            ) from None
        finally:
            await stopping
        with contextlib.suppress(AuditError):
            await receipt.synced()
        return stopped

    async def lift(self, reason: str, actor: str) -> None:
        async with self._changing:
            seen = self._node.halt
            if seen or await self._storage.run(halt.current, self._storage.layout):
                row = self._node.trail.record("halt", actor=actor, reason=reason, lifted=True)
                async with row.before(synced=True):
                    await self._storage.run(halt.lift, self._storage.layout)
            if self._node.halt is seen:  # Or a new halt has come meanwhile.
                self._is_unstored = False
                self._reopen()

    async def follow_volume(self) -> None:
        async with self._changing:
            stored = await self._storage.run(halt.current, self._storage.layout)
            if self._is_unstored:
                return
            if not stored:
                self._reopen()
                return
            was_halted, self._node.halt = bool(self._node.halt), stored
            if not was_halted:
                await self._node.machinery.proxy.cut()
                aio.spawn(self._stop_all(stored))

    async def _stop_all(self, order: Halt) -> None:
        _log.info("halted by %s: %s", order.actor or "a file on the volume", order.reason)
        await self._node.stop_all(outcomes.halted(order.reason), 0, order.actor)

    def _reopen(self) -> None:
        if self._node.halt:
            _log.info("the halt is lifted")
        self._node.halt, self._node.machinery.proxy.is_cut = None, False
