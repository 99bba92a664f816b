"""Notes of changes that are under way, by which another supervisor can finish their audit.

A change and its row are two writes, and a supervisor may die between them. So it first stores an
intent, which has the row and says how to tell whether the change was made. All of it may block.
"""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock

_MARK_WITHIN = 4096


class Intent(msgspec.Struct, frozen=True):
    """An intent is one change to one file or directory of the volume, and the rows about it."""

    event: str
    rows: list[Row]
    """The fields of each row. No two are about the same sandbox."""
    target: str
    """The path, within the volume, that the change creates, replaces or removes."""
    was: list[int]
    """What told the target from any other before the change. It is empty if there was none."""
    mark: str
    """Text near the start of the new file that tells it from what a rival may have put there."""
    id: str
    """Each of its rows has this as `change`."""
    time: datetime

    def was_carried_out(self, layout: Layout) -> bool:
        path = layout.root / self.target
        if _identity_of(path) == self.was:
            return False
        with contextlib.suppress(FileNotFoundError), writes.opened(path, os.O_RDONLY) as fd:
            return not self.mark or self.mark.encode() in os.read(fd, _MARK_WITHIN)
        return not self.mark


def new_id() -> str:
    return secrets.token_hex(8)


def _identity_of(path: Path) -> list[int]:
    try:
        with writes.opened(path.parent, os.O_RDONLY):  # NFS then forgets what it knew of it.
            found = path.lstat()
    except FileNotFoundError:
        return []
    return [found.st_ino] if stat.S_ISDIR(found.st_mode) else [found.st_ino, found.st_mtime_ns]


class Intents:
    """This stores one supervisor's intents, and takes over those of supervisors that have died."""

    def __init__(self, layout: Layout, liveness: LivenessLock) -> None:
        self._layout = layout
        self._liveness = liveness
        self._directory = layout.root / "intents"

    def store(
        self, id_: str, event: str, rows: list[Row], target: Path, mark: str, *, durable: bool
    ) -> Intent:
        """Call it before the target is changed."""
        place, was = str(target.relative_to(self._layout.root)), _identity_of(target)
        intent = Intent(event, rows, place, was, mark, id_, datetime.now(UTC))
        writes.make_directories(self._directory)
        writes.replace(self._path(id_), msgspec.json.encode(intent) + b"\n", durable=durable)
        return intent

    def remove(self, id_: str) -> None:
        """Call it once the trail on disk tells the truth about the change."""
        self._path(id_).unlink(missing_ok=True)

    def take_over(self) -> Iterator[Intent | None]:
        """Yields each intent of a dead supervisor, as now our own, and shows that ours are live."""
        for name in writes.names_in(self._directory):
            id_, _, owner = name.partition(".")
            path, intent = self._directory / name, None
            with contextlib.suppress(FileNotFoundError):  # Another node was first.
                if owner == self._liveness.name:
                    os.utime(path)
                elif self._liveness.is_gone(owner, path):
                    os.utime(ours := path.rename(self._path(id_)))
                    intent = _read(ours)
            yield intent

    def _path(self, id_: str) -> Path:
        return self._directory / f"{id_}.{self._liveness.name}"


def _read(path: Path) -> Intent | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Intent)
    except (msgspec.DecodeError, UnicodeDecodeError):  # A power cut took it before it was on disk.
        path.unlink()
        return None
