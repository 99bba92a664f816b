"""Saves a sandbox, wakes it or discards it. Each step changes the volume under the lease."""

import contextlib
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from nodeagent.model.errors import (
    LimitError,
    NodeagentError,
    SandboxStateError,
)
from nodeagent.model.status import Outcome, SandboxInfo, State
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.sandboxes import naming_fields
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.ended import EndedSandbox
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.launch_io import Hibernator, LaunchIO, Waking
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.budget import Bound, SpaceBudget
from nodeagent.supervisor.snapshots.hibernation import records
from nodeagent.supervisor.snapshots.hibernation.leases import SandboxLeases
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import hibernated, saved
from nodeagent.supervisor.volume.hibernated import Saved
from nodeagent.supervisor.volume.spool import UnnamedSpool


class Steps:
    """Whoever calls these must run only one at a time for each sandbox, through `Transitions`."""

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
        leases: SandboxLeases,
    ) -> None:
        self._settings = settings
        self._sandboxes = sandboxes
        self._launches = launches
        self._storage = storage
        self._saver = saver
        self._budget = budget
        self._trail = trail
        self._leases = leases

    async def save(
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

    async def drop_awake_deadline(self, sandbox_id: str) -> None:
        async with self._leases.held(sandbox_id) as (lease, found):
            if found:
                record = replace(found.record, info=replace(found.record.info, awake_deadline=None))
                store = self._storage.hibernated
                await self._storage.run(store.replace_record, record, lambda: lease.is_held)

    async def store_terms(self, sandbox: Sandbox) -> None:
        """Puts its present rules and deadline into its last save, if it has one."""

        def restate(lease: LeaseKeeper) -> None:
            if found := (store := self._storage.hibernated).find(sandbox.id):
                record = records.with_terms_of(sandbox, found.record)
                store.replace_record(record, lambda: lease.is_held)

        if lease := self._leases.of_live.get(sandbox.id):
            async with self._leases.writing_record(sandbox.id):
                await self._storage.run(restate, lease)

    async def wake(self, sandbox_id: str, actor: str, hibernator: Hibernator) -> None:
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
                hibernator=hibernator,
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

    async def discard(self, sandbox_id: str, end: Outcome | None, actor: str) -> None:
        """With no `end` it is for its age, which a save on another node may just have renewed."""
        async with self._leases.held(sandbox_id) as (lease, found):
            if not found or not (end := end or self.end_for_age(found)):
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
        await self._sandboxes.add_discarded(self.without_output(info))

    def end_for_age(self, found: Saved) -> Outcome | None:
        return records.end_for_age(found.record.info, self._settings.config.retention.hibernated)

    def without_output(self, info: SandboxInfo) -> EndedSandbox:
        spool = UnnamedSpool(self._storage.layout.root)
        return EndedSandbox(info, OutputLog.restored(spool, self._storage.run, 0, 0), None)
