"""Why a command ended, from what is known about it. Pure."""

import errno
import os
import signal

from nodeagent.ipc.init import Failure, Step
from nodeagent.model import status
from nodeagent.model.errors import quoted
from nodeagent.model.status import Caps, Outcome, Reason
from nodeagent.model.units import Duration, Size, rounded_size
from nodeagent.supervisor.processes.launcher_link import LOST

NODE_LOST = Outcome(Reason.NODE_LOST, status.EXIT_FAILED, LOST)
LEASE_LOST = Outcome(
    Reason.NODE_LOST, status.EXIT_FAILED, "the node could not renew its lease of the session"
)
HIBERNATED = Outcome(Reason.HIBERNATED, 0, "the sandbox hibernated, which ends its processes")


def exit_code(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def of_exit(wait_status: int, caps: Caps, *, oom_killed: bool, filled_disk: bool) -> Outcome:
    """137 proves nothing: only the cgroup's count says that the kernel killed for memory."""
    code = exit_code(wait_status)
    number = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
    if code and oom_killed and number in (None, signal.SIGKILL):
        return out_of_memory(caps, code)
    if number:
        return Outcome(Reason.SIGNALED, code, f"killed by {_signal_name(number)}")
    if code and filled_disk:
        return disk_full(f"the sandbox filled its disk limit of {Size(caps.disk_bytes)}", code)
    return Outcome(Reason.EXITED, code)


def out_of_memory(caps: Caps, code: int = 128 + signal.SIGKILL) -> Outcome:
    message = f"out of memory under the cap of {Size(caps.memory_bytes)}"
    return Outcome(Reason.OUT_OF_MEMORY, code, message)


def too_much_in_sockets(size: int, caps: Caps) -> Outcome:
    message = f"{out_of_memory(caps).message}: its sockets held {rounded_size(size)}"
    return Outcome(Reason.OUT_OF_MEMORY, 128 + signal.SIGKILL, message)


def disk_full(message: str, code: int = 128 + signal.SIGKILL) -> Outcome:
    return Outcome(Reason.DISK_FULL, code or status.EXIT_FAILED, message)


def of_failed_start(failure: Failure, program: str, cwd: str) -> Outcome | None:
    """Returns None if the fault is the sandbox's, and not the command's."""
    cause, code = os.strerror(failure.errno), status.EXIT_NOT_EXECUTABLE
    if failure.step is Step.CHANGE_DIRECTORY:
        message = f"cannot change to {quoted(cwd)}: {cause}"
    elif failure.step is not Step.EXECUTE:
        return None
    elif failure.errno in (errno.ENOENT, errno.ENOTDIR):
        code = status.EXIT_NOT_FOUND
        message = f"{quoted(program)}: command not found in the sandbox"
    else:
        message = f"{quoted(program)} cannot be executed: {cause}"
    return Outcome(Reason.FAILED_TO_START, code, message)


def init_at_fault(fault: str) -> Outcome:
    message = f"the sandbox was killed, since its init {fault}"
    return Outcome(Reason.SIGNALED, 128 + signal.SIGKILL, message)


def timed_out(seconds: float) -> Outcome:
    return Outcome(Reason.TIMEOUT, status.EXIT_TIMEOUT, f"timed out after {Duration(seconds)}")


AWAKE_TOO_LONG = Outcome(Reason.TIMEOUT, status.EXIT_TIMEOUT, "its awake_timeout passed")


def idle(seconds: float) -> Outcome:
    return Outcome(Reason.IDLE, status.EXIT_TIMEOUT, f"idle for {Duration(seconds)}")


def halted(reason: str) -> Outcome:
    return Outcome(Reason.HALTED, 128 + signal.SIGKILL, f"the node is halted: {reason}")


def stopped(message: str) -> Outcome:
    return Outcome(Reason.STOPPED, 0, message)


def unguarded(path: str, why: Exception) -> Outcome:
    return stopped(f"stopped, since the host replaced {path} and it was not guarded again: {why}")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number < signal.SIGRTMIN - 2 else f"signal {number}"
