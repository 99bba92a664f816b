"""Children that are forked before they are needed, since a fork takes a tenth of a launch."""

import contextlib
import os
import select
import socket
from collections.abc import Callable
from typing import NoReturn

from nodeagent.ipc import launcher as messages
from nodeagent.launcher import network, process
from nodeagent.launcher.steps import StepError
from nodeagent.linux import channel, privileges

NAME = "nodeagent-spare"
_FOR_BUILD, _FOR_ANY = _KINDS = "for a build", "for any request"
"""One for a build enters a network of its own as it waits, and cannot leave that again."""
_IDLE_SECONDS = 0.02
"""On a busy node a spare is taken sooner, and preparing it would only add work."""

Work = Callable[[messages.Start, list[int], network.Families], NoReturn]


class Spares:
    """Spares are idle children, each of which waits to be sent one request."""

    def __init__(self, work: Work, after_fork: Callable[[], None]) -> None:
        self._work = work
        self._after_fork = after_fork
        self._receiver = channel.Receiver[messages.Start](messages.Start)
        self._ready: dict[str, tuple[int, socket.socket]] = {}

    @property
    def are_short(self) -> bool:
        return len(self._ready) < len(_KINDS)

    def start(self, request: messages.Start, fds: list[int]) -> int:
        """Returns the pid of the child that does it."""
        fitting = _KINDS if isinstance(request, messages.Build) else (_FOR_ANY,)
        for pid, line in (self._ready.pop(kind) for kind in fitting if kind in self._ready):
            with line, contextlib.suppress(ConnectionError):  # It was killed while it waited.
                channel.send(line, request, fds)
                return pid
        if pid := os.fork():
            return pid
        self._after_fork()
        return self._work(request, fds, [])

    def add(self) -> None:
        """Only while no request's descriptors are open, or it would hold them."""
        kind = next(each for each in _KINDS if each not in self._ready)
        ours, theirs = channel.socket_pair()
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if pid == 0:
                self._wait(theirs, kind)
        self._ready[kind] = pid, ours

    def _wait(self, theirs: socket.socket, kind: str) -> NoReturn:
        try:
            self._after_fork()
            privileges.set_name(NAME)
            (waiting := select.poll()).register(theirs, select.POLLIN)  # Its number may be high.
            usual = []
            if not waiting.poll(1000 * _IDLE_SECONDS):
                process.own_memory()
                if kind == _FOR_BUILD:
                    with contextlib.suppress(StepError):  # The build tries anew, and reports it.
                        usual = network.enter_usual()
            request = self._receiver.receive(theirs)
            privileges.set_name("nodeagent-child")
            self._work(*request, usual)
        finally:
            os._exit(0)
