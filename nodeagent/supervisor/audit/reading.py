"""Every supervisor's rows, filtered and merged by time. All of it may block."""

import contextlib
import heapq
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from nodeagent.model.governance import EVENT_PREFIX, AuditFilter
from nodeagent.supervisor.audit.chain import chains_with, segments_in, timestamp
from nodeagent.supervisor.volume.journal import Cursor

_CLOCK_SKEW = 3600


class _Keys(msgspec.Struct):
    """These are the fields of a row by which it is filtered."""

    time: str
    event: str
    sandbox: str
    agent: str


class Reader:
    """A reader gives the rows that match a filter, and can be asked again for newer ones."""

    def __init__(
        self, directory: Path, wanted: AuditFilter, may_see: Callable[[str], bool]
    ) -> None:
        """`may_see` is given a row's agent."""
        self._directory = directory
        self._wanted = wanted
        self._may_see = may_see
        self._since = timestamp(wanted.since) if wanted.since else ""
        self._until = timestamp(wanted.until) if wanted.until else "~"
        self._events = [f"{EVENT_PREFIX}{event}." for event in wanted.events]
        self._cursors: dict[Path, Cursor] = {}
        self._finished: set[str] = set()

    def new_lines(self) -> Iterator[bytes]:
        """Gives the lines that it has not given before."""
        closed = chains_with(".closed", self._directory)
        chains = segments_in(self._directory)
        unread = (
            self._lines(paths) for chain, paths in chains.items() if chain not in self._finished
        )
        yield from (line for _, line in heapq.merge(*unread, key=lambda each: each[0]))
        self._finished.update(closed)

    def _lines(self, segments: list[Path]) -> Iterator[tuple[str, bytes]]:
        since = self._wanted.since
        for path in segments:
            cursor = self._cursors.setdefault(path, Cursor(path))
            with contextlib.suppress(FileNotFoundError):  # It has just passed its retention.
                if since and path.stat().st_mtime + _CLOCK_SKEW < since.timestamp():
                    continue
                while lines := cursor.read_lines():
                    yield from filter(None, map(self._if_wanted, lines))

    def _if_wanted(self, line: bytes) -> tuple[str, bytes] | None:
        """Skips a line that is no row, which is for `audit verify` to report."""
        try:
            row = msgspec.json.decode(line.decode("ascii"), type=_Keys)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        is_wanted = (
            self._since <= row.time < self._until
            and self._wanted.sandbox in ("", row.sandbox)
            and self._wanted.agent in ("", row.agent)
            and (not self._events or f"{row.event}.".startswith((*self._events,)))
            and self._may_see(row.agent)
        )
        return (row.time, line) if is_wanted else None
