"""Every supervisor's rows, filtered and merged by time. All of it may block.

Between two reads a reader holds no rows, only a place in each chain.
"""

import bisect
import contextlib
import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nodeagent.supervisor.audit.chain import chains_with, segments_in, time_of
from nodeagent.supervisor.audit.matching import Matcher
from nodeagent.supervisor.volume import journal, writes

_CLOCK_SKEW = 3600
_CHUNK_BYTES = 64 * 1024
_SCAN_BYTES = 1024 * 1024
"""One read goes through about this much of the files."""
_BYTES_FOR_A_FILE = 16 * 1024
"""Opening a file takes about as long as searching this much."""


class Extent(NamedTuple):
    """An extent is how far one chain had been written at some moment."""

    segments: list[str]
    last_size: int | None
    """The size of the last segment, or None if the chain is closed and will never grow."""


Listing = dict[str, Extent]


def list_chains(directory: Path, before: Listing | None = None) -> Listing:
    """Returns each chain's extent. One that is as it was `before` is shared, to save memory."""
    closed, known, listing = {*chains_with(".closed", directory)}, before or {}, {}
    for chain, segments in segments_in(directory).items():
        extent = Extent(segments, None if chain in closed else _size_of(directory / segments[-1]))
        listing[chain] = known[chain] if known.get(chain) == extent else extent
    return listing


def _size_of(path: Path) -> int:
    # Opened, since only that makes NFS look for what another node has added.
    with contextlib.suppress(FileNotFoundError), writes.opened(path, os.O_RDONLY) as fd:
        return os.fstat(fd).st_size
    return 0


@dataclass(slots=True)
class _Place:
    """A place is where in a chain a reader goes on."""

    segment: str
    offset: int = 0


class _Chunk(NamedTuple):
    """A chunk is some lines of one segment, and those of them that are still to be given."""

    start: int
    end: int
    last_time: str
    matches: Iterator[tuple[str, int, bytes]]


class Reader:
    """A reader gives the rows that match, and can be given a newer listing for newer ones."""

    def __init__(self, directory: Path, matcher: Matcher) -> None:
        self._directory = directory
        self._matcher = matcher
        self._listing: Listing = {}
        self._places: dict[str, _Place] = {}
        self._unread: list[tuple[str, str]] = []
        """A heap of the chains that have more, each under the earliest time of its next row."""
        self._scanned = 0

    @property
    def has_more(self) -> bool:
        return bool(self._unread)

    def extend_to(self, listing: Listing) -> None:
        """Call it when the reader has no more."""
        self._unread = sorted(
            ("", chain)
            for chain, extent in listing.items()
            if not (seen := self._listing.get(chain))
            or (seen.last_size is not None and seen != extent)
        )
        self._places = {chain: each for chain, each in self._places.items() if chain in listing}
        self._listing = listing

    def read(self, most: int) -> list[bytes]:
        """Returns the next lines, up to the one that passes `most` bytes. There may be none yet."""
        self._matcher.forget_permissions()
        self._scanned = 0
        lines: list[bytes] = []
        chunks: dict[str, _Chunk] = {}
        ahead: dict[str, bytes] = {}  # The line at the place of each chain that is in `chunks`.
        while self._unread and most > 0:
            _, chain = self._unread[0]
            if chain in ahead:
                lines.append(ahead.pop(chain))
                most -= len(lines[-1])
            elif self._scanned >= _SCAN_BYTES:
                break
            elif chunk := self._next_chunk(chain):
                chunks[chain] = chunk
            else:
                heapq.heappop(self._unread)
                continue
            chunk, place = chunks[chain], self._places[chain]
            if match := next(chunk.matches, None):
                time, offset, ahead[chain] = match
                place.offset = chunk.start + offset
            else:
                time, place.offset = chunk.last_time, chunk.end
                del chunks[chain]
            heapq.heapreplace(self._unread, (time, chain))
        return lines

    def _next_chunk(self, chain: str) -> _Chunk | None:
        """Reads from the chain's place, or from a later segment if there is nothing more there."""
        segments, last_size = self._listing[chain]
        place = self._places.setdefault(chain, _Place(segments[0]))
        for name in segments[bisect.bisect_left(segments, place.segment) :]:
            if name != place.segment:
                place.segment, place.offset = name, 0
            self._scanned += _BYTES_FOR_A_FILE
            if name == segments[-1] and last_size is not None and place.offset >= last_size:
                break
            if lines := self._lines_at(place):
                self._scanned += len(lines)
                last_time = time_of(lines[lines.rfind(b"\n", 0, -1) + 1 :])
                end = place.offset + len(lines)
                return _Chunk(place.offset, end, last_time, self._matcher.matches(lines))
        if last_size is None:
            del self._places[chain]
        return None

    def _lines_at(self, place: _Place) -> bytes:
        since = self._matcher.since
        with (
            contextlib.suppress(FileNotFoundError),  # It has just passed its retention.
            writes.opened(self._directory / place.segment, os.O_RDONLY) as fd,
        ):
            if not since or os.fstat(fd).st_mtime + _CLOCK_SKEW >= since.timestamp():
                return journal.whole_lines(fd, place.offset, _CHUNK_BYTES)
        return b""
