"""Implements AuditService. proto/nodeagent/v1/audit.proto has each call's contract."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from nodeagent.model.decode import suggestion
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.governance import EVENT_PREFIX, EVENTS, AuditFilter
from nodeagent.model.wire import from_message, to_message
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import READ
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.reading import Reader
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.audit.verifying import verify
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.v1 import audit_pb2 as pb
from nodeagent.v1.audit_pb2_grpc import AuditServiceServicer

_POLL_SECONDS = 0.2
_BATCH_BYTES = 256 * 1024
_EVENT_NAMES = dict.fromkeys([*EVENTS, *(event.partition(".")[0] for event in EVENTS)])


class AuditService(AuditServiceServicer, Service):
    """This service reads and verifies the audit trail."""

    descriptor = pb.DESCRIPTOR.services_by_name["AuditService"]

    def __init__(self, storage: Storage, trail: Trail) -> None:
        self._storage = storage
        self._trail = trail

    @rpc(pb.ReadAuditRequest, needs=READ, subject=subjects.visible)
    async def ReadAudit(self, request: pb.ReadAuditRequest, context: Context) -> None:
        storage, caller = self._storage, callers.current.get()
        wanted = _filter(request.filter)
        caller.require(READ, agent=wanted.agent or None)
        reader = Reader(storage.layout.audit, wanted, lambda agent: caller.may(READ, agent=agent))
        await self._trail.caught_up()
        while True:
            lines = reader.new_lines()
            while rows := await storage.run(_batch_of, lines):
                await context.write(pb.ReadAuditResponse(rows=rows))
            if not request.follow:
                return
            await asyncio.sleep(_POLL_SECONDS)

    @rpc(pb.VerifyAuditRequest, needs=READ, subject=subjects.node)
    async def VerifyAudit(
        self, request: pb.VerifyAuditRequest, context: Context
    ) -> pb.VerifyAuditResponse:
        storage = self._storage
        await self._trail.caught_up()
        verification = await storage.run(verify, storage.layout.audit)
        return to_message(pb.VerifyAuditResponse, verification=verification)


def _filter(message: pb.AuditFilter) -> AuditFilter:
    wanted = from_message(AuditFilter, message)
    events = tuple(event.removeprefix(EVENT_PREFIX) for event in wanted.events)
    for event in events:
        if event not in _EVENT_NAMES:
            problem = f"{quoted(event)} is unknown; {suggestion(event, _EVENT_NAMES)}"
            raise InvalidInputError(problem, field="event")
    return replace(wanted, events=events)


def _batch_of(lines: Iterator[bytes]) -> list[str]:
    rows, size = [], 0
    while size < _BATCH_BYTES and (line := next(lines, None)):
        rows.append(line.decode())
        size += len(line)
    return rows
