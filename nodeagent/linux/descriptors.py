"""How near a process is to its limit on open files."""

import os
import resource


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def free() -> int:
    """Returns an upper bound: the kernel hands out the lowest number, so all below it are used."""
    try:
        os.close(lowest := os.dup(0))
    except OSError:
        return 0
    return limit() - lowest
