"""A root filesystem with no image: the node's system and the generated files, all read-only."""

import contextlib
import os

from nodeagent.ipc.launcher import STAGED_ROOT, Root, Step, SystemMount
from nodeagent.launcher import mounts, process
from nodeagent.launcher.root_entries import fill, generated_files
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls


def lay_out(root: Root, copies: list[int], uid: int | None) -> None:
    """Its entries belong to the sandbox's uid, since any other would show there as nobody."""
    owner = "" if uid is None else f",uid={uid},gid={uid}"
    syscalls.mount("tmpfs", STAGED_ROOT, 0, f"mode=755{owner}")
    with process.using_files_as(uid):
        _make_entries(root, copies)
        for mount in root.system:
            # A package may have been removed since start-up.
            with step(Step.MOUNT_SYSTEM, mount.source), contextlib.suppress(FileNotFoundError):
                _mount_system(mount)
    mounts.restrict(STAGED_ROOT, mounts.READ_ONLY)


def _mount_system(mount: SystemMount) -> None:
    """A sandbox with a writable mount above the source may have put a link in its place.

    So it is opened with links forbidden. Start-up does follow links, so it is also opened as the
    sandbox's uid, which cannot pass through a private directory.
    """
    source = syscalls.openat2(mount.source, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS)
    try:
        syscalls.bind(f"/proc/self/fd/{source}", STAGED_ROOT + mount.path)
    finally:
        os.close(source)


def _make_entries(root: Root, copies: list[int]) -> None:
    """Links come last, so no path that is made here leads out of the root."""
    points = mounts.MountPoints(STAGED_ROOT)
    for mount in root.system:
        if os.access(mount.source, os.F_OK):
            points.make(mount.path, is_file=mount.is_file)
    for point in root.mount_points:
        points.make(point.path, is_file=point.is_file)
    for path, content in generated_files(root, copies):
        fill(os.open(points.make_room_for(path), os.O_WRONLY | os.O_CREAT, 0o644), content)
    for path, target in root.links.items():
        os.symlink(target, points.make_room_for(path))
