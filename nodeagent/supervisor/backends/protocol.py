"""What a backend is, and how it declares the ways in which it differs from others."""

import contextlib
import os
import shutil
import subprocess
from typing import ClassVar, Protocol, Self

import msgspec

from nodeagent.model.config import Config, NetworkStack
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.request import BuildRequest
from nodeagent.supervisor.processes.launcher_link import LauncherLink


class Traits(msgspec.Struct, frozen=True):
    """Traits say how a backend differs, as far as the rest of the supervisor must know."""

    title: str
    """Its name in a message."""
    is_optional: bool
    """Whether a node is of use without it. If so, a tier that needs it is refused when planned."""
    has_own_kernel: bool
    """Whether a sandbox's system calls go to another kernel than the node's."""
    proxy_address: str
    """Where a sandbox finds the proxy."""
    spare_uids: int
    """How many host uids it needs for itself, beside the sandbox's."""
    fixes_caps_at_boot: bool
    """Whether the sandbox is told its caps as it boots. Its cap on pids then cannot be lowered."""
    takes_later_mounts: bool
    """Whether a mount that is made on the stage of a live sandbox takes effect in it."""


class Backend(Protocol):
    """A backend builds the box that a sandbox runs in, and starts init there."""

    traits: ClassVar[Traits]

    @classmethod
    def find(cls) -> Self:
        """Looks for the backend on this host. Raises HostError with a remedy if it is unusable."""

    @staticmethod
    def network_stack(config: Config, *, socket_only: bool) -> NetworkStack:
        """Says which network stack a sandbox is to have."""

    @property
    def version(self) -> str: ...

    def lack_under(self, config: Config) -> str:
        """Says why it has proved unable to do what that config asks, or returns ""."""

    def host_pids(self, pids: int) -> int:
        """Says how many tasks the host must allow, for a sandbox to have that many."""

    def build(
        self, launcher: LauncherLink, request: BuildRequest
    ) -> contextlib.AbstractAsyncContextManager[Jail]:
        """Builds the sandbox. When the block ends, no process or mount of the sandbox is left."""


def version_of(program: str) -> tuple[str, str] | None:
    """Returns a program's path, and what it says of its version."""
    if not (path := shutil.which(program)):
        return None
    said = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    return os.path.realpath(path), said.stdout
