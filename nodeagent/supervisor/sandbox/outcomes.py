"""Why a command ended, from what is known about it. Pure."""

import errno
import os
import signal

from nodeagent.ipc import launcher as messages
from nodeagent.model import status
from nodeagent.model.errors import quoted
from nodeagent.model.status import Caps, Outcome, Reason
from nodeagent.model.units import Duration, Size
from nodeagent.supervisor.processes.launcher_link import LOST

_GVISOR_DIED = 128
"""What runsc exits with, in place of the command that it has lost."""

NODE_LOST = Outcome(Reason.NODE_LOST, status.EXIT_FAILED, LOST)
LEASE_LOST = Outcome(
    Reason.NODE_LOST, status.EXIT_FAILED, "the node could not renew its lease of the session"
)


def exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def of_exit(wait_status: int, caps: Caps, *, oom_killed: bool, filled_disk: bool) -> Outcome:
    """137 proves nothing: only the cgroup's count says that the kernel killed for memory."""
    code = exit_code(wait_status)
    number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
    if code and oom_killed and number in (None, signal.SIGKILL):
        return out_of_memory(caps) if code == _GVISOR_DIED else out_of_memory(caps, code)
    if number:
        return Outcome(Reason.SIGNALED, code, f"killed by {_signal_name(number)}")
    if code and filled_disk:
        return disk_full(f"the sandbox filled its disk limit of {Size(caps.disk_bytes)}", code)
    return Outcome(Reason.EXITED, code)


def out_of_memory(caps: Caps, code: int = 128 + signal.SIGKILL) -> Outcome:
    message = f"out of memory under the cap of {Size(caps.memory_bytes)}"
    return Outcome(Reason.OUT_OF_MEMORY, code, message)


def disk_full(message: str, code: int = 128 + signal.SIGKILL) -> Outcome:
    return Outcome(Reason.DISK_FULL, code or status.EXIT_FAILED, message)


def of_failed_start(failed: messages.Failed) -> Outcome | None:
    """None if the fault is the node's, not the command's."""
    name, cause = quoted(failed.detail), os.strerror(failed.errno)
    if failed.step == messages.STEP_CHDIR:
        code, message = status.EXIT_NOT_EXECUTABLE, f"cannot change to {name}: {cause}"
    elif failed.step != messages.STEP_EXEC:
        return None
    elif failed.errno == errno.ENOENT:
        code, message = status.EXIT_NOT_FOUND, f"{name}: command not found in the sandbox"
    else:
        code, message = status.EXIT_NOT_EXECUTABLE, f"{name} cannot be executed: {cause}"
    return Outcome(Reason.FAILED_TO_START, code, message)


def timed_out(seconds: float) -> Outcome:
    return Outcome(Reason.TIMEOUT, status.EXIT_TIMEOUT, f"timed out after {Duration(seconds)}")


def idle(seconds: float) -> Outcome:
    return Outcome(Reason.IDLE, status.EXIT_TIMEOUT, f"idle for {Duration(seconds)}")


def halted(reason: str) -> Outcome:
    return Outcome(Reason.HALTED, 128 + signal.SIGKILL, f"the node is halted: {reason}")


def stopped(message: str) -> Outcome:
    return Outcome(Reason.STOPPED, 0, message)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number < signal.SIGRTMIN - 2 else f"signal {number}"
