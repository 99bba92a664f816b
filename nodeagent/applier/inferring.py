"""Infers what the host had at a path when the sandbox changed it.

Nothing is recorded at launch, which would cost time for each file. The host's times tell instead. A
file's ctime shows any change of it, but not that a directory above it was moved into place.
"""

import os
import posixpath
import stat

from nodeagent.applier.states import ABSENT, UNKNOWN
from nodeagent.packer.walking import File, Visit


class Bases:
    """This gives the bases of the paths that were changed by a sandbox that started at a time."""

    def __init__(self, since_ns: int) -> None:
        self._since_ns = since_ns
        self._moved: set[str] = set()
        """The paths that lie in, or are, a directory that the host seems to have moved there."""
        self._perhaps_moved: set[str] = set()
        """Those too where a later change of the directory's names has left no way to tell."""

    def take_in(self, visit: Visit) -> None:
        """Call it for each path, with a directory before its content."""
        parent, before = posixpath.dirname(visit.path), visit.before
        is_perhaps_moved = is_moved = False
        if before and before.kind == stat.S_IFDIR and self._is_newer(before):
            is_perhaps_moved = self._have_names_changed(visit)
            is_moved = is_perhaps_moved and _is_itself_changed(before)
        if is_moved or parent in self._moved:
            self._moved.add(visit.path)
        if is_perhaps_moved or parent in self._perhaps_moved:
            self._perhaps_moved.add(visit.path)

    def of(self, visit: Visit, ours: str, theirs: str) -> str:
        if not (before := visit.before):
            return self._of_absent(visit, ours)
        if before.kind == stat.S_IFDIR:
            is_changed = self._is_newer(before) and _is_itself_changed(before)
        else:
            is_changed = self._is_newer(before)
        # A directory that is deleted takes along whatever the host has moved into it.
        is_swept_along = not visit.now and visit.path in self._perhaps_moved
        return UNKNOWN if is_changed or is_swept_along or visit.path in self._moved else theirs

    def _of_absent(self, visit: Visit, ours: str) -> str:
        """What came from the host has been removed there, unless the sandbox has renamed it."""
        now = visit.now
        if not (now and now.kind in (stat.S_IFREG, stat.S_IFDIR) and _was_copied_up(now)):
            return ABSENT
        if now.kind == stat.S_IFDIR:  # An overlay renames none of the host's directories.
            return ours
        return UNKNOWN if self._have_names_changed(visit) else ABSENT

    def _is_newer(self, file: File) -> bool:
        return file.status.st_ctime_ns > self._since_ns

    def _have_names_changed(self, visit: Visit) -> bool:
        """Says whether the host has added or removed a name in the path's directory."""
        directory = visit.base_directory
        return directory is not None and os.fstat(directory).st_mtime_ns > self._since_ns


def _is_itself_changed(directory: File) -> bool:
    """A change of its names sets both times. A rename or a new mode sets the ctime alone."""
    return directory.status.st_ctime_ns != directory.status.st_mtime_ns


def _was_copied_up(file: File) -> bool:
    with file.opened() as fd:
        return "user.overlay.origin" in os.listxattr(fd)
