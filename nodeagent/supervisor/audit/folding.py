"""Bounds how many rows a flood can make, and still counts all of it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from nodeagent.supervisor.audit.chain import Row

FOLD_SECONDS = 10
_KINDS_IN_A_FOLD = 10


class RowLimiter:
    """A limiter writes up to `burst` rows at once, and then one more in each period.

    The rest are folded: rows that are alike are counted, and written as one at the period's end.
    """

    def __init__(self, write: Callable[..., Any], burst: int) -> None:
        self._write = write
        self._burst = burst
        self._allowance = float(burst)
        self._counted_at = time.monotonic()
        self._folded: list[Row] = []
        self._others = 0
        self._timer: asyncio.TimerHandle | None = None

    def add(self, fields: Row | None, count: int = 1) -> None:
        """Writes or folds a row. `fields` is None if only the number of events is known."""
        now, before = time.monotonic(), self._counted_at
        self._allowance = min(self._allowance + (now - before) / FOLD_SECONDS, self._burst)
        self._counted_at = now
        if fields and self._allowance >= 1:
            self._allowance -= 1
            self._write(**fields, count=count)
            return
        same = (row for row in self._folded if fields and row == fields | {"count": row["count"]})
        if row := next(same, None):
            row["count"] += count
        elif fields and len(self._folded) < _KINDS_IN_A_FOLD:
            self._folded.append(fields | {"count": count})
        else:
            self._others += count
        self._timer = self._timer or asyncio.get_running_loop().call_later(FOLD_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        others = [{"reason": "too many to list", "count": self._others}] * bool(self._others)
        for row in (*self._folded, *others):
            self._write(**row, folded=True)
        self._folded, self._others, self._timer = [], 0, None
