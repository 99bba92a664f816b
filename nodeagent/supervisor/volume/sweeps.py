"""Has the nodes of a volume take turns at a sweep that any one of them can do for all.

If each swept by its own clock, the load would grow with the nodes times what they keep. So the time
of a file in `sweeps/` says until when all of them rest. Two that look at the same moment may both
sweep, and clocks may differ. Neither does harm, since every sweep is safe to repeat or to delay.
"""

import contextlib
import os
import time

from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout

_REST_FACTOR, _LONGEST_REST = 100, 3600
_CLAIM_SECONDS = 600
"""Others leave a sweep to the node that has begun it for this long, even if that node dies."""


def rest_after(seconds: float) -> float:
    """Returns how long to rest after a sweep that took that long."""
    return min(_REST_FACTOR * seconds, _LONGEST_REST)


class SharedSweep:
    """This is one node's attempt at the sweep of that name."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._path = layout.sweeps / name
        self._began = 0.0

    def begin(self) -> bool:
        """Returns False if another node is at it, or any has done it too recently."""
        # Opened, since only that makes NFS ask the server for its time.
        with contextlib.suppress(OSError), writes.opened(self._path, os.O_RDONLY) as fd:
            if 0 < os.fstat(fd).st_mtime - time.time() <= _LONGEST_REST:  # Or a clock is wrong.
                return False
        self._began = time.monotonic()
        self._rest_for(_CLAIM_SECONDS)
        return True

    def end(self) -> None:
        self._rest_for(rest_after(time.monotonic() - self._began))

    def _rest_for(self, seconds: float) -> None:
        with contextlib.suppress(OSError):  # A full volume must still be swept.
            writes.make_directories(self._path.parent)
            with writes.opened(self._path, os.O_WRONLY | os.O_CREAT) as fd:
                os.utime(fd, (time.time() + seconds,) * 2)
