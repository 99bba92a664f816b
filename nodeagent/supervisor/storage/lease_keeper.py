"""A session's lease, kept up for as long as it is needed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

from nodeagent.linux import aio
from nodeagent.linux.clock import boot_seconds
from nodeagent.supervisor.volume.leases import Lease

_log = logging.getLogger(__name__)

_RENEWALS_IN_A_TERM = 4


class LeaseKeeper:
    """The keeper renews one lease in the background, and knows until when it is safely held."""

    def __init__(self, lease: Lease, term: float, asked_at: float, executor: Executor) -> None:
        self.claim = lease.claim.name
        self.deadline = asked_at + term
        """Counted from before each renewal, so it never lies later than other nodes reckon."""
        self._lease = lease
        self._term = term
        self._executor = executor
        self._followers: list[Callable[[float], None]] = []
        self._over = asyncio.Event()
        self._keeper = aio.spawn(self._keep())

    @property
    def is_held(self) -> bool:
        """Whether the lease still holds. Once this is false, it stays so."""
        return boot_seconds() < self.deadline

    @contextlib.contextmanager
    def followed_by(self, on_deadline: Callable[[float], None]) -> Iterator[None]:
        """Tells `on_deadline` of the deadline, and of each new one while the block runs."""
        on_deadline(self.deadline)
        self._followers.append(on_deadline)
        try:
            yield
        finally:
            self._followers.remove(on_deadline)

    async def release(self) -> None:
        """Gives the lease up. Call it only once nothing can write to the session any more."""
        self._over.set()
        await asyncio.wait([self._keeper], timeout=self._term)

    async def _keep(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._over.wait(), self._term / _RENEWALS_IN_A_TERM)
                break
            if self.is_held:
                await self._renew()
        await loop.run_in_executor(self._executor, self._lease.release)

    async def _renew(self) -> None:
        asked_at, loop = boot_seconds(), asyncio.get_running_loop()
        try:
            is_ours = await loop.run_in_executor(self._executor, self._lease.renew)
        except OSError as error:
            _log.warning("cannot renew a session's lease: %s", error.strerror)
            return
        self.deadline = asked_at + self._term if is_ours and self.is_held else 0
        for follower in self._followers:
            follower(self.deadline)
