"""Prints rows on standard output."""

import asyncio
import contextlib
import queue
import sys
import threading

from nodeagent.model.units import MI
from nodeagent.supervisor.volume import writes

MAX_UNPRINTED_BYTES = 32 * MI


class Printer:
    """A printer has a thread of its own, since a reader that stops must not stop the trail."""

    def __init__(self) -> None:
        self._lines = queue.SimpleQueue[bytes]()
        # Each of these is changed by one thread only.
        self._added_bytes = 0
        self._printed_bytes = 0
        threading.Thread(target=self._print_forever, daemon=True).start()

    def add(self, line: bytes) -> None:
        """Drops the line if the reader is too far behind. The gap shows in `seq`."""
        if self._added_bytes - self._printed_bytes < MAX_UNPRINTED_BYTES:
            self._added_bytes += len(line)
            self._lines.put(line)

    async def finish(self) -> None:
        """Gives the reader a second to take what is left."""
        for _ in range(20):
            if self._printed_bytes < self._added_bytes:
                await asyncio.sleep(0.05)

    def _print_forever(self) -> None:
        while True:
            line = self._lines.get()
            with contextlib.suppress(OSError):
                writes.write_all(sys.stdout.fileno(), line)
            self._printed_bytes += len(line)
