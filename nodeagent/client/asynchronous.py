"""The client for asyncio. Each method is that of `blocking`, which describes it.

grpc.aio loses a call's status if the call ends during a write. So input is held back until the node
has accepted the call, an `ended` event counts as the end, and uploads use a blocking channel.
"""

import asyncio
import contextlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Self

from nodeagent.client import calls, transfer
from nodeagent.client.calls import MAX_OUTPUT, InputItem, Result, SpecLike, StreamEvent
from nodeagent.client.connection import AsyncConnection
from nodeagent.client.finding import Path, find_node
from nodeagent.client.sessions import AsyncSession
from nodeagent.model.errors import NotFoundError, UnavailableError
from nodeagent.model.plan import Plan
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import Event, NodeInfo, SandboxInfo, TerminalSize, Verdict
from nodeagent.model.wire import from_message
from nodeagent.v1 import node_pb2, policy_pb2, session_pb2
from nodeagent.v1 import sandbox_pb2 as pb

Input = bytes | str | Iterable[InputItem] | AsyncIterable[InputItem]


class AsyncClient:
    """A connection to a node, made at its first use and tied to that event loop."""

    def __init__(self, address: str | None = None, *, config: Path | None = None) -> None:
        self._node = AsyncConnection(lambda: find_node(address, config, may_start=True))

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

    async def sandboxes(self, *, all: bool = False) -> list[SandboxInfo]:
        found: list[SandboxInfo] = []
        request = pb.ListRequest(all=all)
        while True:
            page = await self._node.call("Sandbox.List", request)
            found += (from_message(SandboxInfo, sandbox) for sandbox in page.sandboxes)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    async def watch(self, sandbox_id: str = "") -> AsyncGenerator[Event]:
        async with self._node.stream("Sandbox.Watch", pb.WatchRequest(id=sandbox_id)) as call:
            async for response in call:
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
        found: list[SessionInfo] = []
        request = calls.request(session_pb2.ListSessionsRequest, agent=agent)
        while True:
            page = await self._node.call("Session.ListSessions", request)
            found += (from_message(SessionInfo, each) for each in page.sessions)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token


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
        return _events(self._node, "Sandbox.Attach", request, must_end=follow)

    async def set_egress(self, rules: calls.Rules) -> None:
        await self._node.call("Sandbox.SetEgress", calls.set_egress(self.id, rules))

    async def connect(self, port: int, data: Input) -> AsyncGenerator[bytes]:
        requests, accepted = calls.port_forward(self.id, port), asyncio.Event()
        streaming = self._node.stream("Sandbox.PortForward", _all_of(requests, data, accepted))
        with requests.raising_errors(), _finally_set(accepted):
            async with streaming as call:
                async for response in call:
                    accepted.set()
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
            await self._node.call_in_thread("Sandbox.Upload", outgoing.requests())

    async def _download(self, path: str, take: Callable[[pb.DownloadResponse], None]) -> None:
        request = pb.DownloadRequest(id=self.id, path=path)
        async with self._node.stream("Sandbox.Download", request) as call:
            async for response in call:
                take(response)


async def _fed_events(
    node: AsyncConnection, method: str, start: Any, stdin: Input
) -> AsyncGenerator[StreamEvent]:
    requests, accepted = calls.InputRequests(start), asyncio.Event()
    events = _events(node, method, _all_of(requests, stdin, accepted))
    with requests.raising_errors(), _finally_set(accepted):
        async with contextlib.aclosing(events):
            async for event in events:
                accepted.set()
                yield event


async def _events(
    node: AsyncConnection, method: str, request: object, *, must_end: bool = True
) -> AsyncGenerator[StreamEvent]:
    response = None
    async with node.stream(method, request) as call:
        async for response in call:
            if event := calls.event_of(response):
                yield event
            if response.HasField("ended"):
                return
    if must_end:
        calls.require_end(response)


@contextlib.contextmanager
def _finally_set(accepted: asyncio.Event) -> Iterator[None]:
    """Or the task that sends a refused call's input would wait for ever."""
    try:
        yield
    finally:
        accepted.set()


async def _items(given: Input) -> AsyncIterator[object]:
    if isinstance(given, AsyncIterable):
        async for item in given:
            yield item
    else:
        for each in calls.input_items(given):
            yield each


async def _all_of(
    requests: calls.InputRequests, given: Input, accepted: asyncio.Event
) -> AsyncIterator[Any]:
    yield requests.start
    await accepted.wait()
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
