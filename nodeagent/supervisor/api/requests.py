"""Reads requests into the model, checking all that a caller can get wrong."""

import asyncio
import copy
import hashlib
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from nodeagent.ipc.init import MAX_PATH
from nodeagent.model import archives
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, NodeagentError, UnavailableError
from nodeagent.model.labels import Labels, require_few
from nodeagent.model.names import Name
from nodeagent.model.spec import EnvName, Rule, Spec, Workload
from nodeagent.model.status import TerminalSize
from nodeagent.model.units import Duration
from nodeagent.model.wire import given_fields
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api.callers import actor
from nodeagent.supervisor.node.request_ids import RequestKey
from nodeagent.supervisor.sandbox.commands.command import Input, Invocation
from nodeagent.supervisor.sandbox.commands.event_queue import EventQueue
from nodeagent.supervisor.sandbox.files.upload import DEFAULT_MODE, Target
from nodeagent.v1 import file_pb2, process_pb2, spec_pb2
from nodeagent.v1 import sandbox_pb2 as pb

_MAX_REQUEST_ID = 128
_FINGERPRINT_DIGITS = 24
_MAX_REASON = 1000
_CANCELLATION_SECONDS = 1
_MANY_WORDS = 200

LARGE_BYTES = 4096
"""A larger message is read off the event loop."""

_Request = TypeVar("_Request", bound=Message)
_Upload = TypeVar("_Upload", pb.UploadRequest, file_pb2.WriteFileRequest)
_Start = pb.ExecStart | process_pb2.SpawnRequest


class _NamesSession(Protocol):
    """This is any request that names an agent's session."""

    agent: str
    session: str


class _HasSpec(_NamesSession, Protocol):
    """This is any request that describes a sandbox."""

    @property
    def spec(self) -> spec_pb2.Spec: ...


async def workload(
    request: _HasSpec,
    command: Sequence[str],
    *,
    needs_command: bool = False,
    may_hibernate: bool = False,
) -> Workload:
    if request.session and not request.agent:
        raise InvalidInputError("belongs to an agent; name that too", field="session")
    agent = name(request.agent, "agent", required=False)
    session = name(request.session, "session", required=False)
    words = await fair_share.run_if(len(command) > _MANY_WORDS, _command, command, required=False)
    return Workload(
        words,
        await spec(request.spec),
        agent,
        session,
        actor(),
        needs_command or bool(words),
        may_hibernate=may_hibernate,
    )


async def spec(message: spec_pb2.Spec) -> Spec:
    """Reads a spec. A large one is read in a thread, so that it holds up no other call."""

    def read() -> Spec:
        return decode(Spec, given_fields(message))

    return await fair_share.run_if(message.ByteSize() > LARGE_BYTES, read)


def reason(text: str, *, required: bool) -> str:
    if required and not text.strip():
        raise InvalidInputError("is missing; say why, for the audit trail", field="reason")
    if len(text) > _MAX_REASON:
        raise InvalidInputError(f"is over {_MAX_REASON} characters", field="reason")
    return text


def name(text: str, field: str, *, required: bool = True) -> str:
    """Checks the name of an agent, a session or a harness. An error blames `field`."""
    if not text and required:
        raise InvalidInputError("is missing; name one", field=field)
    return str(text and decode(Name, text, field=field))


def session(request: _NamesSession) -> tuple[str, str]:
    """Returns the names of the agent and of its session."""
    return name(request.agent, "agent"), name(request.session, "session")


def _command(words: Iterable[str], required: bool) -> tuple[str, ...]:
    command = decode(tuple[str, ...], list(words), field="command")
    if (required and not command) or (command and not command[0]):
        raise InvalidInputError("is empty; name a program to run", field="command")
    return command


def request_id(text: str) -> str:
    if len(text) > _MAX_REQUEST_ID:
        raise InvalidInputError(f"is over {_MAX_REQUEST_ID} characters", field="request_id")
    return text


async def request_key(request: pb.LaunchRequest | pb.RunRequest) -> RequestKey | None:
    """Returns what tells a retry from another request with the same id, if it has an id."""

    def fingerprint() -> str:
        same = copy.copy(request)
        same.ClearField("wait_for_room")
        whole = type(request).__name__.encode() + same.SerializeToString(deterministic=True)
        return hashlib.sha256(whole).hexdigest()[:_FINGERPRINT_DIGITS]

    if not request_id(request.request_id):
        return None
    is_large = request.ByteSize() > LARGE_BYTES
    return RequestKey(request.request_id, await fair_share.run_if(is_large, fingerprint))


def duration(text: str, field: str) -> float:
    return decode(Duration, text, field=field) if text else 0


def wait_for_room(text: str) -> float:
    return duration(text, "wait_for_room")


def labels(given: Mapping[str, str]) -> dict[str, str]:
    """Reads a filter. One that no sandbox could match is a mistake."""
    require_few(given)
    return {str(k): str(v) for k, v in decode(Labels, dict(given), field="labels").items()}


def signal_number(number: int) -> int:
    if not 1 <= number <= signal.SIGRTMAX:
        raise InvalidInputError(f"must be from 1 to {signal.SIGRTMAX:d}", field="signal")
    return number


def terminal(
    request: _Start | pb.LaunchRequest | pb.RunStart | process_pb2.ResizeProcessRequest,
) -> TerminalSize | None:
    return _terminal_size(request.terminal) if request.HasField("terminal") else None


def _terminal_size(size: pb.TerminalSize) -> TerminalSize:
    if max(size.rows, size.columns) > 0xFFFF:
        raise InvalidInputError("has at most 65535 rows and columns", field="terminal")
    return TerminalSize(size.rows or 24, size.columns or 80)


def invocation(start: _Start) -> tuple[Invocation, float | None]:
    """Returns the command that an Exec or a Spawn call asks for, and its timeout in seconds."""
    env = decode(dict[EnvName, str], dict(start.env), field="env")
    return Invocation(
        _command(start.command, required=True),
        {str(name): value for name, value in env.items()},
        decode(str, start.cwd, field="cwd"),
        terminal(start),
        actor(),
    ), decode(Duration, start.timeout, field="timeout") if start.timeout else None


async def first(requests: AsyncIterator[_Request], field: str) -> _Request:
    """Takes a stream's first request, which must have `field` set."""
    request = await anext(requests, None)
    if request is None or not request.HasField(field):
        raise InvalidInputError("must be in the first request", field=field)
    return request


async def streamed_input(
    requests: AsyncIterator[pb.RunStreamRequest | pb.ExecRequest],
    events: EventQueue,
    on_error: Callable[[NodeagentError], None],
) -> Input:
    """Yields a command's input, and raises if it is cut off rather than ended.

    A closed `events` is the sign that the caller has gone.
    """
    try:
        async for request in requests:
            if request.HasField("start"):
                raise InvalidInputError("must be in the first request alone", field="start")
            if request.end_of_input:
                return
            yield _terminal_size(request.resize) if request.HasField("resize") else request.stdin
    except NodeagentError as error:
        on_error(error)
        raise
    # gRPC shows a cancelled call as the end of its requests, a moment before it says more.
    await asyncio.sleep(_CANCELLATION_SECONDS)
    if events.closed:
        raise UnavailableError("the caller has gone")


def rules(request: pb.SetEgressRequest) -> tuple[Rule, ...]:
    given = given_fields(request)
    if "egress" not in given:
        raise InvalidInputError("is missing; to deny all, give an empty list", field="egress")
    return decode(Spec, {"egress": given["egress"]}).egress or ()


async def whole_input(data: bytes) -> Input:
    yield data


def sandbox_path(request: Message, field: str = "path") -> str:
    if not (path := _file_name(getattr(request, field), getattr(request, f"raw_{field}"), field)):
        raise InvalidInputError("is empty; name a path in the sandbox", field=field)
    return path


def for_trail(path: str) -> str:
    """The trail is JSON, so a byte that is not UTF-8 is written there as an escape."""
    return archives.as_bytes(path[:MAX_PATH]).decode(errors="backslashreplace")[:MAX_PATH]


def file_mode(target: file_pb2.WriteTarget) -> int | None:
    if target.mode > 0o777:
        raise InvalidInputError("is at most 0777", field="mode")
    return target.mode if target.HasField("mode") else None


def _file_name(text: str, raw: bytes, field: str) -> str:
    if text and raw:
        raise InvalidInputError(f"is given beside raw_{field}; keep one", field=field)
    decode(str, text or raw.decode(errors="replace"), field=field)
    return text or archives.as_text(raw)


def upload_target(target: pb.UploadTarget) -> Target:
    name = _file_name(target.name, target.raw_name, "name")
    if "/" in name or name in (".", ".."):
        raise InvalidInputError("must be one file name", field="name")
    if target.mode > 0o777 or (target.directory and target.HasField("mode")):
        raise InvalidInputError("is for a file, and at most 0777", field="mode")
    mode = target.mode if target.HasField("mode") else DEFAULT_MODE
    modified = target.modified if target.HasField("modified") else None
    if target.directory and modified is not None:
        raise InvalidInputError("is for a file", field="modified")
    return Target(sandbox_path(target), name, target.directory, mode, modified)


async def upload_data(request: _Upload, rest: AsyncIterator[_Upload]) -> AsyncIterator[bytes]:
    """Yields an upload's data, and raises unless it ends with a request marked `last`."""
    while True:
        yield request.data
        if request.last:
            return
        following = await anext(rest, None)
        if following is None or following.HasField("target"):
            raise InvalidInputError("the upload was cut off before its `last` request")
        request = following
