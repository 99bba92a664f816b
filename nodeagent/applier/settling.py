"""Stores each path's base, and drops from the upper layer what is not a change.

What stayed there would hide the host's later edits from the next sandbox.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from nodeagent.applier.comparing import Entry

_BASES, _DROPPED = Path("bases.json"), Path("dropped")


def load_bases(started_ns: int) -> tuple[dict[str, str], bool]:
    """Also says whether they cover the sandbox that started then."""
    try:
        stored = json.loads(_BASES.read_bytes())
    except FileNotFoundError:
        return {}, False
    return stored["bases"], stored["started_ns"] == started_ns


def store_bases(entries: list[Entry], started_ns: int) -> None:
    bases = {each.path: each.base for each in entries}
    with (partial := _BASES.with_suffix(".new")).open("w") as file:
        json.dump({"started_ns": started_ns, "bases": bases}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(_BASES)


def settle(upper: int, entries: list[Entry], started_ns: int) -> None:
    """A tree leaves the upper layer in one step, since a part of it could read as deletions."""
    store_bases(entries, started_ns)
    needed, dropped, hiding = set[Entry](), set[Entry](), set[Entry]()
    for entry in reversed(entries):
        if entry.is_change or entry in needed:
            needed.update(filter(None, [entry, entry.parent]))
    _empty_trash()
    _DROPPED.mkdir()
    for number, entry in enumerate(entries):
        if entry.parent in dropped:
            dropped.add(entry)
        elif entry.parent in hiding or (entry in needed and entry.hides_host):
            hiding.add(entry)
        elif entry not in needed and entry.is_in_upper:
            dropped.add(entry)
            with directory_of(upper, entry.path) as (directory, name):
                os.rename(name, _DROPPED / str(number), src_dir_fd=directory)
    if dropped:
        store_bases([each for each in entries if each not in dropped], started_ns)
    _empty_trash()


def _empty_trash() -> None:
    if _DROPPED.exists():
        subprocess.run(["rm", "-rf", "--one-file-system", _DROPPED], check=True)


@contextlib.contextmanager
def directory_of(top: int, path: str) -> Iterator[tuple[int, str]]:
    """Gives the directory that has the path, reached through no link, and the path's name."""
    *directories, name = path.split("/")
    fd = os.dup(top)
    try:
        for each in directories:
            inner = os.open(each, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY, dir_fd=fd)
            os.close(fd)
            fd = inner
        yield fd, name
    finally:
        os.close(fd)
