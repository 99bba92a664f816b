"""How near a process is to its limit on open files."""

import os
import resource


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def lowest_free() -> int:
    """The kernel hands out the lowest, so all below it are in use."""
    try:
        os.close(number := os.dup(0))
    except OSError:
        return limit()
    return number
