"""Takes a snapshot of an agent's workspace, and puts one back. Both copy it whole."""

import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from nodeagent.linux import aio, syscalls
from nodeagent.model.errors import (
    InUseError,
    InvalidInputError,
    NodeagentError,
    SandboxStateError,
    VolumeError,
)
from nodeagent.model.names import SnapshotName
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.spec import Spec, Workload
from nodeagent.supervisor.agent_data.export import require_agent
from nodeagent.supervisor.agent_data.files import KeptFiles
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.unpacker_link import Grant, Unpackers
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.sandbox import bases
from nodeagent.supervisor.snapshots.budget import Bound, SpaceBudget
from nodeagent.supervisor.snapshots.snapshots import SnapshotRequest, Snapshots
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Walks
from nodeagent.supervisor.volume import agents, layers, writes
from nodeagent.supervisor.volume.agent_use import Use
from nodeagent.supervisor.volume.marks import call_name
from nodeagent.supervisor.volume.saved import WORKSPACE
from nodeagent.supervisor.volume.snapshots import Snapshot


class Workspaces:
    """This has a workspace to itself, among all nodes, for as long as it copies it."""

    def __init__(
        self,
        *,
        files: KeptFiles,
        planner: LaunchPlanner,
        snapshots: Snapshots,
        unpackers: Unpackers,
        storage: Storage,
        walks: Walks,
        budget: SpaceBudget,
        trail: Trail,
    ) -> None:
        self._files = files
        self._planner = planner
        self._snapshots = snapshots
        self._unpackers = unpackers
        self._storage = storage
        self._walks = walks
        self._budget = budget
        self._trail = trail

    async def snapshot(self, agent: str, request: SnapshotRequest) -> SnapshotInfo:
        await self._files.allowed(agent, changes=False)
        await self._storage.run(require_agent, self._storage, agent)
        policy = await self._planner.policy_of(agent)
        async with self._alone(agent) as uid:
            return await self._snapshots.take_of_workspace(agent, policy, uid, request)

    async def restore(self, agent: str, name: str, actor: str) -> None:
        """It unpacks beside the workspace, so a failure or a crash leaves that as it was."""

        async def bounds() -> list[Bound]:
            freed = await storage.run(agents.last_size, workspace) or 0
            own = [] if is_undo else [self._files.disk_limit(agent, spec, workspace, 0)]
            return own + await self._budget.of_team(agent, credit=freed)

        spec = await self._files.allowed(agent, changes=True)
        storage, snapshot = self._storage, await self._planner.find_snapshot(name, agent)
        if not (is_undo := snapshot.info.agent == agent and not snapshot.info.sandbox):
            fork = Workload(spec=Spec(snapshot=SnapshotName(name)), agent=agent)
            await self._planner.under_policy(fork)  # Other files need the grant that a fork would.
        if WORKSPACE not in snapshot.files.layers:
            why = "was taken as root, so its workspace is a part of its image"
            raise SandboxStateError(
                f"the snapshot {name} {why if snapshot.files.has_workspace else 'has no workspace'}"
            )
        workspace = storage.layout.workspace(agent)
        async with (
            self._alone(agent) as uid,
            bases.held_snapshot(storage, snapshot.base, call_name()),
        ):
            await self._erase_spares(workspace)
            try:
                async with self._budget.granting(agent, bounds) as grant:
                    async with self._then_synced():
                        copy = await self._unpack(snapshot, workspace, uid, grant)
                    await aio.seen_through(self._swap(agent, copy, name, actor))
                    directory = self._walks.directory(workspace, agent, uid)
                    with contextlib.suppress(NodeagentError):  # The next launch measures it too.
                        await self._walks.ask(directory, is_urgent=True).measurement()
            finally:
                await aio.seen_through(self._erase_spares(workspace))

    async def tidy(self, agent: str) -> None:
        """Erases the copies that a restore has left when its node died."""
        workspace = self._storage.layout.workspace(agent)
        with contextlib.suppress(InUseError):
            async with self._alone(agent):
                await self._erase_spares(workspace)

    def _alone(self, agent: str) -> contextlib.AbstractAsyncContextManager[int | None]:
        workspace = self._storage.layout.workspace(agent)
        return self._storage.using_agent(agent, call_name(), Use.WORKSPACE_ALONE, [workspace])

    async def _unpack(
        self, snapshot: Snapshot, workspace: Path, uid: int | None, grant: Grant
    ) -> Path:
        storage, copy, size = self._storage, agents.spare_path(workspace), 0

        async def grant_to_layer(needs: int) -> int:
            return await grant(size + needs) - size

        await aio.seen_through(storage.run(agents.prepare, copy, uid))
        for layer in snapshot.files.layers[WORKSPACE]:
            async with self._unpackers.slot():
                with await storage.run(layers.open_blob, snapshot.directory, layer) as blob:
                    unpacking = self._unpackers.run(
                        storage, ("apply", layer), blob, copy, grant=grant_to_layer, uid=uid
                    )
                    try:
                        size += (await unpacking).size
                    except InvalidInputError as error:
                        problem = f"cannot unpack the snapshot {snapshot.info.name}"
                        raise VolumeError(f"{problem}: {error.message}") from None
        return copy

    @contextlib.asynccontextmanager
    async def _then_synced(self) -> AsyncIterator[None]:
        """Only a descriptor that was open throughout learns of every write that failed."""
        storage = self._storage
        with contextlib.ExitStack() as held:
            opening = writes.opened(storage.layout.root, os.O_RDONLY)
            fd: int = await aio.seen_through(storage.run(held.enter_context, opening))
            await storage.run(syscalls.clear_write_errors, fd)
            yield
            await storage.run(syscalls.syncfs, fd)

    async def _swap(self, agent: str, copy: Path, name: str, actor: str) -> None:
        storage, workspace = self._storage, self._storage.layout.workspace(agent)
        async with (
            audited(
                storage,
                self._trail,
                "workspace.restore",
                workspace,
                actor=actor,
                agent=agent,
                snapshot=name,
            ) as change,
            change.once_recorded(),
        ):
            await storage.run(agents.replace_with, workspace, copy)

    async def _erase_spares(self, workspace: Path) -> None:
        for spare in await self._storage.run(agents.spares_of, workspace):
            await self._storage.erase_written(spare)
