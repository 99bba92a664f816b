"""A cordon, under which a node takes no new sandbox while its live ones carry on."""

import asyncio
import logging

from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import writes

_log = logging.getLogger(__name__)


class CordonController:
    """The controller sets and lifts one node's cordon, which a file keeps across restarts."""

    def __init__(
        self, node: str, availability: Availability, storage: Storage, trail: Trail
    ) -> None:
        self._path = storage.layout.cordon(node)
        self._availability = availability
        self._storage = storage
        self._trail = trail
        self._changing = asyncio.Lock()

    async def restore(self) -> None:
        if await self._storage.run(self._path.exists):
            _log.warning("the node is cordoned; to open it, run `nodeagent uncordon`")
            self._availability.set_cordoned(True)

    async def set_cordoned(self, cordoned: bool, reason: str, actor: str) -> None:
        async with self._changing:
            if cordoned == self._availability.is_cordoned:
                return
            fields: Row = {"actor": actor, "reason": reason, "lifted": not cordoned}
            async with audited(self._storage, self._trail, "cordon", self._path, **fields):
                await self._storage.run(self._store, cordoned)
                self._availability.set_cordoned(cordoned)

    def _store(self, cordoned: bool) -> None:
        writes.make_directories(self._path.parent)
        if cordoned:
            self._path.touch(0o600)
        else:
            self._path.unlink(missing_ok=True)
        writes.sync_directory(self._path.parent)
