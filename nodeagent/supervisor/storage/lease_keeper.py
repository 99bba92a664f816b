"""Sessions' leases, kept up for as long as they are needed.

One thread renews them all in rounds and tells the launcher, so that no renewal waits for the event
loop, or for a thread that a caller can fill.
"""

import asyncio
import concurrent.futures
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from nodeagent.linux.clock import boot_seconds
from nodeagent.supervisor.volume.leases import Lease

_log = logging.getLogger(__name__)

_RENEWALS_IN_A_TERM = 4
_RENEWING_THREADS = 16
_SLOW_ROUND_SECONDS = 0.05
_MAX_STALL_SECONDS = 300
"""An event loop that stands still for this long has hung, and its sessions are given up."""


class LeaseKeeper:
    """The keeper holds one lease, and knows until when that is safely held."""

    def __init__(self, lease: Lease, term: float, asked_at: float, releasing: Executor) -> None:
        self.claim = lease.claim.name
        self.number = lease.claim.number
        self.is_released = False
        self._lease = lease
        self._term = term
        self._deadline = asked_at + term
        self._is_lost = False
        self._releasing = releasing
        self._released: asyncio.Future[None] | None = None
        self._in_use = threading.Lock()

    @property
    def is_held(self) -> bool:
        """Whether the lease still holds. Once this is false, it stays so."""
        if boot_seconds() >= self._deadline:
            self._is_lost = True
        return not self._is_lost

    @property
    def deadline(self) -> float:
        """Counted from before each renewal, so it never lies later than other nodes reckon."""
        return self._deadline if self.is_held else 0

    async def release(self) -> None:
        """Gives the lease up. Call it only once nothing can write to the session any more."""
        if not self._released:
            self.is_released = True
            self._released = asyncio.wrap_future(self._releasing.submit(self._release))
        await asyncio.wait([self._released], timeout=self._term)

    def name_user(self, sandbox_id: str, caller_pid: int | None) -> None:
        """Says who has the session, to whoever finds it in use. This blocks on the volume."""
        with self._in_use:
            if not self.is_released:
                self._lease.name_user(sandbox_id, caller_pid)

    def renew(self) -> None:
        """Blocks on the volume, unless an earlier renewal is still doing that."""
        if not self._in_use.acquire(blocking=False):
            return
        try:
            asked_at = boot_seconds()
            if self.is_held and not self.is_released:
                is_ours = self._lease.renew_cheaply()
                self._deadline = asked_at + self._term if is_ours and self.is_held else 0
        except OSError as error:
            _log.warning("cannot renew a session's lease: %s", error.strerror)
        finally:
            self._in_use.release()

    def _release(self) -> None:
        with self._in_use:
            self._lease.release()


class LeaseRenewer:
    """The renewer renews all of a node's leases four times in each term."""

    def __init__(self, term: float, on_renewed: Callable[[], None]) -> None:
        """`on_renewed` is called in another thread, whenever deadlines may have moved."""
        self._term = term
        self._on_renewed = on_renewed
        self._keepers: set[LeaseKeeper] = set()
        self._renewing = ThreadPoolExecutor(_RENEWING_THREADS, "lease")
        self._releasing = ThreadPoolExecutor(4, "release")
        self._thread: threading.Thread | None = None
        self._unanswered_since: float | None = None

    def keep(self, lease: Lease, asked_at: float) -> LeaseKeeper:
        self._keepers.add(keeper := LeaseKeeper(lease, self._term, asked_at, self._releasing))
        if not self._thread:
            loop = asyncio.get_running_loop()
            thread = threading.Thread(target=self._run, args=[loop], name="leases", daemon=True)
            thread.start()
            self._thread = thread
        return keeper

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        next_round = time.monotonic()
        while not loop.is_closed():
            next_round = max(next_round + self._term / _RENEWALS_IN_A_TERM, time.monotonic())
            time.sleep(max(next_round - time.monotonic(), 0))
            self._keepers -= {each for each in self._keepers.copy() if each.is_released}
            try:
                if self._keepers and not self._has_hung(loop):
                    self._renew_all(until=next_round + self._term / _RENEWALS_IN_A_TERM)
            except RuntimeError as error:  # No thread could be started, or the loop has closed.
                if not loop.is_closed():
                    _log.warning("cannot renew sessions' leases: %s", error)

    def _has_hung(self, loop: asyncio.AbstractEventLoop) -> bool:
        if (since := self._unanswered_since) is None:
            since = self._unanswered_since = time.monotonic()
            loop.call_soon_threadsafe(setattr, self, "_unanswered_since", None)
        return time.monotonic() - since > _MAX_STALL_SECONDS

    def _renew_all(self, until: float) -> None:
        """Uses one thread, which is cheapest, unless the volume or the interpreter is slow."""
        due = deque(self._keepers.copy())
        working: set[Future[None]] = {self._renewing.submit(_renew_each, due)}
        while working and time.monotonic() < until:
            _, working = concurrent.futures.wait(working, _SLOW_ROUND_SECONDS)
            self._on_renewed()
            for _ in range(min(_RENEWING_THREADS - len(working), len(due))):
                working.add(self._renewing.submit(_renew_each, due))
        for unfinished in working:
            unfinished.cancel()


def _renew_each(due: deque[LeaseKeeper]) -> None:
    while True:
        try:
            keeper = due.popleft()
        except IndexError:
            return
        keeper.renew()
