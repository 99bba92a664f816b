"""A sandbox's background processes, which outlive the calls that start them."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.errors import LimitError, NotFoundError, SandboxStateError, quoted
from nodeagent.model.status import ProcessInfo, TerminalSize
from nodeagent.supervisor.sandbox.commands.command import Command, Input, Invocation
from nodeagent.supervisor.sandbox.commands.commands import Execution
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog

MAX_RUNNING, MAX_ENDED = 128, 128
_MAX_WORDS, _MAX_CHARACTERS = 256, 8192
"""So much of a command is remembered."""

HasRoom = Callable[[OutputLog], Awaitable[bool]]
NewLog = Callable[[HasRoom], OutputLog]


class BackgroundProcess:
    """This is one process. Its output goes to a log, so it never waits for a reader."""

    def __init__(self, invocation: Invocation, output: OutputLog, *, has_input: bool) -> None:
        # Random, so that a handle from before a hibernation cannot come to mean another process.
        self.id = secrets.token_hex(4)
        self.output = output
        self.readers = 0
        self._info = ProcessInfo(
            id=self.id,
            command=_start_of(invocation.argv),
            started=datetime.now(UTC),
            terminal=bool(invocation.terminal),
        )
        self._command: Command | None = None
        self._ended = asyncio.get_running_loop().create_future()
        self._writes = asyncio.Queue[tuple[bytes, asyncio.Future[None]] | None]()
        self._writing = asyncio.Lock()
        self._takes_input = True
        if not has_input:
            self._close_input()

    @property
    def info(self) -> ProcessInfo:
        return replace(self._info, output_bytes=self.output.end)

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def follow(self, execution: Execution, on_end: Callable[[], None]) -> None:
        def note_end(_: object) -> None:
            outcome, self._command = execution.outcome.result(), None
            self._info = replace(self._info, ended=datetime.now(UTC), outcome=outcome)
            self._ended.set_result(None)
            on_end()

        self._command = execution.command
        execution.outcome.add_done_callback(note_end)

    async def wait(self) -> ProcessInfo:
        await asyncio.shield(self._ended)
        return self.info

    async def input(self) -> Input:
        """Is the command's input. It is resumed only once the command has taken the last piece."""
        while write := await self._writes.get():
            yield write[0]
            write[1].set_result(None)

    async def write(self, data: bytes, *, then_close: bool) -> None:
        async with self._writing:
            if data:
                await aio.seen_through(self._write(data))
            if then_close:
                self._close_input()

    def resize(self, size: TerminalSize) -> None:
        if not self._info.terminal:
            raise SandboxStateError(f"process {self.id} has no terminal")
        self._running().resize(size)

    def signal(self, number: int) -> None:
        self._running().signal(number)

    async def _write(self, data: bytes) -> None:
        command, taken = self._running(), asyncio.get_running_loop().create_future()
        if self._takes_input:
            self._writes.put_nowait((data, taken))
            ends = [taken, command.input_ended, self._ended]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not taken.done():
            self._takes_input = False
            raise SandboxStateError(f"the input of process {self.id} is closed")

    def _close_input(self) -> None:
        if self._takes_input:
            self._takes_input = False
            self._writes.put_nowait(None)

    def _running(self) -> Command:
        if not self._command or self._command.has_exited:
            raise SandboxStateError(f"process {self.id} has ended")
        return self._command


class BackgroundProcesses:
    """This keeps one sandbox's processes, and holds their output together to one bound."""

    def __init__(self, new_log: NewLog, max_output: int) -> None:
        self._new_log = new_log
        self._max_output = max_output
        self._known: dict[str, BackgroundProcess] = {}
        self._ended: dict[str, BackgroundProcess] = {}
        """In the order of their ends."""
        self.running = 0
        """Those that are starting count too."""

    def all(self) -> list[BackgroundProcess]:
        return [*self._known.values()]

    def find(self, process: str) -> BackgroundProcess:
        if process not in self._known:
            raise unknown_process(process)
        return self._known[process]

    @property
    def bytes_written(self) -> int:
        return sum(each.output.end for each in self._known.values())

    async def start(
        self,
        invocation: Invocation,
        execute: Callable[[BackgroundProcess], Awaitable[Execution]],
        *,
        has_input: bool,
    ) -> BackgroundProcess:
        if self.running >= MAX_RUNNING:
            raise LimitError(f"the sandbox is at its limit of {MAX_RUNNING} background processes")
        process = BackgroundProcess(invocation, self._new_log(self._has_room), has_input=has_input)
        self.running += 1
        try:
            execution = await execute(process)
        except BaseException:
            self.running -= 1
            raise
        self._known[process.id] = process
        process.follow(execution, lambda: self._retire(process))
        if not execution.command:
            await process.wait()
        return process

    @contextlib.contextmanager
    def reading(self, process: BackgroundProcess) -> Iterator[OutputLog]:
        """Keeps its output while the block runs, even if the process is forgotten meanwhile."""
        process.readers += 1
        try:
            yield process.output
        finally:
            process.readers -= 1
            self._discard_if_unwanted(process)

    def close(self) -> None:
        """Forgets them all, since the sandbox has ended."""
        for process in self.all():
            self._forget(process)

    def _retire(self, process: BackgroundProcess) -> None:
        self.running -= 1
        if process.id not in self._known:
            return self._discard_if_unwanted(process)
        self._ended[process.id] = process
        if len(self._ended) > MAX_ENDED:
            self._forget(next(iter(self._ended.values())))
        return None

    def _forget(self, process: BackgroundProcess) -> None:
        del self._known[process.id]
        self._ended.pop(process.id, None)
        self._discard_if_unwanted(process)

    def _discard_if_unwanted(self, process: BackgroundProcess) -> None:
        if process.has_ended and not process.readers and process.id not in self._known:
            aio.spawn(process.output.discard())

    async def _has_room(self, log: OutputLog) -> bool:
        """The output of ended processes gives way, the oldest first."""
        for ended in [*self._ended.values()]:
            if self._kept_bytes() >= self._max_output and ended.output is not log:
                await ended.output.shed()
        return self._kept_bytes() < self._max_output

    def _kept_bytes(self) -> int:
        return sum(each.output.size for each in self._known.values())


def unknown_process(process: str) -> NotFoundError:
    return NotFoundError(
        f"the sandbox has no process {quoted(process)}; none outlives a hibernation, and only the "
        f"last {MAX_ENDED} that ended are remembered"
    )


def _start_of(argv: tuple[str, ...]) -> tuple[str, ...]:
    words = argv[:_MAX_WORDS]
    starts = itertools.accumulate(map(len, words), initial=0)
    kept = zip(words, starts, strict=False)
    return (*(word[: _MAX_CHARACTERS - at] for word, at in kept if at < _MAX_CHARACTERS),)
