"""What the supervisor and the launcher say about guards, and about mounts within mounts.

A path here is bytes wherever a sandbox may have chosen it, since it need not be UTF-8.
"""

import os
import stat

from msgspec import Struct

HIDE, PROTECT, KEEP, MOUNT = "hide", "protect", "keep", "mount"
"""These are the kinds of `Cover`. The first three are also the plan's kinds of guard."""

PLACEHOLDER_TIME_NS = 946_684_817 * 10**9
"""A placeholder has this time of modification, by which any node knows it, until it is written."""
_MAX_PLACEHOLDER_BYTES = 2


def is_placeholder(status: os.stat_result) -> bool:
    is_blank = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_PLACEHOLDER_BYTES
    return status.st_mtime_ns == PLACEHOLDER_TIME_NS and (is_blank or stat.S_ISDIR(status.st_mode))


class View(Struct, frozen=True):
    """A view is one place on the stage at which a sandbox sees a directory or a file."""

    staged: str
    host: str
    """Its path on the node. For one that is the sandbox's own, this is `staged` again."""
    top: str
    """The tree that it lies in, which the backend mounts as a whole."""
    writable: bool
    is_shared: bool
    """Whether its files are there for others too, and so outlast the sandbox."""
    at: str
    """Its path in the sandbox."""
    is_held: bool = False
    """Whether it is an overlay on `host`, whose writes are held for review."""

    @property
    def host_can_change(self) -> bool:
        return self.is_shared or self.is_held


class GuardGlob(Struct, frozen=True):
    """This asks for a guard on each path in a view that matches."""

    kind: str
    view: int
    glob: str


class Cover(Struct, frozen=True):
    """A cover is one mount that the launcher puts on a path in a view."""

    kind: str
    view: int
    path: bytes
    """It is relative to the view, and has no link before its last name."""
    source: str = ""
    """What is mounted there, for the kind `MOUNT`."""
    is_file: bool = False
    beyond: tuple[tuple[str, bytes], ...] = ()
    """For a link, the kind of each guard that leads through it, with the rest of its path."""


class Guards(Struct, frozen=True):
    """These are all of a sandbox's guards, and the mounts that lie within its other mounts."""

    views: tuple[View, ...]
    covers: tuple[Cover, ...]
    """Each comes after any that it lies in."""
    globs: tuple[GuardGlob, ...] = ()


class Placeholder(Struct, frozen=True, tag=True):
    """This comes with a descriptor, whose shared lock keeps other nodes from removing the file."""

    view: int
    path: bytes
    is_removable: bool
    """It is not if it is merely new, as one is that another node is just making."""


class Guarded(Struct, frozen=True, tag=True):
    """This lists the covers that have been mounted.

    At a launch, if the host can undo any, it comes with the stage's mount namespace, that
    namespace's mountinfo, and an inotify descriptor that tells when the host moves a covered path.
    """

    covers: tuple[Cover, ...]
    unmatched: tuple[GuardGlob, ...] = ()


GuardReport = Placeholder | Guarded
