"""One command in a sandbox, and its streams."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, Self

import msgspec

from nodeagent.ipc.init import RequestKind, encode_program
from nodeagent.linux import aio, channel
from nodeagent.model.status import Stream, TerminalSize
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.processes.init_link import Child, InitLink, Status

_CHUNK = 64 * 1024
_END_OF_FILE_KEY = b"\x04"
_LAST_OUTPUT_BYTES, _LAST_OUTPUT_SECONDS = 512 * 1024, 10
"""Bounds on what init may still send from a terminal whose command has exited."""

Input = AsyncIterator[bytes | TerminalSize]


class Invocation(msgspec.Struct, frozen=True):
    """An invocation is a command to run, and says who asked for it."""

    argv: tuple[str, ...]
    env: dict[str, str] = msgspec.field(default_factory=dict)
    cwd: str = ""
    """It may be relative to the sandbox's own working directory."""
    terminal: TerminalSize | None = None
    actor: str = ""


class Sink(Protocol):
    """A sink takes output. `write` never waits, so nothing that has been read can be lost."""

    async def room(self) -> None: ...

    def write(self, stream: Stream, data: bytes) -> None: ...

    def close(self) -> None: ...


class Command:
    """This carries the streams of a command that init has started, or of its terminal."""

    def __init__(
        self, init: InitLink, child: Child, stdin: int, outputs: dict[Stream, int]
    ) -> None:
        self._init = init
        self._child = child
        self._stdin: int | None = stdin
        self._outputs = outputs
        self._is_terminal = Stream.STDERR not in outputs
        loop = asyncio.get_running_loop()
        self.exited: Status = loop.create_future() if self._is_terminal else child.exited
        """On a terminal it waits for the last output, which would die with the sandbox's init."""
        self.bytes_in = 0
        self.input_ended: asyncio.Future[None] = loop.create_future()
        """Is done once it has been given all of its input, or has closed its end of that."""
        for fd in (stdin, *outputs.values()):
            os.set_blocking(fd, False)

    @classmethod
    async def start(
        cls, init: InitLink, invocation: Invocation, uid: int | None, oom_permille: int
    ) -> Self:
        """Returns once its program has been executed, or raises ChildError. `run` must follow."""
        await init.room()
        size = invocation.terminal
        env = {"TERM": "xterm"} | invocation.env if size else invocation.env
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            its_stdin, stdin = channel.pipe(theirs, ours)
            outputs, its_outputs = {}, []
            for stream in [Stream.STDOUT] if size else [Stream.STDOUT, Stream.STDERR]:
                outputs[stream], its_end = channel.pipe(ours, theirs)
                its_outputs.append(its_end)
            if uid is not None and not size:
                for fd in (its_stdin, *its_outputs):
                    os.fchown(fd, uid, uid)  # Or the command could not open /dev/stdout.
            program = channel.memfd_with(encode_program(invocation.cwd, invocation.argv, env))
            theirs.callback(os.close, program)
            os.fchmod(program, 0)  # Under gVisor, only its mode keeps the workload from opening it.
            fds = [its_stdin, its_outputs[0], program, *its_outputs[1:]]
            kind = RequestKind.RUN_ON_TERMINAL if size else RequestKind.RUN
            child, kept = init.new_child(oom_permille), ours.pop_all()
            try:
                await init.start(child, kind, fds, len(invocation.argv), size)
            except BaseException:
                # Until it has been killed, or it would take the cut for the end of its input.
                child.exited.add_done_callback(lambda _: kept.close())
                raise
        return cls(init, child, stdin, outputs)

    @property
    def has_exited(self) -> bool:
        """Unlike `exited`, this does not wait for a terminal's last output."""
        return self._child.exited.done()

    def signal(self, number: int) -> None:
        self._init.signal(self._child, number)

    def resize(self, size: TerminalSize) -> None:
        self._init.resize(self._child, size)

    async def run(
        self, source: Input | None, sinks: Sequence[Sink], until: asyncio.Future[Any]
    ) -> int | None:
        """Carries the streams until it has exited and `until` is done. Returns its wait status.

        It then passes on what is waiting. It does not wait for the end of the output, which a
        background process may hold open.
        """
        tasks = [asyncio.create_task(self._relay(stream, sinks)) for stream in self._outputs]
        tasks.append(asyncio.create_task(self._feed(source)))
        if self._is_terminal:
            await asyncio.wait([self._child.exited])
            await aio.cancel(*tasks)
            await self._take_last_output(sinks)
            self.exited.set_result(self._child.exited.result())
        await asyncio.wait([until, self.exited])
        await aio.cancel(*tasks)
        self._close_input()
        self._init.discard(self._child, self.flush(sinks))
        channel.close_all([*self._outputs.values()])
        self._outputs = {}
        return self.exited.result()

    def flush(self, sinks: Sequence[Sink]) -> list[int]:
        """Passes on what is waiting, and returns the outputs that a process still holds open."""
        return [fd for stream, fd in self._outputs.items() if not self._drain(stream, sinks)]

    async def _take_last_output(self, sinks: Sequence[Sink]) -> None:
        """Reads until init closes the terminal's output, without waiting for a slow caller."""
        left = _LAST_OUTPUT_BYTES
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_OUTPUT_SECONDS):
                while left > 0 and (data := self._pass_on(Stream.STDOUT, sinks)) != b"":
                    left -= len(data or b"")
                    await aio.readable(self._outputs[Stream.STDOUT])

    async def _relay(self, stream: Stream, sinks: Sequence[Sink]) -> None:
        while True:
            for sink in sinks:
                await sink.room()
            await aio.readable(self._outputs[stream])
            if self._pass_on(stream, sinks) == b"":
                return
            await fair_share.turn()

    def _drain(self, stream: Stream, sinks: Sequence[Sink]) -> bool:
        """Passes on no more than can have been waiting. Returns whether that was the end."""
        left = fcntl.fcntl(self._outputs[stream], fcntl.F_GETPIPE_SZ)
        while (data := self._pass_on(stream, sinks)) and left > 0:
            left -= len(data)
        return data == b""

    def _pass_on(self, stream: Stream, sinks: Sequence[Sink]) -> bytes | None:
        if data := _read(self._outputs[stream]):
            for sink in sinks:
                sink.write(stream, data)
        return data

    async def _feed(self, source: Input | None) -> None:
        """If the source fails, the input stays open: a cut must not look like an end."""
        with contextlib.suppress(OSError):  # The command has closed its end.
            if source is not None:
                async for item in source:
                    await fair_share.turn()
                    if isinstance(item, bytes):
                        await self._write(item)
                    elif self._is_terminal:
                        self.resize(item)
                if self._is_terminal:
                    # The first ends a line that has no newline, and the second ends the input.
                    await self._write(2 * _END_OF_FILE_KEY)
        if not self._is_terminal:
            self._close_input()
        self.input_ended.set_result(None)

    async def _write(self, data: bytes) -> None:
        self.bytes_in += len(data)
        unwritten = memoryview(data)
        while unwritten and self._stdin is not None:
            try:
                unwritten = unwritten[os.write(self._stdin, unwritten) :]
            except BlockingIOError:
                await aio.writable(self._stdin)

    def _close_input(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None


def _read(fd: int) -> bytes | None:
    """Returns no bytes at the end, and None if there is nothing yet."""
    try:
        return os.read(fd, _CHUNK)
    except BlockingIOError:
        return None
