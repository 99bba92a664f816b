"""One command in a sandbox, and its streams."""

import asyncio
import contextlib
import errno
import fcntl
import functools
import os
import termios
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nodeagent.ipc import launcher as messages
from nodeagent.linux import aio
from nodeagent.model.plan import WORKSPACE
from nodeagent.model.status import Stream, TerminalSize
from nodeagent.supervisor.processes.launcher_link import Exit, LauncherLink, Process, Starting

_CHUNK = 64 * 1024
_TERMINAL_BUFFER = 256 * 1024
_END_OF_FILE_KEY = b"\x04"

Input = AsyncIterator[bytes | TerminalSize]


@dataclass(frozen=True)
class Invocation:
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = WORKSPACE
    terminal: TerminalSize | None = None
    actor: str = ""
    purpose: dict[str, str] = field(default_factory=dict)
    """What the audit trail says in place of a script of nodeagent's own."""

    @property
    def whole_env(self) -> dict[str, str]:
        return ({"TERM": "xterm"} if self.terminal else {}) | self.env


class Sink(Protocol):
    """Takes output. `write` never waits, so that nothing that has been read can be lost."""

    async def room(self) -> None: ...

    def write(self, stream: Stream, data: bytes) -> None: ...


class Command:
    def __init__(
        self, launcher: LauncherLink, process: Process, stdin: int, outputs: dict[Stream, int]
    ) -> None:
        self.exited: Exit = process.exited
        self.send_signal: Callable[[int], None] = functools.partial(launcher.signal, process)
        """A backend whose process only stands for the command replaces these two."""
        self._stdin: int | None = stdin
        self._outputs = outputs
        self._is_terminal = Stream.STDERR not in outputs
        self.bytes_in = 0
        for fd in (stdin, *outputs.values()):
            os.set_blocking(fd, False)

    @classmethod
    async def start(
        cls,
        launcher: LauncherLink,
        begin: Callable[[list[int]], Awaitable[Starting]],
        has_terminal: bool,
        program: messages.Program | None = None,
    ) -> "Command":
        """`begin` is given the command's ends of its streams, which also go with `program`."""
        if has_terminal:
            process = await (await begin([])).finish(program)
            if not process.handed_over:  # It was killed before it had a terminal.
                master, slave = os.openpty()
                process.handed_over.extend([master, os.dup2(master, slave, inheritable=False)])
            typing, screen = process.handed_over
            return cls(launcher, process, typing, {Stream.STDOUT: screen})
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            (its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr) = (
                _pipe(theirs, ours),
                _pipe(ours, theirs),
                _pipe(ours, theirs),
            )
            starting = await begin(streams := [its_stdin, its_stdout, its_stderr])
            kept = ours.pop_all()
            try:
                process = await starting.finish(program, streams)
            except BaseException:
                # Until it has been killed, or it would take the cut for the end of its input.
                starting.process.exited.add_done_callback(lambda _: kept.close())
                raise
        return cls(launcher, process, stdin, {Stream.STDOUT: stdout, Stream.STDERR: stderr})

    def signal(self, number: int) -> None:
        self.send_signal(number)

    async def run(
        self, source: Input | None, sinks: Sequence[Sink], until: asyncio.Future[Any]
    ) -> messages.Exited | None:
        """Carries the streams until it has exited and `until` is done, then passes on the rest.

        It does not wait for the end of the output, which a background process may hold open.
        """
        tasks = [asyncio.create_task(self._relay(stream, sinks)) for stream in self._outputs]
        tasks.append(asyncio.create_task(self._feed(source)))
        await asyncio.wait([until, self.exited])
        await aio.cancel(*tasks)
        self._close_input()
        for stream, fd in self._outputs.items():
            if self._drain(stream, sinks):
                os.close(fd)
            else:
                aio.spawn(_discard(fd))
        return self.exited.result()

    async def _relay(self, stream: Stream, sinks: Sequence[Sink]) -> None:
        while True:
            for sink in sinks:
                await sink.room()
            await aio.readable(self._outputs[stream])
            if self._pass_on(stream, sinks) == b"":
                return

    def _drain(self, stream: Stream, sinks: Sequence[Sink]) -> bool:
        """Passes on no more than can have been waiting. Whether that was the end."""
        fd = self._outputs[stream]
        left = _TERMINAL_BUFFER if self._is_terminal else fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)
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
                    if isinstance(item, bytes):
                        await self._write(item)
                    elif self._is_terminal and self._stdin is not None:
                        termios.tcsetwinsize(self._stdin, (item.rows, item.columns))
                if self._is_terminal:
                    # The first ends a line that has no newline, and the second ends the input.
                    await self._write(2 * _END_OF_FILE_KEY)
        if not self._is_terminal:
            self._close_input()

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


def _pipe(readers: contextlib.ExitStack, writers: contextlib.ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    readers.callback(os.close, read_end)
    writers.callback(os.close, write_end)
    return read_end, write_end


def _read(fd: int) -> bytes | None:
    """Empty at the end, and None if there is nothing yet."""
    try:
        return os.read(fd, _CHUNK)
    except BlockingIOError:
        return None
    except OSError as error:
        if error.errno == errno.EIO:  # A terminal's way to end.
            return b""
        raise


async def _discard(fd: int) -> None:
    """Closing it would kill a background process with SIGPIPE at its next write."""
    while _read(fd) != b"":
        await aio.readable(fd)
    os.close(fd)
