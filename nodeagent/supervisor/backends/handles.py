"""Names the descriptors that the launcher hands over for a sandbox, wherever they are held."""

import contextlib
import os
from collections.abc import Sequence

from nodeagent.supervisor.processes.descriptor_store import DescriptorStore, HeldDescriptors

_SCRATCH, _FILE_OF_LAYER, _FILE_UNDER_REVIEW = 0, 1, -1


class Handles(HeldDescriptors):
    """A sandbox's handles are its filesystems and its listeners, in the order that `Build` has."""

    def __init__(
        self,
        store: DescriptorStore,
        fds: list[int],
        views: Sequence[str],
        *,
        has_layer_on_disk: bool,
        holds_writes: bool,
    ) -> None:
        super().__init__(store, fds)
        first_view = 1 + has_layer_on_disk
        self._views = {at: index for index, at in enumerate(views, first_view)}
        self._listeners = slice(first_view + len(views), len(fds) - holds_writes)

    @property
    def layer_device(self) -> int:
        """The device of the files that it writes over its image, if those lie on disk."""
        with self.path(_FILE_OF_LAYER) as path:
            return os.stat(path).st_dev

    @property
    def held_device(self) -> int:
        """The device of the files that it writes to a workspace under review."""
        with self.path(_FILE_UNDER_REVIEW) as path:
            return os.stat(path).st_dev

    def scratch_space(self) -> os.statvfs_result:
        """Measures the temporary filesystem. Any thread may call this."""
        with self.path(_SCRATCH) as path:
            return os.statvfs(path)

    def open_scratch(self) -> int:
        return self._open(_SCRATCH)

    def open_view(self, at: str) -> int:
        """Opens the overlay that has that path in the sandbox, with nothing mounted in it."""
        return self._open(self._views[at])

    def own_listeners(self) -> list[int]:
        """Returns the sockets in the sandbox's network that the proxy is to serve."""
        return self.own(self._listeners)

    def borrowed_listeners(self) -> contextlib.AbstractAsyncContextManager[list[int]]:
        return self.borrowed(self._listeners)

    def _open(self, index: int) -> int:
        with self.path(index) as path:
            return os.open(path, os.O_PATH)
