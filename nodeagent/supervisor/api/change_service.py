"""Implements ChangeService. proto/nodeagent/v1/change.proto has each call's contract."""

import os
import posixpath
from collections.abc import Sequence

from nodeagent.ipc.applier import Conflicts, Job
from nodeagent.linux import aio
from nodeagent.model.changes import HeldChange
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.wire import to_message, with_raw_names
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import LAUNCH, READ_OR_LAUNCH
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.cutting import hashed_field
from nodeagent.supervisor.audit.team_quotas import TO_FINISH
from nodeagent.supervisor.audit.trail import Receipt, Trail
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.review.records import Held
from nodeagent.supervisor.review.store import HeldChangeStore
from nodeagent.v1 import change_pb2 as pb
from nodeagent.v1.change_pb2_grpc import ChangeServiceServicer

_PAGE_SIZE = 100
_MAX_PATHS, _MAX_PATH, _PATH_BYTES_IN_A_ROW = 1000, 4096, 8192


class ChangeService(ChangeServiceServicer, Service):
    """This service lists, shows, applies and discards what sandboxes under review have written."""

    descriptor = pb.DESCRIPTOR.services_by_name["ChangeService"]

    def __init__(self, store: HeldChangeStore, planner: LaunchPlanner, trail: Trail) -> None:
        self._store = store
        self._planner = planner
        self._trail = trail

    @rpc(pb.ListChangesRequest, needs=READ_OR_LAUNCH, subject=subjects.visible)
    async def ListChanges(self, request: pb.ListChangesRequest, context: Context) -> None:
        def is_wanted(held: Held) -> bool:
            is_named = not request.id or request.id in held.record.sandboxes
            return is_named and callers.current.get().may(READ_OR_LAUNCH, agent=held.record.agent)

        found = await self._store.listed(is_wanted)
        for start in range(0, len(found), _PAGE_SIZE):
            page = found[start : start + _PAGE_SIZE]
            await context.write(to_message(pb.ListChangesResponse, held=page))

    @rpc(pb.DiffChangesRequest, needs=LAUNCH, subject=subjects.visible, audit_quotas=TO_FINISH)
    async def DiffChanges(self, request: pb.DiffChangesRequest, context: Context) -> None:
        async def send(changes: list[HeldChange], patch: bytes) -> None:
            await context.write(pb.DiffChangesResponse(changes=_messages(changes), patch=patch))

        if request.binary and not request.patch:
            raise InvalidInputError("is for a patch", field="binary")
        paths, held = _paths(request.paths), await self._find(request.id)
        await self._planner.require_writable(held.record.workspace, held.record.agent)
        job = Job.PATCH if request.patch else Job.LIST
        async with self._record("changes.diff", held, paths).before():
            await self._store.read(held, send, job, paths=paths, binary=request.binary)

    @rpc(pb.ApplyChangesRequest, needs=LAUNCH, subject=subjects.visible, audit_quotas=TO_FINISH)
    async def ApplyChanges(self, request: pb.ApplyChangesRequest, context: Context) -> None:
        async def send(changes: list[HeldChange], _: bytes) -> None:
            await context.write(pb.ApplyChangesResponse(applied=_messages(changes)))

        paths = _paths(request.paths)
        conflicts = decode(Conflicts, request.conflicts or Conflicts.REFUSE, field="conflicts")
        async with self._store.locked(await self._find(request.id)) as held:
            await self._planner.require_writable(held.record.workspace, held.record.agent)
            async with self._record("changes.apply", held, paths, conflicts=conflicts).before():
                await self._store.apply(held, send, paths=paths, conflicts=conflicts)

    @rpc(pb.DiscardChangesRequest, needs=LAUNCH, subject=subjects.visible)
    async def DiscardChanges(
        self, request: pb.DiscardChangesRequest, context: Context
    ) -> pb.DiscardChangesResponse:
        async with (
            self._store.locked(await self._find(request.id)) as held,
            self._record("changes.discard", held, ()).before(),
        ):
            await aio.seen_through(self._store.discard(held))
        return pb.DiscardChangesResponse()

    async def _find(self, sandbox_id: str) -> Held:
        may = callers.current.get().may
        return await self._store.find(sandbox_id, lambda agent: may(LAUNCH, agent=agent))

    def _record(self, event: str, held: Held, paths: Sequence[str], **fields: str) -> Receipt:
        return self._trail.record(
            event,
            actor=actor(),
            sandbox=held.id,
            agent=held.record.agent,
            workspace=held.record.workspace,
            **hashed_field("paths", [*map(read.for_trail, paths)], _PATH_BYTES_IN_A_ROW),
            **{name: str(value) for name, value in fields.items()},
        )


def _messages(changes: list[HeldChange]) -> list[pb.HeldChange]:
    return [with_raw_names(pb.HeldChange, each, "path") for each in changes]


def _paths(given: Sequence[bytes]) -> list[str]:
    """Returns none, which stands for all, if one of them is the workspace's top."""
    if len(given) > _MAX_PATHS:
        raise InvalidInputError(f"has more than the limit of {_MAX_PATHS:,} entries", field="paths")
    paths = []
    for text in map(os.fsdecode, given):
        path = posixpath.normpath(text[:_MAX_PATH])
        if not 0 < len(text) <= _MAX_PATH or path.partition("/")[0] in ("", ".."):
            problem = f"{quoted(read.for_trail(text))} is not a path from the top of the workspace"
            raise InvalidInputError(problem, field="paths")
        paths.append(path)
    return [] if "." in paths else paths
