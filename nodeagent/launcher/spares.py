"""Children that are forked before they are needed, since a fork takes a tenth of a launch."""

import contextlib
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from typing import NoReturn

from nodeagent.ipc import launcher as messages
from nodeagent.launcher import process
from nodeagent.linux import channel, privileges

NAME = "nodeagent-spare"
_WANTED = 2
_IDLE_SECONDS = 0.02
"""On a busy node a spare is taken sooner, and preparing it would only add work."""

Work = Callable[[messages.Start, list[int]], NoReturn]


class Spares:
    """Spares are idle children, each of which waits to be sent one request."""

    def __init__(self, work: Work, after_fork: Callable[[], None]) -> None:
        self._work = work
        self._after_fork = after_fork
        self._receiver = channel.Receiver[messages.Start](messages.Start)
        self._ready: deque[tuple[int, socket.socket]] = deque()

    @property
    def are_short(self) -> bool:
        return len(self._ready) < _WANTED

    def start(self, request: messages.Start, fds: list[int]) -> int:
        """Returns the pid of the child that does it."""
        while self._ready:
            pid, line = self._ready.popleft()
            with line, contextlib.suppress(ConnectionError):  # It was killed while it waited.
                channel.send(line, request, fds)
                return pid
        if pid := os.fork():
            return pid
        self._after_fork()
        return self._work(request, fds)

    def add(self) -> None:
        """Only while no request's descriptors are open, or it would hold them."""
        ours, theirs = channel.socket_pair()
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if pid == 0:
                self._wait(theirs)
        self._ready.append((pid, ours))

    def _wait(self, theirs: socket.socket) -> NoReturn:
        try:
            self._after_fork()
            privileges.set_name(NAME)
            (waiting := select.poll()).register(theirs, select.POLLIN)  # Its number may be high.
            if not waiting.poll(1000 * _IDLE_SECONDS):
                process.own_memory()
            request = self._receiver.receive(theirs)
            privileges.set_name("nodeagent-child")
            self._work(*request)
        finally:
            os._exit(0)
