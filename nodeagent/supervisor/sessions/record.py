"""A session's turns on the volume. docs/record.md has the format. Every method may block.

A turn is one file of rows, which only its own supervisor ever appends to. So a crash needs no
repair: a turn with no last row, whose lease is gone, reads as incomplete.
"""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodeagent.model.errors import NotFoundError, VolumeError, quoted
from nodeagent.model.sessions import Json, SessionInfo, TurnInfo, TurnRecord
from nodeagent.model.status import Stream
from nodeagent.supervisor.sessions import items, responses
from nodeagent.supervisor.volume import journal, lookups, writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.leases import Leases

_log = logging.getLogger(__name__)

CUT_OFF = responses.incomplete("node_lost")
CUT_SUFFIX = "_cut"
_SHORT_ROW = 256 * 1024
_NO_OUTPUT = "The turn ended before this call returned."


class HarnessState(msgspec.Struct, frozen=True):
    """This is what a session remembers about one harness from turn to turn."""

    kind: str
    seen: int = 0
    """The number of the last turn that it knows of."""
    resume_id: str = ""
    instructions: str = ""
    """A digest of the instructions in its saved conversation, if it keeps them there."""


class TurnHeader(msgspec.Struct, frozen=True):
    """The header is the first row of a turn's file."""

    input: list[Json]
    response: Json
    harnesses: dict[str, HarnessState]
    """Carried from turn to turn, so that the latest is all that the next one has to read."""
    lease: str
    request_id: str = ""
    node: str = ""
    """The name of the node that runs the turn. The first release does not write it."""
    indexed: bool = False
    """The request ids of this turn and of those before it are in the session's index."""


class _FirstRow(msgspec.Struct):
    """This is the row that holds a turn's header."""

    begin: TurnHeader


class SessionRecord:
    """A session's record is the files of all its turns."""

    def __init__(self, layout: Layout, leases: Leases, agent: str, session: str) -> None:
        self.agent = agent
        self.session = session
        self.directory = layout.session(agent, session)
        self.home = layout.home(agent, session)
        self._volume = layout.root
        self._turns = layout.turns(agent, session)
        self._lease = layout.lease(agent, session)
        self._leases = leases

    def __str__(self) -> str:
        return f"session {self.session} of {self.agent}"

    def refresh(self) -> None:
        """Comes before a read that must see all that other nodes have done to the session."""
        lookups.refresh(self._volume, self._turns)

    def require_existence(self) -> None:
        self.refresh()
        if not self.directory.is_dir():
            raise NotFoundError(f"the volume has no {self}")

    def live_lease(self) -> str | None:
        claim = self._leases.latest(self._lease)
        return claim.name if claim.is_live else None

    def rows_of(self, number: int) -> Path:
        return self._turns / f"{number:08d}.jsonl"

    def raw_of(self, number: int, stream: Stream) -> Path:
        return self._turns / f"{number:08d}.{stream}"

    def count(self) -> int:
        """Counts the turns by bisection, since listing the directory would cost more with each."""
        lookups.refresh(self.directory, self._turns)
        there, absent = 0, 1
        while self._has_from(absent):
            there, absent = absent, absent * 2
        while absent - there > 1:
            middle = (there + absent) // 2
            there, absent = (middle, absent) if self._has_from(middle) else (there, middle)
        return there

    def _has_from(self, number: int) -> bool:
        """Looks for two turns, so that one lost file does not hide the turns after it."""
        return any(os.access(f"{self._turns}/{n:08d}.jsonl", os.F_OK) for n in (number, number + 1))

    def begin(self, number: int, header: TurnHeader) -> journal.Appender:
        writes.make_directories(self._turns)
        writes.create(self.rows_of(number), journal.encode([{"begin": header}]))
        return journal.Appender(self.rows_of(number))

    def find(self, response_id: str, *, keeps_items: bool = True) -> "TurnReader":
        """Returns a reader of that turn, or of the latest if the id is empty."""
        self.require_existence()
        named = re.fullmatch(r"resp_([0-9]{1,9})_\w+", response_id)
        number = int(named[1]) if named else 0 if response_id else self.count()
        if self.rows_of(number).exists():
            reader = TurnReader(self, number, keeps_items=keeps_items)
            if response_id in ("", reader.info.id):
                return reader
        raise NotFoundError(
            f"the {self} has no turn {quoted(response_id) if response_id else 'yet'}"
        )

    def header_of(self, number: int) -> TurnHeader | None:
        """Returns None if the turn's file or header is lost."""
        try:
            return TurnReader(self, number).header
        except (FileNotFoundError, VolumeError):
            return None

    def size_of(self, number: int) -> int:
        try:
            return self.rows_of(number).stat().st_size
        except FileNotFoundError:
            return 0

    def busy_node(self) -> str:
        """Returns the name of the node whose turn holds the session, if that is known."""
        header = self.header_of(self.count())
        return header.node if header and header.lease == self.live_lease() else ""

    def info_of(self, number: int, header: TurnHeader) -> TurnInfo:
        response = header.response
        sandbox = response["metadata"]["sandbox"]
        return TurnInfo(response["id"], self.agent, self.session, number, sandbox)

    def describe(self) -> SessionInfo:
        turns = self.count()
        stamp = (self.rows_of(turns) if turns else self.directory).stat().st_mtime
        updated = datetime.fromtimestamp(stamp, UTC)
        return SessionInfo(self.agent, self.session, turns, bool(self.live_lease()), updated)

    def read_whole(self, number: int, *, keeps_items: bool = True) -> "TurnReader | None":
        """Returns None if the turn's file or header is lost, which must not cost the others."""
        try:
            return TurnReader(self, number, keeps_items=keeps_items).to_the_end()
        except (FileNotFoundError, VolumeError) as error:
            _log.warning("turn %d of the %s is lost: %s", number, self, error)
            return None

    def turn(self, number: int) -> TurnRecord | None:
        return reader.turn if (reader := self.read_whole(number)) else None

    def latest(self) -> "tuple[int, TurnReader | None]":
        """Returns how many turns there are, and the last that can be read, without its items."""
        count = self.count()
        readers = (self.read_whole(each, keeps_items=False) for each in range(count, 0, -1))
        return count, next(filter(None, readers), None)


def new_response_id(number: int) -> str:
    return f"resp_{number}_{secrets.token_hex(12)}"


class TurnReader:
    """A reader builds one turn's Response from its rows, as far as they have been written."""

    def __init__(self, record: SessionRecord, number: int, *, keeps_items: bool = True) -> None:
        """Without `keeps_items` it holds no prompt, and no row once `take_rows` has given it."""
        self._record = record
        self._keeps_items = keeps_items
        self._rows: list[Json] = []
        self._untaken: list[Json] = []
        self._open: Json | None = None
        """The `open` row of the item whose text is being streamed."""
        self._deltas: list[str] = []
        self._cursor = journal.Cursor(record.rows_of(number))
        first = next(iter(self._cursor.read_lines(synced=True)), b"")
        self._cursor.offset = len(first) + 1
        try:
            self.header = msgspec.json.decode(first, type=_FirstRow).begin
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise VolumeError(f"the first line of {self._cursor.path} is damaged") from None
        if not keeps_items:
            self.header = replace(self.header, input=[])
        self.harnesses = dict(self.header.harnesses)
        self.response: Json = self.header.response | {"output": []}
        self.info = record.info_of(number, self.header)

    @property
    def has_ended(self) -> bool:
        return bool(self.response["status"] != "in_progress")

    @property
    def size(self) -> int:
        return self._cursor.offset

    @property
    def turn(self) -> TurnRecord:
        return TurnRecord(self.header.input, self.response)

    def to_the_end(self) -> "TurnReader":
        """Reads to the end of the turn or, if it still runs, as far as it has come."""
        while self.advance():
            self.take_rows()
        return self

    def take_rows(self) -> list[Json]:
        """Without `keeps_items`, this returns the rows about items since the last call."""
        taken, self._untaken = self._untaken, []
        return taken

    def next_read_size(self) -> int:
        """Returns a bound on the bytes that `advance` would now read."""
        with writes.opened(self._cursor.path, os.O_RDONLY) as fd:
            unread = os.fstat(fd).st_size - self._cursor.offset
            if unread > _SHORT_ROW and b"\n" in os.pread(fd, _SHORT_ROW, self._cursor.offset):
                return _SHORT_ROW
        return unread

    def end_as(self, other: "TurnReader") -> None:
        """Ends the turn as another reader saw it end, if a lapsed lease was renewed meanwhile."""
        if not self.has_ended:
            self._apply({"end": {k: v for k, v in other.response.items() if k != "output"}})

    def advance(self, if_cut_off: Json = CUT_OFF) -> bool:
        """Reads some more rows, and returns False if there were none."""
        if self.has_ended:
            return False
        rows, self._rows = self._rows or self._cursor.read(synced=True), []
        if rows and "end" in rows[-1] and self.holds_session():
            # Whoever learns that a turn has ended must find its session free.
            self._rows = [rows.pop()]
        elif not rows and not self.holds_session():
            # Its last rows may have been written just before the lease was released.
            rows = self._cursor.read(synced=True) or [{"end": if_cut_off}]
        for row in rows:
            if not self.has_ended:
                self._apply(row)
        return bool(rows)

    def holds_session(self) -> bool:
        return self._record.live_lease() == self.header.lease

    def _apply(self, row: Json) -> None:
        metadata = self.response["metadata"]
        match row:
            case {"item": _} | {"open": _} | {"delta": _} if not self._keeps_items:
                self._untaken.append(row)
            case {"item": dict(item)}:
                self.response["output"].append(item)
                self._open = None
            case {"open": {"type": "message" | "reasoning", "id": str()}}:
                self._open, self._deltas = row["open"], []
            case {"delta": str(text)} if self._open:
                self._deltas.append(text)
            case {"usage": dict(usage)}:
                self.response["usage"] = usage
            case {"harness": dict(state)}:
                self.harnesses[metadata["harness"]] = msgspec.convert(state, HarnessState)
            case {"end": dict(end)}:
                self.response |= end | {"metadata": metadata | end.get("metadata", {})}
                if self._open:  # The node was lost, or could write no more.
                    item = items.with_text(
                        self._open["type"], "".join(self._deltas), is_whole=False
                    )
                    self.response["output"].append(item | {"id": self._open["id"]})
                if end["status"] != "completed" and self._keeps_items:
                    self.response["output"] += [*self._outputs_of_open_calls()]

    def _outputs_of_open_calls(self) -> Iterator[Json]:
        open_calls = {}
        for item in self.response["output"]:
            if item["type"] == "function_call":
                open_calls[item["call_id"]] = item["id"]
            elif item["type"] == "function_call_output":
                open_calls.pop(item["call_id"], None)
        for call_id, item_id in open_calls.items():
            yield items.call_output(call_id, _NO_OUTPUT, "incomplete") | {
                "id": item_id + CUT_SUFFIX
            }
