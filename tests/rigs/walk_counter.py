"""Counts how often any process walks a tree."""

import contextlib
import ctypes
import os
import struct

_IN_CLOSE_NOWRITE, _IN_OPEN = 0x10, 0x20


@contextlib.contextmanager
def counting_walks(tree):
    """Gives a function that returns the count so far, by a directory that only a walk opens."""
    (probe := tree / "probe").mkdir(parents=True, exist_ok=True)
    libc, count = ctypes.CDLL(None), 0
    fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    # Closes are watched too, since the kernel merges an event with an equal one before it.
    assert libc.inotify_add_watch(fd, bytes(probe), _IN_OPEN | _IN_CLOSE_NOWRITE) > 0

    def walks():
        nonlocal count
        with contextlib.suppress(BlockingIOError):
            events = struct.iter_unpack("iIII", os.read(fd, 1 << 20))
            count += sum(bool(mask & _IN_OPEN) for _, mask, _, _ in events)
        return count

    try:
        yield walks
    finally:
        os.close(fd)
