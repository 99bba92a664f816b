"""Implements AuditService. proto/nodeagent/v1/audit.proto has each call's contract."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from nodeagent.model.decode import suggestion
from nodeagent.model.errors import InvalidInputError, LimitError, quoted
from nodeagent.model.governance import EVENT_PREFIX, EVENTS, AuditFilter
from nodeagent.model.units import MI, Size
from nodeagent.model.wire import from_message, to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import READ
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.following import Watcher
from nodeagent.supervisor.audit.matching import Matcher
from nodeagent.supervisor.audit.reading import Reader
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.audit.verifying import verify
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume_steps import step, to_the_end
from nodeagent.v1 import audit_pb2 as pb
from nodeagent.v1.audit_pb2_grpc import AuditServiceServicer

MAX_READERS = 2000
MAX_UNSENT_BYTES = 64 * MI
_MAX_EVENTS = 1000
_MAX_NAME = 1000
_BYTES_FOR_ALL_BATCHES = 2 * MI
_SMALLEST_BATCH, _LARGEST_BATCH = 4 * 1024, 128 * 1024
_EVENT_NAMES = dict.fromkeys([*EVENTS, *(event.partition(".")[0] for event in EVENTS)])


class _Readers:
    """This bounds one account's readers, and the rows that they have been sent but not taken."""

    def __init__(self) -> None:
        self._count = 0
        self._unsent = 0
        self.verifying = asyncio.Lock()

    @property
    def batch_bytes(self) -> int:
        return max(
            min(_BYTES_FOR_ALL_BATCHES // (self._count or 1), _LARGEST_BATCH), _SMALLEST_BATCH
        )

    @contextlib.contextmanager
    def one_more(self) -> Iterator[None]:
        if self._count >= MAX_READERS:
            raise LimitError(
                f"this caller's team is at its limit of {MAX_READERS:,} readers of the audit trail"
            )
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1

    async def send(self, context: Context, response: pb.ReadAuditResponse, size: int) -> None:
        if self._unsent >= MAX_UNSENT_BYTES:
            raise LimitError(
                f"this caller's team is at its limit of {Size(MAX_UNSENT_BYTES)} of audit rows "
                "that its readers have not taken; end those that do not read"
            )
        self._unsent += size
        try:
            await context.write(response)
        finally:
            self._unsent -= size


class AuditService(AuditServiceServicer, Service):
    """This service reads and verifies the audit trail."""

    descriptor = pb.DESCRIPTOR.services_by_name["AuditService"]

    def __init__(self, storage: Storage, trail: Trail) -> None:
        self._directory = storage.layout.audit
        self._trail = trail
        self._watcher = Watcher(self._directory)
        self._readers = defaultdict[str, _Readers](_Readers)

    @rpc(pb.ReadAuditRequest, needs=READ, subject=subjects.visible)
    async def ReadAudit(self, request: pb.ReadAuditRequest, context: Context) -> None:
        caller, readers = callers.current.get(), self._readers[fair_share.current_account()]
        wanted = _filter(request.filter)
        caller.require(READ, agent=wanted.agent or None)
        matcher = Matcher(wanted, lambda agent: caller.may(READ, agent=agent))
        reader = Reader(self._directory, matcher)
        with readers.one_more():
            await self._trail.caught_up()
            listing = await self._watcher.current()
            while True:
                await step(reader.extend_to, listing)
                while reader.has_more:
                    await _send_batch(reader, readers, context)
                if not request.follow:
                    return
                listing = await self._watcher.changed_from(listing)

    @rpc(pb.VerifyAuditRequest, needs=READ, subject=subjects.node)
    async def VerifyAudit(
        self, request: pb.VerifyAuditRequest, context: Context
    ) -> pb.VerifyAuditResponse:
        readers = self._readers[fair_share.current_account()]
        with readers.one_more():
            async with readers.verifying:  # Each holds part of a file, and they share one thread.
                await self._trail.caught_up()
                (verification,) = await to_the_end(verify(self._directory))
        return to_message(pb.VerifyAuditResponse, verification=verification)


async def _send_batch(reader: Reader, readers: _Readers, context: Context) -> None:
    def batch() -> tuple[pb.ReadAuditResponse, int]:
        lines = reader.read(readers.batch_bytes)
        return pb.ReadAuditResponse(rows=map(bytes.decode, lines)), sum(map(len, lines))

    response, size = await step(batch)
    if size:
        await readers.send(context, response, size)


def _filter(message: pb.AuditFilter) -> AuditFilter:
    if len(message.events) > _MAX_EVENTS:
        raise InvalidInputError(f"has more than the limit of {_MAX_EVENTS:,} names", field="event")
    labels, wanted = read.labels(message.labels), from_message(AuditFilter, message)
    for field, name in (("sandbox", wanted.sandbox), ("agent", wanted.agent)):
        if len(name) > _MAX_NAME:
            raise InvalidInputError(f"is over {_MAX_NAME:,} characters", field=field)
    events = tuple(dict.fromkeys(event.removeprefix(EVENT_PREFIX) for event in wanted.events))
    for event in events:
        if event not in _EVENT_NAMES:
            problem = f"{quoted(event)} is unknown; {suggestion(event, _EVENT_NAMES)}"
            raise InvalidInputError(problem, field="event")
    return replace(wanted, events=events, labels=labels)
