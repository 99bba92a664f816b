"""How the caller of a launch is connected to its sandbox."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nodeagent.model.status import TerminalSize
from nodeagent.supervisor.sandbox.command import Input
from nodeagent.supervisor.sandbox.event_queue import EventQueue
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper


@dataclass(frozen=True)
class LaunchIO:
    """This holds the streams of a sandbox's own command, and the hooks of whoever launched it."""

    terminal: TerminalSize | None = None
    input: Input | None = None
    events: EventQueue | None = None
    lease_keeper: LeaseKeeper | None = None
    """The session's lease. A caller that passes one releases it itself."""
    on_built: Callable[[str], Awaitable[None]] | None = None
    """Called with the sandbox's id before any command runs. If it raises, the launch fails."""
    on_gone: Callable[[], Awaitable[None]] | None = None
    """Called once no process of the workload is left, and before anyone is told."""
