"""Looks, over and over, for what others have changed: other nodes, and whoever edits the config."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, shortage
from nodeagent.model.status import EXIT_FAILED, Reason
from nodeagent.supervisor.audit import upkeep
from nodeagent.supervisor.governance.agents import Agents
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.governance.halting import Halter
from nodeagent.supervisor.governance.reloading import Reloader
from nodeagent.supervisor.node.node import Node

_log = logging.getLogger(__name__)

_HALT_SECONDS, _POLICY_SECONDS, _CONFIG_SECONDS, _UPKEEP_SECONDS = 0.1, 0.5, 0.5, 60


class Governor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._enforcer = Enforcer(node)
        self.agents = Agents(node, self._enforcer)
        self.halter = Halter(node)
        self.reloader = Reloader(node)
        self._loops: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.halter.follow_volume()
        await self._attempt(self._keep_up_trail)
        if not self._node.machinery.invoked.private:
            await self._attempt(self.reloader.audit_start)
        looks: list[tuple[Callable[[], Awaitable[object]], float]] = [
            (self.halter.follow_volume, _HALT_SECONDS),
            (self._enforcer.enforce, _POLICY_SECONDS),
            (self._keep_up_trail, _UPKEEP_SECONDS),
        ]
        if self._node.machinery.invoked.config_path and not self._node.machinery.invoked.private:
            looks.append((self.reloader.look, _CONFIG_SECONDS))
        self._loops = [aio.spawn(self._repeat(*each)) for each in looks]

    async def close(self) -> None:
        await aio.cancel(*self._loops)

    async def _repeat(self, look: Callable[[], Awaitable[object]], seconds: float) -> None:
        problem = ""
        while True:
            await asyncio.sleep(seconds)
            problem = await self._attempt(look, problem)

    async def _attempt(self, look: Callable[[], Awaitable[object]], known: str = "") -> str:
        """Nothing may end a loop. A problem is logged when it first appears."""
        try:
            await look()
        except Exception as error:
            if str(error) != known:
                is_bug = not (isinstance(error, NodeagentError) or shortage(error))
                _log.error("%s", error, exc_info=error if is_bug else None)
            return str(error)
        return ""

    async def _keep_up_trail(self) -> None:
        machinery, trail = self._node.machinery, self._node.trail
        storage, directory = machinery.storage, machinery.storage.layout.audit
        orphans = await storage.run(lambda: [*upkeep.orphans(directory, machinery.presence)])
        for sandbox, agent in orphans:
            end = {"reason": Reason.NODE_LOST, "exit_code": EXIT_FAILED, "message": "its node died"}
            trail.record("teardown", actor="recovery", sandbox=sandbox, agent=agent, **end)
        await storage.run(storage.images.keep_up)
        if keep := machinery.config.audit.keep:
            await storage.run(upkeep.prune, directory, keep)
