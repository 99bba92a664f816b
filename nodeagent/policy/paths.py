"""This module matches request paths against globs.

Servers differ on escapes, backslashes, `;` parameters, doubled slashes and dot segments. The proxy
cannot know which kind it faces and passes the path on as it came, so it judges every reading.
"""

import fnmatch
import functools
import re
from collections.abc import Callable
from urllib.parse import unquote

MAX_PATH = 8192
_MAX_READINGS = 64
_MAX_READ = 2 * MAX_PATH
_PLAIN = re.compile(r"(?:/[^/%\\;.\x00-\x20][^/%\\;\x00-\x20]*)*/?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_STRUCTURAL_ESCAPE = re.compile(r"(%2[5Ff]|%5[Cc]|%3[Bb])")


def readings(path: str) -> set[str]:
    """Returns every path that some server might take this one for.

    Raises ValueError for a path that is too long, or has too many readings, to judge.
    """
    if len(path) > MAX_PATH:
        raise ValueError(f"its path is longer than {MAX_PATH} bytes")
    if _PLAIN.fullmatch(path):
        return {path}
    found = {_decode_harmless(path)}
    unexplored = list(found)
    while unexplored:
        reading = unexplored.pop()
        if _CONTROL.search(reading):
            raise ValueError("its path holds a control character")
        fresh = {step(reading) for step in _STEPS} - found
        found |= fresh
        unexplored += fresh
        if len(found) > _MAX_READINGS or sum(map(len, found)) > _MAX_READ:
            raise ValueError("its path can be read in too many ways")
    return found


def _decode_harmless(path: str) -> str:
    """Decodes only the escapes on whose meaning all servers agree."""
    pieces = _STRUCTURAL_ESCAPE.split(path)
    return "".join(each.upper() if odd % 2 else unquote(each) for odd, each in enumerate(pieces))


def _without_dot_segments(path: str) -> str:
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


def matches(glob: str, path: str, *, loosely: bool = False) -> bool:
    """Whether the glob matches. `loosely` overlooks case and a final slash, as some servers do."""
    if loosely:
        glob, path = glob.lower().removesuffix("/"), path.lower().removesuffix("/")
    segments = path.split("/")
    # A path with an escaped slash is also read with a plain one.
    return any(_fits(each, segments) for each in {glob, re.sub("%2[Ff]", "/", glob)})


def _fits(glob: str, segments: list[str]) -> bool:
    # How many segments the glob so far can have used up. No backtracking, so no slow case.
    reached = {0}
    for part in _parts(glob):
        if part is None:
            reached = set(range(min(reached), len(segments) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(segments) and part.match(segments[n])}
        if not reached:
            return False
    return len(segments) in reached


@functools.lru_cache(maxsize=4096)
def _parts(glob: str) -> list[re.Pattern[str] | None]:
    def compiled(segment: str) -> re.Pattern[str]:
        literals = (re.sub(r"[\[?*]", r"[\g<0>]", _decode_harmless(t)) for t in segment.split("*"))
        return re.compile(fnmatch.translate("*".join(literals)))

    return [None if segment == "**" else compiled(segment) for segment in glob.split("/")]
