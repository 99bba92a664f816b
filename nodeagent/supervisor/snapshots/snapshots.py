"""Takes, lists and removes snapshots."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from nodeagent.linux import aio
from nodeagent.model.errors import InUseError, InvalidInputError, LimitError, SandboxStateError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.sandboxes import naming_fields
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.budget import Bound, SpaceBudget
from nodeagent.supervisor.snapshots.saving import Saver
from nodeagent.supervisor.storage.auditing import audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import lookups, marks, saved, snapshots
from nodeagent.supervisor.volume.agent_use import Use
from nodeagent.supervisor.volume.saved import Base, SavedFiles
from nodeagent.supervisor.volume.snapshots import Snapshot
from nodeagent.supervisor.volume_steps import to_the_end

RETENTION = "retention"
"""The audit trail names this as the actor when something is removed for its age."""


class SnapshotRequest(msgspec.Struct, frozen=True):
    """This is a caller's request for a new snapshot."""

    name: str
    keep: float | None
    actor: str


class Snapshots:
    """This makes snapshots of sandboxes and of workspaces, and finds and removes them."""

    def __init__(
        self,
        settings: LiveSettings,
        storage: Storage,
        saver: Saver,
        budget: SpaceBudget,
        trail: Trail,
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._saver = saver
        self._budget = budget
        self._trail = trail

    async def take(self, sandbox: Sandbox, request: SnapshotRequest) -> SnapshotInfo:
        await sandbox.started()
        plan = sandbox.context.plan
        if sandbox.context.workload.spec.workspace:
            raise SandboxStateError(
                f"sandbox {sandbox.id} works in a directory of the node, which a snapshot cannot "
                "hold; launch it without `workspace`, and copy the files in"
            )
        async with (
            self._keeping_from_purge(sandbox),
            self._making(request, plan.agent, sandbox.context.policy) as (staged, grant),
        ):
            async with (
                self._saver.packers.slot(),
                sandbox.own_files(held_still=True) as (base, trees),
            ):
                packing = self._saver.pack_sandbox(sandbox, base, trees, staged, grant)
                if (packed := await sandbox.while_running(packing)).excess:
                    raise LimitError(packed.excess)
            publishing = self._publish(request, plan.agent, sandbox, staged, packed.files)
            return await aio.seen_through(publishing)

    async def take_of_workspace(
        self, agent: str, policy: AgentPolicy | None, uid: int | None, request: SnapshotRequest
    ) -> SnapshotInfo:
        """The caller must have the workspace to itself."""
        workspace = self._storage.layout.workspace(agent)
        async with self._making(request, agent, policy) as (staged, grant):
            async with self._saver.packers.slot():
                files = await self._saver.pack_workspace(workspace, uid, staged, grant)
            return await aio.seen_through(self._publish(request, agent, None, staged, files))

    def listed(self, after: str = "") -> Iterator[Snapshot | None]:
        """Yields those that follow a page token, and None wherever it may pause."""
        layout, retention = self._storage.layout, self._settings.config.retention.snapshots
        last = layout.root / after
        for owner in snapshots.owners(layout):
            if not after or owner >= last.parent:
                for found in snapshots.all_in(owner, retention):
                    yield found if not after or found.directory > last else None
            yield None

    def page_token(self, snapshot: Snapshot) -> str:
        return str(snapshot.directory.relative_to(self._storage.layout.root))

    async def choose(self, name: str, is_wanted: Callable[[SnapshotInfo], bool]) -> Snapshot:
        """Finds the one snapshot that a caller means by a name, among all owners."""
        layout, retention = self._storage.layout, self._settings.config.retention.snapshots

        def named() -> Iterator[Snapshot | None]:
            for owner in snapshots.owners(layout):
                lookups.refresh(layout.root, owner / name)
                with contextlib.suppress(FileNotFoundError):
                    yield snapshots.read(owner / name, retention)
                yield None

        found = [e for e in await to_the_end(named()) if is_wanted(e.info) and not e.has_expired]
        if not (found := [each for each in found if not each.info.agent] or found):
            raise snapshots.absent(name)
        if len(found) > 1:
            owners = (f"team {e.info.team}" if e.info.team else e.info.agent for e in found[:10])
            problem = f"each of {', '.join(owners)} has a snapshot {name}; name the agent or team"
            raise InvalidInputError(problem)
        return found[0]

    async def delete(self, snapshot: Snapshot, actor: str) -> None:
        """Shield it from the caller's cancellation."""
        storage, info, path = self._storage, snapshot.info, snapshot.directory
        fields: Row = {
            "actor": actor,
            "agent": info.agent,
            "snapshot": info.name,
            "team": info.team,
        }

        def set_aside() -> Path:
            try:
                # It must not be another that has taken the name meanwhile.
                if snapshots.read(path, None).info.created != info.created:
                    raise FileNotFoundError
                return storage.images.set_aside(path, f"the snapshot {info.name}")
            except FileNotFoundError:
                raise snapshots.absent(info.name) from None

        async with audited(storage, self._trail, "snapshot.delete", path, **fields):
            await self._saver.remove(path, await storage.run(set_aside))
        self._budget.note_changed(info.agent)

    def _keeping_from_purge(self, sandbox: Sandbox) -> AbstractAsyncContextManager[object]:
        """The sandbox does that too, but it may end before its snapshot is published."""
        if not (agent := sandbox.summary.agent):
            return contextlib.nullcontext()
        return self._storage.using_agent(agent, marks.call_name(), Use.AGENT)

    @contextlib.asynccontextmanager
    async def _making(
        self, request: SnapshotRequest, agent: str, policy: AgentPolicy | None
    ) -> AsyncIterator[tuple[Path, Grant]]:
        async def bounds() -> list[Bound]:
            return await self._saver.agents_limit(policy) + await self._budget.of_team(agent)

        await self._trail.require_writable()
        await self._require_free(self._directory(agent, request.name))
        async with self._budget.granting(agent, bounds) as grant, self._saver.staging() as staged:
            await grant(1)  # Even an empty one takes some room.
            yield staged, grant

    async def _require_free(self, directory: Path) -> None:
        def find() -> Snapshot | None:
            lookups.refresh(self._storage.layout.root, directory)
            with contextlib.suppress(FileNotFoundError):
                return snapshots.read(directory, self._settings.config.retention.snapshots)
            return None

        if found := await self._storage.run(find):
            if not found.has_expired:
                raise snapshots.taken(directory.name)
            try:
                await aio.seen_through(self.delete(found, RETENTION))
            except InUseError as error:
                raise InUseError(f"an expired snapshot has that name, and {error}") from None

    async def _publish(
        self,
        request: SnapshotRequest,
        agent: str,
        sandbox: Sandbox | None,
        staged: Path,
        files: SavedFiles,
    ) -> SnapshotInfo:
        storage, now, config = self._storage, datetime.now(UTC), self._settings.config
        await storage.run(saved.sync, staged)
        info = SnapshotInfo(
            name=request.name,
            agent=agent,
            team=config.team_of(agent),
            sandbox=sandbox.id if sandbox else "",
            created=now,
            expires=now + timedelta(seconds=request.keep) if request.keep else None,
            size_bytes=await storage.run(saved.size_of, [staged]),
            image=files.image.name if files.image else "",
            has_workspace=files.has_workspace,
        )
        directory = self._directory(agent, request.name)
        fields = naming_fields(info.sandbox, agent, sandbox.summary.labels if sandbox else {})
        fields |= {"snapshot": info.name, "team": info.team, "size_bytes": info.size_bytes}
        async with audited(
            storage, self._trail, "snapshot.create", directory, actor=request.actor, **fields
        ):
            await storage.run(snapshots.publish, staged, snapshots.Record(info, files), directory)
        if sandbox:
            base = Base(directory, files, files.layers, is_snapshot=True)
            self._saver.warm_cache_soon(base, info.team)
        return snapshots.with_expiry(info, config.retention.snapshots)

    def _directory(self, agent: str, name: str) -> Path:
        return self._storage.layout.snapshots_of(agent, self._settings.config.team_of(agent)) / name
