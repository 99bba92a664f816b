"""Lays out a sandbox's mount sources where bubblewrap, with no privileges, can reach them.

It all happens in a mount namespace that ends with bubblewrap, so there is nothing to clean up.
"""

import errno
import os
import stat
from collections.abc import Iterable

from nodeagent.ipc.launcher import STAGE, STAGED_SCRATCH, Source, Step, staged_source
from nodeagent.launcher import idmap
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV
READ_ONLY = syscalls.MOUNT_ATTR_RDONLY | syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV


def mount_proc() -> None:
    """The host's /proc numbers processes differently from the launcher's PID namespace."""
    with step(Step.MOUNT_PROC):
        syscalls.mount("proc", "/proc", _SAFE | syscalls.MS_NOEXEC)


def detach(source: Source, uid: int | None, helpers: Iterable[int] = ()) -> int:
    """A copy of the source's mounts, in which `uid` stands in for the source's owner.

    `helpers` are the uids that create files on its behalf, as gVisor's does.
    """
    with step(Step.OPEN, source.path):
        # The supervisor checked this path with its links resolved. A link in it now was planted.
        found = syscalls.openat2(source.path, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS)
        owner = os.fstat(found)
        if not (stat.S_ISDIR(owner.st_mode) or stat.S_ISREG(owner.st_mode)):
            raise OSError(errno.ENOTDIR, "")
        tree = syscalls.open_tree(found)
        attributes = syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV
        if not source.writable:
            attributes |= syscalls.MOUNT_ATTR_RDONLY
        syscalls.mount_setattr(tree, attributes)
    if uid is not None and owner.st_uid != uid:
        needs_owner = source.writable or bool(source.held_in)
        is_open = source.on_volume and owner.st_mode & stat.S_IRWXO == stat.S_IRWXO
        swapping = idmap.swapping_namespace(owner, uid, last=max(helpers, default=uid))
        with step(Step.MAP_OWNER, source.path), swapping as namespace:
            _map_owner(tree, namespace, required=needs_owner and not is_open)
    return tree


def detach_held(directory: str, uid: int | None, helpers: Iterable[int]) -> int:
    """Is `detach` for the directories of an overlay that earlier sandboxes may have used.

    If root owns the workspace, the overlay's whiteouts and work directory are stored under each
    sandbox's own uid. The next overlay can remove them only if that uid is mapped too.
    """
    earlier = [] if uid is None else [idmap.last_in_range(uid)]
    return detach(Source(directory, writable=True), uid, [*helpers, *earlier])


def _map_owner(tree: int, namespace: int, *, required: bool) -> None:
    """Not every filesystem can. One that is left unmapped shows only what anyone may read."""
    for recursive in (True, False):
        try:
            syscalls.mount_setattr(tree, syscalls.MOUNT_ATTR_IDMAP, namespace, recursive=recursive)
        except OSError:
            if required and not recursive:
                raise
        else:
            return


def stage(trees: list[int]) -> None:
    with step(Step.STAGE_MOUNTS, STAGE):
        syscalls.mount("tmpfs", STAGE, _SAFE, "size=64k,mode=755")
        for index, tree in enumerate(trees):
            attach(tree, staged_source(index))


def attach(tree: int, target: str) -> None:
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(target)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.mknod(target)
    syscalls.move_mount(tree, target)


def mount_scratch(size: int, directories: dict[str, int], uid: int | None) -> int:
    """One filesystem behind all of the temporary directories, so that one size bounds them."""
    with step(Step.MOUNT_SCRATCH):
        os.mkdir(STAGED_SCRATCH)
        # Empty files take no space but do take kernel memory.
        inodes = max(1024, size // 4096)
        syscalls.mount("tmpfs", STAGED_SCRATCH, _SAFE, f"size={size},nr_inodes={inodes},mode=755")
        for name, mode in directories.items():
            path = f"{STAGED_SCRATCH}/{name}"
            os.mkdir(path)
            os.chmod(path, mode)
            if uid is not None:
                os.chown(path, uid, uid)
        return os.open(STAGED_SCRATCH, os.O_PATH)


class MountPoints:
    """This makes places in a new filesystem, which as yet has no link and no mount in it."""

    def __init__(self, top: str) -> None:
        self._top = top
        self._made = {""}

    def make(self, path: str, *, is_file: bool = False) -> str:
        """Returns where it then lies."""
        if path not in self._made:
            place = self.make_room_for(path)
            if is_file:
                os.mknod(place, 0o644)
            else:
                os.mkdir(place)
            self._made.add(path)
        return self._top + path

    def make_room_for(self, path: str) -> str:
        """Makes only the directories above it."""
        self.make(path.rpartition("/")[0])
        return self._top + path


def restrict(path: str, attributes: int, *, recursive: bool = True) -> None:
    """Adds attributes to the mount at `path`, and keeps the host's later mounts out of it."""
    mount = os.open(path, os.O_PATH)
    try:
        syscalls.mount_setattr(mount, attributes, recursive=recursive)
    finally:
        os.close(mount)


def hide(directory: str) -> None:
    with step(Step.HIDE, directory):
        syscalls.mount("tmpfs", directory, _SAFE | syscalls.MS_RDONLY, "size=4k,mode=0")
