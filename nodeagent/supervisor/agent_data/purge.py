"""Erases all that the volume has of an agent, but for its audit rows and its part in totals."""

import contextlib
import secrets

from nodeagent.model.errors import InUseError, NodeagentError, NotFoundError, UnauthorizedError
from nodeagent.model.governance import AgentData
from nodeagent.supervisor.agent_data.export import require_agent
from nodeagent.supervisor.agent_data.listing import AgentListing
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.node.usage import UsageRecorder
from nodeagent.supervisor.review.store import HeldChangeStore
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.snapshots.budget import SpaceBudget
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.snapshots.snapshots import Snapshots
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import results, snapshots, writes
from nodeagent.supervisor.volume.agent_use import Use
from nodeagent.supervisor.volume.marks import call_name
from nodeagent.supervisor.volume_steps import to_the_end


class Purger:
    """The purger removes the agent's own directory last, so a purge that died can be repeated."""

    def __init__(
        self,
        *,
        planner: LaunchPlanner,
        sandboxes: SandboxRegistry,
        snapshots: Snapshots,
        hibernation: Hibernation,
        held_changes: HeldChangeStore,
        usage: UsageRecorder,
        saver: Saver,
        budget: SpaceBudget,
        storage: Storage,
        trail: Trail,
    ) -> None:
        self._planner = planner
        self._sandboxes = sandboxes
        self._snapshots = snapshots
        self._hibernation = hibernation
        self._held_changes = held_changes
        self._usage = usage
        self._saver = saver
        self._budget = budget
        self._storage = storage
        self._trail = trail
        self._last_purge: bytes | None = None

    async def purge(self, agent: str, actor: str, reason: str, *, may_weaken: bool) -> AgentData:
        """Shield it from the caller's cancellation."""
        storage, directory = self._storage, self._storage.layout.agent(agent)
        await storage.run(require_agent, storage, agent)
        (data,) = await to_the_end(
            AgentListing(storage, self._planner.team_of).described(agent.__eq__)
        )
        if data.has_policy and not may_weaken:
            raise UnauthorizedError(f"{actor} lacks weaken, and a purge removes the agent's policy")
        async with storage.using_agent(agent, call_name(), Use.AGENT_ALONE):
            await storage.run(self._require_unused, agent)
            fields: Row = {"agent": agent, "reason": reason, "had_policy": data.has_policy}
            async with (
                audited(
                    storage, self._trail, "agent.purge", directory, actor=actor, **fields
                ) as change,
                change.once_recorded(),
            ):
                await self._remove_what_lies_elsewhere(agent, actor)
                trashed = await storage.run(storage.layout.move_to_trash, directory)
        self._planner.invalidate(agent)
        await storage.erase(trashed)
        # Another node may have written once more, while the agent still seemed to exist.
        await to_the_end(self._usage.files.anonymize(agent))
        await self._saver.collect()
        self._budget.note_changed(agent)
        return data

    async def follow_other_nodes(self) -> None:
        """Forgets the results of agents that another node has purged."""

        def read() -> bytes:
            with contextlib.suppress(FileNotFoundError):
                return self._storage.layout.last_purge.read_bytes()
            return b""

        latest = await self._storage.run_quick(read)
        if self._last_purge not in (None, latest):
            await self._sandboxes.forget_purged()
            self._saver.collect_soon()
        self._last_purge = latest

    def _require_unused(self, agent: str) -> None:
        """A node of the first release leaves no marks, but it does hold leases."""
        layout, leases = self._storage.layout, self._storage.leases
        for session in layout.sessions(agent):
            if leases.latest(layout.lease(agent, session)).is_live:
                raise InUseError(f"the session {session} of {agent} is in use; stop it first")
        for sandbox in self._storage.hibernated.all(agent.__eq__):
            if sandbox.claim.is_live:
                raise InUseError(f"sandbox {sandbox.record.info.id} is awake; stop it first")
        for each in snapshots.taken_from(layout, agent):
            self._storage.marks.require_unused(each.directory, f"the snapshot {each.info.name}")

    async def _remove_what_lies_elsewhere(self, agent: str, actor: str) -> None:
        storage, end = self._storage, outcomes.stopped("its agent was purged")
        for sandbox in await to_the_end(storage.hibernated.all(agent.__eq__)):
            try:
                await self._hibernation.discard(sandbox.record.info.id, end, actor)
            except NotFoundError:
                raise InUseError(f"sandbox {sandbox.record.info.id} is waking; try again") from None
        for snapshot in await storage.run(snapshots.taken_from, storage.layout, agent):
            with contextlib.suppress(NotFoundError):
                await self._snapshots.delete(snapshot, actor)
        for ending in [each for each in self._sandboxes.live() if each.summary.agent == agent]:
            await ending.ended()  # It has let go of the agent, or is about to be refused it.
        await self._held_changes.discard_all_of(agent)
        ended = self._sandboxes.ended()
        await self._sandboxes.forget(each.id for each in ended if each.summary.agent == agent)
        await to_the_end(results.remove_all_of(storage.layout, agent))
        with contextlib.suppress(NodeagentError):  # A purge must work on a full volume.
            await self._usage.flush(lambda owner: owner.agent == agent)
        await to_the_end(self._usage.files.anonymize(agent))
        await storage.run(writes.replace, storage.layout.last_purge, secrets.token_hex(8).encode())
