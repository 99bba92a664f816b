"""Finds the files that the host would run unasked, and that are new or changed after a run.

No guard can keep the agent from making such a file in a new place, such as a new repository.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nodeagent.cli.code.repository import DEPENDENCIES, walk
from nodeagent.model.host_code import why_it_runs

_UNLISTED = "it is a directory that cannot be listed, and may hold anything"


class Runnable(NamedTuple):
    """This says why a file counts. Its stamp differs once it is changed or replaced."""

    why: str
    stamp: tuple[int, int] | None


def find(project: Path) -> dict[str, Runnable]:
    """Returns each by its path in the project, so that one that was moved counts as new."""
    found, unlisted = {}, list[str]()
    for entry in walk(project, (), unlisted):
        path = entry.path[len(str(project)) + 1 :]
        if (why := why_it_runs(path)) and not entry.is_dir(follow_symlinks=False):
            parts = Path(path).parts
            if ".git" in parts or not {*parts} & {*DEPENDENCIES}:
                found[path] = Runnable(why, _stamp(entry.path))
    for directory in unlisted:
        found[os.path.relpath(directory, project)] = Runnable(_UNLISTED, _stamp(directory))
    return found


def since(before: dict[str, Runnable], project: Path, protected: Sequence[str]) -> dict[str, str]:
    """Returns the reason for each that is new or changed. Only the host changes a protected one."""
    safe = {*map(Path, protected)}
    return {
        path: now.why
        for path, now in find(project).items()
        if now != before.get(path) and safe.isdisjoint([Path(path), *Path(path).parents])
    }


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns
