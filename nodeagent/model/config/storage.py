"""The sections about what a node stores, and for how long."""

from nodeagent.model.config.sandboxes import UidRange
from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.references import RegistryHost
from nodeagent.model.spec import Section
from nodeagent.model.units import GI, MI, Count, Duration, Size


class Volume(Section, frozen=True):
    """These are the settings of the volume, which holds all that outlives the supervisor."""

    lease: Duration = Duration(15)
    min_free: Size | None = None
    shared: bool = False
    agent_uids: UidRange = UidRange(first=Count(1_950_000_000), count=Count(10_000_000))

    def __post_init__(self) -> None:
        if not 1 <= self.lease <= 3600:
            raise InvalidInputError("must be from 1s to 1h", field="lease")


class Retention(Section, frozen=True):
    """These settings bound the results that a node remembers, and the age of what it stores."""

    output: Size = Size(64 * MI)
    ended: Count = Count(1000)
    ended_output: Size = Size(GI)
    sessions: Duration | None = None
    snapshots: Duration | None = None
    hibernated: Duration | None = None
    usage: Duration = Duration(400 * 86400)


class Audit(Section, frozen=True):
    """These settings say how the audit trail is written and for how long it is kept."""

    stdout: bool = False
    keep: Duration | None = None
    rotate: Size = Size(64 * MI)


class Registry(Section, frozen=True):
    """This is a registry from which the node may pull."""

    host: RegistryHost
    login_file: HostPath | None = None


class Images(Section, frozen=True):
    """These settings bound the images that may be imported or pulled, and the cache of them."""

    max_size: Size = Size(20 * GI)
    cache_size: Size = Size(50 * GI)
    registries: tuple[Registry, ...] = ()
    stall_timeout: Duration = Duration(30)
    pull_timeout: Duration = Duration(3600)

    def __post_init__(self) -> None:
        for index, each in enumerate(self.registries):
            if any(each.host.is_same(earlier.host) for earlier in self.registries[:index]):
                problem = f"{each.host} is listed twice; remove one"
                raise InvalidInputError(problem, field=f"registries[{index}].host")

    def registry(self, host: str) -> Registry | None:
        return next((each for each in self.registries if each.host.is_same(host)), None)
