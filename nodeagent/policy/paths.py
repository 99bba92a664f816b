"""This module finds the ways in which servers may read a request's path.

Servers differ on escapes, backslashes, `;` parameters, doubled slashes and dot segments. The proxy
cannot know which kind it faces and passes the path on as it came, so it judges every reading.
"""

import re
from collections.abc import Callable
from urllib.parse import unquote

from nodeagent.policy.steps import Steps

MAX_PATH = 8192
_MAX_READINGS = 64
_MAX_READ = 2 * MAX_PATH
_PLAIN = re.compile(r"(?:/[^%\\;\x00-\x20]*)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_STRUCTURAL_ESCAPE = re.compile(r"(%2[5Ff]|%5[Cc]|%3[Bb])")


def readings(path: str) -> Steps[set[str]]:
    """Returns every path that some server might take this one for.

    Raises ValueError for a path that is too long, or has too many readings, to judge.
    """
    if len(path) > MAX_PATH:
        raise ValueError(f"its path is longer than {MAX_PATH} bytes")
    if _PLAIN.fullmatch(path) and "//" not in path and "/." not in path:
        return {path}
    found = {decode_harmless(path)}
    unexplored = list(found)
    while unexplored:
        reading = unexplored.pop()
        if _CONTROL.search(reading):
            raise ValueError("its path holds a control character")
        for step in _STEPS:
            yield
            if (other := step(reading)) not in found:
                found.add(other)
                unexplored.append(other)
        if len(found) > _MAX_READINGS or sum(map(len, found)) > _MAX_READ:
            raise ValueError("its path can be read in too many ways")
    return found


def decode_harmless(path: str) -> str:
    """Decodes only the escapes on whose meaning all servers agree."""
    if "%" not in path:
        return path
    pieces = _STRUCTURAL_ESCAPE.split(path)
    return "".join(each.upper() if odd % 2 else unquote(each) for odd, each in enumerate(pieces))


def _without_dot_segments(path: str) -> str:
    if path.startswith("/") and "/." not in path:
        return path
    kept: list[str] = []
    segments = path.split("/")[1:]
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return "/" + "/".join(kept + [""] * (segments[-1:] in (["."], [".."])))


_STEPS: list[Callable[[str], str]] = [
    unquote,
    _without_dot_segments,
    lambda path: re.sub("//+", "/", path),
    lambda path: re.sub(";[^/]*", "", path),
    lambda path: path.replace("\\", "/"),
    lambda path: re.split("[?#]", path)[0],  # For a server that decodes before it splits.
]
