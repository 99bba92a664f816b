"""Looks through the files of a live node, which may be writing its usage at any moment."""

import contextlib
import math
import os
from pathlib import Path


def paths_in(top, without=()):
    """All beneath `top`, apart from the directories in `without` and what they hold."""
    found = []
    for parent, directories, files in os.walk(top):
        directories[:] = (each for each in directories if Path(parent, each) not in without)
        found += (Path(parent, each) for each in (*directories, *files))
    return found


def contents_of(paths, max_bytes=math.inf):
    """The bytes of each file among them. One that has gone since it was listed is left out."""
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and path.stat().st_size <= max_bytes:
                found[path] = path.read_bytes()
    return found


def leftovers(node):
    """What an unfinished change has left on its volume."""
    paths = paths_in(node.volume, without=[node.volume / "usage"])
    partials = (each for each in paths if each.name.startswith(".partial-"))
    return [*partials, *node.volume.glob("intents/*")]
