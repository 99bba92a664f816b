"""The clock of leases."""

import time


def boot_seconds() -> float:
    """Returns the time since boot, including any suspension, during which other nodes run on."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
