"""A forked child of the launcher, and its line to the supervisor."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import NoReturn

from nodeagent.launcher import process
from nodeagent.launcher.steps import StepError
from nodeagent.linux import channel
from nodeagent.model.launcher_messages import Failed, Ready

_EXIT_FAILED = 125


class Child:
    def __init__(self, report: int) -> None:
        self._report = report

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

    def keep_only(self, fds: Sequence[int]) -> None:
        self._report = process.arrange_descriptors(fds, self._report)

    def _send(self, report: Ready | Failed, fds: Sequence[int] = ()) -> None:
        with socket.socket(fileno=os.dup(self._report)) as sock:
            channel.send(sock, report, fds)
