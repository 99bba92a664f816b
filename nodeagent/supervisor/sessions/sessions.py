"""Every session on the volume, and the turns that run on this node."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from nodeagent.linux import aio
from nodeagent.model.errors import ConflictError, SessionBusyError
from nodeagent.model.sessions import HistoryPage, Json, SessionInfo, TurnInfo
from nodeagent.model.status import Output, Stream
from nodeagent.model.units import MI
from nodeagent.supervisor import volume_steps
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.sessions import approvals
from nodeagent.supervisor.sessions.approvals import Answer
from nodeagent.supervisor.sessions.following import Event, Follower
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.read_budget import ReadBudget
from nodeagent.supervisor.sessions.record import CUT_OFF, SessionRecord, TurnReader
from nodeagent.supervisor.sessions.starting import TurnStarter, take_session
from nodeagent.supervisor.sessions.turn import Turn
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import writes

T = TypeVar("T")

_POLL_SECONDS = 0.25
"""For a turn that runs on another node."""
_PAGE_BYTES = 2 * MI
_PAGE_OF_SESSIONS = 500
_SESSIONS_AT_ONCE = 50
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
        self._starting: dict[tuple[str, str, object], asyncio.Task[TurnInfo]] = {}
        """The key is the agent, the session, and the request id or else the task itself."""
        self._budget = ReadBudget()
        self._work: set[asyncio.Task[Any]] = set()

    async def start_turn(self, request: TurnRequest) -> TurnInfo:
        """The turn starts even if the caller leaves, unless it is still waiting for room."""
        key = request.agent, request.session
        while (first := self._starting.get((*key, request.request_id))) and not first.done():
            await asyncio.wait([first])  # This is a retry, and finds what the first try leaves.
        caller_left = asyncio.Event()
        starting = self._keep(aio.spawn(self._start_turn(request, caller_left)))
        self._starting[name := (*key, request.request_id or starting)] = starting
        starting.add_done_callback(lambda _: self._note_started(name, starting))
        try:
            return await asyncio.shield(starting)
        finally:
            caller_left.set()

    async def follow(
        self,
        agent: str,
        session: str,
        response_id: str,
        after: int,
        send: Callable[[str, Event], Awaitable[None]],
    ) -> None:
        """Sends the turn's id and each event after that sequence number, up to the turn's end."""
        follower = await volume_steps.step(
            Follower, self._record(agent, session), response_id, after
        )
        sandbox = follower.info.sandbox

        async def send_batch(if_cut_off: Json) -> None:
            for event in await volume_steps.step(follower.next_batch, if_cut_off):
                await send(follower.info.id, event)

        while not follower.has_ended:
            turn = self._running.get(sandbox)
            changed = turn.changed if turn else asyncio.Event()
            if_cut_off = (turn.imposed if turn else self._imposed.get(sandbox)) or CUT_OFF
            async with self._budget.holding(follower.next_step_size):
                await send_batch(if_cut_off)
                while follower.is_within_step:
                    await send_batch(if_cut_off)
            if follower.is_caught_up:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), None if turn else _POLL_SECONDS)

    async def cancel(self, agent: str, session: str, response_id: str, actor: str) -> int:
        """Returns the turn's number once it has ended."""
        record = self._record(agent, session)
        reader = await volume_steps.step(record.find, response_id, keeps_items=False)
        if reader.info.sandbox not in self._running and await volume_steps.step(
            reader.holds_session
        ):
            starts = [task for key, task in self._starting.items() if key[:2] == (agent, session)]
            if starts:  # Its first row is written a moment before its harness runs.
                await asyncio.wait(starts)
        if turn := self._running.get(reader.info.sandbox):
            turn.cancel(actor)
            await turn.ended.wait()
        if (await volume_steps.step(reader.to_the_end)).has_ended:
            return reader.info.number
        raise _runs_elsewhere(reader, "cancel it")

    async def answer(self, agent: str, session: str, approval_id: str, answer: Answer) -> None:
        """Returns once the answer is on disk. To give the same one again changes nothing."""
        record = self._record(agent, session)
        reader = await volume_steps.step(_turn_that_asked, record, approval_id)
        turn = self._running.get(reader.info.sandbox)
        if not (stands := turn and await turn.answer(approval_id, answer)):
            async with self._budget.holding(
                await volume_steps.step(record.size_of, reader.info.number)
            ):
                stands = await volume_steps.step(_recorded_answer, record, approval_id)
            if not (stands or turn):
                raise _runs_elsewhere(reader, "answer it")
        if not stands:
            raise ConflictError("the turn is ending, and takes no more answers", field="id")
        if stands.allowed != answer.allowed:
            raise ConflictError(f"was already {stands}", field="id")

    @contextlib.asynccontextmanager
    async def history(
        self, agent: str, session: str, size: int, up_to: int, encode: Callable[[HistoryPage], T]
    ) -> AsyncIterator[T]:
        """Gives a page as `encode` makes it. It counts as being read until the block ends."""
        record = self._record(agent, session)
        numbers, stored = await volume_steps.step(_choose_page, record, size, up_to)

        def read() -> T:
            turns = [*filter(None, map(record.turn, numbers))]
            return encode(HistoryPage(turns, numbers.start - 1))

        async with self._budget.holding(stored):
            yield await volume_steps.step(read)

    async def raw_output(
        self, agent: str, session: str, response_id: str
    ) -> AsyncIterator[tuple[str, Output]]:
        """Yields the turn's id with each piece of its harness's output."""
        record = self._record(agent, session)
        info = (await volume_steps.step(record.find, response_id, keeps_items=False)).info
        for stream in Stream:
            offset = 0
            while data := await volume_steps.step(_read_raw, record, info.number, stream, offset):
                yield info.id, Output(stream, data, offset)
                offset += len(data)

    async def page(
        self, is_wanted: Callable[[str], bool], after: tuple[str, ...]
    ) -> tuple[list[SessionInfo], bool]:
        """Returns the sessions that follow `after`, and whether there are more."""
        later = itertools.islice(self._describe(is_wanted, after), _PAGE_OF_SESSIONS + 1)
        found: list[SessionInfo] = []
        # In steps, so that the work ends with its call and the team's other work gets its turn.
        while batch := await volume_steps.step(
            lambda: [*itertools.islice(later, _SESSIONS_AT_ONCE)]
        ):
            found += batch
        return found[:_PAGE_OF_SESSIONS], len(found) > _PAGE_OF_SESSIONS

    async def delete(
        self, agent: str, session: str, actor: str, *, unless: Callable[[int], bool] | None = None
    ) -> None:
        """`unless` is given the lease's number at the last moment, and may block."""
        deleting = self._delete(self._record(agent, session), actor, unless)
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

    def _note_started(
        self, name: tuple[str, str, object], starting: asyncio.Task[TurnInfo]
    ) -> None:
        if self._starting.get(name) is starting:
            del self._starting[name]
        if not starting.cancelled():
            starting.exception()  # Its caller may have left, and asyncio would then log it.

    async def _start_turn(self, request: TurnRequest, caller_left: asyncio.Event) -> TurnInfo:
        record = self._record(request.agent, request.session)
        turn = await self._starter.start(record, request, caller_left)
        if isinstance(turn, TurnInfo):
            return turn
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

    async def _delete(
        self, record: SessionRecord, actor: str, unless: Callable[[int], bool] | None
    ) -> None:
        def move_to_trash() -> Path:
            if unless and unless(lease_keeper.number):
                raise SessionBusyError(f"the session {record.session} has just been used")
            return storage.layout.move_to_trash(path)

        await self._storage.run(record.require_existence)
        lease_keeper = await take_session(self._storage, record)
        try:
            names: dict[str, Any] = {"agent": record.agent, "session": record.session}
            storage, path = self._storage, record.directory
            async with audited(storage, self._trail, "session.delete", path, actor=actor, **names):
                trashed = await storage.run(move_to_trash)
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


def _runs_elsewhere(reader: TurnReader, action: str) -> SessionBusyError:
    if node := reader.header.node:
        problem = f"the turn runs on another node, {node}; {action} there"
        return SessionBusyError(problem, metadata={"node": node})
    return SessionBusyError("the turn runs on another node, of an earlier version")


def _turn_that_asked(record: SessionRecord, approval_id: str) -> TurnReader:
    record.require_existence()
    if not record.rows_of(number := approvals.turn_of(approval_id)).exists():
        raise approvals.not_found(approval_id)
    return TurnReader(record, number, keeps_items=False)


def _recorded_answer(record: SessionRecord, approval_id: str) -> Answer | None:
    reader = TurnReader(record, approvals.turn_of(approval_id)).to_the_end()
    return approvals.answer_in(reader.response["output"], approval_id)


def _choose_page(record: SessionRecord, size: int, up_to: int) -> tuple[range, int]:
    """Returns the numbers of a page's turns, and their size on the volume."""
    record.require_existence()
    last = min(record.count(), up_to or 2**63)
    earlier, turns, stored = last, 0, 0
    while earlier and turns < size:
        more = record.size_of(earlier)
        if turns and stored + more > _PAGE_BYTES:
            break
        earlier, turns, stored = earlier - 1, turns + bool(more), stored + more
    return range(earlier + 1, last + 1), stored


def _read_raw(record: SessionRecord, number: int, stream: Stream, offset: int) -> bytes:
    try:
        with writes.opened(record.raw_of(number, stream), os.O_RDONLY) as fd:
            return os.pread(fd, _RAW_CHUNK, offset)
    except FileNotFoundError:
        return b""
