"""Bounds the memory that one team's readers of large turns hold together."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from nodeagent.model.errors import LimitError
from nodeagent.model.units import MI, Size
from nodeagent.supervisor import fair_share

SMALL_READ = 256 * 1024
"""A read up to this size needs no room, since the limit on open calls bounds all of them."""
MAX_READING = Size(96 * MI)
_PATIENCE_SECONDS = 10
"""If no reader has finished for this long, they are stuck, and those who wait are refused."""


class ReadBudget:
    """A reader holds room in the budget from before it reads until its caller has the result."""

    def __init__(self) -> None:
        self._held = Counter[str]()
        self._progress: dict[str, asyncio.Event] = {}

    @contextlib.asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        if size <= SMALL_READ:
            yield
            return
        account, size = fair_share.current_account(), min(size, MAX_READING)
        while self._held[account] + size > MAX_READING:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._progress.setdefault(account, asyncio.Event()).wait()
            except TimeoutError:
                raise LimitError(
                    f"other calls hold the limit of {MAX_READING} of turns that are being read at "
                    "once, and none has finished; read or close them"
                ) from None
        self._held[account] += size
        try:
            yield
        finally:
            self._held[account] -= size
            if progress := self._progress.pop(account, None):
                progress.set()
