"""Removes the sessions, snapshots, hibernated sandboxes and usage that are past their time.

The nodes of a volume take turns at this, and each step is safe if another takes it too.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator

from nodeagent.linux import aio
from nodeagent.model.errors import InUseError, NodeagentError, NotFoundError, SessionBusyError
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.agent_data.listing import last_use_of, time_of
from nodeagent.supervisor.agent_data.workspaces import Workspaces
from nodeagent.supervisor.sessions.sessions import Sessions
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.hibernation import Hibernation
from nodeagent.supervisor.snapshots.snapshots import RETENTION, Snapshots
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import agents
from nodeagent.supervisor.volume.sweeps import rest_after
from nodeagent.supervisor.volume.usage import UsageFiles
from nodeagent.supervisor.volume_steps import results_of, to_the_end

_log = logging.getLogger(__name__)

_LONGEST_PAUSE = 60


class Expiry:
    """This sweeps the volume at the node's start, and then about once a minute."""

    def __init__(
        self,
        settings: LiveSettings,
        *,
        sessions: Sessions,
        snapshots: Snapshots,
        hibernation: Hibernation,
        workspaces: Workspaces,
        storage: Storage,
    ) -> None:
        self._settings = settings
        self._sessions = sessions
        self._snapshots = snapshots
        self._hibernation = hibernation
        self._workspaces = workspaces
        self._storage = storage
        self._swept_at = -math.inf
        self._rest = 0.0

    async def poll(self) -> None:
        """Sweeps if that is due, which is sooner under a short retention."""
        kept = self._settings.config.retention
        times = (each / 4 for each in (kept.sessions, kept.snapshots, kept.hibernated) if each)
        pause = max(min([_LONGEST_PAUSE, *times]), self._rest)
        if (began := time.monotonic()) < self._swept_at + pause:
            return
        try:
            with fair_share.charged_to(RETENTION):
                await self._storage.sweep_in_turn("expiry", self._sweep)
        finally:
            self._swept_at = time.monotonic()
            self._rest = rest_after(self._swept_at - began)

    async def _sweep(self) -> None:
        own = self._sweep_snapshots, self._sweep_agents, self._sweep_usage
        for sweep in (self._hibernation.sweep, *own):
            try:
                await sweep()
            except NodeagentError as error:
                _log.warning("cannot remove what has expired: %s", error)

    async def _sweep_snapshots(self) -> None:
        async for snapshot in results_of(self._snapshots.listed()):
            if snapshot.has_expired:
                with contextlib.suppress(InUseError, NotFoundError):
                    await aio.seen_through(self._snapshots.delete(snapshot, RETENTION))

    async def _sweep_usage(self) -> None:
        before = time.time() - self._settings.config.retention.usage
        await to_the_end(UsageFiles(self._storage.layout).prune(before))

    async def _sweep_agents(self) -> None:
        async for agent, session, lease_number in results_of(self._due()):
            with contextlib.suppress(SessionBusyError, NotFoundError):
                if session:
                    was_used = functools.partial(self._was_used, agent, session, lease_number)
                    await self._sessions.delete(agent, session, RETENTION, unless=was_used)
                else:
                    await self._workspaces.tidy(agent)

    def _was_used(self, agent: str, session: str, lease_when_due: int, lease: int) -> bool:
        """Says whether a sandbox or a file call has come since the session was found due."""
        storage, kept_for = self._storage, self._settings.config.retention.sessions or math.inf
        since_call = storage.liveness.now() - time_of(storage.layout.last_call(agent, session))
        return lease != lease_when_due + 1 or since_call <= kept_for

    def _due(self) -> Iterator[tuple[str, str, int] | None]:
        """Yields each expired session with its lease's number, and each agent with spare copies."""
        storage, layout = self._storage, self._storage.layout
        kept_for, spared = self._settings.config.retention.sessions, set()
        for sandbox in storage.hibernated.all() if kept_for else ():
            spared.add((sandbox.record.info.agent, sandbox.record.info.session))
            yield None
        for agent in layout.agents():
            yield (agent, "", 0) if agents.spares_of(layout.workspace(agent)) else None
            for session in layout.sessions(agent) if kept_for else ():
                claim = storage.leases.latest(layout.lease(agent, session))
                age = storage.liveness.now() - last_use_of(layout, agent, session)
                is_due = (
                    age > (kept_for or 0) and not claim.is_live and (agent, session) not in spared
                )
                yield (agent, session, claim.number) if is_due else None
