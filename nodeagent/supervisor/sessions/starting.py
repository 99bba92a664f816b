"""Starts a turn: takes its session, finds what its harness knows, and launches that."""

import asyncio
import contextlib
import functools
import time

from msgspec.structs import replace

from nodeagent.model.errors import (
    ConflictError,
    NodeagentError,
    NotFoundError,
    SessionBusyError,
    VolumeError,
)
from nodeagent.model.sessions import TurnInfo
from nodeagent.model.spec import HarnessKind, Workload
from nodeagent.supervisor import volume_steps
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.planning.egress_plan import usable_secret
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sessions import items, request_index, responses
from nodeagent.supervisor.sessions.endpoint import require_reachable
from nodeagent.supervisor.sessions.handover import UnseenTurns
from nodeagent.supervisor.sessions.harnesses.base import Adapter
from nodeagent.supervisor.sessions.launch import TurnRequest, workload_for
from nodeagent.supervisor.sessions.prompts import Prompt
from nodeagent.supervisor.sessions.record import (
    HarnessState,
    SessionRecord,
    TurnHeader,
    TurnReader,
    new_response_id,
)
from nodeagent.supervisor.sessions.transcript import Transcript
from nodeagent.supervisor.sessions.turn import Turn
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage


def adapters() -> dict[HarnessKind, type[Adapter]]:
    """Loads them at the first call, which a private node that takes no turn never makes."""
    from nodeagent.supervisor.sessions.harnesses.registry import ADAPTERS

    return ADAPTERS


class TurnStarter:
    """The starter checks a request for a turn, takes its session, and launches its harness."""

    def __init__(
        self,
        launches: Launches,
        planner: LaunchPlanner,
        settings: LiveSettings,
        storage: Storage,
        space: SpaceWatch,
        node_name: str = "",
    ) -> None:
        self._launches = launches
        self._planner = planner
        self._settings = settings
        self._storage = storage
        self._space = space
        self._node_name = node_name

    async def start(
        self, record: SessionRecord, request: TurnRequest, caller_left: asyncio.Event
    ) -> Turn | TurnInfo:
        """Returns a new turn, or tells of the one that the same request has already started."""
        if known := await _repeated(record, request):  # Even if this node would now refuse it.
            return known
        if request.after:  # So that a wrong id neither makes a session nor takes one.
            await volume_steps.step(record.find, request.after, keeps_items=False)
        allowing = functools.partial(self._require_allowed, request)
        request = await self._planner.with_image(allowing, caller_left)
        storage, harness = self._storage, request.chosen()
        kind = harness.kind_as(request.harness)
        async with contextlib.AsyncExitStack() as unless_started:
            lease_keeper = await take_session(storage, record)
            unless_started.push_async_callback(lease_keeper.release)
            if known := await _repeated(record, request):  # Another node may have run it meanwhile.
                return known
            count, last = await volume_steps.step(record.latest)
            if not count and not await storage.run(record.home.exists):
                unless_started.push_async_callback(_remove_unused, storage, record)
            if request.after:
                _require_latest(request.after, count, last)
            number, states = count + 1, last.harnesses if last else {}
            state = states.get(request.harness)
            # A harness that gave no id to resume it by has forgotten its earlier turns.
            has_forgotten = state and adapters()[kind].resume_ids and not state.resume_id
            if not state or state.kind != kind or request.fresh or has_forgotten:
                state = states[request.harness] = HarnessState(kind)
            if state.seen and not await storage.run(record.home.is_dir):
                raise VolumeError(
                    f"the home of the {record} is gone, and {request.harness}'s state with it; "
                    "restore it, or start the harness anew from the record with --fresh"
                )
            if count and not (last and last.header.indexed):
                await volume_steps.step(request_index.catch_up, record)
            adapter = adapters()[kind](harness, state.resume_id, is_resuming=bool(state.seen))
            adapter.report.instructions = state.instructions
            given = [item | {"id": items.new_id(item["type"])} for item in request.input]
            unseen = UnseenTurns(range(state.seen + 1, number), record.turn, record.size_of)
            transcript = Transcript(adapter, kind, number)
            turn = Turn(storage, self._space, record, number, lease_keeper, transcript)
            unless_started.push_async_callback(turn.abandon)

            async def begin(sandbox_id: str) -> None:
                metadata = {
                    **request.metadata,
                    "agent": request.agent,
                    "session": request.session,
                    "turn": str(number),
                    "harness": request.harness,
                    "sandbox": sandbox_id,
                    "handed_over": str(len(unseen.numbers)),
                }
                previous, model = last.info.id if last else None, harness.model or request.harness
                response = responses.new_response(
                    new_response_id(number), previous, model, int(time.time()), metadata
                )
                if request.request_id:
                    await storage.run(request_index.add, record, number, request.request_id)
                claim, node = lease_keeper.claim, self._node_name
                await turn.begin(
                    TurnHeader(given, response, states, claim, request.request_id, node, True)
                )

            launch_io = LaunchIO(
                input=turn.input.pieces(),
                events=turn.events,
                lease_keeper=lease_keeper,
                on_built=begin,
            )
            sandbox = await self._launches.launch(
                workload_for(request, adapter),
                launch_io,
                wait_for_room=request.wait_for_room,
                left=caller_left,
            )
            # The prompt is made only now, so that a turn which queues holds no earlier turns.
            as_items = kind is HarnessKind.COMMAND
            prompt = functools.partial(Prompt.of, given, number, unseen, as_items=as_items)
            turn.attach(sandbox, prompt, request.actor)
            unless_started.pop_all()
        return turn

    async def _require_allowed(self, request: TurnRequest) -> TurnRequest:
        """Refuses what it can before the session is made or taken, and fills in the policy."""
        await self._launches.require_open()
        filled = await self._planner.under_policy(Workload((), request.spec, request.agent))
        request = replace(request, spec=filled.spec)
        harness, config = request.chosen(), self._settings.config
        if harness.secret:
            usable_secret(harness.secret, request.agent, config, f"{request.field}.secret")
        for name, server in harness.mcp_servers.items():
            if server.secret:
                field = f"{request.field}.mcp_servers.{name}.secret"
                usable_secret(server.secret, request.agent, config, field)
        adapter = adapters()[harness.kind_as(request.harness)](harness)
        plan = await self._planner.plan(workload_for(request, adapter))
        await require_reachable(adapter, plan, self._settings.network, request.field)
        return request


def _require_latest(after: str, count: int, last: TurnReader | None) -> None:
    if not count:
        raise NotFoundError("the session has just been removed")
    if last is None or last.info.number != count:
        problem = "the record of the session's latest turn is lost, so it cannot be compared"
        raise VolumeError(problem, field="after")
    if last.info.id != after:
        problem = f"is not the session's latest turn, which is {last.info.id}; it cannot branch"
        raise ConflictError(problem, field="after", metadata={"latest": last.info.id})


async def _remove_unused(storage: Storage, record: SessionRecord) -> None:
    """Removes a session that only this refused turn has made."""
    with contextlib.suppress(NodeagentError):
        await storage.erase(await storage.run(storage.layout.move_to_trash, record.directory))


async def take_session(storage: Storage, record: SessionRecord) -> LeaseKeeper:
    """Takes the session's lease. If a turn has it, the error names that turn's node."""
    try:
        return await storage.take_lease(record.agent, record.session)
    except SessionBusyError as error:
        if node := await volume_steps.step(record.busy_node):
            message = error.message.replace("another node", f"another node, {node}")
            raise SessionBusyError(message, metadata={"node": node}) from None
        raise


async def _repeated(record: SessionRecord, request: TurnRequest) -> TurnInfo | None:
    if not request.request_id:
        return None
    return await volume_steps.step(request_index.repeated_turn, record, request)
