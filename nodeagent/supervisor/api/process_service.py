"""Implements ProcessService. proto/nodeagent/v1/process.proto has each call's contract."""

from nodeagent.model.errors import InvalidInputError, SandboxStateError
from nodeagent.model.status import State
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api import subjects, views
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import LAUNCH, READ_OR_LAUNCH
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.team_quotas import TO_FINISH, TO_START
from nodeagent.supervisor.sandbox.commands.background import BackgroundProcesses, unknown_process
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.v1 import process_pb2 as pb
from nodeagent.v1.process_pb2_grpc import ProcessServiceServicer


class ProcessService(ProcessServiceServicer, Service):
    """This service starts background processes, and lets any caller rejoin them."""

    descriptor = pb.DESCRIPTOR.services_by_name["ProcessService"]

    def __init__(self, sandboxes: Hibernation) -> None:
        self._sandboxes = sandboxes

    @rpc(pb.SpawnRequest, needs=LAUNCH, subject=subjects.command_in_sandbox, audit_quotas=TO_START)
    async def Spawn(self, request: pb.SpawnRequest, context: Context) -> pb.SpawnResponse:
        is_large = request.ByteSize() > read.LARGE_BYTES
        invocation, timeout = await fair_share.run_if(is_large, read.invocation, request)
        sandbox = await self._sandboxes.awake(request.id, actor())
        process = await sandbox.spawn(invocation, timeout, has_input=not request.no_input)
        return to_message(pb.SpawnResponse, process=process.info)

    @rpc(pb.ListProcessesRequest, needs=READ_OR_LAUNCH, subject=subjects.sandbox)
    async def ListProcesses(
        self, request: pb.ListProcessesRequest, context: Context
    ) -> pb.ListProcessesResponse:
        processes = await self._without_waking(request.id)
        found = [each.info for each in processes.all()] if processes else []
        return await fair_share.run(to_message, pb.ListProcessesResponse, processes=found)

    @rpc(pb.AttachProcessRequest, needs=READ_OR_LAUNCH, subject=subjects.sandbox)
    async def AttachProcess(self, request: pb.AttachProcessRequest, context: Context) -> None:
        if not (processes := await self._without_waking(request.id)):
            raise unknown_process(request.process)
        process = processes.find(request.process)
        to_the_end, kind = request.follow or process.has_ended, pb.AttachProcessResponse
        with processes.reading(process) as log:
            await views.send_output(context, kind, log, request.offset, follow=to_the_end)
        if to_the_end:
            await context.write(to_message(kind, ended=await process.wait()))

    @rpc(pb.WaitProcessRequest, needs=READ_OR_LAUNCH, subject=subjects.sandbox)
    async def WaitProcess(
        self, request: pb.WaitProcessRequest, context: Context
    ) -> pb.WaitProcessResponse:
        if not (processes := await self._without_waking(request.id)):
            raise unknown_process(request.process)
        info = await processes.find(request.process).wait()
        return to_message(pb.WaitProcessResponse, process=info)

    @rpc(pb.WriteProcessRequest, needs=LAUNCH, subject=subjects.sandbox)
    async def WriteProcess(
        self, request: pb.WriteProcessRequest, context: Context
    ) -> pb.WriteProcessResponse:
        process = (await self._sandboxes.awake(request.id, actor())).processes.find(request.process)
        await process.write(request.data, then_close=request.end_of_input)
        return pb.WriteProcessResponse()

    @rpc(pb.ResizeProcessRequest, needs=LAUNCH, subject=subjects.sandbox)
    async def ResizeProcess(
        self, request: pb.ResizeProcessRequest, context: Context
    ) -> pb.ResizeProcessResponse:
        if not (size := read.terminal(request)):
            raise InvalidInputError("is missing; give the new size", field="terminal")
        sandbox = await self._sandboxes.awake(request.id, actor())
        sandbox.processes.find(request.process).resize(size)
        return pb.ResizeProcessResponse()

    @rpc(pb.SignalProcessRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def SignalProcess(
        self, request: pb.SignalProcessRequest, context: Context
    ) -> pb.SignalProcessResponse:
        number = read.signal_number(request.signal)
        sandbox = await self._sandboxes.awake(request.id, actor())
        sandbox.processes.find(request.process).signal(number)
        row = sandbox.trail.record("signal", actor=actor(), signal=number, process=request.process)
        await row.attempted()
        return pb.SignalProcessResponse()

    async def _without_waking(self, sandbox_id: str) -> BackgroundProcesses | None:
        """Returns None for a hibernated sandbox, which has no process."""
        if isinstance(found := await self._sandboxes.find(sandbox_id), Sandbox):
            return found.processes
        if found.summary.state is not State.HIBERNATED:
            raise SandboxStateError(f"sandbox {sandbox_id} has ended, and its processes with it")
        return None
