"""Lets one thread or task cancel the gRPC calls that another is blocked in."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Cancellation:
    """Closing this cancels every call that it covers, and any that it is asked to cover later."""

    def __init__(self) -> None:
        self.is_closed = False
        self._lock = threading.RLock()  # The garbage collector may close a stream at any point.
        self._cancels: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def covering(self, cancel: Callable[[], object]) -> Iterator[None]:
        """Calls `cancel` when this is closed, or else when the block ends."""
        with self._lock:
            self._cancels.append(cancel)
            if self.is_closed:
                cancel()
        try:
            yield
        finally:
            with self._lock:
                self._cancels.remove(cancel)
            cancel()

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for cancel in self._cancels:
                cancel()
