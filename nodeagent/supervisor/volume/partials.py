"""Removes the partial files that dead supervisors have left. It may block."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock

_Tree = Mapping[str, "_Tree"]
_ANY = "*"
_WRITTEN_IN: _Tree = {
    "audit": {},
    "configs": {},
    "cordons": {},
    "hibernated": {_ANY: {}},
    "intents": {},
    "uids": {},
    "requests": {_ANY: {_ANY: {}}},
    "results": {_ANY: {_ANY: {}}},
    "usage": {"by-team": {_ANY: {_ANY: {}}}},
    "agents": {_ANY: {"policy": {}, "sessions": {_ANY: {"turns": {}, "requests": {}}}}},
}
"""The directories in which supervisors write. No other is entered, so no user's file is touched."""


def find(layout: Layout) -> Iterator[Path | None]:
    """Yields each partial file, and None wherever it may be interrupted."""
    return _find(str(layout.root), _WRITTEN_IN)


def _find(directory: str, tree: _Tree) -> Iterator[Path | None]:
    partials, below = [], []
    unreadable = contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError)
    with unreadable, os.scandir(directory) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                partials += [Path(entry.path)] * entry.name.startswith(writes.PARTIAL)
            elif (subtree := tree.get(entry.name, tree.get(_ANY))) is not None:
                below.append((entry.path, subtree))
            yield None
    yield from partials
    for each in below:
        yield from _find(*each)


def remove_if_left(partial: Path, liveness: LivenessLock, *, is_alone: bool) -> bool:
    """Says whether it is gone. One that names no writer goes once old, or if this `is_alone`."""
    writer = writes.writer_of(partial.name)
    with contextlib.suppress(FileNotFoundError):
        if not (liveness.is_gone(writer, partial) or (is_alone and not writer)):
            return False
        partial.unlink()
    return True
