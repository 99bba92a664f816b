"""Finds a sandbox on any node of the volume, and decides when to save, wake or discard it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from datetime import datetime

from nodeagent.linux import aio
from nodeagent.model.errors import (
    NodeagentError,
    NotFoundError,
    SandboxStateError,
)
from nodeagent.model.status import Outcome, SandboxInfo, State
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.ended import AnySandbox, EndedSandbox
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.registry import SandboxRegistry, unknown_sandbox
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.budget import SpaceBudget
from nodeagent.supervisor.snapshots.hibernation import records
from nodeagent.supervisor.snapshots.hibernation.leases import SandboxLeases, elsewhere
from nodeagent.supervisor.snapshots.hibernation.steps import Steps
from nodeagent.supervisor.snapshots.hibernation.transitions import Transitions
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.snapshots.snapshots import RETENTION
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.hibernated import Saved
from nodeagent.supervisor.volume_steps import to_the_end

_log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.1
_LIST_PATIENCE_SECONDS = 10


class Hibernation:
    """This is the `Hibernator` of the node's sandboxes. It also finds one by its id."""

    def __init__(
        self,
        settings: LiveSettings,
        *,
        sandboxes: SandboxRegistry,
        launches: Launches,
        storage: Storage,
        saver: Saver,
        budget: SpaceBudget,
        trail: Trail,
    ) -> None:
        self._sandboxes = sandboxes
        self._storage = storage
        self._saver = saver
        self._leases = SandboxLeases(storage, saver)
        self._transitions = Transitions()
        self._steps = Steps(
            settings,
            sandboxes=sandboxes,
            launches=launches,
            storage=storage,
            saver=saver,
            budget=budget,
            trail=trail,
            leases=self._leases,
        )

    async def owner_of(self, sandbox_id: str) -> SandboxInfo | None:
        """Describes it well enough to judge a caller by, wherever it is. It changes nothing."""
        if here := self._sandboxes.get(sandbox_id):
            return here.summary
        found = await self._storage.run_quick(self._storage.hibernated.find, sandbox_id)
        return found.record.info if found else None

    async def find(self, sandbox_id: str) -> AnySandbox:
        """Returns it as it is, and wakes nothing. A live one may be about to hibernate."""
        while True:
            here = self._sandboxes.get(sandbox_id)
            if isinstance(here, Sandbox) or (here and not here.summary.hibernate):
                return here
            if await self._transitions.wait_for(sandbox_id):
                continue
            found = await self._storage.run_quick(self._storage.hibernated.find, sandbox_id)
            if sandbox_id in self._transitions or self._sandboxes.get(sandbox_id) is not here:
                continue
            if not found:
                if here and here.summary.state is State.ENDED:
                    return here
                raise unknown_sandbox(sandbox_id)
            if found.claim.is_live:
                raise elsewhere(sandbox_id, found)
            if self._steps.end_for_age(found):
                await self._transitions.run(
                    sandbox_id, self._steps.discard(sandbox_id, None, RETENTION)
                )
            elif here and here.summary.state is State.HIBERNATED and records.is_of(found, here):
                here.set_awake_deadline(found.record.info.awake_deadline)
                return here
            else:
                return self._steps.without_output(records.shown(found))

    async def awake(
        self, sandbox_id: str, actor: str, consequence: str = "", *, is_explicit: bool = False
    ) -> Sandbox:
        """Returns the live sandbox, and first wakes it if it has hibernated."""
        while True:
            found = await self.find(sandbox_id)
            if await self._transitions.wait_for(sandbox_id):
                continue
            if isinstance(found, Sandbox):
                return found
            if found.summary.state is not State.HIBERNATED:
                raise SandboxStateError(f"sandbox {sandbox_id} has ended{consequence}")
            if found.summary.explicit_wake and not is_explicit:
                raise SandboxStateError(
                    f"sandbox {sandbox_id} is hibernated, and has `explicit_wake`; unpause it first"
                )
            await self._transitions.run(sandbox_id, self._steps.wake(sandbox_id, actor, self))

    async def set_terms(
        self,
        sandbox_id: str,
        actor: str,
        change: Callable[[Sandbox], Awaitable[None]],
        *,
        is_explicit: bool = False,
    ) -> Sandbox:
        """Changes its rules or its deadline, in its last save too, so that no crash undoes that."""

        async def change_both() -> None:
            await change(sandbox)
            await self._steps.store_terms(sandbox)

        sandbox = await self.awake(sandbox_id, actor, is_explicit=is_explicit)
        if sandbox.summary.hibernate:
            await self._transitions.run(sandbox_id, change_both())
        else:
            await change(sandbox)
        return sandbox

    async def hibernate(self, sandbox_id: str, actor: str) -> SandboxInfo:
        while True:
            found = await self.find(sandbox_id)
            if await self._transitions.wait_for(sandbox_id):
                continue
            if found.summary.state is State.HIBERNATED:
                if found.summary.awake_deadline:  # It had idled, or its node had drained.
                    await self._transitions.run(
                        sandbox_id, self._steps.drop_awake_deadline(sandbox_id)
                    )
                    found = await self.find(sandbox_id)
                return found.summary
            if not isinstance(found, Sandbox):
                raise SandboxStateError(f"sandbox {sandbox_id} has ended")
            if not found.summary.hibernate:
                raise SandboxStateError(f"sandbox {sandbox_id} was launched without `hibernate`")
            await self._transitions.run(
                sandbox_id, self._steps.save(found, actor, stops_awake_time=True)
            )
            await self._saver.until_warm(self._storage.hibernated.directory(sandbox_id))
            return found.summary

    async def stop(self, sandbox_id: str, grace: float, actor: str) -> AnySandbox:
        """Ends it for good, in whatever state it is. A caller that leaves does not undo that."""
        end = outcomes.stopped("stopped on request")
        if not (found := await self.find(sandbox_id)).summary.hibernate:
            found.stop(end, grace, actor)
            await found.wait()
            return found
        stopping = aio.spawn(self._stop_and_discard(sandbox_id, end, grace, actor))
        stopping.add_done_callback(lambda _: stopping.cancelled() or stopping.exception())
        return await asyncio.shield(stopping)

    async def _stop_and_discard(
        self, sandbox_id: str, end: Outcome, grace: float, actor: str
    ) -> AnySandbox:
        while True:
            (found := await self.find(sandbox_id)).stop(end, grace, actor)
            await found.wait()
            if isinstance(found, EndedSandbox) and found.summary.state is State.ENDED:
                return found
            if isinstance(found, EndedSandbox) and not await self._transitions.wait_for(sandbox_id):
                await self._transitions.run(sandbox_id, self._steps.discard(sandbox_id, end, actor))

    async def listed(self, is_wanted: Callable[[str], bool]) -> list[EndedSandbox]:
        """Returns the volume's hibernated sandboxes of those agents.

        Together with those that are live when it returns, they include any that this node saves or
        wakes while the volume is being read. It raises TimeoutError if the volume has stalled.
        """

        def is_asleep(each: Saved) -> bool:
            is_between = each.record.info.id in changing and not each.awake_on
            return (is_between or not each.claim.is_live) and not self._steps.end_for_age(each)

        were_live, changing, found = self._sandboxes.live(), self._transitions.ids(), []
        async with asyncio.timeout(_LIST_PATIENCE_SECONDS):
            has_any = await self._storage.run_quick(self._storage.hibernated.ids)
        if has_any:
            saved = self._storage.hibernated.all(is_wanted)
            found = await to_the_end(saved, _LIST_PATIENCE_SECONDS)
        changing.update(self._transitions.ids())
        asleep = {each.record.info.id: records.shown(each) for each in found if is_asleep(each)}
        for info in (each.summary for each in were_live):
            if info.state is State.HIBERNATED and is_wanted(info.agent):
                asleep[info.id] = info
        return [*map(self._steps.without_output, asleep.values())]

    async def save_all(self, time_is_up: asyncio.Event) -> None:
        """Saves each sandbox once it is not busy, or else at the end of a drain's time.

        No files are lost for a quota's sake then, but the volume's floor still holds.
        """

        async def save(sandbox: Sandbox) -> None:
            while sandbox.is_busy and not time_is_up.is_set():
                await aio.next_tick(_DRAIN_POLL_SECONDS)
            while await self._transitions.wait_for(sandbox.id):
                pass
            try:
                if not sandbox.has_ended:
                    await self._transitions.run(
                        sandbox.id, self._steps.save(sandbox, "", is_draining=True)
                    )
            except NodeagentError as error:
                problem = f"the node shut down, and could not save the sandbox: {error}"
                sandbox.stop(outcomes.stopped(problem))
                _log.error("%s", problem, extra={"sandbox": sandbox.id})

        async with asyncio.TaskGroup() as saves:
            for sandbox in (each for each in self._sandboxes.live() if each.summary.hibernate):
                with fair_share.charged_to(f"saving for {sandbox.summary.team}"):
                    saves.create_task(save(sandbox))

    async def discard(self, sandbox_id: str, end: Outcome | None, actor: str) -> None:
        """Is for a sandbox that is not awake. It raises NotFoundError if it is, on another node."""
        while await self._transitions.wait_for(sandbox_id):
            pass
        await self._transitions.run(sandbox_id, self._steps.discard(sandbox_id, end, actor))

    async def sweep(self) -> None:
        """Discards those that are past their time, and what a crash has left of a first save."""
        store = self._storage.hibernated
        for found in await to_the_end(store.all()):
            if not found.claim.is_live and self._steps.end_for_age(found):
                with contextlib.suppress(NotFoundError):
                    await self.discard(found.record.info.id, None, RETENTION)
        for sandbox_id in await to_the_end(store.unfinished()):
            with contextlib.suppress(NotFoundError):
                async with self._leases.held(sandbox_id):
                    pass

    def on_idle(self, sandbox_id: str) -> None:
        async def save(sandbox: Sandbox, seen: object) -> None:
            try:
                await self._steps.save(sandbox, "", unless=lambda: sandbox.activity() != seen)
                sandbox.stay_awake()
            except NodeagentError as error:
                _log.warning("cannot hibernate: %s", error, extra={"sandbox": sandbox_id})
                sandbox.stay_awake(f"it is idle, but cannot hibernate: {error}")

        sandbox = self._sandboxes.find(sandbox_id)
        assert isinstance(sandbox, Sandbox)
        if sandbox_id in self._transitions:
            return sandbox.stay_awake()
        with fair_share.charged_to(f"saving for {sandbox.summary.team}"):
            self._transitions.begin(sandbox_id, save(sandbox, sandbox.activity()))
        return None

    def on_awake_timeout(self, sandbox_id: str) -> None:
        async def save(sandbox: Sandbox, deadline: datetime | None) -> None:
            while await self._transitions.wait_for(sandbox_id):
                pass
            if sandbox.is_ending or sandbox.summary.awake_deadline != deadline:
                return
            try:
                await self._transitions.run(
                    sandbox_id, self._steps.save(sandbox, "", stops_awake_time=True)
                )
            except NodeagentError as error:
                problem = f"its awake_timeout passed, and it could not be saved: {error}"
                sandbox.stop(outcomes.stopped(problem))
                _log.warning("%s", problem, extra={"sandbox": sandbox_id})

        sandbox = self._sandboxes.find(sandbox_id)
        assert isinstance(sandbox, Sandbox)
        with fair_share.charged_to(f"saving for {sandbox.summary.team}"):
            aio.spawn(save(sandbox, sandbox.summary.awake_deadline))

    async def on_end(self, info: SandboxInfo, outcome: Outcome, stopped_by: str) -> None:
        await self._leases.on_end(info, outcome, stopped_by)
