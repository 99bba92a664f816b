"""Starts a private node as a fork of the command line, which has loaded much that a node needs."""

import contextlib
import gc
import importlib
import os
import select
import signal
import subprocess
import sys
import threading
import traceback
from typing import NoReturn

import nodeagent
from nodeagent.client.discovery import NodeProcess, execute


def start_node(command: list[str], variables: dict[str, str]) -> NodeProcess:
    """`command` is `python -P -m nodeagent ...`. It is executed where a fork would not do."""
    # Neither gRPC nor a lock that another thread holds survives a fork.
    is_safe = "grpc" not in sys.modules and threading.active_count() == 1
    has_same_code = os.path.dirname(nodeagent.__path__[0]) in _safe_path()
    return (_Fork if is_safe and has_same_code else execute)(command, variables)


def _safe_path() -> list[str]:
    """Returns where Python looks for modules under -P, which leaves out the working directory."""
    return sys.path if sys.flags.safe_path else sys.path[1:]


class _Fork:
    """This is a `NodeProcess` that runs its command without a new interpreter."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        (its_input, self._input), (output, its_output) = os.pipe(), os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        if not self._pid:
            _run_as_child(command, variables, its_input, its_output)
        os.close(its_input)
        os.close(its_output)
        self.stdout = open(output, "rb")  # noqa: SIM115 (`wait` closes it)

    def terminate(self) -> None:
        self._send(signal.SIGTERM)

    def kill(self) -> None:
        self._send(signal.SIGKILL)

    def communicate(self, *, timeout: float | None = None) -> None:
        """Closes its input, and waits for it to end, as its output then does."""
        os.close(self._input)
        (output := select.poll()).register(self.stdout, select.POLLIN)
        while output.poll(timeout and 1000 * timeout):
            if not self.stdout.read1():
                self.wait()
                return
        raise subprocess.TimeoutExpired("the private node", timeout or 0)

    def wait(self) -> None:
        self.stdout.close()
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored.
            os.waitpid(self._pid, 0)

    def _send(self, number: int) -> None:
        # If SIGCHLD is ignored, a node that has ended is gone, and another process may have its id.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            os.kill(self._pid, number)


def _run_as_child(
    command: list[str], variables: dict[str, str], stdin: int, stdout: int
) -> NoReturn:
    """Leaves this process as `execute` would have, and never returns to its parent's code."""
    try:
        os.setsid()
        gc.freeze()  # Or a file of the parent's could be collected, and close a reused number.
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        # Only up to the highest, since some builds of Python close each number in turn.
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.environ.update(variables)
        sys.path[:] = _safe_path()
        # A node that must move into a systemd scope executes `orig_argv` there.
        sys.orig_argv, sys.argv = command, command[command.index("-m") + 1 :]
        importlib.import_module("nodeagent.__main__").main()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
