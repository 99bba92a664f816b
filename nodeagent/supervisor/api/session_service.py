"""Implements SessionService. proto/nodeagent/v1/session.proto has each call's contract."""

import contextlib
from typing import TypeVar

import msgspec

from nodeagent.linux import aio
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, NotFoundError
from nodeagent.model.sessions import HistoryPage, TurnRecord
from nodeagent.model.units import Duration
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    GOVERN,
    LAUNCH,
    OBSERVE_READ_OR_LAUNCH,
    READ_OR_LAUNCH,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.sessions import inputs
from nodeagent.supervisor.sessions.approvals import Answer
from nodeagent.supervisor.sessions.following import Event
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.sessions import Sessions
from nodeagent.v1 import session_pb2 as pb
from nodeagent.v1.session_pb2_grpc import SessionServiceServicer

T = TypeVar("T")

_PAGE_SIZE, _MAX_PAGE_SIZE = 20, 1000
_MAX_REASON = 2000


class SessionService(SessionServiceServicer, Service):
    """This service runs a harness's turns, and reads their record."""

    descriptor = pb.DESCRIPTOR.services_by_name["SessionService"]

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    @rpc(pb.StartTurnRequest, needs=LAUNCH, subject=subjects.session, audits_any_refusal=True)
    async def StartTurn(
        self, request: pb.StartTurnRequest, context: Context
    ) -> pb.StartTurnResponse:
        wait = request.wait_for_room
        if not request.input_json:
            given = inputs.from_prompt(request.prompt)
        elif request.prompt:
            raise InvalidInputError("give either this or `prompt`", field="input_json")
        else:
            given = await fair_share.run(inputs.from_json, request.input_json)
        asked = TurnRequest(
            *read.session(request),
            read.name(request.harness, "harness"),
            given,
            await read.spec(request.spec),
            actor(),
            request.fresh,
            read.request_id(request.request_id),
            decode(Duration, wait, field="wait_for_room") if wait else 0,
            request.after,
            inputs.checked_metadata(request.metadata),
        )
        return to_message(pb.StartTurnResponse, turn=await self._sessions.start_turn(asked))

    @rpc(pb.FollowTurnRequest, needs=READ_OR_LAUNCH, subject=subjects.turn)
    async def FollowTurn(self, request: pb.FollowTurnRequest, context: Context) -> None:
        is_first = True

        async def send(turn_id: str, event: Event) -> None:
            nonlocal is_first
            response = pb.FollowTurnResponse(**event._asdict(), id=turn_id if is_first else "")
            is_first = False
            await fair_share.turn()
            await context.write(response)

        after = request.starting_after if request.HasField("starting_after") else -1
        await self._sessions.follow(*read.session(request), request.id, after, send)

    @rpc(pb.CancelTurnRequest, needs=LAUNCH, subject=subjects.turn)
    async def CancelTurn(
        self, request: pb.CancelTurnRequest, context: Context
    ) -> pb.CancelTurnResponse:
        def encode(page: HistoryPage) -> pb.CancelTurnResponse:
            if page.earlier != number - 1 or not page.turns:
                raise NotFoundError("the turn has ended, and its record has since been removed")
            return pb.CancelTurnResponse(turn=_turn_message(page.turns[0]))

        names = read.session(request)
        number = await self._sessions.cancel(*names, request.id, actor())
        return await _held_until_sent(self._sessions.history(*names, 1, number, encode), context)

    @rpc(pb.AnswerApprovalRequest, needs=LAUNCH, subject=subjects.session)
    async def AnswerApproval(
        self, request: pb.AnswerApprovalRequest, context: Context
    ) -> pb.AnswerApprovalResponse:
        if len(request.message) > _MAX_REASON:
            raise InvalidInputError(f"is over {_MAX_REASON:,} characters", field="message")
        answer = Answer(request.allow, "caller", actor(), request.message)
        await self._sessions.answer(*read.session(request), request.id, answer)
        return pb.AnswerApprovalResponse()

    @rpc(pb.GetHistoryRequest, needs=READ_OR_LAUNCH, subject=subjects.session)
    async def GetHistory(
        self, request: pb.GetHistoryRequest, context: Context
    ) -> pb.GetHistoryResponse:
        def encode(page: HistoryPage) -> pb.GetHistoryResponse:
            return pb.GetHistoryResponse(turns=map(_turn_message, page.turns), earlier=page.earlier)

        if (size := request.page_size or _PAGE_SIZE) > _MAX_PAGE_SIZE:
            raise InvalidInputError(f"must be at most {_MAX_PAGE_SIZE}", field="page_size")
        page = self._sessions.history(*read.session(request), size, request.up_to, encode)
        return await _held_until_sent(page, context)

    @rpc(pb.ReadRawOutputRequest, needs=READ_OR_LAUNCH, subject=subjects.turn)
    async def ReadRawOutput(self, request: pb.ReadRawOutputRequest, context: Context) -> None:
        is_first = True
        async for turn_id, output in self._sessions.raw_output(*read.session(request), request.id):
            fields = {"stream": output.stream, "data": output.data, "id": turn_id * is_first}
            is_first = False
            await context.write(to_message(pb.ReadRawOutputResponse, **fields))

    @rpc(pb.ListSessionsRequest, needs=OBSERVE_READ_OR_LAUNCH, subject=subjects.visible_of_agent)
    async def ListSessions(
        self, request: pb.ListSessionsRequest, context: Context
    ) -> pb.ListSessionsResponse:
        after = tuple(decode(str, request.page_token, field="page_token").split("/"))
        only, caller = read.name(request.agent, "agent", required=False), callers.current.get()

        def is_wanted(agent: str) -> bool:
            return only in ("", agent) and caller.may(OBSERVE_READ_OR_LAUNCH, agent=agent)

        found, more = await self._sessions.page(is_wanted, after)
        token = f"{found[-1].agent}/{found[-1].session}" if more else ""
        return await fair_share.run(
            to_message, pb.ListSessionsResponse, sessions=found, next_page_token=token
        )

    @rpc(pb.DeleteSessionRequest, needs=GOVERN, subject=subjects.session)
    async def DeleteSession(
        self, request: pb.DeleteSessionRequest, context: Context
    ) -> pb.DeleteSessionResponse:
        await self._sessions.delete(*read.session(request), actor())
        return pb.DeleteSessionResponse()


async def _held_until_sent(
    response: contextlib.AbstractAsyncContextManager[T], context: Context
) -> T:
    """Keeps the block open until the call is over, since a slow caller's response stays here."""
    async with contextlib.AsyncExitStack() as stack:
        made = await stack.enter_async_context(response)
        held = stack.pop_all()
    context.add_done_callback(lambda _: aio.spawn(held.aclose()))  # type: ignore[arg-type]
    return made


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _turn_message(turn: TurnRecord) -> pb.TurnRecord:
    return pb.TurnRecord(input_json=_json(turn.input), response_json=_json(turn.response))
