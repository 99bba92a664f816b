"""Retention, and the chains that dead supervisors have left open. All of it may block.

Each generator yields None wherever it may be interrupted.
"""

import contextlib
import os
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from nodeagent.supervisor.audit.chain import (
    Head,
    Link,
    chains_with,
    head_of,
    segments_in,
    time_of,
    timestamp,
    track,
)
from nodeagent.supervisor.volume import journal, writes
from nodeagent.supervisor.volume.journal import Cursor
from nodeagent.supervisor.volume.liveness import LivenessLock

_ROW_START = 64


class Orphans(NamedTuple):
    """Orphans are the sandboxes that died with their supervisor, and so have no teardown row."""

    closed: Path
    """The file to create, which closes their chain."""
    agents: dict[str, str]


def horizon_of(directory: Path) -> str:
    """Returns the time up to which rows may have been removed for their age."""
    try:
        return (directory / "horizon").read_text().strip()
    except FileNotFoundError:
        return ""


def prune(directory: Path, keep: float) -> Iterator[None]:
    """Removes each file whose last row is old enough. An open chain keeps its last file."""
    limit = timestamp(datetime.fromtimestamp(max(datetime.now(UTC).timestamp() - keep, 0), UTC))
    closed = set(chains_with(".closed", directory))
    for chain, segments in segments_in(directory).items():
        for name in segments if chain in closed else segments[:-1]:
            yield
            if (newest := _last_time(directory / name)) >= limit:
                break
            writes.replace(
                directory / "horizon", f"{max(newest, horizon_of(directory))}\n".encode()
            )
            (directory / name).unlink(missing_ok=True)
        else:
            for suffix in (".head", ".closed") if chain in closed else ():
                (directory / f"{chain}{suffix}").unlink(missing_ok=True)


def _last_time(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), writes.opened(path, os.O_RDONLY) as fd:
        start = journal.start_of_last_line(fd)
        if start is not None and (time := time_of(os.pread(fd, _ROW_START, start))):
            return time
    return "~"  # Later than any: what cannot be read is kept.


def open_chains(directory: Path) -> list[str]:
    return sorted({*chains_with(".head", directory)} - {*chains_with(".closed", directory)})


def orphans(directory: Path, liveness: LivenessLock) -> Iterator[Orphans | None]:
    """Yields those of each open chain whose supervisor has died, even if it has none."""
    for chain in open_chains(directory):
        yield None
        with contextlib.suppress(FileNotFoundError):  # Another node has closed and removed it.
            path = directory / f"{chain}.head"
            head = head_of(directory, chain) or _first_head(directory, chain)
            if head and liveness.is_gone(head.presence, path):
                live = yield from _live_at_the_end(directory, chain, head)
                if not path.stat().st_size:  # A closed chain must have a head.
                    writes.replace(path, msgspec.json.encode(head) + b"\n")
                yield Orphans(directory / f"{chain}.closed", live)


def unmarked_sandboxes(directory: Path, liveness: LivenessLock, agent: str) -> Iterator[str | None]:
    """Yields the agent's sandboxes on nodes of the first release, which only their rows show."""
    for chain in open_chains(directory):
        yield None
        with contextlib.suppress(FileNotFoundError):
            path = directory / f"{chain}.head"
            head = head_of(directory, chain) or _first_head(directory, chain)
            if head and not head.leaves_marks and not liveness.is_gone(head.presence, path):
                live = yield from _live_at_the_end(directory, chain, head)
                yield from (sandbox for sandbox in live if live[sandbox] == agent)


def _first_head(directory: Path, chain: str) -> Head | None:
    """Returns the head that names a chain's first row, for one that has yet to write any head."""
    if (directory / f"{chain}.head").stat().st_size:
        return None  # It is damaged, which is for `audit verify` to report.
    for row in Cursor(directory / f"{chain}.{1:012d}.jsonl").read()[:1]:
        with contextlib.suppress(msgspec.ValidationError):
            live: dict[str, str] = {}
            track(live, row)
            presence = str(row.get("presence", ""))  # The first release leaves it out.
            return Head(msgspec.convert(row, Link), presence, live, leaves_marks=bool(presence))
    return None


def _live_at_the_end(
    directory: Path, chain: str, head: Head
) -> Generator[None, None, dict[str, str]]:
    live, segments = dict(head.live), segments_in(directory).get(chain, [])
    earlier = [name for name in segments if int(name.split(".")[-2]) <= head.last.seq]
    for name in segments[max(len(earlier) - 1, 0) :]:
        cursor = Cursor(directory / name)
        while lines := cursor.read_lines():
            yield
            # The head is from the chain's last second, so nearly all of the file lies before it.
            if _seq_of(lines[-1], head.last.seq + 1) > head.last.seq:
                for row in filter(None, map(journal.decode, lines)):
                    if row.get("seq", 0) > head.last.seq:
                        track(live, row)
    return live


def _seq_of(line: bytes, otherwise: int) -> int:
    return int((journal.decode(line) or {}).get("seq", otherwise))
