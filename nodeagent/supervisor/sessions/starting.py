"""Starts a turn: takes its session, finds what its harness knows, and launches that."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from nodeagent.model.errors import NodeagentError, VolumeError
from nodeagent.model.spec import Workload
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.planning.egress_plan import usable_secret
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sessions import items, responses
from nodeagent.supervisor.sessions.endpoint import require_reachable
from nodeagent.supervisor.sessions.handover import UnseenTurns
from nodeagent.supervisor.sessions.harnesses import ADAPTERS
from nodeagent.supervisor.sessions.launch import TurnRequest, workload_for
from nodeagent.supervisor.sessions.record import (
    HarnessState,
    SessionRecord,
    TurnHeader,
    new_response_id,
)
from nodeagent.supervisor.sessions.transcript import Transcript, new_item_id
from nodeagent.supervisor.sessions.turn import Turn
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage


class TurnStarter:
    """The starter checks a request for a turn, takes its session, and launches its harness."""

    def __init__(
        self,
        launches: Launches,
        planner: LaunchPlanner,
        settings: LiveSettings,
        storage: Storage,
        space: SpaceWatch,
    ) -> None:
        self._launches = launches
        self._planner = planner
        self._settings = settings
        self._storage = storage
        self._space = space

    async def start(self, record: SessionRecord, request: TurnRequest) -> Turn:
        request = await self._require_allowed(request)
        storage, harness = self._storage, request.chosen()
        kind = harness.kind_as(request.harness)
        async with contextlib.AsyncExitStack() as unless_started:
            lease_keeper = await storage.take_lease(request.agent, request.session)
            unless_started.push_async_callback(lease_keeper.release)
            count, last = await storage.run(record.latest)
            if not count and not await storage.run(record.home.exists):
                unless_started.push_async_callback(_remove_unused, storage, record)
            number, states = count + 1, last.harnesses if last else {}
            state = states.get(request.harness)
            if not state or state.kind != kind or request.fresh:
                state = states[request.harness] = HarnessState(kind)
            if state.seen and not await storage.run(record.home.is_dir):
                raise VolumeError(
                    f"the home of the {record} is gone, and {request.harness}'s state with it; "
                    "restore it, or start the harness anew from the record with --fresh"
                )
            adapter = ADAPTERS[kind](harness, state.resume_id, is_resuming=bool(state.seen))
            prompt = items.message(request.prompt, "user")
            prompt["id"] = new_item_id(prompt)
            unseen = UnseenTurns(range(state.seen + 1, number), record.turn)
            stdin = await storage.run(adapter.stdin, prompt, unseen)
            transcript = Transcript(adapter, kind, number)
            turn = Turn(storage, self._space, record, number, lease_keeper, transcript)
            unless_started.push_async_callback(turn.abandon)

            async def begin(sandbox_id: str) -> None:
                metadata = {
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
                await turn.begin(
                    TurnHeader([prompt], response, states, lease_keeper.claim, request.request_id)
                )

            launch_io = LaunchIO(
                input=_once(stdin), events=turn.events, lease_keeper=lease_keeper, on_built=begin
            )
            turn.attach(await self._launches.launch(workload_for(request, adapter), launch_io))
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
        adapter = ADAPTERS[harness.kind_as(request.harness)](harness)
        plan = await self._planner.plan(workload_for(request, adapter))
        await require_reachable(adapter, plan, self._settings.network, request.field)
        return request


async def _remove_unused(storage: Storage, record: SessionRecord) -> None:
    """Removes a session that only this refused turn has made."""
    with contextlib.suppress(NodeagentError):
        await storage.erase(await storage.run(storage.layout.move_to_trash, record.directory))


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
