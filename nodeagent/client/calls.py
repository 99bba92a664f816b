"""Requests, replies and errors, as both clients make and read them."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    UnsupportedError,
    error_class,
)
from nodeagent.model.spec import EnvName, Spec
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
from nodeagent.model.wire import from_message, to_message
from nodeagent.v1 import sandbox_pb2 as pb

M = TypeVar("M", bound=Message)

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str] | None
"""A mapping in the shape of a spec file, or the path of such a file."""
InputItem = bytes | TerminalSize
StreamEvent = SandboxInfo | ExecStarted | Output | Verdict | Outcome

CHUNK = 256 * 1024
MAX_OUTPUT = 256 * MI
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 64 * MI),
    ("grpc.default_authority", "localhost"),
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
    return to_message(kind, spec=checked, **fields, **({} if command is None else _argv(command)))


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
    if isinstance(command, str):
        problem = 'is one string; give a list, like ["sh", "-c", "echo hello"]'
        raise InvalidInputError(problem, field="command")
    return {"command": decode(tuple[str, ...], list(command), field="command")}


def input_items(stdin: bytes | str | Iterable[InputItem]) -> Iterable[InputItem]:
    if isinstance(stdin, str):
        return [stdin.encode()]
    return [bytes(stdin)] if isinstance(stdin, bytes | bytearray) else stdin


def input_requests(kind: type[M], item: InputItem) -> Iterator[M]:
    if isinstance(item, TerminalSize):
        yield to_message(kind, resize=item)
    else:
        for start in range(0, len(item), CHUNK):
            yield to_message(kind, stdin=item[start : start + CHUNK])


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
        return UnavailableError(f"lost the node: {error.details()}")
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return UnsupportedError(f"the node does not have this call: {error.details()}")
    return NodeagentError(f"{error.code().name}: {error.details()}")
