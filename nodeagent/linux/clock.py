"""The clock of leases."""

import time


def boot_seconds() -> float:
    """Unlike `time.monotonic`, it runs on while the machine is suspended, as other nodes do."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
