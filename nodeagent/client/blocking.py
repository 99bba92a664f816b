"""The client for ordinary, blocking code. docs/client.md is its manual."""

import contextlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from nodeagent.client import calls, transfer
from nodeagent.client.calls import MAX_OUTPUT, InputItem, Result, SpecLike, StreamEvent
from nodeagent.client.connection import Connection
from nodeagent.client.finding import FoundNode, Path, find_node
from nodeagent.client.sessions import Session
from nodeagent.model.errors import NotFoundError, UnavailableError
from nodeagent.model.plan import Plan
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import Event, NodeInfo, SandboxInfo, TerminalSize, Verdict
from nodeagent.model.wire import from_message
from nodeagent.v1 import node_pb2, policy_pb2, session_pb2
from nodeagent.v1 import sandbox_pb2 as pb

Input = bytes | str | Iterable[InputItem]


class Client:
    """A connection to a node. Threads may share it. Every failure is a `NodeagentError`."""

    def __init__(self, address: str | FoundNode | None = None, *, config: Path | None = None):
        """With no address it finds a node as the command line does, or starts a private one."""
        if not isinstance(address, FoundNode):
            address = find_node(address, config, may_start=True)
        self._node = Connection(address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A private node ends here, and its sandboxes with it."""
        self._node.close()

    def run(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        agent: str = "",
        session: str = "",
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Runs a command in a new sandbox, to its end. A command that fails raises nothing."""
        events = self.stream(command, spec, stdin=stdin, agent=agent, session=session)
        return _collect(events, calls.Collector(max_output))

    def stream(
        self,
        command: Sequence[str],
        spec: SpecLike = None,
        *,
        stdin: Input = b"",
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
    ) -> Generator[StreamEvent, None, None]:
        """Yields a `SandboxInfo`, then `Output` and `Verdict`, then the ended `SandboxInfo`.

        Closing the generator stops the sandbox.
        """
        start = calls.workload(
            pb.RunStart, command, spec, terminal=terminal, agent=agent, session=session
        )
        yield from _fed_events(
            self._node, "Sandbox.RunStream", pb.RunStreamRequest(start=start), stdin
        )

    def launch(
        self,
        command: Sequence[str] = (),
        spec: SpecLike = None,
        *,
        terminal: TerminalSize | None = None,
        agent: str = "",
        session: str = "",
        request_id: str = "",
    ) -> "Sandbox":
        """Starts a sandbox and returns. With no command it is idle until it is stopped."""
        request = calls.workload(
            pb.LaunchRequest,
            command,
            spec,
            terminal=terminal,
            agent=agent,
            session=session,
            request_id=request_id,
        )
        return self.sandbox(self._node.call("Sandbox.Launch", request).sandbox.id)

    def sandbox(self, sandbox_id: str) -> "Sandbox":
        """A handle for a sandbox that already exists. It makes no call."""
        return Sandbox(self._node, sandbox_id)

    def sandboxes(self, *, all: bool = False) -> list[SandboxInfo]:
        """The live ones, oldest first; with `all`, also those that the node remembers."""
        found: list[SandboxInfo] = []
        request = pb.ListRequest(all=all)
        while True:
            page = self._node.call("Sandbox.List", request)
            found += (from_message(SandboxInfo, sandbox) for sandbox in page.sandboxes)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def watch(self, sandbox_id: str = "") -> Generator[Event, None, None]:
        """The state of each live sandbox, then every change and each new verdict."""
        for response in self._node.stream("Sandbox.Watch", pb.WatchRequest(id=sandbox_id)):
            yield from_message(Event, response)

    def plan(
        self,
        command: Sequence[str] = (),
        spec: SpecLike = None,
        *,
        agent: str = "",
        session: str = "",
    ) -> Plan:
        """All that a launch would set up."""
        request = calls.workload(pb.PlanRequest, command, spec, agent=agent, session=session)
        return from_message(Plan, self._node.call("Sandbox.Plan", request).plan)

    def check(
        self,
        url: str,
        spec: SpecLike = None,
        *,
        method: str = "",
        resolves_to: Sequence[str] = (),
        agent: str = "",
        session: str = "",
    ) -> list[Verdict]:
        """The verdict that the proxy would give, one for each address."""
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
        response = self._node.call("Policy.Check", request)
        return [from_message(Verdict, verdict) for verdict in response.verdicts]

    def describe(self) -> NodeInfo:
        """What the node can do, and how full it is."""
        response = self._node.call("Node.Describe", node_pb2.DescribeRequest())
        return from_message(NodeInfo, response.node)

    def session(self, agent: str, session: str) -> Session:
        """A handle. It makes no call, and a session begins with its first turn."""
        return Session(self._node, agent, session)

    def sessions(self, agent: str = "") -> list[SessionInfo]:
        """Those on the volume: one agent's, or all."""
        found: list[SessionInfo] = []
        request = calls.request(session_pb2.ListSessionsRequest, agent=agent)
        while True:
            page = self._node.call("Session.ListSessions", request)
            found += (from_message(SessionInfo, each) for each in page.sessions)
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token


class Sandbox:
    """A handle for one sandbox. As a context manager it stops the sandbox when the block ends."""

    def __init__(self, node: Connection, sandbox_id: str) -> None:
        self._node = node
        self.id = sandbox_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError, UnavailableError):  # Then it has ended.
            self.stop()

    def info(self) -> SandboxInfo:
        return from_message(
            SandboxInfo, self._node.call("Sandbox.Get", pb.GetRequest(id=self.id)).sandbox
        )

    def wait(self) -> SandboxInfo:
        return from_message(
            SandboxInfo, self._node.call("Sandbox.Wait", pb.WaitRequest(id=self.id)).sandbox
        )

    def stop(self, grace: float | None = None) -> SandboxInfo:
        """SIGTERM, then SIGKILL after `grace` seconds, which is 5 unless given."""
        request = calls.request(pb.StopRequest, id=self.id, grace_seconds=grace)
        return from_message(SandboxInfo, self._node.call("Sandbox.Stop", request).sandbox)

    def signal(self, number: int, exec_id: str = "") -> None:
        """To the process group of the sandbox's own command, or of a streamed exec's."""
        self._node.call(
            "Sandbox.Signal",
            calls.request(pb.SignalRequest, id=self.id, signal=number, exec_id=exec_id),
        )

    def exec(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> Result:
        """Runs a command in this sandbox, to its end."""
        events = self.stream(command, stdin=stdin, env=env, cwd=cwd, timeout=timeout)
        return _collect(events, calls.Collector(max_output, self.id))

    def stream(
        self,
        command: Sequence[str],
        *,
        stdin: Input = b"",
        env: Mapping[str, object] | None = None,
        cwd: str | None = None,
        timeout: float | str | None = None,
        terminal: TerminalSize | None = None,
    ) -> Generator[StreamEvent, None, None]:
        """Yields an `ExecStarted`, then `Output` and `Verdict`, then an `Outcome`.

        Closing the generator kills the command.
        """
        start = calls.exec_start(self.id, command, env, cwd, timeout, terminal)
        yield from _fed_events(self._node, "Sandbox.Exec", start, stdin)

    def attach(self, offset: int = 0, *, follow: bool = True) -> Generator[StreamEvent, None, None]:
        """Yields the `Output` of the sandbox's own command, then the `SandboxInfo` if it ended."""
        request = calls.request(pb.AttachRequest, id=self.id, offset=offset, follow=follow)
        yield from _events(self._node.stream("Sandbox.Attach", request), must_end=follow)

    def set_egress(self, rules: calls.Rules) -> None:
        """Replaces its rules, and closes the connections that they no longer allow."""
        self._node.call("Sandbox.SetEgress", calls.set_egress(self.id, rules))

    def connect(self, port: int, data: Input) -> Generator[bytes, None, None]:
        """Sends `data` to a server inside, and yields what it sends back; empty at its end."""
        requests = calls.port_forward(self.id, port)
        with requests.raising_errors():
            for response in self._node.stream("Sandbox.PortForward", requests.all_of(data)):
                if response.data or response.half_closed:
                    yield response.data

    def upload(self, source: Path, destination: str) -> None:
        """Copies a local file or directory in, by the rules of cp."""
        self._upload(transfer.Outgoing.of_path(self.id, source, destination))

    def write_file(self, path: str, data: bytes, mode: int = 0o644) -> None:
        self._upload(transfer.Outgoing.of_bytes(self.id, path, data, mode))

    def download(self, source: str, destination: Path) -> None:
        """Copies a file or directory out, by the rules of cp."""
        with contextlib.closing(transfer.Incoming(source, destination)) as incoming:
            for response in self._download(source):
                incoming.add(response)
            incoming.save()

    def read_file(self, path: str, max_size: int = MAX_OUTPUT) -> bytes:
        content = bytearray()
        for response in self._download(path):
            transfer.append_file_content(content, response, max_size)
        return bytes(content)

    def _upload(self, outgoing: transfer.Outgoing) -> None:
        with contextlib.closing(outgoing):
            self._node.call("Sandbox.Upload", outgoing.requests())

    def _download(self, path: str) -> Generator[pb.DownloadResponse, None, None]:
        return self._node.stream("Sandbox.Download", pb.DownloadRequest(id=self.id, path=path))


def _events(
    responses: Generator[Any, None, None], *, must_end: bool = True
) -> Generator[StreamEvent, None, None]:
    response = None
    with contextlib.closing(responses):
        for response in responses:
            if event := calls.event_of(response):
                yield event
    if must_end:
        calls.require_end(response)


def _fed_events(
    node: Connection, method: str, start: Any, stdin: Input
) -> Generator[StreamEvent, None, None]:
    requests = calls.InputRequests(start)
    with requests.raising_errors():
        yield from _events(node.stream(method, requests.all_of(stdin)))


def _collect(events: Generator[StreamEvent, None, None], collector: calls.Collector) -> Result:
    with contextlib.closing(events):
        for event in events:
            collector.add(event)
    return collector.result()
