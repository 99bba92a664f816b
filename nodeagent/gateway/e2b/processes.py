"""Commands and terminals. Each is a background process, so it outlives its stream and the gateway.

A pid here is the process's id read as a number, and not its pid inside the sandbox.
"""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

import msgspec

from nodeagent.client.asynchronous import AsyncProcess
from nodeagent.gateway.e2b import connect
from nodeagent.gateway.e2b.access import NotRunningError
from nodeagent.gateway.e2b.envd import Call, absolute
from nodeagent.gateway.e2b.messages import Json, Message, not_supported
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.streams import with_heartbeat
from nodeagent.model.errors import SandboxStateError
from nodeagent.model.status import Outcome, ProcessInfo, Reason, Stream, TerminalSize

_HEARTBEAT_SECONDS = 15
_KILL_SECONDS = 5
_NO_TAGS = "name a process by its pid"
_OWN_ENDS = (Reason.EXITED, Reason.SIGNALED, Reason.OUT_OF_MEMORY, Reason.DISK_FULL)
# Linux's numbers, whatever the gateway runs on.
_SIGKILL, _SIGTERM = 9, 15

_Cells = Annotated[int, msgspec.Meta(ge=0, lt=2**16)]


class _Size(Message):
    rows: _Cells = 0
    cols: _Cells = 0


class _Pty(Message):
    size: _Size = msgspec.field(default_factory=_Size)

    def as_terminal(self) -> TerminalSize:
        return TerminalSize(self.size.rows, self.size.cols)


class _Command(Message):
    cmd: str
    args: tuple[str, ...] = ()
    envs: dict[str, str] | None = None
    cwd: str | None = None


class _Start(Message):
    process: _Command
    pty: _Pty | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Message):
    pid: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    tag: str | None = None


class _About(Message):
    process: _Selector


class _Update(_About):
    pty: _Pty | None = None


class _Signal(_About):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


class _Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class _Data(Message):
    input: _Input


class _SendInput(_About):
    input: _Input


class _StreamInput(Message):
    start: _About | None = None
    data: _Data | None = None
    keepalive: Message | None = None


async def _start(call: Call, asked: _Start) -> AsyncGenerator[bytes]:
    """As in E2B, the call's timeout kills the command, and a client that leaves does not."""
    if asked.tag is not None:
        raise not_supported("tag", _NO_TAGS)
    command = asked.process
    process = await call.owned.sandbox.spawn(
        [command.cmd, *command.args],
        env=command.envs,
        cwd=absolute(command.cwd) if command.cwd else None,
        timeout=connect.timeout_of(call.request),
        terminal=asked.pty.as_terminal() if asked.pty else None,
        no_input=not (asked.stdin or asked.pty),
    )
    info = process.spawned
    assert info
    if info.outcome and info.outcome.reason is Reason.FAILED_TO_START:
        raise HttpError(400, info.outcome.message)
    async with contextlib.aclosing(_follow(call, info, 0)) as events:
        async for event in events:
            yield event


async def _connect(call: Call, asked: _About) -> AsyncGenerator[bytes]:
    """As in E2B, it gives the output from now on."""
    info, timeout = await _running(call, asked), connect.timeout_of(call.request)
    began = time.monotonic()
    async with contextlib.aclosing(_follow(call, info, info.output_bytes)) as events:
        while True:
            left = timeout and began + timeout - time.monotonic()
            async with connect.within(left, "the call's timeout has passed"):
                if not (event := await anext(events, None)):
                    return
            yield event


async def _list(call: Call, _: Message) -> Json:
    running = (each for each in await call.owned.sandbox.processes() if not each.outcome)
    return {"processes": [{"pid": _pid(each), "config": _config(each)} for each in running]}


async def _update(call: Call, asked: _Update) -> Json:
    async with _named(call, asked) as process:
        await (process.resize(asked.pty.as_terminal()) if asked.pty else _running(call, asked))
    return {}


async def _send_signal(call: Call, asked: _Signal) -> Json:
    """After SIGKILL it waits a little for the end, so that the next list does not have it."""
    info, is_kill = await _running(call, asked), asked.signal in ("SIGNAL_SIGKILL", _SIGKILL)
    async with _named(call, asked) as process:
        await process.signal(_SIGKILL if is_kill else _SIGTERM)
    if is_kill:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KILL_SECONDS):
                async for _ in process.output(info.output_bytes):
                    pass
    return {}


async def _send_input(call: Call, asked: _SendInput) -> Json:
    async with _named(call, asked) as process:
        await connect.while_wanted(call, process.write(asked.input.stdin + asked.input.pty))
    return {}


async def _stream_input(call: Call, messages: AsyncGenerator[_StreamInput]) -> Json:
    if not (first := await anext(messages, None)) or not first.start or first.data:
        raise HttpError(400, "the first message must be a `start`, which names the process")
    await _running(call, first.start)
    async with _named(call, first.start) as process:
        async for message in messages:
            if message.start:
                raise HttpError(400, "only the first message may be a `start`")
            if data := message.data:
                async with connect.within(connect.patience_of(call), "the process does not read"):
                    await process.write(data.input.stdin + data.input.pty)
    return {}


async def _close_stdin(call: Call, asked: _About) -> Json:
    if (await _running(call, asked)).terminal:
        raise HttpError(400, "a terminal's input stays open; send it Ctrl-D, which is 0x04")
    async with _named(call, asked) as process:
        await connect.while_wanted(call, process.close_stdin())
    return {}


METHODS = {
    "Start": connect.server_stream(_Start, _start),
    "Connect": connect.server_stream(_About, _connect),
    "List": connect.unary(Message, _list),
    "Update": connect.unary(_Update, _update),
    "SendSignal": connect.unary(_Signal, _send_signal),
    "SendInput": connect.unary(_SendInput, _send_input),
    "StreamInput": connect.client_stream(_StreamInput, _stream_input),
    "CloseStdin": connect.unary(_About, _close_stdin),
}


async def _follow(call: Call, info: ProcessInfo, offset: int) -> AsyncGenerator[bytes]:
    yield _event("start", {"pid": _pid(info)})
    rest = with_heartbeat(_output(call, info, offset), _event("keepalive", {}), _HEARTBEAT_SECONDS)
    async with contextlib.aclosing(rest):
        async for event in rest:
            yield event


async def _output(call: Call, info: ProcessInfo, offset: int) -> AsyncGenerator[bytes]:
    async with contextlib.aclosing(call.owned.sandbox.process(info.id).events(offset)) as events:
        async for event in events:
            if isinstance(event, Outcome):
                yield _event("end", await _ending(call, event))
                return
            if event.offset > offset:
                problem = f"{event.offset - offset:,} bytes of output were lost, since they came "
                problem += "faster than they were read; send large output to a file"
                raise connect.RpcError(500, problem, code="data_loss")
            offset += len(event.data)
            stream = "stderr" if event.stream is Stream.STDERR else "stdout"
            yield _event("data", {"pty" if info.terminal else stream: event.data})


async def _ending(call: Call, outcome: Outcome) -> Json:
    if outcome.reason is Reason.TIMEOUT:
        await call.require_running()  # Or else it is the sandbox's timeout that has passed.
        raise HttpError(504, f"the command {outcome.message}")
    if outcome.reason not in _OWN_ENDS:
        raise NotRunningError(call.owned.info.id)
    if outcome.reason is Reason.SIGNALED:  # E2B tells of it as Go's library does.
        status = f"signal: {_signal_name(outcome.exit_code - 128)}"
        return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {outcome.exit_code}"
    error = {"error": outcome.message or status} if outcome.exit_code else {}
    return {"exitCode": outcome.exit_code, "exited": True, "status": status, **error}


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return (signal.strsignal(number) or str(number)).lower()
    return str(number)


@contextlib.asynccontextmanager
async def _named(call: Call, asked: _About) -> AsyncGenerator[AsyncProcess]:
    """To E2B's callers, a process that has ended does not exist."""
    try:
        yield call.owned.sandbox.process(_id(asked))
    except SandboxStateError:
        await _running(call, asked)
        raise


async def _running(call: Call, asked: _About) -> ProcessInfo:
    process_id = _id(asked)
    for each in await call.owned.sandbox.processes():
        if each.id == process_id and not each.outcome:
            return each
    raise HttpError(404, f"no process with the pid {asked.process.pid} is running")


def _id(asked: _About) -> str:
    if asked.process.tag is not None:
        raise not_supported("tag", _NO_TAGS)
    return f"{asked.process.pid:08x}"


def _pid(info: ProcessInfo) -> int:
    return int(info.id, 16)


def _config(info: ProcessInfo) -> Json:
    return {"cmd": info.command[0], "args": info.command[1:]}


def _event(kind: str, content: Json) -> bytes:
    return connect.envelope({"event": {kind: content}})
