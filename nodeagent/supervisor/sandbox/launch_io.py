"""How the caller of a launch is connected to its sandbox."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from nodeagent.model.status import Outcome, SandboxInfo, TerminalSize
from nodeagent.supervisor.sandbox.commands.command import Input
from nodeagent.supervisor.sandbox.commands.event_queue import EventQueue
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.volume.saved import Base


class Waking(msgspec.Struct, frozen=True):
    """This has a launch bring back a hibernated sandbox."""

    info: SandboxInfo
    """As it was when it hibernated."""
    base: Base


class Hibernator(Protocol):
    """A hibernator looks after the sandboxes that have `hibernate`. It knows each by its id."""

    def on_idle(self, sandbox_id: str) -> None: ...

    def on_awake_timeout(self, sandbox_id: str) -> None: ...

    async def on_end(self, info: SandboxInfo, outcome: Outcome, stopped_by: str) -> None:
        """Comes after `on_gone`, and before anyone is told."""


@dataclass(frozen=True)
class LaunchIO:
    """This holds the streams of a sandbox's own command, and the hooks of whoever launched it."""

    terminal: TerminalSize | None = None
    input: Input | None = None
    events: EventQueue | None = None
    lease_keeper: LeaseKeeper | None = None
    """The session's lease, or else a woken sandbox's own. Whoever passes one releases it."""
    on_built: Callable[[str], Awaitable[None]] | None = None
    """Called with the sandbox's id before any command runs. If it raises, the launch fails."""
    on_gone: Callable[[], Awaitable[None]] | None = None
    """Called once no process of the workload is left, and before anyone is told."""
    hibernator: Hibernator | None = None
    waking: Waking | None = None
