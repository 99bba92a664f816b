"""Sandboxes that are built before anyone asks for them. Each is handed out once.

The pool keeps `pool.size` of them as the node's defaults make them. A launch of another kind, as
on gVisor, leaves one more of that kind, up to as many again.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from time import monotonic

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.spec import Workload
from nodeagent.model.units import MI
from nodeagent.supervisor.backends.registry import BACKENDS
from nodeagent.supervisor.egress.identity import Identity
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.planning.host import Survey
from nodeagent.supervisor.planning.planner import make_plan
from nodeagent.supervisor.planning.settings import Settings
from nodeagent.supervisor.sandbox.machinery import Built, Machinery

_log = logging.getLogger(__name__)

_LULL_SECONDS = 0.015
"""By then a short command has ended."""
_LOOK_SECONDS = 1
_MAX_AGE_SECONDS = 60
"""A file of the node's /etc that is replaced stays the old one in a sandbox that has it mounted."""
_LEAST_MEMORY, _LEAST_PIDS = 64 * MI, 8
"""Under lower caps the building itself may fail, as it then should."""
_PARTICULAR = (MountKind.HOST, MountKind.VOLUME, MountKind.IMAGE)


def _kind_of(plan: Plan) -> object | None:
    """All of a plan that is settled when it is built. None if it cannot be built ahead."""
    caps = plan.limits
    if plan.agent or any(mount.kind in _PARTICULAR for mount in plan.mounts):
        return None
    if caps.memory_bytes < _LEAST_MEMORY or caps.pids < _LEAST_PIDS:
        return None
    are_fixed = BACKENDS[plan.isolation.backend].traits.fixes_caps_at_boot
    fixed = (caps.memory_bytes, caps.pids, caps.cpus) if are_fixed else ()
    return plan.isolation, plan.mounts, plan.socket_only, caps.disk_bytes, fixed


@dataclass(frozen=True)
class Warm:
    identity: Identity
    plan: Plan
    built: Built
    held: contextlib.AsyncExitStack
    settings: Settings
    expires: float

    @contextlib.asynccontextmanager
    async def claimed(self, plan: Plan) -> AsyncIterator[Built]:
        """In place of `Machinery.build`."""
        async with self.held:
            caps, present = plan.limits, self.plan.limits
            if any(
                getattr(caps, n) != getattr(present, n) for n in ("memory_bytes", "pids", "cpus")
            ):
                await asyncio.to_thread(self.built.cgroup.apply, caps)
            if not plan.command:  # It may stay idle for long.
                self.built.jail.dismiss_waiting()
            yield self.built


class Pool:
    def __init__(
        self, machinery: Machinery, admission: Admission, is_open: Callable[[], bool]
    ) -> None:
        self._machinery = machinery
        self._admission = admission
        self._is_open = is_open
        self._usual: deque[Warm] = deque()
        self._others: deque[Warm] = deque()
        self._asked_for: Plan | None = None
        self._default: tuple[Settings, Plan] | None = None
        self._news = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._problem = ""
        self._rests_until = 0.0
        self.served = 0

    def __len__(self) -> int:
        return len(self._usual) + len(self._others)

    def start(self) -> None:
        self._keeper = aio.spawn(self._keep())

    async def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper:
            self._news.set()
            await keeper

    def take(self, plan: Plan) -> Warm | None:
        """For a launch that has just been admitted, and to which the others give way."""
        taken = None
        if self._size and (kind := _kind_of(plan)):
            is_usual = kind == _kind_of(self._default_plan)
            shelf = self._usual if is_usual else self._others
            fitting = (each for each in shelf if _kind_of(each.plan) == kind)
            if taken := next(filter(self._is_fresh, fitting), None):
                shelf.remove(taken)
                self.served += 1
            self._asked_for = self._asked_for if is_usual else plan
            self._news.set()
        self.trim()
        return taken

    def trim(self) -> None:
        """Lets go of those that are stale, or for which the node has no room."""
        for shelf in (self._others, self._usual):
            for stale in [each for each in shelf if not self._is_fresh(each)]:
                shelf.remove(stale)
                self._machinery.take_down(stale.held)
                if not stale.built.jail.is_sound:
                    self._rest("a sandbox ended while it waited")
            while shelf and (len(shelf) > self._size or not self._has_room()):
                self._machinery.take_down(shelf.popleft().held)

    @property
    def _size(self) -> int:
        config = self._machinery.config
        is_of_use = self._keeper and self._is_open() and not config.only_listed_agents
        return config.pool.size if is_of_use else 0

    @property
    def _default_plan(self) -> Plan:
        machinery = self._machinery
        if not self._default or self._default[0] is not machinery.settings:
            plan = make_plan(Workload(), None, machinery.config, machinery.host, Survey())
            self._default = machinery.settings, plan
        return self._default[1]

    def _is_fresh(self, warm: Warm) -> bool:
        is_current = warm.settings is self._machinery.settings and monotonic() < warm.expires
        return is_current and warm.built.jail.is_sound

    def _has_room(self, *more: Plan) -> bool:
        plans = [*(each.plan for each in (*self._usual, *self._others)), *more]
        fits = self._admission.has_room_for([plan.limits for plan in plans])
        # More to add one than to keep it, or at the edge it would build and discard for ever.
        return fits and self._machinery.has_plenty(2 if more else 1)

    async def _keep(self) -> None:
        while self._keeper:
            self._news.clear()
            self.trim()
            if await self._add_one():
                continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _LOOK_SECONDS)
                await asyncio.sleep(_LULL_SECONDS)
        self.trim()

    async def _add_one(self) -> bool:
        shelf, plan, self._asked_for = self._others, self._asked_for, None
        if not plan and len(self._usual) < self._size and _kind_of(self._default_plan):
            shelf, plan = self._usual, self._default_plan
        if not (plan and self._size and self._has_room(plan)) or monotonic() < self._rests_until:
            return False
        try:
            shelf.append(await self._build(plan))
        except (NodeagentError, OSError) as error:
            self._rest(str(error))
            return False
        return True

    def _rest(self, problem: str) -> None:
        if problem != self._problem and not self._machinery.launcher.lost.is_set():
            _log.warning("cannot fill the warm pool: %s", problem)
        self._problem, self._rests_until = problem, monotonic() + _LOOK_SECONDS

    async def _build(self, plan: Plan) -> Warm:
        machinery, settings = self._machinery, self._machinery.settings
        async with contextlib.AsyncExitStack() as held:
            held.callback((identity := machinery.identities.new()).close_stores)
            built = await held.enter_async_context(machinery.build(identity, plan, None))
            await built.jail.prepare_start()
            expires = monotonic() + _MAX_AGE_SECONDS
            return Warm(identity, plan, built, held.pop_all(), settings, expires)
