"""Checks a caller's arguments and builds the requests of both clients from them."""

import contextlib
import copy
import os
import shlex
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar, cast

from google.protobuf.message import Message

from nodeagent.client.results import Result as Result  # Version 0.1.0 had it in this module.
from nodeagent.model.decode import decode, load
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.labels import Labels
from nodeagent.model.spec import EnvName, Rule, Spec
from nodeagent.model.status import TerminalSize
from nodeagent.model.units import Duration
from nodeagent.model.wire import ACCEPTS_UNKNOWN_ENUMS, to_message
from nodeagent.v1 import sandbox_pb2 as pb

M = TypeVar("M", bound=Message)
CommandRequest = TypeVar("CommandRequest", pb.RunStreamRequest, pb.ExecRequest)

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str] | None
"""A mapping in the shape of a spec file, or the path of such a file."""
Rules = Sequence[Rule | Mapping[str, Any]]
InputItem = bytes | str | TerminalSize
FilePath = str | bytes | os.PathLike[str]
Content = bytes | str | IO[bytes] | Iterable[bytes | str]

_OF_PIECES = (Iterable, AsyncIterable)

CHUNK = 256 * 1024
METADATA = (ACCEPTS_UNKNOWN_ENUMS,)
"""Every call carries this."""
_WITH_BASH_IF_THERE = 'exec "$(command -v bash || echo /bin/sh)" -c "$0"'


def request(kind: type[M], **fields: object) -> M:
    """Builds a request. A field that is None is left out."""
    try:
        return to_message(kind, **fields)
    except (TypeError, ValueError) as error:
        if len(fields) > 1:
            for name, value in fields.items():
                request(kind, **{name: value})  # This raises, and names the one that is at fault.
        raise InvalidInputError(f"a bad argument: {error}", field=", ".join(fields)) from None


def checked_spec(spec: SpecLike) -> Spec | None:
    """Checks a spec on this side of the call, where an error can name its file."""
    if spec is None or isinstance(spec, Spec):
        return spec
    if isinstance(spec, str | os.PathLike):
        return load(Spec, spec)
    return decode(Spec, spec, base=os.getcwd())


def checked_command(command: Sequence[str]) -> tuple[str, ...] | None:
    if command is None:
        return None
    if isinstance(command, str | bytes):
        problem = 'is one string; give a list, like ["sh", "-c", "echo hello"]'
        raise InvalidInputError(problem, field="command")
    return decode(tuple[str, ...], list(command), field="command")


def workload(kind: type[M], command: Sequence[str], spec: SpecLike, **fields: object) -> M:
    """Builds a request that carries a command and a spec."""
    return request(kind, spec=checked_spec(spec), command=checked_command(command), **fields)


def seconds(given: float | str | None, field: str) -> float:
    """Reads a number of seconds, or text such as "5m". Zero and None both mean no time at all."""
    return 0 if given in (None, 0, "0", "0s") else decode(Duration, given, field=field)


def waiting_for_room(request: M, seconds: float) -> M:
    """Returns the request for a launch or a turn, with that long a `wait_for_room`."""
    if not seconds:
        return request
    waiting: Any = copy.copy(request)
    start = waiting.start if isinstance(request, pb.RunStreamRequest) else waiting
    start.wait_for_room = str(Duration(seconds))
    return cast(M, waiting)


def exec_start(
    sandbox_id: str,
    command: Sequence[str],
    env: Mapping[str, object] | None = None,
    cwd: str | None = None,
    timeout: float | str | None = None,
    terminal: TerminalSize | None = None,
) -> pb.ExecRequest:
    fields = command_fields(command, env, cwd, timeout)
    return pb.ExecRequest(start=request(pb.ExecStart, id=sandbox_id, terminal=terminal, **fields))


def command_fields(
    command: Sequence[str],
    env: Mapping[str, object] | None,
    cwd: str | None,
    timeout: float | str | None,
) -> dict[str, object]:
    """Returns what the requests of `exec` and `spawn` have in common."""
    return {
        "command": checked_command(command),
        "env": decode(dict[EnvName, str], env, field="env") if env else None,
        "cwd": cwd and decode(str, cwd, field="cwd"),
        "timeout": duration(timeout, "timeout"),
    }


def set_egress(sandbox_id: str, rules: Rules) -> pb.SetEgressRequest:
    egress = decode(Spec, {"egress": rules}).egress
    return request(pb.SetEgressRequest, id=sandbox_id, egress=egress)


def name_fields(field: str, name: object) -> dict[str, object]:
    """Returns a request's field for a path, which is the raw one if the path is not UTF-8."""
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    if isinstance(name, str):
        with contextlib.suppress(UnicodeEncodeError):  # `decode` refuses such text by name.
            name = name.encode(errors="surrogateescape")
    if not isinstance(name, bytes):
        return {field: decode(str, name, field=field)}
    text = decode(str, name.decode(errors="replace"), field=field)
    return {field: text} if text.encode() == name else {f"raw_{field}": name}


def in_one_piece(data: object) -> bytes | None:
    """Returns a file's content if it is known to fit in one request."""
    if isinstance(data, Mapping) or not (hasattr(data, "read") or isinstance(data, _OF_PIECES)):
        problem = f"takes bytes, text, an open file or pieces, not {type(data).__name__}"
        raise InvalidInputError(problem, field="data")
    is_at_hand = isinstance(data, str | bytes | bytearray | memoryview)
    return whole if is_at_hand and len(whole := as_bytes(data, "data")) <= CHUNK else None


def checked_labels(labels: Mapping[str, object] | None) -> Labels | None:
    return decode(Labels, labels, field="labels") if labels else None


def duration(given: float | str | None, field: str) -> Duration | None:
    return None if given is None else decode(Duration, given, field=field)


def shell_command(line: str) -> list[str]:
    """Returns the command that runs a command line, in bash if there is one, or else in sh."""
    return ["/bin/sh", "-c", _WITH_BASH_IF_THERE, decode(str, line, field="command")]


def as_typed(command: Sequence[str]) -> str:
    """Returns a command as one line. For one that `shell_command` made, that is its own line."""
    return command[-1] if [*command[:-1]] == shell_command("")[:-1] else shlex.join(command)


def is_empty(given: object) -> bool:
    """Says whether a caller's input is known to be empty without reading it."""
    return given is None or (isinstance(given, bytes | str) and not given)


def input_items(given: bytes | str | Iterable[object] | None) -> Iterable[object]:
    if given is None:
        return ()
    return [given] if isinstance(given, str | bytes | bytearray | memoryview) else given


def command_input(kind: type[CommandRequest], item: object) -> Iterator[CommandRequest]:
    """Yields the requests that carry one item of a command's input."""
    if isinstance(item, TerminalSize):
        yield request(kind, resize=item)
    else:
        yield from (kind(stdin=chunk) for chunk in chunks(as_bytes(item, "stdin")))


def forwarded_data(item: object) -> Iterator[pb.PortForwardRequest]:
    """Yields the requests that carry one item of what is sent to a port."""
    return (pb.PortForwardRequest(data=chunk) for chunk in chunks(as_bytes(item, "data")))


def as_bytes(data: object, field: str) -> bytes:
    if isinstance(data, str):
        try:
            return data.encode()
        except UnicodeEncodeError as error:
            raise InvalidInputError(f"is not valid text: {error.reason}", field=field) from None
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidInputError(f"takes bytes or text, not {type(data).__name__}", field=field)
    return bytes(data)


@contextlib.contextmanager
def local_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reports a failure to read or write a local file as bad input that names the file."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(error.strerror or str(error), source=os.fspath(path)) from None


def chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))
