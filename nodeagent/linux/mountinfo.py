"""The mount table, as proc_pid_mountinfo(5) gives it."""

import re
from typing import NamedTuple


class MountEntry(NamedTuple):
    """An entry is one line of the mount table."""

    device: str
    root: str
    """The directory of its filesystem that the mount shows."""
    point: str
    filesystem: str
    options: tuple[str, ...]
    """The options of the filesystem, not those of the mount."""


def parse_mounts(text: str) -> list[MountEntry]:
    mounts = []
    for line in filter(None, text.split("\n")):
        before, _, after = line.partition(" - ")
        _, _, device, root, point, *_ = map(_unescape, before.split(" "))
        filesystem, _, options = after.split(" ", 2)
        mounts.append(MountEntry(device, root, point, filesystem, tuple(options.split(","))))
    return mounts


def read_mounts() -> list[MountEntry]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        return parse_mounts(file.read())


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def is_within(path: str, directory: str) -> bool:
    """Says whether `path` is `directory` or lies beneath it. Both are absolute and normal."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def rebase(path: str, old: str, new: str) -> str:
    """Returns the place within `new` that corresponds to the place of `path` within `old`."""
    return (new.rstrip("/") + path[len(old.rstrip("/")) :]).rstrip("/") or "/"


def mount_of(path: str, mounts: list[MountEntry]) -> MountEntry | None:
    holding = (mount for mount in reversed(mounts) if is_within(path, mount.point))
    return max(holding, key=lambda mount: len(mount.point), default=None)


def other_views(path: str, mounts: list[MountEntry]) -> set[str]:
    """Returns every place where `path`, or a part of it, can be seen, bind mounts included."""
    if not (home := mount_of(path, mounts)):
        return {path}
    on_device = rebase(path, home.point, home.root)
    views = {path}
    for mount in mounts:
        if mount.device != home.device:
            continue
        if is_within(on_device, mount.root):
            views.add(rebase(on_device, mount.root, mount.point))
        elif is_within(mount.root, on_device):
            views.add(mount.point)
    return views
