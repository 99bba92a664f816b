"""Notices when the host moves a path that is hidden under review.

A cover on an overlay does not move with its file, and the overlay tells of no move. So the node's
own side of the path is watched, with its parents.
"""

import asyncio
import contextlib
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from nodeagent.ipc.guards import HIDE, Cover, View
from nodeagent.linux import aio, syscalls

_EVENT = struct.Struct("iI4xI")
"""This is an inotify event's watch, its mask, and the length of the name that follows."""


class MoveWatch:
    """This reads the stage's inotify descriptor, and adds watches of its own to that."""

    def __init__(self, views: Sequence[View], inotify: int) -> None:
        self._views = views
        self._inotify = inotify
        self._paths: dict[int, str] = {}

    async def renew(self, covers: Iterable[Cover]) -> None:
        """Watches whatever now has each path."""
        if hidden := [e for e in covers if e.kind == HIDE and self._views[e.view].is_held]:
            await aio.seen_through(asyncio.to_thread(self._add, hidden))

    def moved(self) -> str | None:
        """Takes all events, and returns a hidden path or a parent that has moved, if any has."""
        with contextlib.suppress(BlockingIOError):
            while events := os.read(self._inotify, 1 << 16):
                offset = 0
                while offset < len(events):
                    watch, mask, length = _EVENT.unpack_from(events, offset)
                    if mask & syscalls.IN_MOVE_SELF and watch in self._paths:
                        return self._paths[watch]
                    offset += _EVENT.size + length
        return None

    def _add(self, hidden: list[Cover]) -> None:
        top = self._views[hidden[0].view].host
        masks: dict[PurePath, int] = {}
        for cover in hidden:
            path = PurePath(os.fsdecode(cover.path))
            masks |= dict.fromkeys(path.parents[:-1], 0)
            # A file that is replaced loses a link, which is the cue to watch its successor.
            masks[path] = syscalls.IN_ATTRIB if cover.is_file else 0
        for path, mask in masks.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                events = mask | syscalls.IN_MOVE_SELF | syscalls.IN_DONT_FOLLOW
                watch = syscalls.inotify_add_watch(self._inotify, f"{top}/{path}", events)
                self._paths[watch] = str(path)
