"""Follows a path as the kernel would, and tells where that leads on the way."""

import os

_MAX_LINKS = 40


def walk(path: str) -> list[str]:
    """Returns each directory and link that an absolute path goes through, and last its end.

    None of them has a link above it. What does not exist is taken for a directory.
    """
    visited, here, ahead, links = ["/"], "/", path.split("/")[::-1], 0
    while ahead:
        if (name := ahead.pop()) in ("", ".", ".."):
            here = os.path.dirname(here) if name == ".." else here
            continue
        visited.append(entry := os.path.join(here, name))
        try:
            target = os.readlink(entry)
        except OSError:
            here = entry
            continue
        if (links := links + 1) > _MAX_LINKS:
            return visited
        here = "/" if target.startswith("/") else here
        ahead += target.split("/")[::-1]
    return visited if visited[-1] == here else [*visited, here]


def links_and_end(path: str) -> set[str]:
    """Returns the places that decide which file a path means, apart from plain directories."""
    *before, end = walk(path)
    return {end, *filter(os.path.islink, before)}
