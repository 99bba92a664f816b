"""Mounts unpacked layers as overlays: for a sandbox to write over, or for a tool to read."""

import os
from collections.abc import Iterable

from nodeagent.ipc.launcher import (
    HELD_UPPER,
    HELD_WORK,
    STAGE,
    STAGED_SCRATCH,
    Layers,
    Source,
    Step,
    upper_layer,
)
from nodeagent.launcher import mounts
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV


class Overlays:
    """This takes hold of a sandbox's layers, and later mounts them on the stage."""

    def __init__(self, needed: Iterable[Layers], uid: int | None) -> None:
        self._uid = uid
        self._detached = {
            directory: mounts.detach(Source(directory, writable=False), uid)
            for directory in {each.directory for each in needed}
        }
        self._staged: dict[str, str] = {}

    def mount(self, layers: Layers, upper: str, target: str) -> None:
        """`upper` is made, unless an earlier attempt of the backend's has left it."""
        if layers.directory not in self._staged:
            self._staged[layers.directory] = staged = f"{STAGE}/lower{len(self._staged)}"
            mounts.attach(self._detached[layers.directory], staged)
        os.makedirs(upper, exist_ok=True)
        os.chmod(upper, 0o755)
        # A volatile overlay's `work` is of one use.
        os.mkdir(work := f"{upper}.work-{os.getpid()}")
        lower = (f"{self._staged[layers.directory]}/{path}" for path in reversed(layers.paths))
        options = [f"lowerdir={':'.join(lower)},upperdir={upper},workdir={work}"]
        # It ends with the sandbox, so nothing is synced. Otherwise unmounting syncs the whole disk.
        options.append("volatile,index=off,metacopy=off")
        if self._uid is None:
            options.append("userxattr")
        else:
            os.chown(upper, self._uid, self._uid)
            options.append("redirect_dir=on")  # Or a lower directory could not be renamed.
        with step(Step.MOUNT_OVERLAY, layers.directory):
            syscalls.mount("overlay", target, _SAFE, ",".join(options))

    def mount_in_scratch(self, name: str, layers: Layers) -> int:
        """Has a directory of the scratch filesystem start from those layers, and opens it."""
        target = f"{STAGED_SCRATCH}/{name}"
        self.mount(layers, f"{STAGED_SCRATCH}/{upper_layer(name)}", target)
        return os.open(target, os.O_PATH)


def hold_writes(staged: str, directory: int) -> int:
    """Covers a staged source with an overlay, whose upper layer lies in that detached tree.

    It returns a deleted file of the overlay, which tells on what device such files show.
    """
    with step(Step.HOLD_WRITES, "the workspace"):
        mounts.attach(directory, held := f"{STAGE}/held")
        options = f"lowerdir={staged},upperdir={held}/{HELD_UPPER},workdir={held}/{HELD_WORK}"
        # Each change is then a whole file or a whiteout, which needs no privilege to be read.
        options += ",userxattr,index=off,metacopy=off"
        syscalls.mount("overlay", staged, _SAFE, options)
        file = os.open(name := f"{staged}/.nodeagent-{os.urandom(8).hex()}", os.O_CREAT | os.O_EXCL)
        os.unlink(name)
    return file


def open_views(views: Iterable[Layers]) -> list[int]:
    """Returns a directory for each, to be read. It needs a mount namespace of its own."""
    directories = [(each, os.open(each.directory, os.O_PATH)) for each in views]
    opened = []
    for layers, directory in directories:
        os.fchdir(directory)
        if len(layers.paths) == 1:  # An overlay with no upper layer needs two.
            opened.append(os.open(layers.paths[0], os.O_PATH))
            continue
        options = f"lowerdir={':'.join(reversed(layers.paths))}" + ",userxattr" * (
            os.geteuid() != 0
        )
        # Each covers the one before, while `directory` goes on showing what lies beneath them all.
        with step(Step.MOUNT_OVERLAY, layers.directory):
            syscalls.mount("overlay", layers.directory, _SAFE | syscalls.MS_RDONLY, options)
        opened.append(os.open(layers.directory, os.O_PATH))
    return opened
