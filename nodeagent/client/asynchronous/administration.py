"""The client's calls for those who run nodes: policies, audit, usage, images and the halt."""

import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import UTC, datetime
from typing import IO, Any

from nodeagent.client import calls, outcomes, results
from nodeagent.client.asynchronous import fan_out, usage
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.calls import SpecLike
from nodeagent.client.discovery import Path
from nodeagent.client.placement import ToAgent
from nodeagent.client.saving import whole_file
from nodeagent.client.uploads import OnProgress
from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import (
    AgentData,
    AgentPolicy,
    AuditFilter,
    PolicyChange,
    Verification,
)
from nodeagent.model.images import ImageInfo
from nodeagent.model.status import NodeInfo
from nodeagent.model.usage import UsageReport
from nodeagent.model.wire import from_message
from nodeagent.v1 import agent_pb2, audit_pb2, image_pb2, node_pb2


class AsyncAdministration:
    """This is the part of the client that is about nodes and agents, and not about sandboxes."""

    _connection: AsyncConnection

    async def describe(self) -> NodeInfo:
        """Returns what the node can do, and how full it is. Of many nodes, any one answers."""
        request = node_pb2.DescribeRequest()
        response = await self._connection.read(ToAgent(), lambda api: api.node.Describe, request)
        return from_message(NodeInfo, response.node)

    async def nodes(self) -> dict[str, NodeInfo]:
        """Describes every node that the client's address stands for, by the node's own address."""
        return await fan_out.describe(await self._connection.nodes())

    async def cordon(
        self, reason: str = "", *, node: str = "", all: bool = False
    ) -> dict[str, NodeInfo]:
        """Makes a node take no new sandbox, while those that it has carry on.

        If the client's address stands for several nodes, give the name or address of one as `node`,
        or set `all`. It returns each node that it cordoned, in the form of `nodes`.
        """
        request = calls.request(node_pb2.CordonRequest, reason=reason)
        nodes = await self._connection.nodes()
        return await fan_out.change_nodes(nodes, lambda api: api.node.Cordon, request, node, all)

    async def uncordon(
        self, reason: str = "", *, node: str = "", all: bool = False
    ) -> dict[str, NodeInfo]:
        """Lets a node take new sandboxes again. The arguments and the result are as in `cordon`."""
        request = calls.request(node_pb2.UncordonRequest, reason=reason)
        nodes = await self._connection.nodes()
        return await fan_out.change_nodes(nodes, lambda api: api.node.Uncordon, request, node, all)

    async def set_agent(
        self,
        agent: str,
        spec: SpecLike = None,
        *,
        disabled: bool | None = None,
        reason: str = "",
        if_version: int | None = None,
    ) -> PolicyChange:
        """Stores an agent's policy. If `spec` or `disabled` is None, it stays as it is.

        A change that loosens anything needs a `reason`. With `if_version`, the change is made only
        if the policy is still at that version.
        """
        request = calls.request(
            agent_pb2.SetAgentRequest,
            agent=agent,
            spec=calls.checked_spec(spec),
            disabled=disabled,
            reason=reason,
            if_version=if_version,
        )
        if spec is not None:
            request.spec.SetInParent()  # An empty spec is a policy too.
        route = ToAgent(request.agent)
        response = await self._connection.call(route, lambda api: api.agent.SetAgent, request)
        return from_message(PolicyChange, response.change)

    async def agent(self, agent: str) -> AgentPolicy:
        """Returns an agent's policy, or raises `NotFoundError` if it has none."""
        request = calls.request(agent_pb2.GetAgentRequest, agent=agent)
        route = ToAgent(request.agent)
        response = await self._connection.read(route, lambda api: api.agent.GetAgent, request)
        return results.policy_from(response.policy)

    async def agents(self) -> list[AgentPolicy]:
        """Lists the policies of all agents that have one, by name."""
        return await fan_out.agents(await self._connection.nodes())

    async def delete_agent(
        self, agent: str, *, reason: str = "", if_version: int | None = None
    ) -> PolicyChange:
        """Removes an agent's policy, which counts as loosening. Its workspace and sessions stay."""
        request = calls.request(
            agent_pb2.DeleteAgentRequest, agent=agent, reason=reason, if_version=if_version
        )
        route = ToAgent(request.agent)
        response = await self._connection.call(route, lambda api: api.agent.DeleteAgent, request)
        return from_message(PolicyChange, response.change)

    async def agent_data(self) -> list[AgentData]:
        """Lists every agent of which a volume has anything, with its sizes and its last use."""
        return await fan_out.agent_data(await self._connection.nodes())

    async def export_agent(self, agent: str, destination: Path | IO[bytes]) -> None:
        """Writes all that an agent keeps, as a tar archive, to a local path or an open file.

        A path gets the archive only once it is whole. Sandboxes chose its names and links, so
        unpack it with care.
        """
        request = calls.request(agent_pb2.ExportAgentRequest, agent=agent)
        responses = self._connection.stream(
            ToAgent(request.agent), lambda api: api.agent.ExportAgent, request
        )
        with whole_file(destination, 0o600) as file:
            async with contextlib.aclosing(responses):
                async for response in responses:
                    file.write(response.data)

    async def purge_agent(self, agent: str, reason: str) -> AgentData:
        """Erases all of an agent but its audit rows, and returns what there was.

        It raises `InUseError` while the agent has a live sandbox. Disabling it stops those.
        """
        request = calls.request(agent_pb2.PurgeAgentRequest, agent=agent, reason=reason)
        response = await self._connection.call(
            ToAgent(request.agent), lambda api: api.agent.PurgeAgent, request
        )
        return from_message(AgentData, response.data)

    async def audit(
        self,
        *,
        sandbox: str = "",
        agent: str = "",
        events: Sequence[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        follow: bool = False,
        labels: Mapping[str, object] | None = None,
    ) -> AsyncGenerator[dict[str, Any]]:
        """Yields each row of the audit trail that matches all the filters given, as a dictionary.

        The rows of each volume come oldest first. With `follow`, it goes on as rows are written.
        If its node stops or hangs, another on the volume takes over, with no gap and no repeat.
        """
        wanted = AuditFilter(
            sandbox=sandbox,
            agent=agent,
            events=(events,) if isinstance(events, str) else tuple(events),
            since=since.astimezone(UTC) if since else None,
            until=until.astimezone(UTC) if until else None,
            labels={str(key): value for key, value in (calls.checked_labels(labels) or {}).items()},
        )
        request = calls.request(audit_pb2.ReadAuditRequest, follow=follow, filter=wanted)
        rows = fan_out.audit(self._connection, request)
        async with contextlib.aclosing(rows):
            async for row in rows:
                yield row

    async def verify_audit(self) -> Verification:
        """Checks every hash of the audit trail, and reports on all volumes together."""
        return await fan_out.verify_audit(await self._connection.nodes())

    async def usage(
        self,
        *,
        agent: str = "",
        team: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> UsageReport:
        """Returns the CPU, memory, egress and tokens that sandboxes have used, on all nodes.

        It counts live, hibernated and ended sandboxes, as far as the caller may see them. The
        period includes `since` and excludes `until`, and is exact if both are on the hour.
        """
        start, end = (each.astimezone(UTC) if each else None for each in (since, until))
        return await usage.report(await self._connection.nodes(), agent, team, start, end)

    async def import_image(
        self, archive: Path, name: str, on_progress: OnProgress = None, *, team: str = ""
    ) -> ImageInfo:
        """Imports an OCI or `docker save` archive from this machine, onto each volume.

        `on_progress` is given each `ImportProgress`. `AsyncClient` calls it in another thread.
        If a volume refuses, the others still get the image, and the error tells of each. A call
        that is cancelled or interrupted makes no image on the volumes that it has not finished.

        With `team`, only that team's agents can use the image. A caller who governs only one team
        need not name it.
        """
        imported = await self.import_image_on_each(archive, name, on_progress, team=team)
        return outcomes.require_imported(imported)

    async def import_image_on_each(
        self, archive: Path, name: str, on_progress: OnProgress = None, *, team: str = ""
    ) -> dict[str, ImageInfo | NodeagentError]:
        """Is `import_image`, but returns each volume's image or error, by its node's address."""
        nodes = await self._connection.nodes()
        return await fan_out.import_image(nodes, archive, name, team, on_progress)

    async def pull_image(
        self, reference: str, name: str = "", on_progress: OnProgress = None, *, team: str = ""
    ) -> ImageInfo:
        """Has each volume's node pull an image, from a registry that its config lists.

        The image is stored as `name`, or else under the reference. If the registry cannot be
        reached, is too slow, refuses the login or sends something wrong, this raises
        `RegistryError`. The other arguments are as in `import_image`.
        """
        pulled = await self.pull_image_on_each(reference, name, on_progress, team=team)
        return outcomes.require_imported(pulled, "pulled")

    async def pull_image_on_each(
        self, reference: str, name: str = "", on_progress: OnProgress = None, *, team: str = ""
    ) -> dict[str, ImageInfo | NodeagentError]:
        """Is `pull_image`, but returns each volume's image or error, by its node's address."""
        request = calls.request(
            image_pb2.PullImageRequest, reference=reference, name=name, team=team
        )
        return await fan_out.pull_image(await self._connection.nodes(), request, on_progress)

    async def images(self) -> list[ImageInfo]:
        """Lists the node's images, and those of each team that the caller may see, by name."""
        return await fan_out.images(await self._connection.nodes())

    async def delete_image(self, name: str, *, team: str = "") -> None:
        """Removes an image from each volume, or raises `InUseError` if a sandbox uses it.

        If a volume refuses, the others still lose the image, and the error tells of each. It raises
        `NotFoundError` only if no volume had the image. `team` is as in `import_image`.
        """
        outcomes.require_removed(await self.delete_image_on_each(name, team=team))

    async def delete_image_on_each(
        self, name: str, *, team: str = ""
    ) -> dict[str, NodeagentError | None]:
        """Is `delete_image`, but returns each volume's error or None, by its node's address."""
        return await fan_out.delete_image(await self._connection.nodes(), name, team)

    async def halt(self, reason: str) -> int:
        """Cuts all egress, kills every sandbox and refuses launches, on every node.

        This is the emergency stop. It returns how many sandboxes it killed.
        """
        return await fan_out.halt(await self._connection.nodes(), reason)

    async def lift(self, reason: str) -> None:
        """Ends a halt, so that the nodes take launches again."""
        await fan_out.lift(await self._connection.nodes(), reason)
