"""The client for ordinary, blocking code. docs/client.md is its manual."""

import contextlib
import functools
import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from nodeagent.client import calls, everywhere, images, transfer
from nodeagent.client.calls import MAX_OUTPUT, InputItem, Result, SpecLike, StreamEvent
from nodeagent.client.connection import Connection
from nodeagent.client.finding import FoundNode, Path, find_node
from nodeagent.client.sessions import Session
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

Input = bytes | str | Iterable[InputItem]


class Client:
    """A connection to one node or many. Threads may share it. Failures are `NodeagentError`s."""

    def __init__(
        self,
        address: str | Sequence[str] | FoundNode | None = None,
        *,
        config: Path | None = None,
        tls: Tls | None = None,
    ) -> None:
        """With no address it finds a node as the command line does, or starts a private one."""
        if not isinstance(address, FoundNode):
            address = find_node(address, config, tls, may_start=True)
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

    def sandboxes(self, *, all: bool = False, with_usage: bool = False) -> list[SandboxInfo]:
        """The live ones, oldest first; with `all`, also those that the node remembers."""
        return everywhere.sandboxes(self._node, all=all, with_usage=with_usage)

    def watch(self, sandbox_id: str = "") -> Generator[Event, None, None]:
        """The state of each live sandbox, then every change and each new verdict."""
        stream = (
            self._node.stream if sandbox_id else functools.partial(everywhere.merged, self._node)
        )
        with contextlib.closing(
            stream("Sandbox.Watch", pb.WatchRequest(id=sandbox_id))
        ) as responses:
            yield from (from_message(Event, response) for response in responses)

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
        return everywhere.sessions(self._node, agent)

    def nodes(self) -> dict[str, NodeInfo]:
        """Every node that the address stands for, by its own address."""
        return everywhere.describe(self._node)

    def set_agent(
        self,
        agent: str,
        spec: SpecLike = None,
        *,
        disabled: bool | None = None,
        reason: str = "",
        if_version: int | None = None,
    ) -> PolicyChange:
        """Stores an agent's policy. What is None stays as it is."""
        request = calls.set_agent(
            agent, spec, disabled=disabled, reason=reason, if_version=if_version
        )
        return from_message(PolicyChange, self._node.call("Agent.SetAgent", request).change)

    def agent(self, agent: str) -> AgentPolicy:
        request = calls.request(agent_pb2.GetAgentRequest, agent=agent)
        return calls.policy_from(self._node.call("Agent.GetAgent", request).policy)

    def agents(self) -> list[AgentPolicy]:
        return everywhere.agents(self._node)

    def delete_agent(
        self, agent: str, *, reason: str = "", if_version: int | None = None
    ) -> PolicyChange:
        """Removes its policy, and nothing else."""
        request = calls.request(
            agent_pb2.DeleteAgentRequest, agent=agent, reason=reason, if_version=if_version
        )
        return from_message(PolicyChange, self._node.call("Agent.DeleteAgent", request).change)

    def audit(
        self,
        *,
        sandbox: str = "",
        agent: str = "",
        events: Sequence[str] = (),
        since: datetime | None = None,
        until: datetime | None = None,
        follow: bool = False,
    ) -> Generator[dict[str, Any], None, None]:
        """The rows that match all that is given, oldest first for each volume."""
        request = calls.read_audit(
            follow, events, sandbox=sandbox, agent=agent, since=since, until=until
        )
        with contextlib.closing(
            everywhere.merged(self._node, "Audit.ReadAudit", request)
        ) as responses:
            yield from (json.loads(row) for response in responses for row in response.rows)

    def verify_audit(self) -> Verification:
        return everywhere.verify_audit(self._node)

    def import_image(
        self, archive: Path, name: str, on_progress: images.OnProgress = None
    ) -> ImageInfo:
        """From an OCI or `docker save` archive on this machine."""
        return images.import_image(self._node, archive, name, on_progress)

    def images(self) -> list[ImageInfo]:
        return images.images(self._node)

    def delete_image(self, name: str) -> None:
        images.delete_image(self._node, name)

    def halt(self, reason: str) -> int:
        """The emergency stop. Returns how many sandboxes it killed."""
        return everywhere.halt(self._node, reason)

    def lift(self, reason: str) -> None:
        everywhere.lift(self._node, reason)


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

    def pause(self) -> SandboxInfo:
        """Returns once none of its processes runs."""
        return from_message(
            SandboxInfo, self._node.call("Sandbox.Pause", pb.PauseRequest(id=self.id)).sandbox
        )

    def unpause(self) -> SandboxInfo:
        return from_message(
            SandboxInfo, self._node.call("Sandbox.Unpause", pb.UnpauseRequest(id=self.id)).sandbox
        )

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
            for response in self._node.stream(
                "Sandbox.PortForward", requests.start, requests.all_of(data)
            ):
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
            self._node.upload(outgoing.requests())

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
            if response.HasField("ended"):
                return
    if must_end:
        calls.require_end(response)


def _fed_events(
    node: Connection, method: str, start: Any, stdin: Input
) -> Generator[StreamEvent, None, None]:
    requests = calls.InputRequests(start)
    rest = None if requests.declare_if_empty(stdin) else requests.all_of(stdin)
    with requests.raising_errors():
        yield from _events(node.stream(method, start, rest))


def _collect(events: Generator[StreamEvent, None, None], collector: calls.Collector) -> Result:
    with contextlib.closing(events):
        for event in events:
            collector.add(event)
    return collector.result()
