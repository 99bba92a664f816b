"""A forked child of the launcher, and its socket to the supervisor."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import NoReturn

from nodeagent.ipc.launcher import Failed, Ready, Step
from nodeagent.launcher import process
from nodeagent.launcher.steps import StepError
from nodeagent.linux import channel

_EXIT_FAILED = 125


class Child:
    """A child carries out one request, and reports on it to the supervisor."""

    def __init__(self, report: int) -> None:
        self._report = report

    def run(self, work: Callable[[], None]) -> NoReturn:
        """Never returns into the launcher's loop, whatever goes wrong."""
        try:
            work()
            os._exit(0)
        except StepError as error:
            self._send(error.report)
        except OSError as error:
            self._send(Failed(Step.START, error.errno or 0, ""))
        except BaseException as error:
            self._send(Failed(Step.START, 0, repr(error)))
        finally:
            os._exit(_EXIT_FAILED)

    def hand_over(self, fds: Sequence[int]) -> None:
        self._send(Ready(), fds)

    def keep_only(self, fds: Sequence[int]) -> None:
        """Makes these its descriptors 0, 1, 2 and so on, which are all that its program gets."""
        (self._report,) = process.arrange_descriptors(fds, [self._report])

    def _send(self, report: Ready | Failed, fds: Sequence[int] = ()) -> None:
        with socket.socket(fileno=os.dup(self._report)) as sock:
            channel.send(sock, report, fds)
