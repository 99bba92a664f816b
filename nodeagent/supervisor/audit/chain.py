"""One supervisor's rows on disk, each with the hash of the one before. All of it may block."""

import hashlib
import json
import os
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.model.governance import EVENT_PREFIX
from nodeagent.supervisor.volume import journal, writes

Row = dict[str, Any]

TIME_PREFIX = b'{"time":"'
"""Every row starts with this."""

_TIME = re.compile(re.escape(TIME_PREFIX) + rb'([ !#-~]{1,32})"')
_SEGMENT = re.compile(r"(.+)\.([0-9]{12})\.jsonl")
_SEAL = re.compile(rb'(.*),"hash":"([0-9a-f]{64})"}', re.DOTALL)


class Link(msgspec.Struct, frozen=True):
    """A link names one row of one chain."""

    chain: str
    seq: int
    hash: str
    time: str


class Head(msgspec.Struct, frozen=True):
    """A head names a recent row of a chain, so that the loss of the chain's end shows."""

    last: Link
    presence: str
    """The name of its supervisor's `LivenessLock`."""
    live: dict[str, str]
    """The agent of each sandbox that had a launch and no teardown by then."""
    leaves_marks: bool = False
    """Its supervisor marks the agents that it uses, which one of the first release does not."""


def timestamp(moment: datetime) -> str:
    """Formats a time at a fixed width, so that texts sort as their times do."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def time_of(line: bytes) -> str:
    """Returns a row's time without decoding it, or an empty string if the line has none."""
    found = _TIME.match(line)
    return found[1].decode() if found else ""


def seal(row: Row) -> tuple[bytes, str]:
    """Returns the row's line and its hash. The line is ASCII, so it holds no control code."""
    body = json.dumps(row, separators=(",", ":"))[:-1].encode()
    digest = hashlib.sha256(body).hexdigest()
    return b'%s,"hash":"%s"}\n' % (body, digest.encode()), digest


def is_sealed(line: bytes) -> bool:
    parts = _SEAL.fullmatch(line)
    return bool(parts and hashlib.sha256(parts[1]).hexdigest().encode() == parts[2])


def segments_in(directory: Path) -> dict[str, list[str]]:
    """Returns the names of each chain's files, oldest first."""
    found = defaultdict(list)
    for name in writes.names_in(directory):
        if parts := _SEGMENT.fullmatch(name):
            found[parts[1]].append(name)
    return dict(found)


def chains_with(suffix: str, directory: Path) -> list[str]:
    return [name[: -len(suffix)] for name in writes.names_in(directory) if name.endswith(suffix)]


def head_of(directory: Path, chain: str) -> Head | None:
    try:
        return msgspec.json.decode((directory / f"{chain}.head").read_bytes(), type=Head)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def track(live: dict[str, str], row: Row) -> None:
    """Updates `live`, the agent of each sandbox that has been launched and not torn down."""
    if row.get("event") == f"{EVENT_PREFIX}launch":
        live[row["sandbox"]] = row["agent"]
    elif row.get("event") == f"{EVENT_PREFIX}teardown":
        live.pop(row["sandbox"], None)


class Chain:
    """A chain is the rows that one run of a supervisor writes, each sealed with a hash."""

    def __init__(self, directory: Path, supervisor: str) -> None:
        self.id = f"{datetime.now(UTC):%Y%m%dT%H%M%S%fZ}-{secrets.token_hex(4)}"
        self._directory = directory
        self._supervisor = supervisor
        self._last: Link | None = None
        self._live: dict[str, str] = {}
        self._file: journal.Appender | None = None
        self._is_new_file = False

    def write(self, rows: deque[Row], rotate_at: int) -> Iterator[bytes]:
        """Takes each row off as it is written, and gives its line."""
        is_gone = self._file and not self._file.is_in_place()
        if self._file and (is_gone or self._file.size >= rotate_at):
            if not is_gone:
                self._file.sync()  # Its last rows may have yet to be stored.
            self._file.close()
            self._file = None
        while rows:
            file = self._file or self._next_file()
            row: Row = rows[0] | {
                "chain": self.id,
                "seq": self._next_seq,
                "prev": self._previous_hash,
            }
            if not file.size:
                row["follows"] = msgspec.to_builtins(self._last or self._latest_other())
            if not self._last:  # Until the first head is written, nothing else says this.
                row["presence"] = self._supervisor
            line, digest = seal(row)
            file.write(line)
            self._last = Link(self.id, row["seq"], digest, row["time"])
            track(self._live, rows.popleft())
            yield line

    def sync(self) -> None:
        if self._file:
            self._file.sync()
        if self._is_new_file:
            writes.sync_directory(self._directory)
            self._is_new_file = False

    def head(self) -> bytes:
        """Call it only after a sync, or a power cut could take its row. With no row it is empty."""
        if not self._last:
            return b""
        return msgspec.json.encode(Head(self._last, self._supervisor, self._live, True)) + b"\n"

    def write_head(self, head: bytes) -> None:
        if head:
            writes.replace(self._directory / f"{self.id}.head", head)

    def close(self) -> None:
        self.write_head(self.head())
        if self._file:
            self._file.close()
        if self._last and not self._live:
            (self._directory / f"{self.id}.closed").touch(0o600)

    @property
    def _next_seq(self) -> int:
        return self._last.seq + 1 if self._last else 1

    @property
    def _previous_hash(self) -> str | None:
        return self._last.hash if self._last else None

    def _next_file(self) -> journal.Appender:
        writes.make_directories(self._directory)
        (self._directory / f"{self.id}.head").touch(0o600)  # So that no rows are without one.
        path = self._directory / f"{self.id}.{self._next_seq:012d}.jsonl"
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))
        self._file, self._is_new_file = journal.Appender(path), True
        return self._file

    def _latest_other(self) -> Link | None:
        """Returns the head of the chain before, so that the loss of a whole chain shows."""
        heads = (
            head_of(self._directory, each) for each in chains_with(".head", self._directory)[::-1]
        )
        return next((head.last for head in heads if head), None)
