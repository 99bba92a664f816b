"""Saves a sandbox and releases it, finds it again on any node of the volume, and wakes it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.errors import (
    LimitError,
    NodeagentError,
    NotFoundError,
    SandboxStateError,
)
from nodeagent.model.status import Outcome, SandboxInfo, State
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.sandboxes import naming_fields
from nodeagent.supervisor.audit.steps import to_the_end
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.ended import AnySandbox, EndedSandbox
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.registry import SandboxRegistry, unknown_sandbox
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.launch_io import LaunchIO, Waking
from nodeagent.supervisor.sandbox.output_log import OutputLog
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots import records
from nodeagent.supervisor.snapshots.budget import Bound, SpaceBudget
from nodeagent.supervisor.snapshots.leases import SandboxLeases, elsewhere
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.snapshots.snapshots import RETENTION
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import hibernated, saved
from nodeagent.supervisor.volume.hibernated import Saved
from nodeagent.supervisor.volume.spool import UnnamedSpool

_log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.1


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
        self._settings = settings
        self._sandboxes = sandboxes
        self._launches = launches
        self._storage = storage
        self._saver = saver
        self._budget = budget
        self._trail = trail
        self._leases = SandboxLeases(storage, saver)
        self._changes: dict[str, asyncio.Task[None]] = {}
        """For each id, the one saving, waking or discarding that is under way on this node."""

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
            if await self._wait_for_change(sandbox_id):
                continue
            found = await self._storage.run_quick(self._storage.hibernated.find, sandbox_id)
            if sandbox_id in self._changes or self._sandboxes.get(sandbox_id) is not here:
                continue
            if not found:
                if here and here.summary.state is State.ENDED:
                    return here
                raise unknown_sandbox(sandbox_id)
            if found.claim.is_live:
                raise elsewhere(sandbox_id, found)
            if self._end_for_age(found):
                await self._change(sandbox_id, self._discard(sandbox_id, None, RETENTION))
            elif here and here.summary.state is State.HIBERNATED and records.is_of(found, here):
                here.set_awake_deadline(found.record.info.awake_deadline)
                return here
            else:
                return self._without_output(records.shown(found))

    async def awake(
        self, sandbox_id: str, actor: str, consequence: str = "", *, is_explicit: bool = False
    ) -> Sandbox:
        """Returns the live sandbox, and first wakes it if it has hibernated."""
        while True:
            found = await self.find(sandbox_id)
            if await self._wait_for_change(sandbox_id):
                continue
            if isinstance(found, Sandbox):
                return found
            if found.summary.state is not State.HIBERNATED:
                raise SandboxStateError(f"sandbox {sandbox_id} has ended{consequence}")
            if found.summary.explicit_wake and not is_explicit:
                raise SandboxStateError(
                    f"sandbox {sandbox_id} is hibernated, and has `explicit_wake`; unpause it first"
                )
            await self._change(sandbox_id, self._wake(sandbox_id, actor))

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
            if lease := self._leases.of_live.get(sandbox_id):
                async with self._leases.writing_record(sandbox_id):
                    await self._storage.run(restate, lease)

        def restate(lease: LeaseKeeper) -> None:
            if found := (store := self._storage.hibernated).find(sandbox_id):
                record = records.with_terms_of(sandbox, found.record)
                store.replace_record(record, lambda: lease.is_held)

        sandbox = await self.awake(sandbox_id, actor, is_explicit=is_explicit)
        if sandbox.summary.hibernate:
            await self._change(sandbox_id, change_both())
        else:
            await change(sandbox)
        return sandbox

    async def hibernate(self, sandbox_id: str, actor: str) -> SandboxInfo:
        while True:
            found = await self.find(sandbox_id)
            if await self._wait_for_change(sandbox_id):
                continue
            if found.summary.state is State.HIBERNATED:
                if found.summary.awake_deadline:  # It had idled, or its node had drained.
                    await self._change(sandbox_id, self._drop_awake_deadline(sandbox_id))
                    found = await self.find(sandbox_id)
                return found.summary
            if not isinstance(found, Sandbox):
                raise SandboxStateError(f"sandbox {sandbox_id} has ended")
            if not found.summary.hibernate:
                raise SandboxStateError(f"sandbox {sandbox_id} was launched without `hibernate`")
            await self._change(sandbox_id, self._save(found, actor, stops_awake_time=True))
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
            if isinstance(found, EndedSandbox) and not await self._wait_for_change(sandbox_id):
                await self._change(sandbox_id, self._discard(sandbox_id, end, actor))

    async def listed(self, is_wanted: Callable[[str], bool]) -> list[EndedSandbox]:
        """Returns the volume's hibernated sandboxes of those agents.

        Together with those that are live when it returns, they include any that this node saves or
        wakes while the volume is being read.
        """

        def is_asleep(each: Saved) -> bool:
            is_between = each.record.info.id in changing and not each.awake_on
            return (is_between or not each.claim.is_live) and not self._end_for_age(each)

        were_live, changing, found = self._sandboxes.live(), {*self._changes}, []
        if await self._storage.run_quick(self._storage.hibernated.ids):
            found = await to_the_end(self._storage.hibernated.all(is_wanted))
        changing.update(self._changes)
        asleep = {each.record.info.id: records.shown(each) for each in found if is_asleep(each)}
        for info in (each.summary for each in were_live):
            if info.state is State.HIBERNATED and is_wanted(info.agent):
                asleep[info.id] = info
        return [*map(self._without_output, asleep.values())]

    async def save_all(self, time_is_up: asyncio.Event) -> None:
        """Saves each sandbox once it is not busy, or else at the end of a drain's time.

        No files are lost for a quota's sake then, but the volume's floor still holds.
        """

        async def save(sandbox: Sandbox) -> None:
            while sandbox.is_busy and not time_is_up.is_set():
                await aio.next_tick(_DRAIN_POLL_SECONDS)
            while await self._wait_for_change(sandbox.id):
                pass
            try:
                if not sandbox.has_ended:
                    await self._change(sandbox.id, self._save(sandbox, "", is_draining=True))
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
        while await self._wait_for_change(sandbox_id):
            pass
        await self._change(sandbox_id, self._discard(sandbox_id, end, actor))

    async def sweep(self) -> None:
        """Discards those that are past their time, and what a crash has left of a first save."""
        store = self._storage.hibernated
        for found in await to_the_end(store.all()):
            if not found.claim.is_live and self._end_for_age(found):
                with contextlib.suppress(NotFoundError):
                    await self.discard(found.record.info.id, None, RETENTION)
        for sandbox_id in await to_the_end(store.unfinished()):
            with contextlib.suppress(NotFoundError):
                async with self._leases.held(sandbox_id):
                    pass

    def on_idle(self, sandbox_id: str) -> None:
        async def save(sandbox: Sandbox, seen: object) -> None:
            try:
                await self._save(sandbox, "", unless=lambda: sandbox.activity() != seen)
                sandbox.stay_awake()
            except NodeagentError as error:
                _log.warning("cannot hibernate: %s", error, extra={"sandbox": sandbox_id})
                sandbox.stay_awake(f"it is idle, but cannot hibernate: {error}")

        sandbox = self._sandboxes.find(sandbox_id)
        assert isinstance(sandbox, Sandbox)
        if sandbox_id in self._changes:
            return sandbox.stay_awake()
        with fair_share.charged_to(f"saving for {sandbox.summary.team}"):
            self._begin(sandbox_id, save(sandbox, sandbox.activity()))
        return None

    def on_awake_timeout(self, sandbox_id: str) -> None:
        async def save(sandbox: Sandbox, deadline: datetime | None) -> None:
            while await self._wait_for_change(sandbox_id):
                pass
            if sandbox.is_ending or sandbox.summary.awake_deadline != deadline:
                return
            try:
                await self._change(sandbox_id, self._save(sandbox, "", stops_awake_time=True))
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

    async def _save(
        self,
        sandbox: Sandbox,
        actor: str,
        *,
        is_draining: bool = False,
        stops_awake_time: bool = False,
        unless: Callable[[], bool] = lambda: False,
    ) -> None:
        """If this fails, the sandbox goes on as it was."""

        async def bounds() -> list[Bound]:
            if is_draining:
                return []
            own = await self._saver.agents_limit(sandbox.context.policy)
            return own + await self._budget.of_team(plan.agent, credit=plan.limits.disk_bytes)

        await sandbox.started()
        plan = sandbox.context.plan
        async with (
            self._budget.granting(plan.agent, bounds) as grant,
            self._saver.packers.slot(),
            self._saver.staging() as staged,
        ):
            if unless():
                return
            async with sandbox.own_files(held_still=True) as (base, trees):
                await grant(1)
                packed = await sandbox.while_running(
                    self._saver.pack_sandbox(sandbox, base, trees, staged, grant, keeps_launch=True)
                )
                if packed.excess and not is_draining:
                    raise LimitError(packed.excess)
                record = await fair_share.run(
                    records.record_of, sandbox, packed, not stops_awake_time
                )
                await sandbox.while_running(self._storage.run(saved.sync, staged))
                await self._store(sandbox, record, staged, actor)
        await sandbox.wait()
        if sandbox.summary.state is State.HIBERNATED and not is_draining:
            base = saved.Base(self._storage.hibernated.directory(sandbox.id), record.files, {})
            self._saver.warm_cache_soon(base, plan.team)

    async def _store(
        self, sandbox: Sandbox, record: hibernated.Record, staged: Path, actor: str
    ) -> None:
        """Puts the record on the volume, and kills the sandbox, which is still held."""
        is_first, store = sandbox.id not in self._leases.of_live, self._storage.hibernated.store
        async with self._leases.writing_record(sandbox.id):
            try:
                if is_first:
                    self._leases.of_live[sandbox.id] = await self._leases.take(sandbox.id)
                lease = self._leases.of_live[sandbox.id]
                await self._storage.run(store, record, staged, lambda: lease.is_held)
                sandbox.trail.record("hibernate", actor=actor)
                sandbox.end_as_hibernated(actor, record.info.awake_deadline)
            except NodeagentError:
                if is_first and (unused := self._leases.of_live.pop(sandbox.id, None)):
                    with contextlib.suppress(NodeagentError):
                        await self._leases.remove(sandbox.id, unused)
                raise

    async def _drop_awake_deadline(self, sandbox_id: str) -> None:
        async with self._leases.held(sandbox_id) as (lease, found):
            if found:
                record = replace(found.record, info=replace(found.record.info, awake_deadline=None))
                store = self._storage.hibernated
                await self._storage.run(store.replace_record, record, lambda: lease.is_held)

    async def _wake(self, sandbox_id: str, actor: str) -> None:
        await self._launches.require_open()
        async with self._leases.held(sandbox_id) as (lease, found):
            if not found:
                return
            record, node = found.record, self._settings.options.node_name
            workload = await fair_share.run(records.workload_of, record, actor)
            await self._sandboxes.forget([sandbox_id])
            launch_io = LaunchIO(
                record.terminal,
                # A second waker would need the session's lease too, so that one guards both.
                lease_keeper=None if workload.session else lease,
                on_built=lambda _: self._storage.run(
                    self._storage.hibernated.note_awake, record, node
                ),
                hibernator=self,
                waking=Waking(record.info, found.base),
            )
            self._leases.of_live[sandbox_id] = lease
            try:
                sandbox = await self._launches.launch(workload, launch_io)
            except BaseException:
                self._leases.of_live.pop(sandbox_id, None)
                raise
        if end := sandbox.summary.outcome:
            raise SandboxStateError(
                f"sandbox {sandbox_id} ended as it woke: {end.message or end.reason}"
            )

    async def _discard(self, sandbox_id: str, end: Outcome | None, actor: str) -> None:
        """With no `end` it is for its age, which a save on another node may just have renewed."""
        async with self._leases.held(sandbox_id) as (lease, found):
            if not found or not (end := end or self._end_for_age(found)):
                return
            info = replace(
                found.record.info, state=State.ENDED, ended=datetime.now(UTC), outcome=end
            )
            fields = naming_fields(info.id, info.agent, info.labels)
            fields["reason"] = end.message
            async with audited(
                self._storage,
                self._trail,
                "hibernate.discard",
                found.directory,
                actor=actor,
                **fields,
            ):
                await self._leases.remove(sandbox_id, lease)
        await self._sandboxes.add_discarded(self._without_output(info))

    def _begin(self, sandbox_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await work
            finally:
                del self._changes[sandbox_id]

        assert sandbox_id not in self._changes
        self._changes[sandbox_id] = task = aio.spawn(run())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def _change(self, sandbox_id: str, work: Coroutine[Any, Any, None]) -> None:
        """Runs it to its end, even if the caller leaves."""
        await asyncio.shield(self._begin(sandbox_id, work))

    async def _wait_for_change(self, sandbox_id: str) -> bool:
        """Says whether there was one, after which the caller must look at the sandbox again."""
        if change := self._changes.get(sandbox_id):
            await asyncio.wait([change])
        return bool(change)

    def _end_for_age(self, found: Saved) -> Outcome | None:
        return records.end_for_age(found.record.info, self._settings.config.retention.hibernated)

    def _without_output(self, info: SandboxInfo) -> EndedSandbox:
        spool = UnnamedSpool(self._storage.layout.root)
        return EndedSandbox(info, OutputLog.restored(spool, self._storage.run, 0, 0), None)
