"""Implements SessionService. proto/nodeagent/v1/session.proto has each call's contract."""

import asyncio

import msgspec

from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.sessions import TurnRecord
from nodeagent.model.wire import to_message
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import GOVERN, LAUNCH, READ_OR_LAUNCH
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.sessions import Sessions
from nodeagent.v1 import session_pb2 as pb
from nodeagent.v1.session_pb2_grpc import SessionServiceServicer

_PAGE_SIZE, _MAX_PAGE_SIZE = 20, 1000


class SessionService(SessionServiceServicer, Service):
    """This service runs a harness's turns, and reads their record."""

    descriptor = pb.DESCRIPTOR.services_by_name["SessionService"]

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    @rpc(pb.StartTurnRequest, needs=LAUNCH, subject=subjects.session, audits_any_refusal=True)
    async def StartTurn(
        self, request: pb.StartTurnRequest, context: Context
    ) -> pb.StartTurnResponse:
        if not request.prompt.strip():
            raise InvalidInputError("is empty; say what the harness is to do", field="prompt")
        asked = TurnRequest(
            *read.session(request),
            read.name(request.harness, "harness"),
            request.prompt,
            await read.spec(request.spec),
            actor(),
            request.fresh,
            read.request_id(request.request_id),
        )
        return to_message(pb.StartTurnResponse, turn=await self._sessions.start_turn(asked))

    @rpc(pb.FollowTurnRequest, needs=READ_OR_LAUNCH, subject=subjects.turn)
    async def FollowTurn(self, request: pb.FollowTurnRequest, context: Context) -> None:
        after = request.starting_after if request.HasField("starting_after") else -1
        async for event in self._sessions.follow(*read.session(request), request.id):
            if (number := event["sequence_number"]) <= after:
                await asyncio.sleep(0)
                continue
            await context.write(
                pb.FollowTurnResponse(sequence_number=number, type=event["type"], json=_json(event))
            )

    @rpc(pb.CancelTurnRequest, needs=LAUNCH, subject=subjects.turn)
    async def CancelTurn(
        self, request: pb.CancelTurnRequest, context: Context
    ) -> pb.CancelTurnResponse:
        turn = await self._sessions.cancel(*read.session(request), request.id, actor())
        return pb.CancelTurnResponse(turn=_turn_message(turn))

    @rpc(pb.GetHistoryRequest, needs=READ_OR_LAUNCH, subject=subjects.session)
    async def GetHistory(
        self, request: pb.GetHistoryRequest, context: Context
    ) -> pb.GetHistoryResponse:
        if (size := request.page_size or _PAGE_SIZE) > _MAX_PAGE_SIZE:
            raise InvalidInputError(f"must be at most {_MAX_PAGE_SIZE}", field="page_size")
        page = await self._sessions.history(*read.session(request), size, request.up_to)
        return pb.GetHistoryResponse(turns=map(_turn_message, page.turns), earlier=page.earlier)

    @rpc(pb.ReadRawOutputRequest, needs=READ_OR_LAUNCH, subject=subjects.turn)
    async def ReadRawOutput(self, request: pb.ReadRawOutputRequest, context: Context) -> None:
        async for output in self._sessions.raw_output(*read.session(request), request.id):
            await context.write(
                to_message(pb.ReadRawOutputResponse, stream=output.stream, data=output.data)
            )

    @rpc(pb.ListSessionsRequest, needs=READ_OR_LAUNCH, subject=subjects.visible_of_agent)
    async def ListSessions(
        self, request: pb.ListSessionsRequest, context: Context
    ) -> pb.ListSessionsResponse:
        after = tuple(decode(str, request.page_token, field="page_token").split("/"))
        only, caller = read.name(request.agent, "agent", required=False), callers.current.get()
        found, more = await self._sessions.page(
            lambda agent: only in ("", agent) and caller.may(READ_OR_LAUNCH, agent=agent), after
        )
        token = f"{found[-1].agent}/{found[-1].session}" if more else ""
        return to_message(pb.ListSessionsResponse, sessions=found, next_page_token=token)

    @rpc(pb.DeleteSessionRequest, needs=GOVERN, subject=subjects.session)
    async def DeleteSession(
        self, request: pb.DeleteSessionRequest, context: Context
    ) -> pb.DeleteSessionResponse:
        await self._sessions.delete(*read.session(request), actor())
        return pb.DeleteSessionResponse()


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _turn_message(turn: TurnRecord) -> pb.TurnRecord:
    return pb.TurnRecord(input_json=_json(turn.input), response_json=_json(turn.response))
