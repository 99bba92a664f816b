"""Unpacks layers on the node's own disk, where sandboxes mount them."""

import contextlib
from collections.abc import AsyncIterator

from nodeagent.ipc.launcher import Layers
from nodeagent.model.plan import Plan
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.cache_dir import CacheDir
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import images


class LayerCache:
    """The cache gives each sandbox the directories of its image's layers."""

    def __init__(self, settings: LiveSettings, storage: Storage, directory: CacheDir) -> None:
        self._storage = storage

    @contextlib.asynccontextmanager
    async def holding(self, plan: Plan, sandbox_id: str) -> AsyncIterator[Layers]:
        """Keeps the plan's image and its unpacked layers in place while the block runs."""
        storage = self._storage
        mark = await storage.run(storage.images.mark, plan.image, sandbox_id)
        try:
            yield Layers(str(storage.layout.image(plan.image)), (images.ROOT,))
        finally:
            # A halt waits for this, so it must not queue behind the account's other calls.
            await storage.run_for("takedown", storage.images.unmark, mark)

    async def tidy(self) -> None:
        """Removes the imports of supervisors that have died."""
        storage = self._storage
        for trashed in await storage.run(storage.images.tidy):
            storage.in_background(storage.erase(trashed))
