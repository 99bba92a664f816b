"""Implements SandboxService. proto/nodeagent/v1/sandbox.proto has each call's contract."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from google.protobuf.message import Message

from nodeagent.linux import aio
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, NodeagentError, SandboxStateError
from nodeagent.model.hosts import HostPattern
from nodeagent.model.spec import Workload
from nodeagent.model.status import ExecStarted, Output, State, Stream
from nodeagent.model.units import MI
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import callers, port_forward, subjects, views
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    LAUNCH,
    OBSERVE_READ_OR_LAUNCH,
    READ_LAUNCH_OR_GOVERN,
    READ_OR_LAUNCH,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.team_quotas import TO_FINISH, TO_START
from nodeagent.supervisor.node.ended import AnySandbox
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.launches import CALLER_LEFT, Launches
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox.commands.command import Input
from nodeagent.supervisor.sandbox.commands.event_queue import EventQueue
from nodeagent.supervisor.sandbox.files.download import download
from nodeagent.supervisor.sandbox.files.upload import upload
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceServicer

_RUN_OUTPUT = MI
_MAX_GRACE_SECONDS = 3600


class SandboxService(SandboxServiceServicer, Service):
    """This service launches sandboxes, and does all that can be done in or to one."""

    descriptor = pb.DESCRIPTOR.services_by_name["SandboxService"]

    def __init__(
        self,
        launches: Launches,
        sandboxes: SandboxRegistry,
        hibernation: Hibernation,
        planner: LaunchPlanner,
    ) -> None:
        self._launches = launches
        self._sandboxes = sandboxes
        self._hibernation = hibernation
        self._planner = planner

    @rpc(pb.LaunchRequest, needs=LAUNCH, subject=subjects.new_sandbox, audits_any_refusal=True)
    async def Launch(self, request: pb.LaunchRequest, context: Context) -> pb.LaunchResponse:
        workload = await read.workload(request, request.command, may_hibernate=True)
        launch_io = LaunchIO(read.terminal(request), hibernator=self._hibernation)
        if launch_io.terminal and not workload.command:
            raise InvalidInputError("needs a command to run on it", field="terminal")
        sandbox = await self._launch(request, workload, launch_io, owned=False)
        info = await self._sandboxes.final(sandbox) if sandbox.has_ended else sandbox.summary
        return await views.about(pb.LaunchResponse, "sandbox", info)

    @rpc(pb.RunRequest, needs=LAUNCH, subject=subjects.new_sandbox, audits_any_refusal=True)
    async def Run(self, request: pb.RunRequest, context: Context) -> pb.RunResponse:
        workload = await read.workload(request, request.command, needs_command=True)
        launch_io, owned = LaunchIO(input=read.whole_input(request.stdin)), not request.request_id
        sandbox = await self._launch(request, workload, launch_io, owned=owned)
        kept = {Stream.STDOUT: bytearray(), Stream.STDERR: bytearray()}
        expected = 0
        try:
            async for output in sandbox.output.read(0, follow=True):
                if output.offset != expected:
                    break
                expected += len(output.data)
                kept[output.stream] += output.data[: _RUN_OUTPUT - len(kept[output.stream])]
            await sandbox.ended()
        finally:
            if owned:
                sandbox.stop(CALLER_LEFT)
        return await views.about(
            pb.RunResponse,
            "sandbox",
            await (sandbox.describe() if owned else self._sandboxes.final(sandbox)),
            stdout=bytes(kept[Stream.STDOUT]),
            stderr=bytes(kept[Stream.STDERR]),
            truncated=sum(map(len, kept.values())) < sandbox.output.end,
        )

    @rpc(
        pb.RunStreamRequest,
        needs=LAUNCH,
        subject=lambda first: subjects.new_sandbox(first.start),
        audits_any_refusal=True,
    )
    async def RunStream(
        self, request_iterator: AsyncIterator[pb.RunStreamRequest], context: Context
    ) -> None:
        start = (await read.first(request_iterator, "start")).start
        if start.no_command and (start.command or start.HasField("terminal")):
            raise InvalidInputError("does not go with a command or a terminal", field="no_command")
        workload = await read.workload(start, start.command, needs_command=not start.no_command)
        relay = _Relay(context, pb.RunStreamResponse, EventQueue())
        launch_io = LaunchIO(
            read.terminal(start), relay.input_of(start, request_iterator), relay.events
        )
        with contextlib.closing(relay.events):
            wait = read.wait_for_room(start.wait_for_room)
            sandbox = await self._launches.launch(
                workload, launch_io, owned=True, wait_for_room=wait
            )
            try:
                await context.write(
                    await views.about(pb.RunStreamResponse, "started", sandbox.summary)
                )
                await relay.send_events()
            finally:
                sandbox.stop(CALLER_LEFT)
        await context.write(
            await views.about(pb.RunStreamResponse, "ended", await sandbox.describe())
        )

    @rpc(
        pb.ExecRequest,
        needs=LAUNCH,
        subject=lambda first: subjects.command_in_sandbox(first.start),
        audit_quotas=TO_START,
    )
    async def Exec(self, request_iterator: AsyncIterator[pb.ExecRequest], context: Context) -> None:
        start = (await read.first(request_iterator, "start")).start
        is_large = start.ByteSize() > read.LARGE_BYTES
        invocation, timeout = await fair_share.run_if(is_large, read.invocation, start)
        relay = _Relay(context, pb.ExecResponse, EventQueue())
        source = relay.input_of(start, request_iterator)
        sandbox = await self._hibernation.awake(start.id, actor())
        execution = await sandbox.exec(invocation, source, relay.events, timeout)
        try:
            await relay.send(started=ExecStarted(execution.id))
            await relay.send_events()
        finally:
            execution.abandon()
        await relay.send(ended=await asyncio.shield(execution.outcome))

    @rpc(pb.AttachRequest, needs=READ_OR_LAUNCH, subject=subjects.sandbox)
    async def Attach(self, request: pb.AttachRequest, context: Context) -> None:
        sandbox = await self._hibernation.find(request.id)
        to_the_end, kind = request.follow or sandbox.has_ended, pb.AttachResponse
        await views.send_output(context, kind, sandbox.output, request.offset, follow=to_the_end)
        if to_the_end:
            await sandbox.wait()
            info = await self._sandboxes.final(sandbox)
            await context.write(await views.about(pb.AttachResponse, "ended", info))

    @rpc(pb.WaitRequest, needs=OBSERVE_READ_OR_LAUNCH, subject=subjects.sandbox)
    async def Wait(self, request: pb.WaitRequest, context: Context) -> pb.WaitResponse:
        sandbox = await self._hibernation.find(request.id)
        await sandbox.wait()
        return await views.about(pb.WaitResponse, "sandbox", await self._sandboxes.final(sandbox))

    @rpc(pb.SignalRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Signal(self, request: pb.SignalRequest, context: Context) -> pb.SignalResponse:
        number, consequence = read.signal_number(request.signal), ", so it has no running command"
        sandbox = await self._hibernation.awake(request.id, actor(), consequence)
        await sandbox.signal(number, request.exec_id, actor())
        return pb.SignalResponse()

    @rpc(pb.StopRequest, needs=LAUNCH, subject=subjects.sandbox)
    async def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        grace = request.grace_seconds if request.HasField("grace_seconds") else GRACE_SECONDS
        if not 0 <= grace <= _MAX_GRACE_SECONDS:
            problem = f"must be from 0 to {_MAX_GRACE_SECONDS}"
            raise InvalidInputError(problem, field="grace_seconds")
        sandbox = await self._hibernation.stop(request.id, grace, actor())
        return await views.about(pb.StopResponse, "sandbox", await self._sandboxes.final(sandbox))

    @rpc(pb.PauseRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Pause(self, request: pb.PauseRequest, context: Context) -> pb.PauseResponse:
        sandbox = await self._hibernation.awake(request.id, actor())
        await asyncio.shield(sandbox.set_paused(True, actor()))
        return await views.about(pb.PauseResponse, "sandbox", sandbox.summary)

    @rpc(pb.UnpauseRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Unpause(self, request: pb.UnpauseRequest, context: Context) -> pb.UnpauseResponse:
        sandbox = await self._hibernation.awake(request.id, actor(), is_explicit=True)
        await asyncio.shield(sandbox.set_paused(False, actor()))
        return await views.about(pb.UnpauseResponse, "sandbox", sandbox.summary)

    @rpc(pb.SetTimeoutRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_START)
    async def SetTimeout(
        self, request: pb.SetTimeoutRequest, context: Context
    ) -> pb.SetTimeoutResponse:
        if not (seconds := read.duration(request.timeout, "timeout")):
            raise InvalidInputError("is missing; write one like 90s or 1h", field="timeout")
        move = Sandbox.set_awake_timeout if request.awake else Sandbox.set_timeout
        change = functools.partial(move, seconds=seconds, actor=actor())
        sandbox = await self._hibernation.set_terms(
            request.id, actor(), change, is_explicit=request.awake
        )
        return await views.about(pb.SetTimeoutResponse, "sandbox", sandbox.summary)

    @rpc(pb.HibernateRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Hibernate(
        self, request: pb.HibernateRequest, context: Context
    ) -> pb.HibernateResponse:
        info = await self._hibernation.hibernate(request.id, actor())
        return await views.about(pb.HibernateResponse, "sandbox", info)

    @rpc(pb.GetRequest, needs=OBSERVE_READ_OR_LAUNCH, subject=subjects.sandbox)
    async def Get(self, request: pb.GetRequest, context: Context) -> pb.GetResponse:
        info = await self._sandboxes.final(await self._hibernation.find(request.id))
        return await views.about(pb.GetResponse, "sandbox", info)

    @rpc(pb.ListRequest, needs=OBSERVE_READ_OR_LAUNCH, subject=subjects.visible)
    async def List(self, request: pb.ListRequest, context: Context) -> pb.ListResponse:
        read.labels(request.labels)
        may, asleep = callers.current.get().may, None
        # During a stall, an operator needs to see what runs more than ever.
        with contextlib.suppress(TimeoutError):
            asleep = await self._hibernation.listed(lambda a: may(OBSERVE_READ_OR_LAUNCH, agent=a))
        # The volume knows better than an earlier result whether a sandbox has hibernated.
        ended = self._sandboxes.ended() if request.all else []
        known: dict[str, AnySandbox] = {e.id: e for e in ended if e.summary.state is State.ENDED}
        known |= {each.id: each for each in asleep or ()}
        known |= {each.id: each for each in self._sandboxes.live()}
        page = await fair_share.run(views.page_of, [*known.values()], request)
        page.lacks_hibernated = asleep is None
        return page

    @rpc(pb.WatchRequest, needs=OBSERVE_READ_OR_LAUNCH, subject=subjects.visible_of_sandbox)
    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:
        if (labels := read.labels(request.labels)) and request.id:
            raise InvalidInputError("is given beside `id`; keep one", field="labels")
        only = (await self._hibernation.find(request.id)).summary if request.id else None
        async with contextlib.aclosing(views.events_of(self._sandboxes, only, labels)) as events:
            async for event in events:
                if event.sandbox:
                    response = await views.about(
                        pb.WatchResponse, "sandbox", event.sandbox, id=event.id
                    )
                else:
                    response = to_message(pb.WatchResponse, id=event.id, verdict=event.verdict)
                await context.write(response)

    @rpc(pb.PlanRequest, needs=READ_LAUNCH_OR_GOVERN, subject=subjects.new_sandbox)
    async def Plan(self, request: pb.PlanRequest, context: Context) -> pb.PlanResponse:
        workload = await read.workload(request, request.command, may_hibernate=True)
        plan = await self._planner.plan(workload)
        return await fair_share.run(to_message, pb.PlanResponse, plan=plan)

    @rpc(
        pb.UploadRequest,
        needs=LAUNCH,
        subject=lambda first: subjects.sandbox(first.target),
        audit_quotas=TO_START,
    )
    async def Upload(
        self, request_iterator: AsyncIterator[pb.UploadRequest], context: Context
    ) -> pb.UploadResponse:
        request = await read.first(request_iterator, "target")
        target = read.upload_target(request.target)
        sandbox = await self._hibernation.awake(request.target.id, actor())
        async with sandbox.file_session(actor(), upload=read.for_trail(target.path)) as session:
            await upload(session, target, read.upload_data(request, request_iterator))
        return pb.UploadResponse()

    @rpc(pb.DownloadRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_FINISH)
    async def Download(self, request: pb.DownloadRequest, context: Context) -> None:
        path = read.sandbox_path(request)
        sandbox = await self._hibernation.awake(request.id, actor())
        async with (
            sandbox.file_session(actor(), download=read.for_trail(path)) as session,
            contextlib.aclosing(download(session, path)) as pieces,
        ):
            async for piece in pieces:
                await context.write(
                    pb.DownloadResponse(
                        data=piece.data,
                        directory=piece.directory,
                        mode=piece.mode,
                        modified=piece.modified,
                    )
                )

    @rpc(pb.SetEgressRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_START)
    async def SetEgress(
        self, request: pb.SetEgressRequest, context: Context
    ) -> pb.SetEgressResponse:
        rules = await fair_share.run(read.rules, request)
        change = functools.partial(Sandbox.set_egress, rules=rules, actor=actor())
        # The call counts against its limits for as long as its rules are held, even if it is left.
        await aio.seen_through(self._hibernation.set_terms(request.id, actor(), change))
        return pb.SetEgressResponse()

    @rpc(pb.AllowEgressRequest, needs=LAUNCH, subject=subjects.sandbox, audit_quotas=TO_START)
    async def AllowEgress(
        self, request: pb.AllowEgressRequest, context: Context
    ) -> pb.AllowEgressResponse:
        host = decode(HostPattern, request.host, field="host")
        seconds = read.duration(request.duration, "duration") or 0

        async def change(sandbox: Sandbox) -> None:
            await self._planner.require_outer_layers_allow(sandbox.context, host)
            await sandbox.allow_egress(host, seconds, actor())

        await aio.seen_through(self._hibernation.set_terms(request.id, actor(), change))
        return pb.AllowEgressResponse()

    @rpc(pb.GetEgressRequest, needs=READ_OR_LAUNCH, subject=subjects.sandbox)
    async def GetEgress(
        self, request: pb.GetEgressRequest, context: Context
    ) -> pb.GetEgressResponse:
        sandbox = await self._hibernation.find(request.id)
        if not isinstance(sandbox, Sandbox) or sandbox.has_ended:
            raise SandboxStateError(f"sandbox {sandbox.id} is not live, so it has no rules")
        rules = sandbox.egress.lasting_rules
        return await fair_share.run(to_message, pb.GetEgressResponse, rules=rules)

    @rpc(
        pb.PortForwardRequest,
        needs=LAUNCH,
        subject=lambda first: subjects.sandbox(first.target),
        audit_quotas=TO_START,
    )
    async def PortForward(
        self, request_iterator: AsyncIterator[pb.PortForwardRequest], context: Context
    ) -> None:
        first = await read.first(request_iterator, "target")
        if not 0 < first.target.port < 65536:
            raise InvalidInputError("must be from 1 to 65535", field="port")
        sandbox = await self._hibernation.awake(first.target.id, actor())
        async with sandbox.connection_to(first.target.port, actor()) as connection:
            await port_forward.relay(connection, first.data, request_iterator, context)

    async def _launch(
        self,
        request: pb.LaunchRequest | pb.RunRequest,
        workload: Workload,
        launch_io: LaunchIO,
        *,
        owned: bool,
    ) -> AnySandbox:
        wait = read.wait_for_room(request.wait_for_room)
        if key := await read.request_key(request):
            return await self._launches.launch_once(workload, launch_io, key, wait_for_room=wait)
        return await self._launches.launch(workload, launch_io, owned=owned, wait_for_room=wait)


class _Relay:
    """A relay passes a caller's input to a command, and the command's events to the caller."""

    def __init__(self, context: Context, response: type[Message], events: EventQueue) -> None:
        self._context = context
        self._response = response
        self._error: NodeagentError | None = None
        self.events = events

    def input_of(
        self,
        start: pb.RunStart | pb.ExecStart,
        rest: AsyncIterator[pb.RunStreamRequest | pb.ExecRequest],
    ) -> Input:
        if start.no_input:
            return read.whole_input(b"")
        return read.streamed_input(rest, self.events, self._fail)

    def _fail(self, error: NodeagentError) -> None:
        self._error = error
        self.events.close()

    async def send(self, **event: object) -> None:
        await self._context.write(to_message(self._response, **event))

    async def send_events(self) -> None:
        """Sends events until the command ends, and raises if the caller's input was at fault."""
        async for event in self.events:
            if isinstance(event, Output):
                await self.send(output=event)
            else:
                await self.send(verdict=event)
        if self._error:
            raise self._error
