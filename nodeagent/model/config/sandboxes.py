"""The sections that bound sandboxes, give their defaults, and choose their backends."""

import enum

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.spec import Limits, Section, Tier
from nodeagent.model.units import Count, Duration, Whole

_MAX_POOL = 256


class Ceilings(Limits, frozen=True):
    """Ceilings bound the limits that a spec may ask for, and the number of sandboxes."""

    sandboxes: Count = Count(1000)


class Defaults(Section, frozen=True):
    """Defaults apply where neither a spec nor an agent's policy gives a value."""

    tier: Tier | None = None
    profile: str | None = None
    limits: Limits = Limits()
    timeout: Duration | None = None
    idle_timeout: Duration | None = None


class BackendName(enum.StrEnum):
    """This names the runtime that builds a sandbox."""

    BUBBLEWRAP = "bubblewrap"
    GVISOR = "gvisor"


class TierSettings(Section, frozen=True):
    """These settings override a tier's backend, profile and default limits."""

    backend: BackendName | None = None
    profile: str | None = None
    limits: Limits = Limits()


class NetworkStack(enum.StrEnum):
    """This says whether gVisor uses its own network stack or the host's."""

    AUTO = "auto"
    OWN = "own"
    HOST = "host"


class Gvisor(Section, frozen=True):
    """These are the settings of the gVisor backend."""

    network: NetworkStack = NetworkStack.AUTO


class Pool(Section, frozen=True):
    """These are the settings of the warm pool, which holds sandboxes built ahead of a launch."""

    size: Whole = Whole(4)

    def __post_init__(self) -> None:
        if self.size > _MAX_POOL:
            raise InvalidInputError(f"must be from 0 to {_MAX_POOL}", field="size")


class MountRoot(Section, frozen=True):
    """A mount root is a directory of the node beneath which specs may name paths."""

    path: HostPath
    writable: bool = False


class UidRange(Section, frozen=True):
    """This is a range of host uids from which sandboxes or agents are given theirs."""

    # The default lies above the ranges that useradd and systemd give to containers.
    first: Count = Count(1_900_000_000)
    count: Count = Count(65536)

    def __post_init__(self) -> None:
        if self.first < 1000 or self.count < 2 or self.first + self.count > 2**31:
            raise InvalidInputError(f"give at least two uids from 1000 to {2**31 - 1}")

    def __contains__(self, uid: int) -> bool:
        return self.first <= uid < self.first + self.count
