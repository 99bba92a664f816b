"""A root filesystem: an image under an overlay, or a bare skeleton."""

import contextlib
import os
from collections.abc import Iterator

from nodeagent.ipc.launcher import STAGE, STAGED_ROOT, STAGED_SCRATCH, Layers, Root, Source, Step
from nodeagent.launcher import mounts
from nodeagent.launcher.root_entries import RootEntries
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV
_IMAGE, _ON_DISK = f"{STAGE}/image", f"{STAGE}/layer"


class RootFilesystem:
    """This takes hold of an image's directories, and later lays the root out on the stage."""

    def __init__(self, root: Root, uid: int | None) -> None:
        self._root = root
        self._uid = uid
        self._trees: dict[str, int] = {}
        self.layer_files: list[int] = []
        """If what is written over the image lies on disk, this has a descriptor of one file."""
        if root.image:
            self._trees[_IMAGE] = mounts.detach(Source(root.image.directory, writable=False), uid)
        if root.writable_layer:
            self._trees[_ON_DISK] = mounts.detach(Source(root.writable_layer, writable=True), None)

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
                    self.layer_files.append(os.open(root.files[0], os.O_PATH))
            if not root.image:
                read_only = _SAFE | syscalls.MS_REMOUNT | syscalls.MS_RDONLY
                syscalls.mount("tmpfs", STAGED_ROOT, read_only)
            for point, path in zip(root.mount_points, points, strict=True):
                # A package may have been removed since start-up.
                if point.source and os.path.exists(point.source.path):
                    syscalls.move_mount(mounts.detach(point.source, None), STAGED_ROOT + path)
        return points

    def _mount_overlay(self, layers: Layers) -> None:
        for path, tree in self._trees.items():
            os.mkdir(path)
            syscalls.move_mount(tree, path)
        top = _ON_DISK if self._root.writable_layer else STAGED_SCRATCH
        # A backend may try twice with one layer, and a volatile overlay's `work` is of one use.
        os.mkdir(work := f"{top}/work-{os.getpid()}")
        os.makedirs(upper := f"{top}/upper", exist_ok=True)
        os.chmod(upper, 0o755)
        if self._uid is not None:
            os.chown(upper, self._uid, self._uid)
        lower = ":".join(f"{_IMAGE}/{path}" for path in reversed(layers.paths))
        # It ends with the sandbox, so nothing is synced. Otherwise unmounting syncs the whole disk.
        options = f"lowerdir={lower},upperdir={upper},workdir={work},volatile"
        with step(Step.MOUNT_OVERLAY, layers.directory):
            syscalls.mount(
                "overlay", STAGED_ROOT, _SAFE, options + ",userxattr" * (self._uid is None)
            )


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
