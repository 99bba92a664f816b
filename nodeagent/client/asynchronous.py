"""The client for asyncio. Each method is that of `blocking`, which describes it."""

import asyncio
import contextlib
import functools
import json
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from datetime import datetime
from typing import Any, Self

from nodeagent.client import calls, everywhere, images, transfer
from nodeagent.client.calls import MAX_OUTPUT, InputItem, Result, SpecLike, StreamEvent
from nodeagent.client.connection import AsyncConnection, Connection
from nodeagent.client.finding import Path, find_node
from nodeagent.client.sessions import AsyncSession
from nodeagent.client.tls import Tls
from nodeagent.model.errors import NotFoundError, UnavailableError
from nodeagent.model.governance import AgentPolicy, PolicyChange, Verification
from nodeagent.model.images import ImageInfo
from nodeagent.model.plan import Plan
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import Event, NodeInfo, SandboxInfo, TerminalSize, Verdict
from nodeagent.model.wire import from_message
from nodeagent.v1 import agent_pb2, node_pb2, policy_pb2
from nodeagent.v1 import sandbox_pb2 as pb

Input = bytes | str | Iterable[InputItem] | AsyncIterable[InputItem]


class AsyncClient:
    """A connection to a node, made at its first use and tied to that event loop."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        config: Path | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._node = AsyncConnection(lambda: find_node(address, config, tls, may_start=True))

    async def __aenter__(self) -> Self:
        await self._node.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._node.close()

    async def run(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        agent: str = "",
        session: str = "",
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        events = self.stream(command, spec, stdin=stdin, agent=agent, session=session)
        return await _collect(events, calls.Collector(max_output))

    def stream(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
    ) -> AsyncGenerator[StreamEvent]:
        start = calls.workload(
            pb.RunStart, command, spec, terminal=terminal, agent=agent, session=session
        )
        return _fed_events(self._node, "Sandbox.RunStream", pb.RunStreamRequest(start=start), stdin)

    def launch(
        self,
        command: Sequence[str] = (),
        spec: SpecLike = None,
        *,
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
        request_id: str = "",
    ) -> "Launching":
        """Await it, or use it in `async with`."""
        request = calls.workload(
            pb.LaunchRequest,
            command,
            spec,
            terminal=terminal,
            agent=agent,
            session=session,
            request_id=request_id,
        )

        async def launch() -> AsyncSandbox:
            return self.sandbox((await self._node.call("Sandbox.Launch", request)).sandbox.id)

        return Launching(launch())

    def sandbox(self, sandbox_id: str) -> "AsyncSandbox":
        return AsyncSandbox(self._node, sandbox_id)

    async def sandboxes(self, *, all: bool = False, with_usage: bool = False) -> list[SandboxInfo]:
        return await self._node.in_thread(everywhere.sandboxes, all=all, with_usage=with_usage)

    async def watch(self, sandbox_id: str = "") -> AsyncGenerator[Event]:
        stream = (
            self._node.stream
            if sandbox_id
            else functools.partial(everywhere.merged_async, self._node)
        )
        async with contextlib.aclosing(
            stream("Sandbox.Watch", pb.WatchRequest(id=sandbox_id))
        ) as responses:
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
        request = calls.workload(pb.PlanRequest, command, spec, agent=agent, session=session)
        return from_message(Plan, (await self._node.call("Sandbox.Plan", request)).plan)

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
        request = calls.workload(
            policy_pb2.CheckRequest,
            None,
            spec,
            url=url,
            method=method,
            resolves_to=resolves_to,
            agent=agent,
            session=session,
        )
        response = await self._node.call("Policy.Check", request)
        return [from_message(Verdict, verdict) for verdict in response.verdicts]

    async def describe(self) -> NodeInfo:
        response = await self._node.call("Node.Describe", node_pb2.DescribeRequest())
        return from_message(NodeInfo, response.node)

    def session(self, agent: str, session: str) -> AsyncSession:
        return AsyncSession(self._node, agent, session)

    async def sessions(self, agent: str = "") -> list[SessionInfo]:
        return await self._node.in_thread(everywhere.sessions, agent)

    async def nodes(self) -> dict[str, NodeInfo]:
        return await self._node.in_thread(everywhere.describe)

    async def set_agent(
        self,
        agent: str,
        spec: SpecLike = None,
        *,
        disabled: bool | None = None,
        reason: str = "",
        if_version: int | None = None,
    ) -> PolicyChange:
        request = calls.set_agent(
            agent, spec, disabled=disabled, reason=reason, if_version=if_version
        )
        return from_message(PolicyChange, (await self._node.call("Agent.SetAgent", request)).change)

    async def agent(self, agent: str) -> AgentPolicy:
        request = calls.request(agent_pb2.GetAgentRequest, agent=agent)
        return calls.policy_from((await self._node.call("Agent.GetAgent", request)).policy)

    async def agents(self) -> list[AgentPolicy]:
        return await self._node.in_thread(everywhere.agents)

    async def delete_agent(
        self, agent: str, *, reason: str = "", if_version: int | None = None
    ) -> PolicyChange:
        request = calls.request(
            agent_pb2.DeleteAgentRequest, agent=agent, reason=reason, if_version=if_version
        )
        return from_message(
            PolicyChange, (await self._node.call("Agent.DeleteAgent", request)).change
        )

    async def audit(
        self,
        *,
        sandbox: str = "",
        agent: str = "",
        events: Sequence[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[dict[str, Any]]:
        request = calls.read_audit(
            follow, events, sandbox=sandbox, agent=agent, since=since, until=until
        )
        stream = everywhere.merged_async(self._node, "Audit.ReadAudit", request)
        async with contextlib.aclosing(stream) as responses:
            async for response in responses:
                for row in response.rows:
                    yield json.loads(row)

    async def verify_audit(self) -> Verification:
        return await self._node.in_thread(everywhere.verify_audit)

    async def import_image(
        self, archive: Path, name: str, on_progress: images.OnProgress = None
    ) -> ImageInfo:
        """`on_progress` is called in another thread."""
        return await self._node.in_thread(images.import_image, archive, name, on_progress)

    async def images(self) -> list[ImageInfo]:
        return await self._node.in_thread(images.images)

    async def delete_image(self, name: str) -> None:
        await self._node.in_thread(images.delete_image, name)

    async def halt(self, reason: str) -> int:
        return await self._node.in_thread(everywhere.halt, reason)

    async def lift(self, reason: str) -> None:
        await self._node.in_thread(everywhere.lift, reason)


class Launching:
    def __init__(self, launch: Awaitable["AsyncSandbox"]) -> None:
        self._launch = launch

    def __await__(self) -> Generator[Any, None, "AsyncSandbox"]:
        return self._launch.__await__()

    async def __aenter__(self) -> "AsyncSandbox":
        self._sandbox = await self
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.__aexit__()


class AsyncSandbox:
    def __init__(self, node: AsyncConnection, sandbox_id: str) -> None:
        self._node = node
        self.id = sandbox_id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError, UnavailableError):
            await self.stop()

    async def info(self) -> SandboxInfo:
        return await self._info_from("Sandbox.Get", pb.GetRequest(id=self.id))

    async def wait(self) -> SandboxInfo:
        return await self._info_from("Sandbox.Wait", pb.WaitRequest(id=self.id))

    async def stop(self, grace: float | None = None) -> SandboxInfo:
        request = calls.request(pb.StopRequest, id=self.id, grace_seconds=grace)
        return await self._info_from("Sandbox.Stop", request)

    async def pause(self) -> SandboxInfo:
        return await self._info_from("Sandbox.Pause", pb.PauseRequest(id=self.id))

    async def unpause(self) -> SandboxInfo:
        return await self._info_from("Sandbox.Unpause", pb.UnpauseRequest(id=self.id))

    async def signal(self, number: int, exec_id: str = "") -> None:
        request = calls.request(pb.SignalRequest, id=self.id, signal=number, exec_id=exec_id)
        await self._node.call("Sandbox.Signal", request)

    async def exec(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        events = self.stream(command, stdin=stdin, env=env, cwd=cwd, timeout=timeout)
        return await _collect(events, calls.Collector(max_output, self.id))

    def stream(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        terminal: TerminalSize | None = None,
    ) -> AsyncGenerator[StreamEvent]:
        start = calls.exec_start(self.id, command, env, cwd, timeout, terminal)
        return _fed_events(self._node, "Sandbox.Exec", start, stdin)

    def attach(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[StreamEvent]:
        request = calls.request(pb.AttachRequest, id=self.id, offset=offset, follow=follow)
        return _events(self._node.stream("Sandbox.Attach", request), must_end=follow)

    async def set_egress(self, rules: calls.Rules) -> None:
        await self._node.call("Sandbox.SetEgress", calls.set_egress(self.id, rules))

    async def connect(self, port: int, data: Input) -> AsyncGenerator[bytes]:
        requests = calls.port_forward(self.id, port)
        stream = self._node.stream("Sandbox.PortForward", requests.start, _all_of(requests, data))
        with requests.raising_errors():
            async with contextlib.aclosing(stream):
                async for response in stream:
                    if response.data or response.half_closed:
                        yield response.data

    async def upload(self, source: Path, destination: str) -> None:
        outgoing = await asyncio.to_thread(transfer.Outgoing.of_path, self.id, source, destination)
        await self._upload(outgoing)

    async def write_file(self, path: str, data: bytes, mode: int = 0o644) -> None:
        await self._upload(transfer.Outgoing.of_bytes(self.id, path, data, mode))

    async def download(self, source: str, destination: Path) -> None:
        with contextlib.closing(transfer.Incoming(source, destination)) as incoming:
            await self._download(source, incoming.add)
            await asyncio.to_thread(incoming.save)

    async def read_file(self, path: str, max_size: int = MAX_OUTPUT) -> bytes:
        content = bytearray()
        await self._download(path, lambda r: transfer.append_file_content(content, r, max_size))
        return bytes(content)

    async def _info_from(self, method: str, request: object) -> SandboxInfo:
        return from_message(SandboxInfo, (await self._node.call(method, request)).sandbox)

    async def _upload(self, outgoing: transfer.Outgoing) -> None:
        with contextlib.closing(outgoing):
            await self._node.in_thread(Connection.upload, outgoing.requests())

    async def _download(self, path: str, take: Callable[[pb.DownloadResponse], None]) -> None:
        request = pb.DownloadRequest(id=self.id, path=path)
        async with contextlib.aclosing(self._node.stream("Sandbox.Download", request)) as responses:
            async for response in responses:
                take(response)


async def _fed_events(
    node: AsyncConnection, method: str, start: Any, stdin: Input
) -> AsyncGenerator[StreamEvent]:
    requests = calls.InputRequests(start)
    rest = None if requests.declare_if_empty(stdin) else _all_of(requests, stdin)
    events = _events(node.stream(method, start, rest))
    with requests.raising_errors():
        async with contextlib.aclosing(events):
            async for event in events:
                yield event


async def _events(
    responses: AsyncGenerator[Any], *, must_end: bool = True
) -> AsyncGenerator[StreamEvent]:
    response = None
    async with contextlib.aclosing(responses):
        async for response in responses:
            if event := calls.event_of(response):
                yield event
            if response.HasField("ended"):  # A write still under way would spoil the status.
                return
    if must_end:
        calls.require_end(response)


async def _items(given: Input) -> AsyncIterator[object]:
    if isinstance(given, AsyncIterable):
        async for item in given:
            yield item
    else:
        for each in calls.input_items(given):
            yield each


async def _all_of(requests: calls.InputRequests, given: Input) -> AsyncIterator[Any]:
    with requests.recording_errors():
        async for item in _items(given):
            for request in requests.of(item):
                yield request
    for request in requests.end():
        yield request


async def _collect(events: AsyncGenerator[StreamEvent], collector: calls.Collector) -> Result:
    async with contextlib.aclosing(events):
        async for event in events:
            collector.add(event)
    return collector.result()
