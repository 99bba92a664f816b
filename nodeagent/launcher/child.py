"""A forked child of the launcher, and its line to the supervisor."""

import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn

from nodeagent.ipc.launcher import STEP_FORK, Failed, Program, Ready
from nodeagent.launcher import process
from nodeagent.launcher.steps import StepError, step
from nodeagent.linux import channel

ANNOUNCEMENT = struct.Struct("QI")
"""A token and a pid."""

_EXIT_FAILED = 125
_PROGRAMS = channel.Receiver[Program](Program)


class Child:
    def __init__(self, token: int, report: int, announcements: int) -> None:
        self._token = token
        self._report = report
        self._announcements = announcements

    def run(self, work: Callable[[], None]) -> NoReturn:
        """Never returns into the launcher's loop, whatever goes wrong."""
        try:
            work()
            os._exit(0)
        except StepError as error:
            self._send(error.report)
        except BaseException as error:
            self._send(Failed("start", getattr(error, "errno", None) or 0, repr(error)))
        finally:
            os._exit(_EXIT_FAILED)

    def hand_over(self, fds: Sequence[int]) -> None:
        self._send(Ready(), fds)

    def receive_program(self) -> tuple[Program, list[int]]:
        with socket.socket(fileno=os.dup(self._report)) as sock:
            return _PROGRAMS.receive(sock)

    def keep_only(self, fds: Sequence[int]) -> None:
        own = (self._report, self._announcements)
        self._report, self._announcements = process.arrange_descriptors(fds, own)

    def announce(self, pid: int) -> None:
        """Tells the launcher which process stands for the request from now on."""
        os.write(self._announcements, ANNOUNCEMENT.pack(self._token, pid))

    def continue_in_child(self) -> None:
        """Which, unlike this process, is in the PID namespace that was joined."""
        with step(STEP_FORK):
            pid = os.fork()
        if pid:
            self.announce(pid)
            os._exit(0)

    def _send(self, report: Ready | Failed, fds: Sequence[int] = ()) -> None:
        with socket.socket(fileno=os.dup(self._report)) as sock:
            channel.send(sock, report, fds)
