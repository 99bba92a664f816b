"""A root filesystem: an image under an overlay, or a bare skeleton."""

import contextlib
import json
import os
from collections.abc import Iterator

from nodeagent.ipc.launcher import (
    OWN_ENTRIES,
    STAGE,
    STAGED_ROOT,
    STAGED_SCRATCH,
    UPPER_ROOT,
    Layers,
    Root,
    Source,
    Step,
)
from nodeagent.launcher import mounts
from nodeagent.launcher.overlays import Overlays
from nodeagent.launcher.root_entries import RootEntries
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV
_ON_DISK = f"{STAGE}/layer"


class RootFilesystem:
    """This takes hold of any writable layer, and later lays the root out on the stage."""

    def __init__(self, root: Root, uid: int | None, overlays: Overlays) -> None:
        self._root = root
        self._uid = uid
        self._overlays = overlays
        self._writable_layer = None
        self.handed_over: list[int] = []
        """The descriptors that `Build` reports of an image."""
        if root.writable_layer:
            self._writable_layer = mounts.detach(Source(root.writable_layer, writable=True), None)

    def lay_out(self, contents: list[int]) -> list[str]:
        """Returns the path of each mount point, with no link in it."""
        root = self._root
        with step(Step.LAY_OUT_ROOT):
            os.mkdir(STAGED_ROOT)
            if root.image:
                self._mount_overlay(root.image)
            else:
                syscalls.mount("tmpfs", STAGED_ROOT, _SAFE, "mode=755")
            with _as_root_directory(STAGED_ROOT):
                entries = RootEntries(root, self._uid if root.image else None)
                points = entries.make(contents)
                if root.writable_layer:
                    self.handed_over.insert(0, os.open(root.files[0], os.O_PATH))
            if root.image:
                with open(f"{STAGED_SCRATCH}/{OWN_ENTRIES}", "w") as file:
                    json.dump([points + entries.files, entries.directories], file)
            else:
                read_only = _SAFE | syscalls.MS_REMOUNT | syscalls.MS_RDONLY
                syscalls.mount("tmpfs", STAGED_ROOT, read_only)
            for point, path in zip(root.mount_points, points, strict=True):
                # A package may have been removed since start-up.
                if point.source and os.path.exists(point.source.path):
                    syscalls.move_mount(mounts.detach(point.source, None), STAGED_ROOT + path)
        return points

    def _mount_overlay(self, layers: Layers) -> None:
        top = STAGED_SCRATCH
        if self._writable_layer is not None:
            mounts.attach(self._writable_layer, top := _ON_DISK)
        self._overlays.mount(layers, f"{top}/{UPPER_ROOT}", STAGED_ROOT)
        # A copy, which stays free of all that is later mounted in the root.
        self.handed_over.append(syscalls.open_tree(os.open(STAGED_ROOT, os.O_PATH)))


@contextlib.contextmanager
def _as_root_directory(path: str) -> Iterator[None]:
    """In the block, no link can lead out of `path`. Nothing else is mounted or running there."""
    outside = os.open("/", os.O_PATH)
    os.chroot(path)
    os.chdir("/")
    try:
        yield
    finally:
        os.fchdir(outside)
        os.chroot(".")
        os.close(outside)
