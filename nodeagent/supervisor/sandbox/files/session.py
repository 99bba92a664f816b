"""What serves a call about files: a child that makes system calls, and a thread for it."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple, Self, TypeVar

from nodeagent.ipc.init import ProtocolError
from nodeagent.linux import aio, channel
from nodeagent.model.errors import SandboxStateError, quoted
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sandbox.files.calls import CutOffError, FileCalls

T = TypeVar("T")

_EXIT_SECONDS = 2
"""How long the child has to clean up and exit by itself."""
_TURN_SECONDS = 0.005
"""The CPU time that the thread uses before it lets other teams go first."""


class BaseDirectories(NamedTuple):
    """These are where a caller's path starts if it is relative, and if it begins with `~`."""

    cwd: str
    home: str

    def absolute(self, path: str) -> bytes:
        """Only the sandbox's kernel may resolve any ".." in it."""
        if path.partition("/")[0] == "~":
            path = self.home + path[1:]
        return os.path.join(self.cwd, path).encode(errors="surrogateescape")


class Server(NamedTuple):
    """A server is the child that makes a session's calls: init's, or else the launcher's."""

    exited: asyncio.Future[Any]
    signal: Callable[[int], None]


class FileSession:
    """A session makes the file calls that serve one call of the API at a time.

    The work runs in a thread of the session's own. It grows with the caller's input and may wait on
    the sandbox for ever, so it must hold up neither the event loop nor a shared pool.
    """

    def __init__(
        self, server: Server, fds: list[int], bases: BaseDirectories, *, allows_unnamed_files: bool
    ) -> None:
        """`fds` are the pipe of calls, the pipe of answers, and an eventfd to interrupt with."""
        self.calls = FileCalls(*fds)
        """Only for the functions that are passed to `run`."""
        self.bases = bases
        self.allows_unnamed_files = allows_unnamed_files
        self.exited = server.exited
        self.on_closed: Callable[[FileSession], None] = lambda _: None
        self._server = server
        self._interrupt = fds[2]
        self._fds = fds
        self._loop = asyncio.get_running_loop()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "files")
        self._is_interrupted = concurrent.futures.Future[Any]()
        self._closing: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._charged_seconds = 0.0
        self.calls.before_call = self._take_turns
        server.exited.add_done_callback(lambda _: self.close())

    @classmethod
    async def start(
        cls,
        start_server: Callable[[list[int]], Awaitable[Server]],
        bases: BaseDirectories,
        *,
        allows_unnamed_files: bool,
    ) -> Self:
        """`start_server` is given its ends of the two pipes."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            its_calls, calls = channel.pipe(theirs, ours)
            answers, its_answers = channel.pipe(ours, theirs)
            ours.callback(os.close, interrupt := os.eventfd(0))
            server = await start_server([its_calls, its_answers])
            ours.pop_all()
        fds = [calls, answers, interrupt]
        return cls(server, fds, bases, allows_unnamed_files=allows_unnamed_files)

    async def run(self, work: Callable[[], T]) -> T:
        """Runs a blocking function in the session's thread."""
        if self._closing:
            raise CutOffError
        return await self._loop.run_in_executor(self._thread, contextvars.copy_context().run, work)

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """From that thread, runs a coroutine on the event loop, unless the session is closed."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        concurrent.futures.wait([future, self._is_interrupted], return_when="FIRST_COMPLETED")
        if self._is_interrupted.done():
            future.cancel()
            raise CutOffError
        return future.result()

    def keep_for(self, seconds: float) -> None:
        """Ends a call that went well, and closes the session unless it is resumed in time."""

        def close_fds() -> None:
            try:
                for fd in [*self.calls.open_fds]:
                    self.calls.close(fd)
            except (OSError, ProtocolError, CutOffError):
                self._loop.call_soon_threadsafe(self.close)

        if not self._closing:
            if self.calls.open_fds:
                self._thread.submit(close_fds)
            self._expiry = self._loop.call_later(seconds, self.close)

    def resume(self) -> bool:
        """Says whether a kept session can still serve a call."""
        if self._expiry:
            self._expiry.cancel()
        return not (self._closing or self.exited.done())

    def close(self) -> asyncio.Task[None]:
        """Cuts off any work. The task is done once the child has cleaned up, or is being killed."""
        if not self._closing:
            os.eventfd_write(self._interrupt, 1)
            self._is_interrupted.set_result(None)
            self._thread.submit(channel.close_all, self._fds)  # After the work that uses them.
            self._thread.shutdown(wait=False)
            self._closing = aio.spawn(self._see_child_out())
        return self._closing

    def _take_turns(self) -> None:
        async def pay(seconds: float) -> None:
            fair_share.charge(seconds)
            await fair_share.turn()

        if (used := time.thread_time() - self._charged_seconds) > _TURN_SECONDS:
            self._charged_seconds += used
            self.wait_for(pay(used))

    async def _see_child_out(self) -> None:
        self._server.signal(signal.SIGCONT)  # The workload may have stopped it.
        await asyncio.wait([self._server.exited], timeout=_EXIT_SECONDS)
        self._server.signal(signal.SIGKILL)
        self.on_closed(self)


@contextlib.contextmanager
def explained(action: str, path: str | bytes) -> Iterator[None]:
    """Turns a failed call or a malformed answer into an error that names the path and the cause."""
    try:
        yield
    except OSError as error:
        cause = error.strerror
    except ProtocolError as error:
        cause = f"the sandbox's init {error}"
    else:
        return
    raise SandboxStateError(f"cannot {action} {quoted(os.fsdecode(path))}: {cause}") from None
