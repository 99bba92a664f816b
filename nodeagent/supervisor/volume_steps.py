"""Goes through the volume in short steps, in the thread of the account that asks for it.

So a long scan ends with its call, takes turns with that account's other work, and never occupies
the threads that launches need.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import ParamSpec, TypeVar

from nodeagent.supervisor import fair_share
from nodeagent.supervisor.volume import writes

P = ParamSpec("P")
T = TypeVar("T")

_STEP_SECONDS = 0.002


async def step(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Is `fair_share.run` for work on the volume, whose errors it explains."""
    try:
        return await fair_share.run_on_volume(work, *args, **kwargs)
    except OSError as error:
        raise writes.volume_error(error) from None


async def results_of(work: Iterator[T | None], patience: float | None = None) -> AsyncGenerator[T]:
    """Gives what a blocking generator yields. It yields None wherever it may be interrupted.

    It raises TimeoutError if one step takes more than `patience` seconds.
    """
    is_over = False
    while not is_over:
        async with asyncio.timeout(patience):
            result, is_over = await step(lambda: _advance(work))
        if result is not None:
            yield result


async def to_the_end(work: Iterator[T | None], patience: float | None = None) -> list[T]:
    return [result async for result in results_of(work, patience)]


def _advance(work: Iterator[T | None]) -> tuple[T | None, bool]:
    deadline = time.monotonic() + _STEP_SECONDS
    for result in work:
        if result is not None or time.monotonic() > deadline:
            return result, False
    return None, True
