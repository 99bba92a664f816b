"""Writes the files of a running turn, within its bounds. Every method may block."""

import contextlib
import os
from typing import NamedTuple, Self

from nodeagent.model.errors import VolumeError, VolumeFullError
from nodeagent.model.sessions import Json
from nodeagent.model.status import Output, Stream
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sessions.bounds import MAX_ITEMS, MAX_RAW, MAX_ROWS, TooLargeError
from nodeagent.supervisor.sessions.record import SessionRecord, TurnHeader
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.volume import journal, writes


class Lines(NamedTuple):
    """These are rows in the form in which they are stored."""

    data: bytes = b""
    items: int = 0
    delta_bytes: int = 0
    """Deltas repeat the text of items, and have bounds of their own."""

    @classmethod
    def of(cls, rows: list[Json]) -> Self:
        deltas = journal.encode([row for row in rows if "delta" in row])
        return cls(journal.encode(rows), sum("item" in row for row in rows), len(deltas))


class TurnFiles:
    """These are a turn's rows and its raw output. Only one thread at a time may use them."""

    def __init__(
        self, record: SessionRecord, number: int, lease_keeper: LeaseKeeper, space: SpaceWatch
    ) -> None:
        self._record = record
        self._number = number
        self._lease_keeper = lease_keeper
        self._space = space
        self._rows: journal.Appender | None = None
        self._raw: dict[Stream, int] = {}
        self._items = self._delta_bytes = self._bytes_under_floor = 0

    @property
    def exist(self) -> bool:
        return self._rows is not None

    def begin(self, header: TurnHeader) -> None:
        self._rows = self._record.begin(self._number, header)

    def remove(self) -> None:
        self.close()
        self._record.rows_of(self._number).unlink()

    def store(self, lines: Lines, output: Output | None = None) -> None:
        """Stores the rows, after the output from which they were made."""
        assert self._rows
        if output:
            self._store_raw(output)
        if lines.data:
            self._delta_bytes += lines.delta_bytes
            if self._rows.size + len(lines.data) - self._delta_bytes > MAX_ROWS:
                raise TooLargeError(f"its items are over the limit of {MAX_ROWS}")
            self._items += lines.items
            if self._items > MAX_ITEMS:
                raise TooLargeError(f"it has over the limit of {MAX_ITEMS:,} items")
            self._require_lease()
            self._rows.append(lines.data)

    def end(self, rows: list[Json]) -> None:
        assert self._rows
        self._require_lease()
        with contextlib.suppress(OSError):
            for raw in self._raw.values():
                os.fdatasync(raw)
        self._rows.append(journal.encode(rows))

    def close(self) -> None:
        for raw in self._raw.values():
            with contextlib.suppress(OSError):
                os.close(raw)
        if self._rows:
            self._rows.close()

    def _store_raw(self, output: Output) -> None:
        self._require_lease()
        if output.stream not in self._raw:
            path = self._record.raw_of(self._number, output.stream)
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            self._raw[output.stream] = os.open(path, flags, 0o600)
        if os.lseek(raw := self._raw[output.stream], 0, os.SEEK_CUR) > MAX_RAW:
            raise TooLargeError(f"its {output.stream} is over the limit of {MAX_RAW}")
        if (space := self._space.latest).margin < 1:
            self._bytes_under_floor += 2 * len(output.data)  # Once raw, and once as items.
            if self._bytes_under_floor > space.leeway:
                raise VolumeFullError("the volume is under its floor of free space")
        writes.write_all(raw, output.data)

    def _require_lease(self) -> None:
        if not self._lease_keeper.is_held:
            raise VolumeError(outcomes.LEASE_LOST.message)
