"""Keeps the value that a source has made, and has the next one made in time, one at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Self

from nodeagent.linux import aio
from nodeagent.linux.clock import boot_seconds
from nodeagent.model.errors import NodeagentError
from nodeagent.supervisor.egress.sources.failures import FailureLog, SourceError

_EARLY_SECONDS, _MARGIN_SECONDS = 300, 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8


@dataclass(frozen=True)
class Made:
    """This is a value with the three times that end its life, by `boot_seconds`."""

    value: bytes = field(repr=False)
    renew_at: float
    """From now on, the next one is made in the background."""
    stale_at: float
    """It might expire on its way from now on, so a request waits for the next one."""
    expires_at: float

    @classmethod
    def expiring(cls, value: bytes, since: float, life: float, refresh: float | None) -> Self:
        end = since + life
        renew_at = min(end - min(life / 2, _EARLY_SECONDS), since + (refresh or life))
        return cls(value, renew_at, end - min(life / 4, _MARGIN_SECONDS), end)

    @classmethod
    def cached_until(cls, value: bytes, end: float) -> Self:
        return cls(value, end, end, end)


class Renewer:
    """A renewer serves every request for one secret. A source that nobody uses is left alone."""

    def __init__(
        self,
        make: Callable[[], Awaitable[Made]],
        log: FailureLog,
        clock: Callable[[], float] = boot_seconds,
    ) -> None:
        """`make` must end within a bound, and raises SourceError if it fails."""
        self._make = make
        self._log = log
        self._clock = clock
        self._made: Made | None = None
        self._is_used = self._is_awaited = False
        self._renewing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failure = ""
        self._pause = self._retry_at = 0.0
        self._is_closed = False

    def close(self) -> None:
        """Renews no more by itself. Those who wait still get their answer."""
        self._is_closed = True
        if self._timer:
            self._timer.cancel()

    async def value(self) -> bytes:
        """Raises SourceError if there is no valid value, and none can be made now."""
        before, now = self._made, self._clock()
        left = before.expires_at - now if before else 0
        if not before or now >= before.renew_at:
            self._renew()
        if self._renewing and before and left > 0 and now >= before.stale_at and not self._failure:
            await asyncio.wait([self._renewing], timeout=left / 2)
        if self._renewing and not self._is_valid():
            self._is_awaited = True
            await asyncio.wait([self._renewing])
        # One that was made while the request waited is the best there is, however short its life.
        if not self._made or not (self._is_valid() or self._made is not before):
            raise SourceError(self._failure)
        self._is_used = True
        return self._made.value

    def _is_valid(self) -> bool:
        return bool(self._made and self._clock() < self._made.expires_at)

    def _renew(self) -> None:
        if not self._renewing and self._clock() >= self._retry_at:
            self._renewing = aio.spawn(self._make_next())

    def _renew_if_used(self) -> None:
        if self._is_used:
            self._renew()

    async def _make_next(self) -> None:
        try:
            self._take(await self._make())
        except SourceError as error:
            self._back_off(error)
        except (NodeagentError, OSError) as error:
            self._back_off(SourceError("the node cannot start its source", str(error)))
        finally:
            self._renewing = None

    def _take(self, made: Made) -> None:
        self._made, self._failure, self._pause = made, "", 0
        self._is_used, self._is_awaited = self._is_awaited, False
        self._log.succeeded()
        if self._timer:
            self._timer.cancel()
        if made.renew_at < made.expires_at and not self._is_closed:
            seconds = max(made.renew_at - self._clock(), 0)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._renew_if_used)

    def _back_off(self, error: SourceError) -> None:
        self._log.failed(error)
        self._failure, now = error.kind, self._clock()
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._retry_at = now + self._pause
        if self._made and now < self._made.expires_at:  # No request fails for want of a try.
            self._retry_at = min(self._retry_at, self._made.expires_at)
