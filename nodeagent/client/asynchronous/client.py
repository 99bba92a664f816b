"""The client's entry point, with the calls that start and find sandboxes and sessions."""

import contextlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Self

from nodeagent.client import calls
from nodeagent.client.asynchronous import fan_out, streams, transport
from nodeagent.client.asynchronous.administration import AsyncAdministration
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
from nodeagent.client.tls import Tls
from nodeagent.model.changes import HeldChangesInfo
from nodeagent.model.errors import InvalidInputError, NotFoundError
from nodeagent.model.plan import Plan
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.status import Event, SandboxInfo, TerminalSize, Verdict
from nodeagent.model.wire import from_message
from nodeagent.v1 import policy_pb2, snapshot_pb2
from nodeagent.v1 import sandbox_pb2 as pb

_STOPS_AT_ONCE = 64


class AsyncClient(AsyncAdministration):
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

    async def addresses(self) -> list[str]:
        """Returns the addresses that this client was given or has found, for another to use."""
        return [*map(str, (await self._connection.nodes()).addresses)]

    async def has_private_node(self) -> bool:
        """Says whether this client started its node, so that no sandbox can outlive the client."""
        return (await self._connection.nodes()).is_private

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

    def hold(
        self,
        spec: SpecLike = None,
        *,
        agent: str = "",
        session: str = "",
        wait_for_room: float | str | None = None,
    ) -> AsyncGenerator[StreamEvent]:
        """Starts an idle sandbox that lasts only as long as this stream, and yields its events.

        The first event is a `SandboxInfo`, whose id `sandbox` takes. Each `Verdict` follows, and
        the last event is the ended `SandboxInfo`. The node stops the sandbox when the stream is
        closed, even if that is because this program was killed. The arguments are as in `run`.
        """
        responses = self._run_stream((), spec, b"", None, agent, session, wait_for_room, idle=True)
        return streams.events(responses)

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

    def _run_stream(
        self,
        command: Sequence[str],
        spec: SpecLike,
        stdin: Input,
        terminal: TerminalSize | None,
        agent: str,
        session: str,
        wait_for_room: float | str | None,
        idle: bool = False,
    ) -> AsyncGenerator[pb.RunStreamResponse]:
        start = calls.workload(
            pb.RunStart, command, spec, terminal=terminal, agent=agent, session=session
        )
        start.no_command = idle
        route = ToAgent(start.agent, wait_for_room=calls.seconds(wait_for_room, "wait_for_room"))
        first = pb.RunStreamRequest(start=start)
        return streams.run_command(
            self._connection, route, lambda api: api.sandbox.RunStream, first, stdin
        )
