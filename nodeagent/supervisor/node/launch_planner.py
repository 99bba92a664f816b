"""Looks up what the pure planner needs to know, and has it plan a workload."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import (
    NodeagentError,
    NotFoundError,
    RefusedError,
    UnavailableError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.hosts import HostPattern
from nodeagent.model.images import ImageInfo
from nodeagent.model.names import Name
from nodeagent.model.plan import Plan
from nodeagent.model.references import Reference
from nodeagent.model.spec import Spec, Workload
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.images.pulling import ImagePuller, PullRequest, listed_registry
from nodeagent.supervisor.planning import saved_files
from nodeagent.supervisor.planning.egress_plan import require_outer_layers_allow
from nodeagent.supervisor.planning.filesystem import mountable
from nodeagent.supervisor.planning.host import Survey, named_paths, survey
from nodeagent.supervisor.planning.planner import make_plan, under_policy
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.policies import latest_policy
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import snapshots
from nodeagent.supervisor.volume.saved import Base
from nodeagent.supervisor.volume.snapshots import Snapshot

T = TypeVar("T")

_FEW_ENTRIES = 100


class _NotPulledError(NotFoundError):
    """A workload is allowed, but its image is still in a registry."""

    def __init__(self, request: PullRequest) -> None:
        super().__init__(
            f"{request.name} has not been pulled yet; launch it once, or run "
            f"`nodeagent image pull {request.name}`",
            field="image",
        )
        self.request = request


class LaunchPlanner:
    """This plans a workload under the config, its agent's policy and the host as they now are."""

    def __init__(
        self,
        settings: LiveSettings,
        storage: Storage,
        puller: ImagePuller,
        may_read: Callable[[str], bool],
    ) -> None:
        """`may_read` says whether the current caller may see an agent's files."""
        self._may_read = may_read
        self._settings = settings
        self._puller = puller
        self._storage = storage
        self._changes = Counter[str | None]()
        """This counts the changes of each team's policies, and under None those of the config."""

    def revision(self, team: str) -> tuple[int, int]:
        """Returns a value that changes whenever the team's earlier plans may no longer hold."""
        return self._changes[None], self._changes[team]

    def invalidate(self, agent: str = "") -> None:
        """Notes that this node has changed the agent's policy, or else taken up a new config."""
        self._changes[self.team_of(agent) if agent else None] += 1

    def team_of(self, agent: str) -> str:
        return self._settings.config.team_of(agent)

    async def policy_of(self, agent: str) -> AgentPolicy | None:
        return (await latest_policy(self._storage, agent))[1] if agent else None

    async def under_policy(self, workload: Workload) -> Workload:
        policy = await self.policy_of(workload.agent)
        config, host = self._settings.config, self._settings.host
        is_large = _is_large(workload.spec) or bool(policy and _is_large(policy.spec))
        return await fair_share.run_if(is_large, under_policy, workload, policy, config, host)

    async def plan(self, workload: Workload) -> Plan:
        return (await self.context_for(workload)).plan

    async def require_outer_layers_allow(self, context: LaunchContext, host: HostPattern) -> None:
        """Refuses a host that a sandbox's own rule for it would not open."""
        terms = host, context.policy, context.config, self._settings.network
        await fair_share.run(require_outer_layers_allow, *terms)

    async def require_writable(self, workspace: str, agent: str) -> None:
        """Refuses a directory that a launch of the agent could no longer have as its workspace."""
        host, policy = self._settings.host, await self.policy_of(agent)
        listed = [policy.spec.workspace] if policy and policy.spec.workspace else []
        found = await self._storage.run(survey, [workspace, *listed], host)
        mountable(workspace, "workspace", host, found, writable=True)
        if policy and workspace not in (found.paths[each].real for each in listed):
            problem = f"the agent's policy no longer lists {quoted(workspace)}"
            raise RefusedError(problem, field="workspace")

    async def find_snapshot(self, name: str, agent: str) -> Snapshot:
        """One that the caller may not see does not exist, whatever a policy grants."""
        config, layout = self._settings.config, self._storage.layout
        team, retention = config.team_of(agent), config.retention.snapshots
        name = decode(Name, name, field="snapshot")
        reachable = snapshots.reachable_from(layout, name, agent, team, retention)
        for found in await self._storage.run_quick(list, reachable):
            if self._may_read(found.info.agent):
                return found
        raise snapshots.unreachable(name, agent)

    async def context_for(self, request: Workload, base: Base | None = None) -> LaunchContext:
        """`base` has the files of a sandbox that is waking."""
        workload, policy = request, await self.policy_of(request.agent)
        host, config = self._settings.host, self._settings.config
        is_large = _is_large(workload.spec) or bool(policy and _is_large(policy.spec))
        if base:
            workload = saved_files.tightened(workload, policy, config)
        elif snapshot := workload.spec.snapshot:
            # First, so that an agent that may have none does not learn which there are.
            await fair_share.run_if(is_large, under_policy, workload, policy, config, host)
            base = (await self.find_snapshot(snapshot, workload.agent)).base
        if base:
            workload = saved_files.starting_from(workload, base.files, policy)
        workload = await fair_share.run_if(is_large, under_policy, workload, policy, config, host)
        paths = named_paths(workload.spec)
        workspace = workload.spec.workspace
        found = await self._storage.run(survey, paths, host, workspace) if paths else Survey()
        team, to_pull = config.team_of(workload.agent), None
        if base:
            found = replace(found, image=base.files.image, saved=base.files)
        elif name := str(workload.spec.image or ""):
            try:
                image = await self._storage.run(self._storage.images.find, name, team)
            except NotFoundError as absent:
                reference = _reference_to_pull(name, config, absent)
                to_pull = PullRequest(reference, name, team, workload.actor, workload.agent, True)
                # Planned with a stand-in, so that a launch which is refused pulls nothing.
                image = ImageInfo(name, "", 0, datetime.now(UTC), command=("unknown",), team=team)
            found = replace(found, image=image)
        plan = await fair_share.run_if(is_large, make_plan, workload, policy, config, host, found)
        if to_pull:
            raise _NotPulledError(to_pull)
        return LaunchContext(workload, plan, policy, config, base, request)

    async def with_image(self, attempt: Callable[[], Awaitable[T]], left: asyncio.Event) -> T:
        """Makes an attempt that plans. If that lacks only its image, pulls it and starts again.

        The attempt holds nothing meanwhile. Once `left` is set, this stops waiting for the pull.
        """
        while True:
            try:
                return await attempt()
            except _NotPulledError as error:
                request = error.request
            pulling, leaving = aio.spawn(self._pull(request)), aio.spawn(left.wait())
            try:
                await asyncio.wait([pulling, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await aio.cancel(pulling, leaving)
            if not pulling.cancelled():
                pulling.result()
            elif left.is_set():  # Otherwise a retry has joined the launch since.
                raise UnavailableError("the caller left while the launch waited for its image")

    async def _pull(self, request: PullRequest) -> None:
        async with contextlib.aclosing(self._puller.pull(request)) as events:
            async for _ in events:
                pass


def _reference_to_pull(name: str, config: Config, absent: NodeagentError) -> Reference:
    """Raises unless the name of an image that the node lacks is in a listed registry."""
    if not (reference := Reference.in_name(name)):
        raise absent
    try:
        listed_registry(config, reference)
    except RefusedError as unlisted:
        # To a node that pulls nothing, this is a name like any other.
        kind = RefusedError if config.images.registries else NotFoundError
        raise kind(f"this node has no image {name}, and {unlisted}", field="image") from None
    return reference


def _is_large(spec: Spec) -> bool:
    """Says, in a time that does not grow with it, whether planning it would hold others up."""
    rules = spec.egress or ()
    entries = rules, spec.env, spec.hide or (), spec.protect or (), spec.mounts or ()
    if sum(map(len, entries)) > _FEW_ENTRIES or any(rule.use for rule in rules):
        return True
    return sum(len(rule.paths or ()) + len(rule.methods or ()) for rule in rules) > _FEW_ENTRIES
