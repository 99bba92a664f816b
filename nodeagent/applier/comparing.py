"""Finds the states of each path that the upper layer names or hides, and which are changes."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nodeagent.applier.inferring import Bases
from nodeagent.applier.states import ABSENT, DIRECTORY, UNKNOWN, is_large, state_of
from nodeagent.ipc.guards import is_placeholder
from nodeagent.packer import marks
from nodeagent.packer.comparing import have_same_content
from nodeagent.packer.walking import File, Tree, Visit, reading

UNFINISHED = ".nodeagent-applying"
"""A file has this name on the host, in its own directory, until it is whole."""

_NEVER_APPLIED = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFSOCK)
"""A character device is a whiteout, which marks a deletion."""


@dataclass(slots=True, eq=False)
class Entry:
    """An entry is one path with its three states."""

    path: str
    parent: "Entry | None"
    ours: str
    theirs: str
    base: str
    host_status: os.stat_result | None
    is_in_upper: bool
    hides_host: bool
    """Whether it is a directory that shows nothing of what the host has in it."""
    is_placeholder: bool
    is_change: bool = False

    @property
    def is_conflict(self) -> bool:
        """An apply that was cut off may have removed a path whose kind is to change."""
        changes_kind = self.base.startswith(DIRECTORY) != self.ours.startswith(DIRECTORY)
        is_half_done = changes_kind and self.theirs == ABSENT and self.base != UNKNOWN
        return self.is_change and self.theirs != self.base and not is_half_done

    @property
    def removes_directory(self) -> bool:
        return self.is_change and self.theirs[:1] == DIRECTORY and self.ours[:1] != DIRECTORY


def visits(upper: int, host: int) -> Iterator[Visit]:
    """Gives what the upper layer has, and all that it hides of the host's."""
    for visit in Tree(upper, host, [upper], marks.is_marked).visits():
        if UNFINISHED not in visit.path.split("/"):
            yield visit


def as_seen(file: File | None) -> File | None:
    return None if not file or file.kind in _NEVER_APPLIED else file


def compare(upper: int, host: int, bases: Mapping[str, str], since_ns: int | None) -> list[Entry]:
    """Returns each directory before its content.

    `since_ns` is when a sandbox started whose paths are not yet among `bases`, if one did.
    """
    entries: dict[str, Entry] = {}
    inferred = None if since_ns is None else Bases(since_ns)
    for visit in visits(upper, host):
        parent = entries.get(directory := posixpath.dirname(visit.path))
        if directory and not parent:
            continue
        # A file may go meanwhile, and is then no longer there to be listed.
        with reading(visit.path), contextlib.suppress(FileNotFoundError):
            entries[visit.path] = _entry(visit, parent, bases.get(visit.path), inferred)
    found = [*entries.values()]
    _clear_renames([each for each in found if each.path not in bases])
    _mark_changes(found)
    return found


def _entry(visit: Visit, parent: Entry | None, base: str | None, inferred: Bases | None) -> Entry:
    now, before = as_seen(visit.now), visit.before
    ours, theirs = state_of(now), state_of(before)
    if now and before and is_large(now) and ours.partition(":")[0] == theirs.partition(":")[0]:
        ours = theirs if have_same_content(now, before) else ours
    is_blank = bool(now and is_placeholder(now.status))
    if inferred:
        inferred.take_in(visit)
    if ours == theirs:
        base = theirs
    elif base is None:
        base = inferred.of(visit, ours, theirs) if inferred else ABSENT
        base = ABSENT if is_blank and base == UNKNOWN else base
    status = before.status if before else None
    hides_host = visit.replaces and theirs[:1] == DIRECTORY
    return Entry(
        visit.path, parent, ours, theirs, base, status, bool(visit.now), hides_host, is_blank
    )


def _clear_renames(entries: list[Entry]) -> None:
    """A file of the host's under a new name was not removed there, if its old name is deleted."""
    deleted = {each.theirs for each in entries if each.ours == ABSENT}
    for entry in entries:
        if (entry.base, entry.theirs) == (UNKNOWN, ABSENT) and entry.ours in deleted:
            entry.base = ABSENT


def _mark_changes(entries: list[Entry]) -> None:
    for entry in reversed(entries):
        if entry.is_placeholder:
            entry.ours = ABSENT
        elif entry.parent and entry.ours != ABSENT:
            entry.parent.is_placeholder = False  # The sandbox has made use of it.
    for entry in entries:
        entry.is_change = entry.ours not in (entry.theirs, entry.base)
        if entry.parent and entry.parent.removes_directory:  # With what the host has added to it.
            entry.is_change = entry.theirs != ABSENT
    for entry in reversed(entries):
        parent = entry.parent
        if parent and entry.is_change and entry.ours != ABSENT and parent.theirs[:1] != DIRECTORY:
            parent.is_change = True  # Even if it is the host that has removed it.
