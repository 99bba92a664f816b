"""Tells the supervisor of progress and of the outcome, and asks it for room on the disk."""

import json
import os
import sys
import time

_BLOCK = 4096
_PROGRESS_SECONDS = 0.1


class BadArchiveError(Exception):
    """The archive is damaged, unsafe or not for this machine. The message is shown to the user."""


def report(**line: object) -> None:
    print(json.dumps(line), flush=True)


def on_disk(size: int) -> int:
    """Counts whole blocks, and at least one."""
    return max(size + -size % _BLOCK, _BLOCK)


class Meter:
    """The meter counts what is about to be written, and waits until the supervisor grants it."""

    def __init__(self) -> None:
        self.size = 0
        self._granted = 0
        self._reported_at = 0.0

    def take(self, size: int) -> None:
        """If there is no room, the process is killed."""
        self.size += on_disk(size)
        if self.size > self._granted:
            report(needs=min(self.size, sys.maxsize))
            self._granted = int(os.read(sys.stdout.fileno(), 64))

    def progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            report(progress=[done, total])
