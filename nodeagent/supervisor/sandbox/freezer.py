"""Pausing a sandbox."""

import asyncio

from nodeagent.supervisor.cgroups.base import Cgroup


class Freezer:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._changing = asyncio.Lock()
        self._is_frozen = False
        self._is_ending = False

    async def set(self, frozen: bool) -> bool:
        """Whether that changed anything."""
        async with self._changing:
            if self._is_frozen == frozen or (frozen and self._is_ending):
                return False
            await asyncio.to_thread(self._cgroup.set_frozen, frozen)
            self._is_frozen = frozen
            return True

    async def thaw_for_good(self) -> None:
        """A frozen process takes no SIGTERM, and on cgroup v1 not even SIGKILL."""
        self._is_ending = True
        await self.set(False)
