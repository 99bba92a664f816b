"""Implements SnapshotService. proto/nodeagent/v1/snapshot.proto has each call's contract."""

import contextlib

from nodeagent.linux import aio
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.files import Change
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.wire import to_message, with_raw_names
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.agent_data.workspaces import Workspaces
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import LAUNCH, LAUNCH_OR_GOVERN, READ_LAUNCH_OR_GOVERN
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.team_quotas import TO_FINISH, TO_START
from nodeagent.supervisor.snapshots.diffs import Diffs
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.supervisor.snapshots.snapshots import SnapshotRequest, Snapshots
from nodeagent.supervisor.volume_steps import results_of
from nodeagent.v1 import snapshot_pb2 as pb
from nodeagent.v1.snapshot_pb2_grpc import SnapshotServiceServicer

_PAGE_SIZE = 500


class SnapshotService(SnapshotServiceServicer, Service):
    """This service takes, lists and removes snapshots, and tells what a sandbox has changed."""

    descriptor = pb.DESCRIPTOR.services_by_name["SnapshotService"]

    def __init__(
        self, sandboxes: Hibernation, snapshots: Snapshots, diffs: Diffs, workspaces: Workspaces
    ) -> None:
        self._sandboxes = sandboxes
        self._snapshots = snapshots
        self._diffs = diffs
        self._workspaces = workspaces

    @rpc(pb.CreateSnapshotRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_START)
    async def CreateSnapshot(
        self, request: pb.CreateSnapshotRequest, context: Context
    ) -> pb.CreateSnapshotResponse:
        wanted = _wanted(request)
        info = await self._snapshots.take(await self._sandboxes.awake(request.id, actor()), wanted)
        return to_message(pb.CreateSnapshotResponse, snapshot=info)

    @rpc(pb.ListSnapshotsRequest, needs=READ_LAUNCH_OR_GOVERN, subject=subjects.visible_of_agent)
    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, context: Context
    ) -> pb.ListSnapshotsResponse:
        caller, agent = callers.current.get(), read.name(request.agent, "agent", required=False)
        page, token, last = list[SnapshotInfo](), "", ""
        async with contextlib.aclosing(
            results_of(self._snapshots.listed(request.page_token))
        ) as found:
            async for each in found:
                is_visible = caller.may(READ_LAUNCH_OR_GOVERN, agent=each.info.agent)
                if is_visible and agent in ("", each.info.agent) and not each.has_expired:
                    if len(page) == _PAGE_SIZE:
                        token = last
                        break
                    page.append(each.info)
                    last = self._snapshots.page_token(each)
        kind = pb.ListSnapshotsResponse
        return await fair_share.run(to_message, kind, snapshots=page, next_page_token=token)

    @rpc(pb.DeleteSnapshotRequest, needs=LAUNCH_OR_GOVERN, subject=subjects.visible_of_agent)
    async def DeleteSnapshot(
        self, request: pb.DeleteSnapshotRequest, context: Context
    ) -> pb.DeleteSnapshotResponse:
        caller, name = callers.current.get(), read.name(request.name, "name")

        def is_wanted(info: SnapshotInfo) -> bool:
            is_named = request.agent in ("", info.agent) and request.team in ("", info.team)
            return is_named and caller.may(LAUNCH_OR_GOVERN, agent=info.agent)

        snapshot = await self._snapshots.choose(name, is_wanted)
        await aio.seen_through(self._snapshots.delete(snapshot, actor()))
        return pb.DeleteSnapshotResponse()

    @rpc(pb.DiffRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Diff(self, request: pb.DiffRequest, context: Context) -> None:
        async def send_patch(data: bytes) -> None:
            await context.write(pb.DiffResponse(patch=data))

        async def send_changes(changes: list[Change]) -> None:
            messages = (with_raw_names(pb.Change, each, "path") for each in changes)
            await context.write(pb.DiffResponse(changes=messages))

        if request.binary and not request.patch:
            raise InvalidInputError("is for a patch", field="binary")
        path = read.sandbox_path(request) if request.path or request.raw_path else "/"
        sandbox = await self._sandboxes.awake(request.id, actor())
        purpose = {"file": "diff", "path": read.for_trail(path)}
        async with sandbox.trail.record("exec", actor=actor(), **purpose).before():
            if request.patch:
                await self._diffs.send_patch(sandbox, path, send_patch, binary=request.binary)
            else:
                await self._diffs.send_changes(sandbox, path, send_changes)

    @rpc(pb.SnapshotWorkspaceRequest, needs=LAUNCH, subject=subjects.agent, audit_quotas=TO_START)
    async def SnapshotWorkspace(
        self, request: pb.SnapshotWorkspaceRequest, context: Context
    ) -> pb.SnapshotWorkspaceResponse:
        info = await self._workspaces.snapshot(read.name(request.agent, "agent"), _wanted(request))
        return to_message(pb.SnapshotWorkspaceResponse, snapshot=info)

    @rpc(pb.RestoreWorkspaceRequest, needs=LAUNCH, subject=subjects.agent, audit_quotas=TO_START)
    async def RestoreWorkspace(
        self, request: pb.RestoreWorkspaceRequest, context: Context
    ) -> pb.RestoreWorkspaceResponse:
        agent, name = read.name(request.agent, "agent"), read.name(request.name, "name")
        await self._workspaces.restore(agent, name, actor())
        return pb.RestoreWorkspaceResponse()


def _wanted(request: pb.CreateSnapshotRequest | pb.SnapshotWorkspaceRequest) -> SnapshotRequest:
    keep = read.duration(request.keep, "keep")
    return SnapshotRequest(read.name(request.name, "name"), keep or None, actor())
