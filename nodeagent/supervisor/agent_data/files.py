"""Serves file calls in an agent's workspace or a session's home, with no sandbox.

The launcher starts init's file server there, as the agent's uid and with nothing else in its root.
So a link that a sandbox has left leads nowhere, as it would inside.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from nodeagent.ipc.launcher import ServeFiles, Source
from nodeagent.linux import aio
from nodeagent.model import plan as inside
from nodeagent.model.errors import HaltedError, NodeagentError, NotFoundError, VolumeError
from nodeagent.model.spec import Limits, Spec, Workload
from nodeagent.model.units import MI, Size
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.images.unpacker_link import Grant
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.planning.limits import plan_caps
from nodeagent.supervisor.processes.init_program import init_program
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError
from nodeagent.supervisor.processes.remedies import explain_failure
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.files.calls import CutOffError
from nodeagent.supervisor.sandbox.files.session import BaseDirectories, FileSession, Server
from nodeagent.supervisor.sandbox.limits.calls import CallKind, OpenCalls
from nodeagent.supervisor.sandbox.limits.open_files import require_room_for_call
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.snapshots.budget import Bound, SpaceBudget
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.storage.walks import Directory, Walk, Walks
from nodeagent.supervisor.volume import agents, halt, lookups, marks
from nodeagent.supervisor.volume.agent_use import Use

_LITTLE_ROOM = 32 * MI
"""With less left, a write first waits for earlier calls' walks, or it might be refused wrongly."""
_START_SECONDS = 0.003
"""An account is charged this much for the launcher's work."""


class Place(NamedTuple):
    """A place is an agent's workspace or, with a session, that session's home."""

    agent: str
    session: str


class KeptFiles:
    """This opens file sessions on the volume, and holds what they write to the agent's limits."""

    def __init__(
        self,
        settings: LiveSettings,
        *,
        planner: LaunchPlanner,
        launcher: LauncherLink,
        storage: Storage,
        walks: Walks,
        budget: SpaceBudget,
        trail: Trail,
    ) -> None:
        self._settings = settings
        self._planner = planner
        self._launcher = launcher
        self._storage = storage
        self._walks = walks
        self._budget = budget
        self._trail = trail
        self._calls: dict[str, OpenCalls] = {}
        """These are by account."""
        self._measuring: dict[Path, dict[asyncio.Task[None], Walk]] = {}
        """Each directory's changes that its noted size does not show yet."""

    @contextlib.asynccontextmanager
    async def session(
        self, place: Place, actor: str, *, changes: bool, **purpose: str
    ) -> AsyncIterator[tuple[FileSession, Grant]]:
        """Gives the session, and a function that grants room to what it is about to write."""
        agent, session, storage = *place, self._storage
        spec = await self.allowed(agent, changes=changes)
        path = storage.layout.home(agent, session) if session else storage.layout.workspace(agent)
        if not changes:
            await storage.run(self._require_existence, place)
        require_room_for_call()
        calls = self._calls.setdefault(fair_share.current_account(), OpenCalls("the caller's team"))
        use = Use.AGENT if session else Use.WORKSPACE
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(calls.one_more(CallKind.COPY))
            uid = await held.enter_async_context(
                storage.using_agent(agent, marks.call_name(), use, [path])
            )
            if session:
                await storage.run(storage.layout.last_call(agent, session).touch, 0o600)
            grant: Grant = _nothing
            if changes:
                directory = self._walks.directory(path, agent, uid)
                grant = await held.enter_async_context(self._room_in(directory, spec))
            receipt = self._trail.record(
                "file", actor=actor, agent=agent, session=session, **purpose
            )
            async with receipt.before():
                files = await self._start(path, inside.HOME if session else inside.WORKSPACE, uid)
            try:
                yield files, grant
            except CutOffError:
                raise VolumeError("the file call was cut off, since its process ended") from None
            finally:
                await asyncio.shield(files.close())

    async def allowed(self, agent: str, *, changes: bool) -> Spec:
        """Refuses as a launch would for the agent's sake, and returns what its policy fills in."""
        if changes and (order := await self._storage.run_quick(halt.current, self._storage.layout)):
            raise HaltedError(outcomes.halted(order.reason).message)
        return (await self._planner.under_policy(Workload(agent=agent))).spec

    def _require_existence(self, place: Place) -> None:
        """A read makes nothing, but for the empty workspace of an agent that is known."""
        layout = self._storage.layout
        path = layout.session(*place) if place.session else layout.agent(place.agent)
        lookups.refresh(layout.root, path)
        if not path.is_dir():
            what = f"session {place.session} of" if place.session else "files of"
            raise NotFoundError(f"the volume has no {what} the agent {place.agent}")

    async def _start(self, path: Path, at: str, uid: int | None) -> FileSession:
        async def start_server(pipes: list[int]) -> Server:
            source = Source(str(path), writable=True, on_volume=True)
            request = functools.partial(ServeFiles, source=source, at=at, uid=uid)
            try:
                process = await self._launcher.start(request, [*pipes, init_program()])
            except StartError as error:
                raise explain_failure(error.failed) from None
            return Server(process.exited, functools.partial(self._launcher.signal, process))

        fair_share.charge(_START_SECONDS)
        bases = BaseDirectories(at, inside.HOME)
        return await FileSession.start(start_server, bases, allows_unnamed_files=False)

    @contextlib.asynccontextmanager
    async def _room_in(self, directory: Directory, spec: Spec) -> AsyncIterator[Grant]:
        """What is granted stays counted until a walk has found it, which may be after the call."""
        held, granted = contextlib.AsyncExitStack(), list[Grant]()
        bounds = functools.partial(self._bounds, directory, spec)

        async def open_grant() -> None:
            granted[:] = [
                await held.enter_async_context(self._budget.granting(directory.agent, bounds))
            ]

        async def grant(needs: int) -> int:
            if not granted:  # A call that only frees room needs none.
                if directory.path in self._measuring and (await bounds())[0].left < _LITTLE_ROOM:
                    await self._measure_now(directory)
                await open_grant()
            try:
                return await granted[0](needs)
            except NodeagentError:
                if len(granted) > 1 or not await self._measure_now(directory):
                    raise
            await held.aclose()  # Earlier calls were counted for more than they have left.
            await open_grant()
            granted.append(granted[0])
            return await granted[0](needs)

        try:
            yield grant
        finally:
            self._measure_later(directory, held.aclose)

    async def _bounds(self, directory: Directory, spec: Spec) -> list[Bound]:
        if (size := await self._storage.run(agents.last_size, directory.path)) is None:
            size = (await self._walks.ask(directory, is_urgent=True).measurement()).amount
        own = self.disk_limit(directory.agent, spec, directory.path, size)
        return [own, *await self._budget.of_team(directory.agent)]

    def disk_limit(self, agent: str, spec: Spec, path: Path, size: int) -> Bound:
        """Returns what is left to a directory of that size, under the spec that `allowed` gave."""
        settings = self._settings
        of_tier = settings.config.settings_of(spec.tier)[2] if spec.tier else Limits()
        only_disk = Spec(limits=Limits(disk=spec.limits.disk))
        limit = plan_caps(
            only_disk, Limits(disk=of_tier.disk), settings.config, settings.host, agent
        )
        problem = f"the files of {agent} would be over its disk limit of {Size(limit.disk_bytes)}"
        return Bound(path, limit.disk_bytes - size, problem)

    def _measure_later(self, directory: Directory, then: Callable[[], Awaitable[None]]) -> None:
        async def measure() -> None:
            try:
                with contextlib.suppress(NodeagentError):  # It may have been removed by now.
                    await walk.measurement()
            finally:
                await then()
                self._budget.note_changed(directory.agent)
                del pending[task]
                if not pending:
                    del self._measuring[directory.path]

        walk = self._walks.ask(directory, is_urgent=False)
        pending = self._measuring.setdefault(directory.path, {})
        pending[task := aio.spawn(measure())] = walk

    async def _measure_now(self, directory: Directory) -> bool:
        """Returns whether the noted size was behind."""
        if pending := self._measuring.get(directory.path, {}):
            for walk in pending.values():
                self._walks.hurry(walk)
            await asyncio.wait([*pending])
            return True
        return False


async def _nothing(needs: int) -> int:
    raise AssertionError("a call that only reads has asked for room")
