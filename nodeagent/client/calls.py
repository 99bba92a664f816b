"""Requests, replies and errors, as both clients make and read them."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC
from typing import Any, TypeVar

import grpc
import msgspec
from google.protobuf.message import Message

from nodeagent.model.decode import decode, load
from nodeagent.model.errors import (
    ERROR_DOMAIN,
    InvalidInputError,
    NodeagentError,
    UnavailableError,
    UnreachableError,
    UnsupportedError,
    error_class,
)
from nodeagent.model.governance import AgentPolicy, AuditFilter
from nodeagent.model.spec import EnvName, Rule, Spec
from nodeagent.model.status import (
    ExecStarted,
    Isolation,
    Outcome,
    Output,
    Reason,
    SandboxInfo,
    Stream,
    TerminalSize,
    Usage,
    Verdict,
)
from nodeagent.model.units import MI, Duration
from nodeagent.model.wire import from_message, given_fields, to_message
from nodeagent.v1 import sandbox_pb2 as pb

M = TypeVar("M", bound=Message)

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str] | None
"""A mapping in the shape of a spec file, or the path of such a file."""
Rules = Sequence[Rule | Mapping[str, Any]]
InputItem = bytes | str | TerminalSize
StreamEvent = SandboxInfo | ExecStarted | Output | Verdict | Outcome

CHUNK = 256 * 1024
MAX_OUTPUT = 256 * MI
CHANNEL_OPTIONS: list[tuple[str, object]] = [
    ("grpc.max_receive_message_length", 64 * MI),
    ("grpc.enable_http_proxy", 0),
    # A fixed window, so that a slow reader's memory stays flat.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MI),
]

_EVENT_TYPES: dict[str, type[StreamEvent]] = {
    kind.__name__: kind for kind in (SandboxInfo, ExecStarted, Verdict, Outcome)
}


class Result(msgspec.Struct, frozen=True):
    """What a command did."""

    id: str
    """The sandbox's."""
    exit_code: int
    reason: Reason
    message: str
    stdout: bytes
    stderr: bytes
    truncated: bool
    """There was more output than `max_output`."""
    egress: list[Verdict]
    usage: Usage | None = None
    """None for an exec, like the fields below."""
    isolation: Isolation | None = None
    warnings: tuple[str, ...] = ()


class Collector:
    """Folds a stream's events into a `Result`, keeping no more output than it is told to."""

    def __init__(self, max_output: int, sandbox_id: str = "") -> None:
        self._id = sandbox_id
        self._room = max_output
        self._output: dict[Stream, list[bytes]] = {Stream.STDOUT: [], Stream.STDERR: []}
        self._verdicts: list[Verdict] = []
        self._last: StreamEvent | None = None

    def add(self, event: StreamEvent) -> None:
        self._last = event
        if isinstance(event, Verdict):
            self._verdicts.append(event)
        elif isinstance(event, Output):
            if self._room > 0:
                self._output[event.stream].append(event.data[: self._room])
            self._room -= len(event.data)

    def result(self) -> Result:
        info = self._last if isinstance(self._last, SandboxInfo) else None
        outcome = info.outcome if info else self._last
        assert isinstance(outcome, Outcome)
        return Result(
            info.id if info else self._id,
            outcome.exit_code,
            outcome.reason,
            outcome.message,
            b"".join(self._output[Stream.STDOUT]),
            b"".join(self._output[Stream.STDERR]),
            truncated=self._room < 0,
            egress=info.egress if info else self._verdicts,
            usage=info.usage if info else None,
            isolation=info.isolation if info else None,
            warnings=info.warnings if info else (),
        )


def workload(kind: type[M], command: Sequence[str] | None, spec: SpecLike, **fields: object) -> M:
    """A request that carries a spec, which is checked here so that an error can name its file."""
    if isinstance(spec, str | os.PathLike):
        checked = load(Spec, spec)
    else:
        checked = decode(Spec, {} if spec is None else spec, base=os.getcwd())
    return request(kind, spec=checked, **fields, **({} if command is None else _argv(command)))


def exec_start(
    sandbox_id: str,
    command: Sequence[str],
    env: Mapping[str, object] | None,
    cwd: str | None,
    timeout: float | str | None,
    terminal: TerminalSize | None,
) -> pb.ExecRequest:
    start = to_message(
        pb.ExecStart,
        id=sandbox_id,
        env=decode(dict[EnvName, str], env or {}, field="env"),
        cwd=cwd and decode(str, cwd, field="cwd"),
        timeout=None if timeout is None else decode(Duration, timeout, field="timeout"),
        terminal=terminal,
        **_argv(command),
    )
    return pb.ExecRequest(start=start)


def _argv(command: Sequence[str]) -> dict[str, tuple[str, ...]]:
    if isinstance(command, str | bytes):
        problem = 'is one string; give a list, like ["sh", "-c", "echo hello"]'
        raise InvalidInputError(problem, field="command")
    return {"command": decode(tuple[str, ...], list(command), field="command")}


class InputRequests:
    """Turns a caller's input into requests, and keeps an error that gRPC would swallow."""

    def __init__(self, start: Any) -> None:
        self.start = start
        self._kind = type(start)
        self._error: Exception | None = None

    def declare_if_empty(self, given: object) -> bool:
        """Whether there is no input. Then the first request says so, and is the only one."""
        is_empty = given is None or (isinstance(given, bytes | str) and not given)
        self.start.start.no_input = is_empty
        return is_empty

    def of(self, item: object) -> Iterator[Message]:
        if isinstance(item, TerminalSize):
            yield to_message(self._kind, resize=item)
            return
        data = as_bytes(item, "stdin")
        name = "data" if self._kind is pb.PortForwardRequest else "stdin"
        for start in range(0, len(data), CHUNK):
            yield to_message(self._kind, **{name: data[start : start + CHUNK]})

    def end(self) -> Iterator[Message]:
        if self._kind is not pb.PortForwardRequest:
            yield to_message(self._kind, end_of_input=True)

    def all_of(self, given: Any) -> Iterator[Message]:
        """But for the first."""
        with self.recording_errors():
            for item in input_items(given):
                yield from self.of(item)
        yield from self.end()

    @contextlib.contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Raising cancels the call, so the command never sees its input end."""
        try:
            yield
        except Exception as error:
            self._error = error
            raise

    @contextlib.contextmanager
    def raising_errors(self) -> Iterator[None]:
        try:
            yield
        except (NodeagentError, asyncio.CancelledError):
            if self._error:
                raise self._error from None
            raise


def input_items(given: Any) -> Iterable[object]:
    if given is None:
        return ()
    return [given] if isinstance(given, str | bytes | bytearray | memoryview) else given


def as_bytes(data: object, field: str) -> bytes:
    if isinstance(data, str):
        return data.encode()
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"takes bytes or text, not {type(data).__name__}", field=field)
    return bytes(data)


def request(kind: type[M], **fields: object) -> M:
    try:
        return to_message(kind, **fields)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"a bad argument: {error}") from None


def set_egress(sandbox_id: str, rules: Rules) -> pb.SetEgressRequest:
    return request(
        pb.SetEgressRequest, id=sandbox_id, egress=decode(Spec, {"egress": rules}).egress
    )


def policy_from(message: Any) -> AgentPolicy:
    spec = decode(Spec, given_fields(message.spec))
    bare = {
        name: getattr(message, name) for name in ("agent", "disabled", "version", "actor", "reason")
    }
    return AgentPolicy(spec=spec, updated=message.updated.ToDatetime(UTC), **bare)


def set_agent(agent: str, spec: SpecLike, **fields: object) -> Message:
    from nodeagent.v1.agent_pb2 import SetAgentRequest

    if spec is None:
        return request(SetAgentRequest, agent=agent, **fields)
    made = workload(SetAgentRequest, None, spec, agent=agent, **fields)
    made.spec.SetInParent()  # An empty one is a policy too.
    return made


def read_audit(follow: bool, events: Sequence[str], **fields: Any) -> Message:
    from nodeagent.v1.audit_pb2 import ReadAuditRequest

    times = {
        name: when.astimezone(UTC) for name in ("since", "until") if (when := fields.pop(name))
    }
    listed = (events,) if isinstance(events, str) else tuple(events)
    return request(
        ReadAuditRequest, follow=follow, filter=AuditFilter(events=listed, **fields, **times)
    )


def port_forward(sandbox_id: str, port: int) -> InputRequests:
    target = request(pb.PortForwardTarget, id=sandbox_id, port=port)
    return InputRequests(pb.PortForwardRequest(target=target))


def event_of(
    response: pb.RunStreamResponse | pb.ExecResponse | pb.AttachResponse,
) -> StreamEvent | None:
    """None for a kind of event that a newer node added."""
    if not (name := response.WhichOneof("event")):
        return None
    event = getattr(response, name)
    if name == "output":
        stream = Stream.STDERR if event.stream == pb.STREAM_STDERR else Stream.STDOUT
        return Output(stream, event.data, event.offset)
    return from_message(_EVENT_TYPES[event.DESCRIPTOR.name], event)


def require_end(response: Any) -> None:
    """Given a stream's last response. A stream that merely stops must not pass for a success."""
    if response is None or not response.HasField("ended"):
        raise UnavailableError("the node closed the stream before the command had ended")


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _node_error(error) from None


def _node_error(error: Any) -> NodeagentError:
    from google.rpc import error_details_pb2, status_pb2

    status = status_pb2.Status()
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            status.ParseFromString(value)
    info, fault = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in status.details:
        detail.Unpack(info if detail.Is(info.DESCRIPTOR) else fault)
    if info.domain == ERROR_DOMAIN:
        for violation in fault.field_violations:
            return error_class(info.reason)(violation.description, field=violation.field)
        return error_class(info.reason)(status.message)
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        if "failed to connect" in (error.details() or ""):
            return UnreachableError(
                f"cannot connect: {error.details().rpartition('last error: ')[2]}"
            )
        return UnavailableError(f"lost the node: {error.details()}")
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnavailableError("it took too long")
    if error.details() == "Internal error from Core":  # grpc.aio's word for a write that failed.
        return UnavailableError("the call broke while its input was being sent")
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:  # gRPC's own, about a message's size.
        return InvalidInputError(f"the request is too large: {error.details()}")
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return UnsupportedError(f"the node does not have this call: {error.details()}")
    return NodeagentError(f"{error.code().name}: {error.details()}")
