"""The launcher's life: read a request, fork, reap, report."""

import contextlib
import errno
import gc
import math
import os
import select
import signal
import socket
import sys
from collections import deque
from typing import NoReturn

from nodeagent.ipc import launcher as messages
from nodeagent.ipc.deadlines import Deadlines
from nodeagent.ipc.launcher import Exited, Failed, Ready
from nodeagent.launcher import (
    build,
    descriptor_store,
    file_server,
    guards,
    namespaces,
    network,
    process,
    runsc,
    secret_command,
    service,
    volume_tool,
)
from nodeagent.launcher.child import Child
from nodeagent.launcher.spares import Spares
from nodeagent.launcher.steps import StepError
from nodeagent.linux import channel, privileges
from nodeagent.linux.clock import boot_seconds

_WATCH_SECONDS = 0.2
"""A deadline counts the time for which the machine is suspended, and a wait does not."""
_QUIET_SECONDS, _BUILD_SECONDS = 0.005, 0.05
"""Spares are forked once nothing has happened for so long, so that they slow no launch."""


def main() -> None:
    """Takes the channel as standard input, and the supervisor's lock on the volume as output.

    Its arguments are the descriptors of the sockets for deadlines and for the descriptor store.
    """
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    deadlines, store = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    os.chdir("/")
    os.umask(0o022)
    process.reset_signals()
    try:
        namespaces.unshare_for_launcher()
    except StepError as error:
        channel.send(supervisor, error.report)
        sys.exit(1)
    if pid := os.fork():
        supervisor.close()
        deadlines.close()
        descriptor_store.serve(store)
        os.waitpid(pid, 0)  # The lock lasts until then, when every sandbox is dead.
        os._exit(0)
    store.close()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    privileges.die_with_parent()
    with contextlib.suppress(EOFError, BrokenPipeError, ConnectionResetError):
        Launcher(supervisor, deadlines).serve()
    os._exit(0)


class Launcher:
    """This runs the launcher's loop, and tracks each process until it has been reaped."""

    def __init__(self, supervisor: socket.socket, deadlines: socket.socket) -> None:
        self._supervisor = supervisor
        self._deadline_socket = deadlines
        self._deadline_receiver = channel.Receiver[Deadlines](Deadlines)
        self._receiver = channel.Receiver[messages.Request](messages.Request)
        self._pids: dict[int, int] = {}
        self._tokens: dict[int, int] = {}
        self._spares = Spares(self._work, self._after_fork)
        self._is_building = False
        self._exits: deque[Exited] = deque()
        self._deadlines: dict[int, float] = {}
        """The deadline that each running `Build` came with, by token."""
        self._moved: dict[int, float] = {}
        """The deadlines as the supervisor last gave them, which take the place of those."""
        self._next_deadline = math.inf
        """No deadline is earlier than this."""
        self._pidfds: dict[int, int] = {}
        """The PID 1 of each sandbox that has a deadline, by token."""

    def serve(self) -> None:
        child_exits, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # So that a collection in a child does not touch, and thereby copy, every page.
        gc.freeze()
        channel.send(self._supervisor, Ready())
        self._supervisor.setblocking(False)
        self._deadline_socket.setblocking(False)
        while True:
            self._send_exits()
            ready = self._wait(child_exits)
            if self._deadline_socket.fileno() in ready or self._next_deadline < boot_seconds():
                self._kill_overdue()
            if child_exits in ready:
                os.read(child_exits, 4096)
                self._reap()
            if self._supervisor.fileno() in ready:
                request, fds = self._receiver.receive(self._supervisor)
                if isinstance(request, messages.Signal):
                    self._signal(request)
                elif isinstance(request, messages.Extend):
                    self._extend(request, fds)
                else:
                    self._start(request, fds)
                channel.close_all(fds)

    def _wait(self, child_exits: int) -> list[int]:
        line = [self._supervisor.fileno()]
        patience = None
        if self._deadlines:
            patience = min(max(self._next_deadline - boot_seconds(), 0), _WATCH_SECONDS)
        if self._spares.are_short:
            patience = _BUILD_SECONDS if self._is_building else _QUIET_SECONDS
        readers = [*line, child_exits, self._deadline_socket.fileno()]
        ready, _, _ = select.select(readers, line if self._exits else [], [], patience)
        if not ready and self._spares.are_short:
            with contextlib.suppress(OSError):
                while self._spares.are_short:
                    self._spares.add()
        return ready

    def _start(self, request: messages.Start, fds: list[int]) -> None:
        try:
            pid = self._spares.start(request, fds)
        except OSError as error:
            with socket.socket(fileno=os.dup(fds[0])) as report:
                channel.send(report, Failed(messages.Step.START, error.errno or errno.EAGAIN, ""))
            self._exits.append(Exited(request.token, signal.SIGKILL))
            return
        self._pids[request.token], self._tokens[pid] = pid, request.token
        self._is_building = isinstance(request, messages.Build)
        if isinstance(request, messages.Build) and request.deadline is not None:
            self._deadlines[request.token] = request.deadline
            self._next_deadline = min(self._next_deadline, request.deadline)

    def _after_fork(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._supervisor.close()
        self._deadline_socket.close()

    def _work(self, request: messages.Start, fds: list[int], usual: network.Families) -> NoReturn:
        child = Child(fds[0])
        child.run(lambda: _carry_out(child, request, fds[1:], usual))

    def _kill_overdue(self) -> None:
        """Here, so that a session is fenced even if its supervisor hangs."""
        now = boot_seconds()
        with contextlib.suppress(BlockingIOError):
            while True:
                self._moved = self._deadline_receiver.receive(self._deadline_socket)[0].by_token
        self._next_deadline = math.inf
        for token, first in [*self._deadlines.items()]:
            if (deadline := self._moved.get(token, first)) < now:
                del self._deadlines[token]
                self._signal(messages.Signal(token, signal.SIGKILL))
            else:
                self._next_deadline = min(self._next_deadline, deadline)

    def _extend(self, request: messages.Extend, fds: list[int]) -> None:
        if request.token in self._deadlines:
            self._deadlines[request.token] = request.deadline
            self._next_deadline = min(self._next_deadline, request.deadline)
        if fds and request.token in self._pids and request.token not in self._pidfds:
            self._pidfds[request.token] = fds.pop()

    def _kill_pid_1(self, token: int) -> None:
        """It dies with the backend's program anyway, unless the workload has taken it over."""
        if (pidfd := self._pidfds.pop(token, None)) is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, used = reaped
                if (token := self._tokens.pop(pid, None)) is not None:
                    del self._pids[token]
                    self._kill_pid_1(token)
                    self._deadlines.pop(token, None)
                    cpu = used.ru_utime + used.ru_stime
                    self._exits.append(Exited(token, status, cpu, used.ru_maxrss * 1024))

    def _send_exits(self) -> None:
        """Without waiting: a supervisor that hangs must not hold up a deadline."""
        with contextlib.suppress(BlockingIOError):
            while self._exits:
                channel.send(self._supervisor, self._exits[0])
                self._exits.popleft()

    def _signal(self, request: messages.Signal) -> None:
        """The pid is still that process's own, because only the launcher can reap it."""
        if pid := self._pids.get(request.token):
            try:
                os.killpg(pid, request.number)
            except ProcessLookupError:  # It has not yet made its group, or has just been reaped.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, request.number)


def _carry_out(
    child: Child, request: messages.Start, fds: list[int], usual: network.Families
) -> None:
    match request:
        case messages.Build():
            build.build(child, request, fds, usual)
        case messages.GuardAgain():
            guards.mount_again(request, *fds)
        case messages.MakeSocket():
            network.make_socket(child, request.family, fds[0])
        case messages.StartService():
            service.start_service(child, request, fds[0])
        case messages.RunVolumeTool():
            volume_tool.run(child, request, fds)
        case messages.RunSecretCommand():
            secret_command.run(child, request, fds[0])
        case messages.ServeFiles():
            file_server.serve(child, request, *fds)
        case messages.ForwardPort():
            runsc.forward_port(child, request, fds[0])
