"""Tells which paths of a tree differ from its base. Times do not count, and are not trusted."""

import contextlib
import os
import stat
from collections.abc import Container, Iterator

from nodeagent.model.archives import KEPT_MODE
from nodeagent.packer.walking import File, Tree, Visit, extents, reading
from nodeagent.unpacker.streams import CHUNK


def differences(tree: Tree, own_directories: Container[str]) -> Iterator[Visit]:
    """`own_directories` are those that the node may have made, which are not the sandbox's."""
    for visit in tree.visits():
        now, before = visit.now, visit.before
        if now and now.kind == stat.S_IFDIR and visit.path in own_directories and not before:
            continue
        is_same = now is before  # Both are None for what a sandbox made and removed again.
        if now and before:
            with reading(visit.path), contextlib.suppress(FileNotFoundError):
                is_same = _are_same(now, before)
        if not is_same:
            yield visit


def _are_same(one: File, other: File) -> bool:
    if one.kind != other.kind or (one.status.st_mode ^ other.status.st_mode) & KEPT_MODE:
        return False
    if one.kind == stat.S_IFLNK:
        return one.target() == other.target()
    return one.kind != stat.S_IFREG or have_same_content(one, other)


def have_same_content(one: File, other: File) -> bool:
    """Reads only where either has data, so that holes cost nothing."""
    if (size := one.status.st_size) != other.status.st_size:
        return False
    with one.opened() as first, other.opened() as second:
        for start, length in {*extents(first, size), *extents(second, size)}:
            for offset in range(start, start + length, CHUNK):
                wanted = min(CHUNK, start + length - offset)
                if os.pread(first, wanted, offset) != os.pread(second, wanted, offset):
                    return False
    return True
