"""A root filesystem: an image under an overlay, or the node's own system."""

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
from nodeagent.launcher import bare_root, mounts
from nodeagent.launcher.overlays import Overlays
from nodeagent.launcher.root_entries import RootEntries
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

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

    def lay_out(self, copies: list[int]) -> list[str]:
        """Returns the path of each mount point, with no link in it."""
        with step(Step.LAY_OUT_ROOT):
            os.mkdir(STAGED_ROOT)
            if self._root.image:
                return self._lay_out_image(self._root.image, copies)
            bare_root.lay_out(self._root, copies, self._uid)
        return [point.path for point in self._root.mount_points]

    def mount_sources(self, points: list[str]) -> None:
        """Makes the mounts that are not left to the backend. Their sources lie on the stage."""
        for point, path in zip(self._root.mount_points, points, strict=True):
            if point.source:
                tree = mounts.detach(point.source, None)
                with step(Step.LAY_OUT_ROOT):
                    syscalls.move_mount(tree, STAGED_ROOT + path)
            else:
                _refuse_links_on_way_to(path)

    def _lay_out_image(self, image: Layers, copies: list[int]) -> list[str]:
        root = self._root
        self._mount_overlay(image)
        with _as_root_directory(STAGED_ROOT):
            entries = RootEntries(root, self._uid)
            points = entries.make(copies)
            if root.writable_layer:
                self.handed_over.insert(0, os.open(next(iter(root.files)), os.O_PATH))
        with open(f"{STAGED_SCRATCH}/{OWN_ENTRIES}", "w") as file:
            json.dump([points + entries.files, entries.directories], file)
        return points

    def _mount_overlay(self, layers: Layers) -> None:
        top = STAGED_SCRATCH
        if self._writable_layer is not None:
            mounts.attach(self._writable_layer, top := _ON_DISK)
        self._overlays.mount(layers, f"{top}/{UPPER_ROOT}", STAGED_ROOT)
        # A copy, which stays free of all that is later mounted in the root.
        self.handed_over.append(syscalls.open_tree(os.open(STAGED_ROOT, os.O_PATH)))


def _refuse_links_on_way_to(point: str) -> None:
    """A backend would follow one that came with a saved workspace or home."""
    with step(Step.MOUNT_WITHIN, point), contextlib.suppress(FileNotFoundError):
        os.close(syscalls.openat2(STAGED_ROOT + point, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS))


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
