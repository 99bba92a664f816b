"""Descriptors by which a process with no access to a file can tell that it has changed."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from nodeagent.linux.channel import close_all

_MAX_LINKS = 12
_SETTLED_NANOSECONDS = 2 * 10**9
"""A second change within one tick of a filesystem's clock would leave the same stamp."""


def stamps(fds: Sequence[int]) -> tuple[int, ...] | None:
    """Returns each file's ctime, which a write, a rename onto it and a removal all change."""
    try:
        return tuple([os.fstat(fd).st_ctime_ns for fd in fds])
    except OSError:
        return None


def open_stamped(path: str) -> tuple[list[int], tuple[int, ...] | None]:
    """Opens the file and each link to it, and returns their stamps, if those can be relied on."""
    opened: list[int] = []
    try:
        links = [*itertools.islice(_links_to(path), _MAX_LINKS)]
        for link in links:
            opened.append(os.open(link, os.O_PATH | os.O_NOFOLLOW))
        opened.append(os.open(path, os.O_PATH))
    except OSError:
        pass
    else:
        found = stamps(opened)
        if found and len(links) < _MAX_LINKS and time.time_ns() - max(found) > _SETTLED_NANOSECONDS:
            return opened, found
    close_all(opened)
    return [], None


def _links_to(path: str) -> Iterator[str]:
    for part in (path, *map(str, PurePath(path).parents)):
        if os.path.islink(part):
            yield part
            yield from _links_to(os.path.join(os.path.dirname(part), os.readlink(part)))
