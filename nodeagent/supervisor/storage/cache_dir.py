"""The node's own directory for what can be made again, or ends with its sandbox."""

import functools
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from nodeagent.linux.mountinfo import mount_of, read_mounts
from nodeagent.model import locations
from nodeagent.model.config import Config
from nodeagent.model.errors import HostError, InvalidInputError
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.layout import Layout

_FIT_FOR_OVERLAYS = ("ext4", "xfs", "btrfs")


class CacheDir:
    """This is the config's `cache_dir`. It is made at its first use, since only images need it.

    It has a `Storage` of its own, so it is measured, emptied and kept above its floor as the volume
    is. Other supervisors of the same machine may be using it too.
    """

    def __init__(
        self,
        config: Config,
        volume: Storage,
        storage_at: Callable[[Layout], Storage],
        *,
        private: bool,
    ) -> None:
        if volume.is_local:
            default = str(volume.layout.root / "cache")
        else:
            default = locations.default_cache_dir(private=private)
        self.path = Path(os.path.realpath(config.cache_dir or default))
        if _is_same(self.path, volume.layout.root):
            raise InvalidInputError("is the volume; name another directory", field="cache_dir")
        self._min_free = config.volume.min_free
        self._storage_at = storage_at
        self.reclaim: Callable[[int], Awaitable[None]] | None = None
        """This becomes the `reclaim` of `space`."""

    @functools.cached_property
    def can_hold_overlays(self) -> bool:
        """Whether its filesystem is a disk that can be an overlay's upper layer."""
        mount = mount_of(str(self.path), read_mounts())
        return bool(mount and mount.filesystem in _FIT_FOR_OVERLAYS)

    @functools.cached_property
    def storage(self) -> Storage:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            return self._storage_at(Layout(self.path))
        except OSError as error:
            problem = f"cannot use {self.path}: {error.strerror}"
            raise HostError(f"{problem}; set cache_dir to a directory on a local disk") from None

    @functools.cached_property
    def space(self) -> SpaceWatch:
        watch = SpaceWatch(self.storage, self._min_free)
        watch.reclaim = self.reclaim
        return watch


def _is_same(one: Path, other: Path) -> bool:
    """A pod may mount one directory of its machine at two paths."""
    try:
        return one.samefile(other)
    except OSError:
        return one == Path(os.path.realpath(other))
