"""A turn that runs on this node, from its first row to the release of its session."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable
from typing import NamedTuple

from nodeagent.model.errors import NodeagentError, VolumeError, VolumeFullError
from nodeagent.model.sessions import Json
from nodeagent.model.status import Output, Stream
from nodeagent.model.units import MI, Size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.event_queue import EventQueue
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.sandbox.watchdog import GRACE_SECONDS
from nodeagent.supervisor.sessions import responses
from nodeagent.supervisor.sessions.record import SessionRecord, TurnHeader
from nodeagent.supervisor.sessions.transcript import Transcript
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import journal, writes

_log = logging.getLogger(__name__)

MAX_ROWS = Size(32 * MI)
MAX_ITEMS = 20_000
MAX_RAW = Size(256 * MI)
"""Of each stream."""


class TooLargeError(NodeagentError):
    """A turn has produced more than its record may hold."""

    reason = "RECORD_FULL"


class _Lines(NamedTuple):
    """These are rows in the form in which they are stored, and how many of them are items."""

    data: bytes = b""
    items: int = 0

    @classmethod
    def of(cls, rows: list[Json]) -> "_Lines":
        return cls(journal.encode(rows), sum("item" in row for row in rows))


class Turn:
    """A turn writes the output of a running harness to the session's record."""

    def __init__(
        self,
        storage: Storage,
        space: SpaceWatch,
        record: SessionRecord,
        number: int,
        lease_keeper: LeaseKeeper,
        transcript: Transcript,
    ) -> None:
        self.number = number
        self.events = EventQueue()
        self.imposed: Json | None = None
        """Why nodeagent stopped it. Followers are told even if that cannot be stored."""
        self.changed = asyncio.Event()
        """Set and replaced whenever there is more to read."""
        self.ended = asyncio.Event()
        self._sandbox: Sandbox | None = None
        self._storage = storage
        self._space = space
        self._record = record
        self._lease_keeper = lease_keeper
        self._transcript = transcript
        self._rows: journal.Appender | None = None
        self._raw: dict[Stream, int] = {}
        self._can_write = True
        self._items = self._bytes_under_floor = 0

    async def begin(self, header: TurnHeader) -> None:
        self._rows = await self._storage.run(self._record.begin, self.number, header)
        self.info = self._record.info_of(self.number, header)

    def attach(self, sandbox: Sandbox) -> None:
        """Notes the sandbox in which its harness has been launched."""
        self._sandbox = sandbox

    async def abandon(self) -> None:
        """Removes the files of a turn whose harness never started."""
        if self._rows:
            await self._storage.run(self._close_files)
            await self._storage.run(self._record.rows_of(self.number).unlink)

    def cancel(self, actor: str) -> None:
        self._impose(responses.incomplete("cancelled"), "it was cancelled", GRACE_SECONDS, actor)

    async def record_to_the_end(self) -> None:
        assert self._sandbox
        try:
            async for event in self.events:
                if isinstance(event, Output) and self._can_write:
                    await self._write(self._take(event))
            await self._sandbox.wait()
            if self._can_write:
                await self._write(self._take_last_rows())
            await self._write(self._storage.run(self._end))
        finally:
            await self._storage.run(self._close_files)
            await self._lease_keeper.release()
            self.ended.set()
            self._notify_followers()

    async def _take(self, output: Output) -> None:
        """Parses in the team's thread, and waits for the disk in one that holds up no parsing."""
        lines = _Lines()
        if output.stream is Stream.STDERR:
            await fair_share.turn()
            self._transcript.read_errors(output.data)
        else:
            lines = await fair_share.run(lambda: _Lines.of(self._transcript.read(output.data)))
        if self._space.latest.margin < 1:
            await self._space.make_room()
        await self._storage.run(self._store, output, lines)

    async def _take_last_rows(self) -> None:
        lines = await fair_share.run(lambda: _Lines.of(self._transcript.last_rows()))
        await self._storage.run(self._append, lines)

    async def _write(self, work: Awaitable[None]) -> None:
        try:
            await work
        except NodeagentError as error:
            self.give_up(error)
        except Exception as error:
            _log.error("a turn failed", exc_info=error)
            self.give_up(NodeagentError(f"internal error: {error!r}"))
        self._notify_followers()

    def give_up(self, error: NodeagentError) -> None:
        self._can_write = False
        failure = responses.failed(error.reason.lower(), f"cannot record the turn: {error}")
        self._impose(failure, "its turn could not be recorded", grace=0)

    def _impose(self, end: Json, why: str, grace: float, actor: str = "") -> None:
        if self._lease_keeper.is_held:
            self.imposed = self.imposed or end
        if self._sandbox:
            self._sandbox.stop(outcomes.stopped(why), grace, actor)

    def _notify_followers(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()

    # The rest runs in a thread, one call at a time.

    def _store(self, output: Output, lines: _Lines) -> None:
        self._require_lease()
        if output.stream not in self._raw:
            path = self._record.raw_of(self.number, output.stream)
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            self._raw[output.stream] = os.open(path, flags, 0o600)
        if os.lseek(raw := self._raw[output.stream], 0, os.SEEK_CUR) > MAX_RAW:
            raise TooLargeError(f"its {output.stream} is over the limit of {MAX_RAW}")
        if (space := self._space.latest).margin < 1:
            self._bytes_under_floor += 2 * len(output.data)  # Once raw, and once as items.
            if self._bytes_under_floor > space.leeway:
                raise VolumeFullError("the volume is under its floor of free space")
        writes.write_all(raw, output.data)
        self._append(lines)

    def _append(self, lines: _Lines) -> None:
        assert self._rows
        if lines.data:
            if self._rows.size + len(lines.data) > MAX_ROWS:
                raise TooLargeError(f"its items are over the limit of {MAX_ROWS}")
            self._items += lines.items
            if self._items > MAX_ITEMS:
                raise TooLargeError(f"it has over the limit of {MAX_ITEMS:,} items")
            self._require_lease()
            self._rows.append(lines.data)

    def _end(self) -> None:
        assert self._rows
        assert self._sandbox
        assert self._sandbox.summary.outcome
        self._require_lease()
        with contextlib.suppress(OSError):
            for raw in self._raw.values():
                os.fdatasync(raw)
        rows = self._transcript.ending(self._sandbox.summary.outcome, self.imposed)
        if rows[-1]["end"]["status"] == "completed":
            rows[-1]["end"]["completed_at"] = int(time.time())
        self._rows.append(journal.encode(rows))

    def _require_lease(self) -> None:
        if not self._lease_keeper.is_held:
            raise VolumeError(outcomes.LEASE_LOST.message)

    def _close_files(self) -> None:
        for raw in self._raw.values():
            with contextlib.suppress(OSError):
                os.close(raw)
        if self._rows:
            self._rows.close()
