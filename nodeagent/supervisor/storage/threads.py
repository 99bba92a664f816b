"""Shares out threads for calls that block, such as those on the volume."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS_FOR_EACH = 16
_THREADS_IN_ALL = 1024


class SharedThreads:
    """These threads serve many owners, each of which can keep only so many of them busy."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS_IN_ALL, "volume")
        self._free = collections.defaultdict[Hashable, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_THREADS_FOR_EACH)
        )

    async def run(self, owner: Hashable, work: Callable[[], T]) -> T:
        """A call that is cancelled counts against its owner until its thread is free again."""
        loop, free = asyncio.get_running_loop(), self._free[owner]

        def release(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(free.release)

        await free.acquire()
        try:
            running = self._executor.submit(work)
        except BaseException:
            free.release()
            raise
        try:
            return await asyncio.wrap_future(running)
        finally:
            if running.done():
                free.release()
            else:
                running.add_done_callback(release)
