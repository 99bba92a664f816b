"""How near a process is to its limit on open files."""

import functools
import os
import resource
import select


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def free() -> int:
    """Returns an upper bound: the kernel hands out the lowest number, so all below it are used."""
    try:
        os.close(lowest := os.dup(0))
    except OSError:
        return 0
    return limit() - lowest


def are_free(count: int) -> bool:
    """Says exactly whether that many more can be opened, which `free` cannot if there are gaps."""
    most = limit()
    if used := os.stat("/proc/self/fd").st_size:  # Linux counts them from 6.2 on.
        return most - used >= count
    if count > most:
        return False
    # The highest numbers are handed out last, so only near the limit need all be counted.
    if sum(events == select.POLLNVAL for _, events in _highest(most, count).poll(0)) == count:
        return True
    try:
        return most - (len(os.listdir("/proc/self/fd")) - 1) >= count
    except OSError:
        return False


@functools.lru_cache(8)
def _highest(most: int, count: int) -> "select.poll":
    numbers = select.poll()
    for fd in range(most - count, most):
        numbers.register(fd, 0)
    return numbers
