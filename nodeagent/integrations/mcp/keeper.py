"""Keeps one sandbox alive for the server, and replaces it when it has ended."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from nodeagent import AsyncClient, AsyncSandbox, StreamEvent
from nodeagent.model.errors import NodeagentError, NotFoundError, UnavailableError
from nodeagent.model.names import Name
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Spec
from nodeagent.model.status import SandboxInfo, State

_GRACE_SECONDS = 1
"""Clients kill a server that takes more than a few seconds to leave."""
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """This is what the server's starter asked for. Every sandbox of the server is made from it."""

    spec: Spec
    agent: str = ""
    session: str = ""
    wait_for_room: float = 0


@dataclass(frozen=True)
class Held:
    """This is a sandbox that the node stops as soon as this process lets go of it, or dies."""

    sandbox: AsyncSandbox
    plan: Plan
    ending: asyncio.Task[str]
    """It holds the sandbox, and gives the cause once that has ended."""

    async def why_ended(self) -> str | None:
        """Asks the node, since a call may fail a moment before the sandbox's end is announced."""
        asking = asyncio.create_task(self._until_known_alive())
        try:
            await asyncio.wait(
                [asking, self.ending],
                timeout=_PATIENCE_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            asking.cancel()
        return self.ending.result() if self.ending.done() else None

    async def _until_known_alive(self) -> None:
        with contextlib.suppress(NodeagentError):
            if (await self.sandbox.info()).state in (State.RUNNING, State.PAUSED):
                return
        await asyncio.Event().wait()


class SandboxKeeper:
    """A keeper owns the connection to the node, and the sandbox in which the tools work."""

    def __init__(
        self,
        node: AsyncClient,
        launch: Launch,
        log: Callable[[str], None],
        new_node: Callable[[], AsyncClient] | None = None,
    ) -> None:
        """`new_node` is for a private node, which no one else would start again."""
        self._node = node
        self._launch = launch
        self._log = log
        self._new_node = new_node
        self._replacing: asyncio.Task[Held] | None = None
        self._unreported: list[str] = []
        self.held: Held | None = None

    async def current(self) -> Held:
        """Returns the live sandbox. Calls that find none share one launch."""
        if self.held and not self.held.ending.done():
            return self.held
        if not self._replacing or self._replacing.done():
            self._replacing = asyncio.create_task(self._replace())
        return await asyncio.shield(self._replacing)

    def take_endings(self) -> list[str]:
        """Returns why each sandbox ended that has been replaced since this was last called."""
        taken, self._unreported = self._unreported, []
        return taken

    async def close(self) -> None:
        if self._replacing:
            self._replacing.cancel()
            await asyncio.gather(self._replacing, return_exceptions=True)
        if held := self.held:
            with contextlib.suppress(NodeagentError, TimeoutError):
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    if not held.ending.done():
                        await held.sandbox.stop(_GRACE_SECONDS)
                    if held.plan.review and await self._has_changes(held):
                        self._log(f"changes are held; see `nodeagent changes ls {held.sandbox.id}`")
            held.ending.cancel()
            await asyncio.gather(held.ending, return_exceptions=True)
        await self._node.close()

    async def _replace(self) -> Held:
        old = self.held
        try:
            self.held = await self._start()
        except UnavailableError:
            if not (old and self._new_node):
                raise
            await self._node.close()
            self._node = self._new_node()
            self.held = await self._start()
        if old:
            self._unreported.append(old.ending.result())
        return self.held

    async def _start(self) -> Held:
        spec, agent, session = self._launch.spec, self._launch.agent, self._launch.session
        if self.held and self.held.plan.review and await self._has_changes(self.held):
            spec = replace(spec, changes=Name(self.held.sandbox.id))
        plan = await self._node.plan((), spec, agent=agent, session=session)
        events = self._node.hold(
            spec, agent=agent, session=session, wait_for_room=self._launch.wait_for_room
        )
        info = await anext(events)
        assert isinstance(info, SandboxInfo)
        for warning in info.warnings:
            self._log(f"warning: {warning}")
        self._log(f"sandbox {info.id} is ready")
        ending = asyncio.create_task(self._follow(info.id, events))
        return Held(self._node.sandbox(info.id), plan, ending)

    async def _has_changes(self, held: Held) -> bool:
        try:
            await self._node.changes(held.sandbox.id).info()
        except NotFoundError:
            return False
        return True

    async def _follow(self, sandbox_id: str, events: AsyncGenerator[StreamEvent]) -> str:
        cause = "the node gave no cause"
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    if isinstance(event, SandboxInfo) and event.outcome:
                        cause = event.outcome.message or event.outcome.reason
        except NodeagentError as error:
            cause = f"its node was lost: {error}"
        self._log(f"sandbox {sandbox_id} has ended: {cause}")
        return cause
