"""Has kept output give way, so that it never takes the volume down to its floor."""

import asyncio
import contextlib
import time
from collections import defaultdict

from nodeagent.model.errors import NodeagentError
from nodeagent.model.units import MI
from nodeagent.supervisor.node.ended import AnySandbox, EndedSandbox
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.volume.spool import SLOT_BYTES

_FLOORS_LEFT_FREE = 2
_AT_ONCE = MI
_RETRY_SECONDS = 1


class OutputSpace:
    """This frees the volume of output. The team with the most gives way, and its oldest first."""

    def __init__(self, sandboxes: SandboxRegistry, space: SpaceWatch) -> None:
        self._sandboxes = sandboxes
        self._space = space
        self._reclaiming = asyncio.Lock()
        self._freed = 0
        """All that it has ever freed, by which a caller that waited learns what is left to do."""
        self._refused: dict[OutputLog, float] = {}

    async def has_room(self, log: OutputLog) -> bool:
        """Says whether the log may grow. If not, it overwrites its own oldest output."""
        if not await self._is_short():
            return True
        now = time.monotonic()
        self._refused = {each: at for each, at in self._refused.items() if now < at}
        if log not in self._refused:
            await self.reclaim(_AT_ONCE, sparing=log)
            if not await self._is_short():
                return True
            self._refused[log] = now + _RETRY_SECONDS
        return False

    async def reclaim(self, wanted: int, sparing: OutputLog | None = None) -> None:
        """Frees about that many bytes, but stops when it would be the turn of `sparing`."""
        goal = self._freed + wanted
        async with self._reclaiming:  # Output that is being removed is not yet free space.
            if self._freed < goal or await self._is_short():
                await self._shed(max(goal - self._freed, _AT_ONCE), sparing)

    async def _shed(self, wanted: int, sparing: OutputLog | None) -> None:
        live = sorted(self._sandboxes.live(), key=lambda each: -each.output.size)
        teams: dict[str, list[AnySandbox]] = defaultdict(list)
        candidates: list[AnySandbox] = [*self._sandboxes.ended(), *live]
        for sandbox in reversed(candidates):
            if sandbox.output.size > SLOT_BYTES:  # Less than that is not worth a result.
                teams[sandbox.summary.team].append(sandbox)
        sizes = {team: sum(each.output.size for each in kept) for team, kept in teams.items()}
        while wanted > 0 and sizes:
            team = max(sizes, key=sizes.__getitem__)
            if (sandbox := teams[team].pop()).output is sparing:
                return
            size = sandbox.output.size
            await sandbox.output.shed()
            wanted -= size
            sizes[team] -= size
            self._freed += size
            if isinstance(sandbox, EndedSandbox):
                self._sandboxes.note_shed(sandbox)
            if not teams[team]:
                del sizes[team]

    async def _is_short(self) -> bool:
        with contextlib.suppress(NodeagentError):
            await self._space.refresh()
        space = self._space.latest
        return bool(space.total) and space.free < _FLOORS_LEFT_FREE * space.floor
