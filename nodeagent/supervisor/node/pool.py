"""Sandboxes that are built before anyone asks for them. Each is handed out once.

The pool keeps `pool.size` of them as the node's defaults make them. A launch of another kind, as
on gVisor, leaves one more of that kind, up to as many again, for a minute.
"""

import asyncio
import contextlib
import logging
import os
from collections import deque
from dataclasses import dataclass
from time import monotonic

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.spec import Workload
from nodeagent.model.units import MI
from nodeagent.supervisor.backends.registry import BACKENDS
from nodeagent.supervisor.egress.identity import IdentityIssuer
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.planning.host import Survey
from nodeagent.supervisor.planning.planner import make_plan
from nodeagent.supervisor.sandbox.builder import PrebuiltSandbox, SandboxBuilder
from nodeagent.supervisor.settings import LiveSettings, Settings

_log = logging.getLogger(__name__)

_REFILL_DELAY_SECONDS = 0.015
"""By then a short command has ended."""
_POLL_SECONDS = 1
_RECHECK_SECONDS = 60
"""A file of the node's /etc that is replaced stays the old one in a sandbox that has it mounted."""
_LEAST_MEMORY, _LEAST_PIDS = 64 * MI, 8
"""Under lower caps the building itself may fail, as it then should."""
_PER_LAUNCH_MOUNTS = (MountKind.HOST, MountKind.VOLUME, MountKind.IMAGE)


def _kind_of(plan: Plan) -> object | None:
    """Returns the parts of a plan that building settles, or None if it cannot be built ahead."""
    caps = plan.limits
    if plan.agent or plan.guards or any(mount.kind in _PER_LAUNCH_MOUNTS for mount in plan.mounts):
        return None
    if caps.memory_bytes < _LEAST_MEMORY or caps.pids < _LEAST_PIDS:
        return None
    are_fixed = BACKENDS[plan.isolation.backend].traits.fixes_caps_at_boot
    fixed = (caps.memory_bytes, caps.pids, caps.cpus) if are_fixed else ()
    return plan.isolation, plan.mounts, plan.socket_only, caps.disk_bytes, fixed


def _system_files(plan: Plan) -> list[tuple[int, int] | None]:
    """Identifies what each mount of the node's system would show now."""
    found: list[tuple[int, int] | None] = []
    for mount in (each for each in plan.mounts if each.kind is MountKind.SYSTEM):
        try:
            found.append(((file := os.stat(mount.source)).st_dev, file.st_ino))
        except OSError:
            found.append(None)
    return found


@dataclass
class _Entry:
    """An entry is a sandbox in the pool, with what says whether it may still be handed out."""

    prebuilt: PrebuiltSandbox
    kind: object
    settings: Settings
    checked_at: float
    system_files: list[tuple[int, int] | None]


class WarmPool:
    """The pool builds sandboxes in the background, while the node has room, and hands them out."""

    def __init__(
        self,
        settings: LiveSettings,
        builder: SandboxBuilder,
        identities: IdentityIssuer,
        admission: Admission,
        availability: Availability,
    ) -> None:
        self._settings = settings
        self._builder = builder
        self._identities = identities
        self._admission = admission
        self._availability = availability
        self._usual: deque[_Entry] = deque()
        self._others: deque[_Entry] = deque()
        self._asked_for: Plan | None = None
        self._default: tuple[Settings, Plan] | None = None
        self._wake = asyncio.Event()
        self._filler: asyncio.Task[None] | None = None
        self._problem = ""
        self._retry_at = 0.0
        self.served = 0

    def __len__(self) -> int:
        return len(self._usual) + len(self._others)

    def start(self) -> None:
        self._filler = aio.spawn(self._keep_filled())

    async def close(self) -> None:
        filler, self._filler = self._filler, None
        if filler:
            self._wake.set()
            await filler

    def take(self, plan: Plan, *, is_blank: bool = True) -> PrebuiltSandbox | None:
        """Finds one for a launch that has just been admitted. The rest make room for it.

        None will do unless the launch `is_blank`, and so starts from no saved files.
        """
        taken = None
        if is_blank and self._size and (kind := _kind_of(plan)):
            is_usual = kind == _kind_of(self._default_plan)
            queue = self._usual if is_usual else self._others
            fitting = (each for each in queue if each.kind == kind)
            if taken := next(filter(self._is_fresh, fitting), None):
                queue.remove(taken)
                self.served += 1
            self._asked_for = self._asked_for if is_usual else plan
            asyncio.get_running_loop().call_later(_REFILL_DELAY_SECONDS, self._wake.set)
        # With the caps that it had in the pool, it needs no more room than it had there.
        if not taken or taken.prebuilt.plan.limits != plan.limits:
            self.trim()
        return taken.prebuilt if taken else None

    def trim(self) -> None:
        """Takes down those that are stale, or for which the node has no room."""
        for queue in (self._others, self._usual):
            for stale in [each for each in queue if not self._is_fresh(each)]:
                queue.remove(stale)
                self._builder.take_down(stale.prebuilt.held)
                if not stale.prebuilt.is_sound:
                    self._back_off("a sandbox ended while it waited")
            while queue and (len(queue) > self._size or not self._has_room()):
                self._builder.take_down(queue.popleft().prebuilt.held)

    @property
    def _size(self) -> int:
        config = self._settings.config
        is_of_use = self._filler and self._availability.is_open and not config.only_listed_agents
        return config.pool.size if is_of_use else 0

    @property
    def _default_plan(self) -> Plan:
        settings = self._settings
        if not self._default or self._default[0] is not settings.current:
            plan = make_plan(Workload(), None, settings.config, settings.host, Survey())
            self._default = settings.current, plan
        return self._default[1]

    def _is_fresh(self, entry: _Entry) -> bool:
        if monotonic() - entry.checked_at >= _RECHECK_SECONDS:
            is_wanted = entry.kind == _kind_of(self._default_plan)
            if not is_wanted or entry.system_files != _system_files(entry.prebuilt.plan):
                return False
            entry.checked_at = monotonic()
        return entry.settings is self._settings.current and entry.prebuilt.is_sound

    def _has_room(self, *more: Plan) -> bool:
        plans = [*(each.prebuilt.plan for each in (*self._usual, *self._others)), *more]
        fits = self._admission.has_room_for([plan.limits for plan in plans])
        # Adding one takes more than keeping it, or at the edge it would build and discard for ever.
        return fits and self._builder.has_spare_resources(2 if more else 1)

    async def _keep_filled(self) -> None:
        while self._filler:
            self._wake.clear()
            self.trim()
            if await self._add_one():
                continue
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _POLL_SECONDS)
        self.trim()

    async def _add_one(self) -> bool:
        queue, plan, self._asked_for = self._others, self._asked_for, None
        if not plan and len(self._usual) < self._size and _kind_of(self._default_plan):
            queue, plan = self._usual, self._default_plan
        if not (plan and self._size and self._has_room(plan)) or monotonic() < self._retry_at:
            return False
        settings, files = self._settings.current, _system_files(plan)
        try:
            prebuilt = await self._builder.prebuild(self._identities.new(), plan)
        except (NodeagentError, OSError) as error:
            self._back_off(str(error))
            return False
        queue.append(_Entry(prebuilt, _kind_of(plan), settings, monotonic(), files))
        return True

    def _back_off(self, problem: str) -> None:
        if problem != self._problem and not self._builder.has_lost_launcher:
            _log.warning("cannot fill the warm pool: %s", problem)
        self._problem, self._retry_at = problem, monotonic() + _POLL_SECONDS
