"""Every session on the volume, and the turns that run on this node."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from nodeagent.linux import aio
from nodeagent.model.errors import ConflictError, SessionBusyError
from nodeagent.model.sessions import HistoryPage, Json, SessionInfo, TurnInfo, TurnRecord
from nodeagent.model.status import Output, Stream
from nodeagent.model.units import MI
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.record import CUT_OFF, SessionRecord, TurnEvents
from nodeagent.supervisor.sessions.starting import TurnStarter
from nodeagent.supervisor.sessions.turn import Turn
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import writes

T = TypeVar("T")

_POLL_SECONDS = 0.25
"""For a turn that runs on another node."""
_PAGE_BYTES = 2 * MI
_PAGE_OF_SESSIONS = 500
_RAW_CHUNK = 256 * 1024
_REMEMBERED_ENDS = 1000


class Sessions:
    """This starts, follows and cancels turns, and reads and deletes any session on the volume."""

    def __init__(self, starter: TurnStarter, storage: Storage, trail: Trail) -> None:
        self._starter = starter
        self._storage = storage
        self._trail = trail
        self._running: dict[str, Turn] = {}
        """The key is the id of the turn's sandbox, as in `_imposed`."""
        self._imposed: dict[str, Json] = {}
        self._work: set[asyncio.Task[Any]] = set()

    async def start_turn(self, request: TurnRequest) -> TurnInfo:
        return await asyncio.shield(self._keep(aio.spawn(self._start_turn(request))))

    async def follow(self, agent: str, session: str, response_id: str) -> AsyncIterator[Json]:
        reader = await self._storage.run(self._record(agent, session).find, response_id)
        events, sandbox = TurnEvents(reader), reader.info.sandbox
        while True:
            turn = self._running.get(sandbox)
            changed = turn.changed if turn else asyncio.Event()
            if_cut_off = (turn.imposed if turn else self._imposed.get(sandbox)) or CUT_OFF
            advanced = await self._storage.run(reader.advance, if_cut_off)
            for event in events.new_events():
                yield event
            if reader.has_ended:
                return
            if not advanced:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), None if turn else _POLL_SECONDS)

    async def cancel(self, agent: str, session: str, response_id: str, actor: str) -> TurnRecord:
        reader = await self._storage.run(self._record(agent, session).find, response_id)
        if turn := self._running.get(reader.info.sandbox):
            turn.cancel(actor)
            await turn.ended.wait()
        if not (await self._storage.run(reader.to_the_end)).has_ended:
            raise SessionBusyError("the turn is only just starting, or runs on another node")
        return reader.turn

    async def history(self, agent: str, session: str, size: int, up_to: int) -> HistoryPage:
        return await self._storage.run(_page_of, self._record(agent, session), size, up_to)

    async def raw_output(self, agent: str, session: str, response_id: str) -> AsyncIterator[Output]:
        record = self._record(agent, session)
        number = (await self._storage.run(record.find, response_id)).info.number
        for stream in Stream:
            offset = 0
            while data := await self._storage.run(_read_raw, record, number, stream, offset):
                yield Output(stream, data, offset)
                offset += len(data)

    async def page(
        self, is_wanted: Callable[[str], bool], after: tuple[str, ...]
    ) -> tuple[list[SessionInfo], bool]:
        """Returns the sessions that follow `after`, and whether there are more."""
        later = itertools.islice(self._describe(is_wanted, after), _PAGE_OF_SESSIONS + 1)
        found = await self._storage.run(lambda: [*later])
        return found[:_PAGE_OF_SESSIONS], len(found) > _PAGE_OF_SESSIONS

    async def delete(self, agent: str, session: str, actor: str) -> None:
        deleting = self._delete(self._record(agent, session), actor)
        await asyncio.shield(self._keep(aio.spawn(deleting)))

    async def wait_for_turns(self, patience: float) -> None:
        """Waits until no turn runs."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self._work:
                    await asyncio.wait(self._work)

    def _record(self, agent: str, session: str) -> SessionRecord:
        return SessionRecord(self._storage.layout, self._storage.leases, agent, session)

    def _keep(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._work.add(task)
        task.add_done_callback(self._work.discard)
        return task

    async def _start_turn(self, request: TurnRequest) -> TurnInfo:
        record = self._record(request.agent, request.session)
        if request.request_id and (known := await self._storage.run(_repeated, record, request)):
            return known
        turn = await self._starter.start(record, request)
        self._running[turn.info.sandbox] = turn
        self._keep(aio.spawn(self._record_turn(turn, turn.info.sandbox)))
        return turn.info

    async def _record_turn(self, turn: Turn, sandbox_id: str) -> None:
        try:
            await turn.record_to_the_end()
        finally:
            del self._running[sandbox_id]
            if turn.imposed:
                self._imposed[sandbox_id] = turn.imposed
            if len(self._imposed) > _REMEMBERED_ENDS:
                del self._imposed[next(iter(self._imposed))]

    async def _delete(self, record: SessionRecord, actor: str) -> None:
        await self._storage.run(record.require_existence)
        lease_keeper = await self._storage.take_lease(record.agent, record.session)
        try:
            names = {"agent": record.agent, "session": record.session}
            # Even with no trail, since a full volume must be able to be emptied.
            await self._trail.record("session.delete", actor=actor, **names).attempted()
            trashed = await self._storage.run(self._storage.layout.move_to_trash, record.directory)
        finally:
            await lease_keeper.release()
        await self._storage.erase(trashed)

    def _describe(
        self, is_wanted: Callable[[str], bool], after: tuple[str, ...]
    ) -> Iterator[SessionInfo]:
        layout = self._storage.layout
        agents = (each for each in layout.agents() if is_wanted(each) and (each,) >= after[:1])
        for names in ((each, name) for each in agents for name in layout.sessions(each)):
            if names > after:
                with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                    yield self._record(*names).describe()


def _repeated(record: SessionRecord, request: TurnRequest) -> TurnInfo | None:
    _, latest = record.latest()
    if not latest or latest.header.request_id != request.request_id:
        return None
    prompt = items.text_of(latest.header.input[0]["content"])
    if (prompt, latest.response["metadata"]["harness"]) != (request.prompt, request.harness):
        raise ConflictError("was already used for another request", field="request_id")
    return latest.info


def _page_of(record: SessionRecord, size: int, up_to: int) -> HistoryPage:
    record.require_existence()
    earlier, room = min(record.count(), up_to or 2**63), _PAGE_BYTES
    turns: list[TurnRecord] = []
    while earlier and len(turns) < size:
        if reader := record.read_whole(earlier):
            if (room := room - reader.size) < 0 and turns:
                break
            turns.append(reader.turn)
        earlier -= 1
    return HistoryPage(turns[::-1], earlier)


def _read_raw(record: SessionRecord, number: int, stream: Stream, offset: int) -> bytes:
    try:
        with writes.opened(record.raw_of(number, stream), os.O_RDONLY) as fd:
            return os.pread(fd, _RAW_CHUNK, offset)
    except FileNotFoundError:
        return b""
