"""Writes a chain's head in a thread of its own, so that no row waits for it.

On NFS, a file cannot be replaced until each machine that has read it gives up its cached copy. For
one that has died, that takes as long as the server's lease.
"""

import contextlib
import threading

from nodeagent.supervisor.audit.chain import Chain


class HeadWriter:
    """Of the heads that it is given while it is busy, it writes only the latest."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._head = b""
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._write_forever, daemon=True)
        self._thread.start()

    def note(self) -> None:
        """Takes the chain's head as it is now, and writes it soon."""
        self._head = self._chain.head()
        self._wake.set()

    def close(self) -> None:
        """Waits for a write that is under way, which would otherwise replace a later head."""
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _write_forever(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            if self._closing:
                return
            with contextlib.suppress(OSError):
                self._chain.write_head(self._head)
