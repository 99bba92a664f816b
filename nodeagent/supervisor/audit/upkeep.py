"""Retention, and the teardowns that a dead supervisor never wrote. All of it may block."""

import contextlib
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from nodeagent.supervisor.audit.chain import chains_with, head_of, segments_in, timestamp, track
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.journal import Cursor
from nodeagent.supervisor.volume.liveness import LivenessLock

_TAIL = 4 * 1024 * 1024


def horizon_of(directory: Path) -> str:
    """Returns the time up to which rows may have been removed for their age."""
    try:
        return (directory / "horizon").read_text().strip()
    except FileNotFoundError:
        return ""


def prune(directory: Path, keep: float) -> None:
    """Removes each file whose last row is old enough. An open chain keeps its last file."""
    limit = timestamp(datetime.fromtimestamp(datetime.now(UTC).timestamp() - keep, UTC))
    closed = set(chains_with(".closed", directory))
    for chain, segments in segments_in(directory).items():
        for path in segments if chain in closed else segments[:-1]:
            if (newest := _last_time(path)) >= limit:
                break
            writes.replace(
                directory / "horizon", f"{max(newest, horizon_of(directory))}\n".encode()
            )
            path.unlink(missing_ok=True)
        else:
            for suffix in (".closed", ".head") if chain in closed else ():
                (directory / f"{chain}{suffix}").unlink(missing_ok=True)


def _last_time(path: Path) -> str:
    unreadable = contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError)
    with unreadable, path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL, 0))
        return str(json.loads(file.read().split(b"\n")[-2])["time"])
    return "~"  # Later than any: what cannot be read is kept.


def orphans(directory: Path, liveness: LivenessLock) -> Iterator[tuple[str, str]]:
    """Gives the id and agent of each sandbox that died with its supervisor, once in all."""
    open_chains = {*chains_with(".head", directory)} - {*chains_with(".closed", directory)}
    for chain in sorted(open_chains):
        head = head_of(directory, chain)
        if not (head and liveness.is_gone(head.presence, directory / f"{chain}.head")):
            continue
        live, segments = dict(head.live), segments_in(directory).get(chain, [])
        earlier = [path for path in segments if int(path.suffixes[0][1:]) <= head.last.seq]
        for cursor in map(Cursor, segments[max(len(earlier) - 1, 0) :]):
            while rows := cursor.read():
                for row in rows:
                    if row.get("seq", 0) > head.last.seq:
                        track(live, row)
        with contextlib.suppress(FileExistsError):  # Another node was first.
            writes.create(directory / f"{chain}.closed", b"")
            yield from live.items()
