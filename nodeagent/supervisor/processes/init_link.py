"""The supervisor's end of one sandbox's init.

The workload may have taken init over. So nothing here waits for it without a way out, and what it
says is taken only as the answer to an open request. Anything else is a fault, which ends the
sandbox. A lie that has the right shape can mislead only about init's own sandbox.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Protocol

import msgspec

from nodeagent.ipc import init as messages
from nodeagent.ipc.init import EVENT, EventKind, Failure, ProtocolError, RequestKind
from nodeagent.linux import aio, channel
from nodeagent.model.errors import HostError, SandboxStateError
from nodeagent.model.status import TerminalSize

KILL_SECONDS = 15
"""How long init has to end a child that it was told to kill. A pause does not count."""

MAX_STARTING = 32
"""Children that are being started at once. Until it runs, each holds several more descriptors."""

_EVENTS_AT_ONCE = 64

Status = asyncio.Future[int | None]
"""A wait(2) status. It is None if the launcher ended, and took the sandbox with it."""


class Scheduling(Protocol):
    """This is what the link needs of the cgroup that init shares with its workload."""

    def is_frozen(self) -> bool: ...

    def set_boosted(self, boosted: bool) -> None: ...


class ChildError(Exception):
    """A child of init did not start."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class Child(msgspec.Struct, frozen=True):
    """A child is a command, or a server of file calls, that init has been asked to start."""

    id: int
    exited: Status
    oom_permille: int


class InitLink:
    """The link sends requests to init, in order and without waiting, and reads its events.

    It owns `requests` and `events`. `on_fault` is told what init did, and must kill the sandbox.
    """

    def __init__(
        self,
        requests: socket.socket,
        events: int,
        on_fault: Callable[[str], None],
        cgroup: Scheduling,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests = requests
        self._events = events
        self._on_fault = on_fault
        self._cgroup = cgroup
        self._is_boosted = False
        self._ids = itertools.count(1)
        self._unread = b""
        self._unsent: dict[tuple[RequestKind, int, int], tuple[bytes, list[int]]] = {}
        """By kind, id and number. Equal requests merge, so a silent init costs little."""
        self._expected: dict[tuple[EventKind, int], Status] = {}
        self._kill_timers: dict[int, asyncio.TimerHandle] = {}
        self._starting: set[int] = set()
        self._has_room = asyncio.Event()
        self._queue_for_room = asyncio.Lock()
        self._on_pong: Callable[[], None] = lambda: None
        self._is_open = True
        requests.setblocking(False)
        os.set_blocking(events, False)
        self._loop.add_reader(events, self._read_events)

    def ping(self) -> Status:
        """Gives 0 if init says that it is alone, 1 if not, or the status that `close` is given."""
        return self._ask(RequestKind.PING, EventKind.PONG)

    def terminate_all(self, on_sent: Callable[[], None]) -> Status:
        """Has SIGTERM sent to every process. It is done when init says that they have all ended.

        `on_sent` is called as soon as init is heard to have sent it.
        """
        all_ended = self._ask(RequestKind.TERMINATE, EventKind.ALL_ENDED)
        if self._is_open:
            self._on_pong = on_sent
            self.ping()  # Init serves requests in order.
            self._await_kill(0, KILL_SECONDS)
        return all_ended

    async def room(self) -> None:
        """Waits until one more child may be started. `start` must follow with no other wait."""
        async with self._queue_for_room:
            while len(self._starting) >= MAX_STARTING:
                self._has_room.clear()
                await self._has_room.wait()

    def new_child(self, oom_permille: int = 1000) -> Child:
        """Returns a child to pass to `start` at once. The OOM killer takes it before init."""
        if not self._is_open:
            raise SandboxStateError("the sandbox has ended")
        return Child(next(self._ids), self._loop.create_future(), oom_permille)

    async def start(
        self,
        child: Child,
        kind: RequestKind,
        fds: Sequence[int],
        number: int = 0,
        size: TerminalSize | None = None,
    ) -> None:
        """Returns once the child runs. If this fails or is cancelled, the child is killed."""
        with contextlib.ExitStack() as held:
            try:
                report, childs_end = os.pipe()
                held.callback(os.close, report)
                with open(childs_end, "wb", buffering=0):
                    self._send(kind, child.id, number, size, [childs_end, *fds], child.oom_permille)
            except OSError:
                child.exited.set_result(signal.SIGKILL)
                raise
            self._expected[EventKind.EXITED, child.id] = child.exited
            self._starting.add(child.id)
            try:
                await self._read_report(report)
            except BaseException:
                self.signal(child, signal.SIGKILL)
                raise
            self._count_as_started(child.id)

    def discard(self, child: Child, outputs: Sequence[int]) -> None:
        """Has init read these pipes to their end. The caller still closes its own descriptors."""
        with contextlib.suppress(OSError):  # With no descriptor to queue them in, they just close.
            for index, fd in enumerate(outputs if self._is_open else ()):
                self._send(RequestKind.DISCARD, child.id, index, fds=[fd])

    def catch_up(self) -> None:
        """Takes in what init has said so far, without waiting for the event loop to notice."""
        while self._is_open and self._expected and self._read_events():
            pass

    def signal(self, child: Child, number: int) -> None:
        """Signals its process group. If SIGKILL does not end it in time, that is a fault."""
        if not child.exited.done():
            self._send(RequestKind.SIGNAL, child.id, number)
            if number == signal.SIGKILL and child.id not in self._kill_timers:
                self._await_kill(child.id, KILL_SECONDS)

    def resize(self, child: Child, size: TerminalSize) -> None:
        if not child.exited.done():
            self._send(RequestKind.RESIZE, child.id, size=size)

    def close(self, status: int | None) -> None:
        """Init has ended. Each child whose exit it has not reported gets this status."""
        if not self._is_open:
            return
        self.catch_up()
        self._is_open = False
        self._loop.remove_reader(self._events)
        os.close(self._events)
        self._drop_unsent()
        self._requests.close()
        for kind, child_id in list(self._expected):
            self._settle(kind, child_id, status)

    def _ask(self, question: RequestKind, answer: EventKind) -> Status:
        answered: Status = self._loop.create_future()
        if not self._is_open:
            answered.set_result(signal.SIGKILL)
            return answered
        if (answer, 0) not in self._expected:
            self._expected[answer, 0] = answered
            self._send(question)
        return asyncio.shield(self._expected[answer, 0])

    async def _read_report(self, report: int) -> None:
        os.set_blocking(report, False)
        record = None
        while record is None:
            await aio.readable(report)
            with contextlib.suppress(BlockingIOError):  # Init can open this end too, and be first.
                record = os.read(report, messages.FAILURE.size)
        if record:
            try:
                raise ChildError(messages.decode_failure(record))
            except ProtocolError as error:
                self._on_fault(str(error))
                raise SandboxStateError(f"the sandbox's init {error}") from None

    def _send(
        self,
        kind: RequestKind,
        child_id: int = 0,
        number: int = 0,
        size: TerminalSize | None = None,
        fds: Sequence[int] = (),
        oom_permille: int = 0,
    ) -> None:
        rows, columns = (size.rows, size.columns) if size else (0, 0)
        packet = messages.REQUEST.pack(kind, child_id, number, rows, columns, oom_permille)
        if not self._unsent and self._try_sending(packet, fds):
            return
        copies = channel.copy_all(fds)
        if not self._unsent:
            self._loop.add_writer(self._requests.fileno(), self._send_unsent)
        self._unsent[kind, child_id, number] = packet, copies

    def _try_sending(self, packet: bytes, fds: Sequence[int]) -> bool:
        """Returns False if the socket is full."""
        try:
            channel.send_packet(self._requests, packet, fds)
        except BlockingIOError:
            return False
        except ConnectionError:
            self._on_fault("")  # It has ended, or might as well have.
        except OSError as error:
            self._on_fault(f"could not be sent a request: {error.strerror}")
        return True

    def _send_unsent(self) -> None:
        for key, (packet, fds) in list(self._unsent.items()):
            if not self._try_sending(packet, fds):
                return
            del self._unsent[key]
            channel.close_all(fds)
        self._loop.remove_writer(self._requests.fileno())

    def _drop_unsent(self) -> None:
        self._loop.remove_writer(self._requests.fileno())
        while self._unsent:
            channel.close_all(self._unsent.popitem()[1][1])

    def _read_events(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = os.read(self._events, _EVENTS_AT_ONCE * EVENT.size)
            self._unread += data
            while len(self._unread) >= EVENT.size:
                record, self._unread = self._unread[: EVENT.size], self._unread[EVENT.size :]
                self._settle(*messages.decode_event(record))
        except BlockingIOError:
            return False
        except ProtocolError as error:
            self._on_fault(str(error))
            data = b""
        if not data:
            self._loop.remove_reader(self._events)
        return bool(data)

    def _settle(self, kind: EventKind, child_id: int, status: int | None) -> None:
        if not (waiting := self._expected.pop((kind, child_id), None)):
            raise ProtocolError("sent an event that answers no request")
        if kind is EventKind.PONG:
            self._on_pong()
        self._count_as_started(child_id)
        if timer := self._kill_timers.pop(child_id, None):
            timer.cancel()
            if self._is_boosted and not self._kill_timers:
                self._end_boost()
        if not waiting.done():
            waiting.set_result(status)

    def _count_as_started(self, child_id: int) -> None:
        self._starting.discard(child_id)
        self._has_room.set()

    def _await_kill(self, child_id: int, seconds_left: int) -> None:
        """Looks once a second. A frozen init cannot act, so a pause starts the count anew.

        The id 0 stands for the SIGTERM that is to go to every process.
        """

        def look() -> None:
            left = seconds_left - 1
            with contextlib.suppress(OSError, HostError):
                if self._cgroup.is_frozen():
                    left = KILL_SECONDS
                elif not self._is_boosted:
                    # Behind hundreds of busy processes under a low cap, its turn would never come.
                    self._cgroup.set_boosted(True)
                    self._is_boosted = True
            self._await_kill(child_id, left)

        if seconds_left:
            self._kill_timers[child_id] = self._loop.call_later(1, look)
        else:
            duty = "end a command" if child_id else "send SIGTERM"
            self._on_fault(f"did not {duty} within {KILL_SECONDS}s")

    def _end_boost(self) -> None:
        self._is_boosted = False
        try:
            self._cgroup.set_boosted(False)
        except HostError:
            self._on_fault("could not be put back under its cap on CPU")
