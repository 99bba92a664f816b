"""How a caller is connected to a sandbox."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from nodeagent.model.status import TerminalSize
from nodeagent.supervisor.sandbox.command import Input
from nodeagent.supervisor.sandbox.feed import Feed
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper


@dataclass(frozen=True)
class LaunchIO:
    terminal: TerminalSize | None = None
    input: Input | None = None
    feed: Feed | None = None
    """These three are for its own command."""
    lease_keeper: LeaseKeeper | None = None
    """The session's lease. A caller that passes one releases it itself."""
    on_built: Callable[[str], Awaitable[None]] | None = None
    """Given the sandbox's id before any command runs. If it raises, the launch fails."""
    on_gone: Callable[[], Awaitable[None]] | None = None
    """Once nothing of the sandbox is left, and before anyone is told."""
