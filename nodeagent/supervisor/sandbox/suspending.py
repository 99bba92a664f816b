"""Holds a sandbox's processes still with SIGSTOP, on a node that has no cgroup to freeze them in.

A workload can wake itself from that with a timer, and so blur its own snapshot, but no more.
"""

import contextlib
import time

import psutil

from nodeagent.model.errors import HostError

_STILL = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


class Suspension:
    """A suspension is the processes that were stopped. Both of its methods block."""

    def __init__(self) -> None:
        self._stopped: set[psutil.Process] = set()

    def stop_all(self, init_pid: int, patience: float) -> None:
        """Goes on until a whole pass finds none running, since they may be forking meanwhile."""
        deadline = time.monotonic() + patience
        while self._stop_those_running(init_pid):
            if time.monotonic() > deadline:
                raise HostError("a process of the sandbox cannot be held still")
            time.sleep(0.001)

    def resume(self) -> None:
        """Those that the workload itself had stopped stay so."""
        for process in self._stopped:
            with contextlib.suppress(psutil.Error):
                process.resume()

    def _stop_those_running(self, init_pid: int) -> int:
        found = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in psutil.Process(init_pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.status() not in _STILL:
                        found += 1
                        self._stopped.add(process)
                        process.suspend()
        return found
