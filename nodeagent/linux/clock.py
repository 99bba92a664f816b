"""The clock of leases."""

import ctypes
import os
import time


def boot_seconds() -> float:
    """Returns the time since boot, including any suspension, during which other nodes run on."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def cpu_clock_of(pid: int) -> int:
    """Returns the clock that counts the CPU time of all of a process's threads."""
    if failure := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock := ctypes.c_int())):
        raise OSError(failure, os.strerror(failure))
    return clock.value
