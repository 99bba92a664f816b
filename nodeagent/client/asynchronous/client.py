"""The client's entry point, with the calls that are about no single sandbox or session."""

import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import UTC, datetime
from typing import IO, Any, Self

from nodeagent.client import calls, outcomes, results
from nodeagent.client.asynchronous import fan_out, streams, transport
from nodeagent.client.asynchronous.changes import AsyncChanges, all_held
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.asynchronous.files import AsyncWorkspace
from nodeagent.client.asynchronous.sandbox import AsyncSandbox
from nodeagent.client.asynchronous.session import AsyncSession
from nodeagent.client.asynchronous.transport import Input
from nodeagent.client.calls import SpecLike
from nodeagent.client.discovery import FoundNode, Path, find_node
from nodeagent.client.placement import ToAgent, ToSandbox
from nodeagent.client.results import MAX_OUTPUT, Collector, Result, StreamEvent
from nodeagent.client.saving import whole_file
from nodeagent.client.tls import Tls
from nodeagent.client.uploads import OnProgress
from nodeagent.model.changes import HeldChangesInfo
from nodeagent.model.errors import InvalidInputError, NodeagentError, NotFoundError
from nodeagent.model.governance import (
    AgentData,
    AgentPolicy,
    AuditFilter,
    PolicyChange,
    Verification,
)
from nodeagent.model.images import ImageInfo
from nodeagent.model.plan import Plan
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.status import Event, NodeInfo, SandboxInfo, TerminalSize, Verdict
from nodeagent.model.wire import from_message
from nodeagent.v1 import agent_pb2, audit_pb2, image_pb2, node_pb2, policy_pb2, snapshot_pb2
from nodeagent.v1 import sandbox_pb2 as pb

_STOPS_AT_ONCE = 64


class AsyncClient:
    """A client is a connection to one node or to many. As a context manager it closes itself.

    Threads may share a `Client`, which finds its node when it is made. An `AsyncClient` finds its
    node when it is first used, and then belongs to that event loop.
    """

    def __init__(
        self,
        address: str | Sequence[str] | FoundNode | None = None,
        *,
        config: Path | None = None,
        tls: Tls | None = None,
        reconnect: float | str | None = None,
    ) -> None:
        """Connects to `address`, which is `unix:PATH`, or `HOST:PORT` together with `tls`.

        A list of addresses, or a name that has several, stands for many nodes. With no address,
        the client finds a node as the command line does: at `NODEAGENT_ADDRESS`, at the socket that
        the `config` file names, or at the default socket. If no socket answers, it starts a
        private node that ends with the client, which needs the whole of nodeagent installed.

        `reconnect` is how long a call that only reads waits for a lost node to come back, in
        seconds or as text such as `"2m"`. With 0 it never waits. The defaults are in the guide to
        many nodes.
        """

        def find() -> FoundNode:
            if isinstance(address, FoundNode):
                return address
            return find_node(address, config, tls, may_start=True)

        patience = None if reconnect is None else calls.seconds(reconnect, "reconnect")
        self._connection = AsyncConnection(find, patience)

    async def __aenter__(self) -> Self:
        await self._connection.nodes()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. A private node ends here, and its sandboxes with it."""
        await self._connection.close()

    async def run(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        agent: str = "",
        session: str = "",
        max_output: int = MAX_OUTPUT,
        wait_for_room: float | str | None = None,
    ) -> Result:
        """Runs a command in a new sandbox, and returns once the sandbox has ended.

        A command that fails raises nothing: read the result's `exit_code`. The result keeps
        `max_output` bytes of output, 256Mi unless given, and sets `truncated` if there were more.
        With `agent` the sandbox works in that agent's workspace, under its policy. With `session`
        as well, it has that session's home.

        If the node or the team's quota is full, it raises `NodeFullError`. With `wait_for_room`,
        which is a number of seconds or text such as `"5m"`, it first queues for that long.
        """
        responses = self._run_stream(command, spec, stdin, None, agent, session, wait_for_room)
        return await streams.collect(responses, Collector(max_output))

    def stream(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
        wait_for_room: float | str | None = None,
    ) -> AsyncGenerator[StreamEvent]:
        """Runs a command in a new sandbox, and yields its events as they happen.

        The first event is a `SandboxInfo`. Each `Output` and `Verdict` follows, and the last event
        is the ended `SandboxInfo`. With `terminal`, the command runs on a terminal of that size.
        Closing the stream early stops the sandbox. `wait_for_room` is as in `run`.
        """
        return streams.events(
            self._run_stream(command, spec, stdin, terminal, agent, session, wait_for_room)
        )

    @transport.usable_in_with
    async def launch(
        self,
        command: Sequence[str] = (),
        spec: SpecLike = None,
        *,
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
        request_id: str = "",
        wait_for_room: float | str | None = None,
    ) -> AsyncSandbox:
        """Starts a sandbox, and returns its handle without waiting for it to end.

        With no command, the sandbox is idle until it is stopped. A second launch with the same
        `request_id` starts nothing and returns the same sandbox, so it is safe as a retry.
        `wait_for_room` is as in `run`.
        """
        request = calls.workload(
            pb.LaunchRequest,
            command,
            spec,
            terminal=terminal,
            agent=agent,
            session=session,
            request_id=request_id,
        )
        wait = calls.seconds(wait_for_room, "wait_for_room")
        route = ToAgent(request.agent, request.request_id, wait_for_room=wait)
        node, response = await self._connection.call_and_locate(
            route, lambda api: api.sandbox.Launch, request
        )
        if not response.sandbox.HasField("outcome"):  # Any node may tell of one that has ended.
            (await self._connection.nodes()).note_sandbox(response.sandbox.id, node)
        return self.sandbox(response.sandbox.id)

    def sandbox(self, sandbox_id: str) -> AsyncSandbox:
        """Returns a handle for a sandbox that already exists. It makes no call."""
        return AsyncSandbox(self._connection, sandbox_id)

    async def sandboxes(
        self,
        *,
        all: bool = False,
        with_usage: bool = False,
        labels: Mapping[str, object] | None = None,
    ) -> list[SandboxInfo]:
        """Lists the live and the hibernated sandboxes, oldest first.

        `all` adds the ended ones that the node remembers, and `with_usage` fills in each `usage`.
        With `labels`, it lists only those that have all of them.
        """
        wanted = calls.checked_labels(labels)
        request = calls.request(pb.ListRequest, all=all, with_usage=with_usage, labels=wanted)
        return await fan_out.sandboxes(await self._connection.nodes(), request)

    async def stop(
        self, *, labels: Mapping[str, object], grace: float | None = None
    ) -> list[SandboxInfo]:
        """Stops every sandbox that has all of these labels, and returns them as they ended.

        `grace` is as in a sandbox's `stop`. If one cannot be stopped, the others still are.
        """
        if not labels:
            raise InvalidInputError("is empty, and so would match every sandbox", field="labels")

        async def stop(info: SandboxInfo) -> list[SandboxInfo]:
            with contextlib.suppress(NotFoundError):  # It has ended, and been forgotten.
                return [await self.sandbox(info.id).stop(grace)]
            return []

        found, stopped = await self.sandboxes(labels=labels), []
        for start in range(0, len(found), _STOPS_AT_ONCE):
            stopped += await transport.map_concurrently(stop, found[start : start + _STOPS_AT_ONCE])
        return [info for each in stopped for info in each]

    async def watch(
        self, sandbox_id: str = "", *, labels: Mapping[str, object] | None = None
    ) -> AsyncGenerator[Event]:
        """Yields the state of each live sandbox, then every change of state and each new verdict.

        With an id it watches only that sandbox, and ends when the sandbox ends or hibernates. With
        `labels`, it watches only those that have all of them.
        """
        request = calls.request(pb.WatchRequest, id=sandbox_id, labels=calls.checked_labels(labels))
        if sandbox_id:
            route = ToSandbox(request.id)
            responses = self._connection.stream(route, lambda api: api.sandbox.Watch, request)
        else:
            responses = await fan_out.watch(await self._connection.nodes(), request)
        async with contextlib.aclosing(responses):
            async for response in responses:
                yield from_message(Event, response)

    async def plan(
        self,
        command: Sequence[str] = (),
        spec: SpecLike = None,
        *,
        agent: str = "",
        session: str = "",
    ) -> Plan:
        """Returns all that a launch would set up, or refuses as it would. It starts nothing."""
        request = calls.workload(pb.PlanRequest, command, spec, agent=agent, session=session)
        route = ToAgent(request.agent)
        response = await self._connection.read(route, lambda api: api.sandbox.Plan, request)
        return from_message(Plan, response.plan)

    async def check(
        self,
        url: str,
        spec: SpecLike = None,
        *,
        method: str = "",
        resolves_to: Sequence[str] = (),
        agent: str = "",
        session: str = "",
    ) -> list[Verdict]:
        """Returns the verdict that the proxy would give on a URL, without connecting to it.

        No name is looked up. With `resolves_to`, there is one verdict for each of those addresses.
        """
        request = calls.request(
            policy_pb2.CheckRequest,
            spec=calls.checked_spec(spec),
            url=url,
            method=method,
            resolves_to=resolves_to,
            agent=agent,
            session=session,
        )
        route = ToAgent(request.agent)
        response = await self._connection.read(route, lambda api: api.policy.Check, request)
        return [from_message(Verdict, verdict) for verdict in response.verdicts]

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

    def session(self, agent: str, session: str) -> AsyncSession:
        """Returns a handle for a session. It makes no call: its first turn creates it."""
        return AsyncSession(self._connection, agent, session)

    async def sessions(self, agent: str = "") -> list[SessionInfo]:
        """Lists the sessions of one agent or, with no agent, all that are on the volume."""
        return await fan_out.sessions(await self._connection.nodes(), agent)

    def workspace(self, agent: str) -> AsyncWorkspace:
        """Returns a handle for the files in an agent's workspace. It makes no call."""
        return AsyncWorkspace(self._connection, agent)

    async def snapshots(self, agent: str = "") -> list[SnapshotInfo]:
        """Lists the snapshots that the caller may see, or only those taken from one agent."""
        return await fan_out.snapshots(await self._connection.nodes(), agent)

    async def delete_snapshot(self, name: str, *, agent: str = "", team: str = "") -> None:
        """Removes a snapshot, or raises `InUseError` if a live sandbox started from it.

        `agent` or `team` says which is meant, if several owners have that name.
        """
        request = calls.request(
            snapshot_pb2.DeleteSnapshotRequest, name=name, agent=agent, team=team
        )
        await fan_out.delete_snapshot(await self._connection.nodes(), request)

    def changes(self, sandbox_id: str) -> AsyncChanges:
        """Returns a handle for what a sandbox with `review` has written. It makes no call."""
        return AsyncChanges(self._connection, sandbox_id)

    async def held_changes(self) -> list[HeldChangesInfo]:
        """Lists the changes that wait to be applied or discarded, oldest first."""
        return await all_held(self._connection)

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

    def _run_stream(
        self,
        command: Sequence[str],
        spec: SpecLike,
        stdin: Input,
        terminal: TerminalSize | None,
        agent: str,
        session: str,
        wait_for_room: float | str | None,
    ) -> AsyncGenerator[pb.RunStreamResponse]:
        start = calls.workload(
            pb.RunStart, command, spec, terminal=terminal, agent=agent, session=session
        )
        route = ToAgent(start.agent, wait_for_room=calls.seconds(wait_for_room, "wait_for_room"))
        first = pb.RunStreamRequest(start=start)
        return streams.run_command(
            self._connection, route, lambda api: api.sandbox.RunStream, first, stdin
        )
