"""The node's config. docs/config.md describes each field."""

import enum
import itertools
import os
import re
import urllib.parse
from collections.abc import Sequence
from typing import Self

import msgspec

from nodeagent.model.decode import HostPath, load, suggestion
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import Address, AddressRange, Endpoint, HostName, HostPattern, split_port
from nodeagent.model.names import AgentGlob, Name, is_among
from nodeagent.model.references import RegistryHost
from nodeagent.model.secret_sources import MADE, OAuth, SigV4, Source
from nodeagent.model.spec import EnvName, Limits, Rule, Section, Tier
from nodeagent.model.units import GI, MI, Count, Duration, Factor, Size, Whole
from nodeagent.model.upstream import UpstreamUrl

_MAX_SOCKET_PATH = 107
_MAX_POOL = 256
_MAX_PROXIES = 64


class ApiAddress(HostPath):
    """This is an address of the API: `unix:PATH` or `HOST:PORT`."""

    @classmethod
    def resolve(cls, text: str, base: str | None) -> Self:
        if not text.startswith("unix:"):
            if "/" in text or text.startswith(".") or split_port(text)[1] is None:
                raise ValueError(f"{quoted(text)} is not an address; write unix:PATH or HOST:PORT")
            return cls(Endpoint.parse(text))
        path = HostPath.resolve(text.removeprefix("unix:"), base)
        if len(path.encode()) > _MAX_SOCKET_PATH:
            raise ValueError(f"a socket's path holds {_MAX_SOCKET_PATH} bytes; shorten {path}")
        return cls(f"unix:{path}")

    @property
    def is_unix(self) -> bool:
        return self.startswith("unix:/")

    @property
    def path(self) -> str:
        return self.removeprefix("unix:")

    @property
    def target(self) -> str:
        """The address as a URI, which is the form that gRPC takes."""
        return f"unix:{urllib.parse.quote(self.path)}" if self.is_unix else str(self)


class ServerTls(Section, frozen=True):
    """These are the PEM files of the node's side of mutual TLS."""

    cert: HostPath
    key: HostPath
    client_ca: HostPath


class Permission(enum.StrEnum):
    """A permission lets a caller make one class of calls."""

    READ = "read"
    LAUNCH = "launch"
    GOVERN = "govern"
    WEAKEN = "weaken"
    HALT = "halt"
    OBSERVE = "observe"


class Grant(Section, frozen=True):
    """A grant gives permissions to the holder of a certificate, for all agents or for some."""

    identity: str
    permissions: tuple[Permission, ...]
    agents: tuple[AgentGlob, ...] | None = None
    team: Name | None = None

    def __post_init__(self) -> None:
        if not self.identity or "*" in self.identity:
            problem = "must be one URI or DNS name of a certificate, with no wildcard"
            raise InvalidInputError(problem, field="identity")
        if self.agents == ():
            raise InvalidInputError("is empty; for every agent, remove the key", field="agents")
        if (self.agents or self.team) and Permission.HALT in self.permissions:
            problem = "halt is for the whole node; grant it in an entry without agents or team"
            raise InvalidInputError(problem, field="permissions")


class TeamQuota(Section, frozen=True):
    """A quota bounds what one team's sandboxes may have together, on each node."""

    sandboxes: Whole | None = None
    memory: Size | None = None
    disk: Size | None = None
    audit: Size | None = None
    """This is how much the team may add to the audit trail in a day."""


class Team(Section, frozen=True):
    """A team is a set of agents with a quota, a proxy, request ids and retention of their own."""

    agents: tuple[AgentGlob, ...]
    quota: TeamQuota = TeamQuota()

    def __post_init__(self) -> None:
        if not self.agents:
            raise InvalidInputError('is empty; list names or globs, like "risk-*"', field="agents")


class Proxy(Section, frozen=True):
    """These are the settings of the egress proxy."""

    processes: Count = Count(1)
    """For the sandboxes that belong to no team. Each team has one more of its own."""

    def __post_init__(self) -> None:
        if self.processes > _MAX_PROXIES:
            raise InvalidInputError(f"must be from 1 to {_MAX_PROXIES}", field="processes")


class Audit(Section, frozen=True):
    """These settings say how the audit trail is written and for how long it is kept."""

    stdout: bool = False
    keep: Duration | None = None
    rotate: Size = Size(64 * MI)


class LogFormat(enum.StrEnum):
    """This is the format of the node's own log."""

    TEXT = "text"
    JSON = "json"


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


class MountRoot(Section, frozen=True):
    """A mount root is a directory of the node beneath which specs may name paths."""

    path: HostPath
    writable: bool = False


class Network(Section, frozen=True):
    """These settings say how the proxy finds and reaches hosts."""

    private: tuple[AddressRange, ...] = ()
    hosts: dict[HostName, Address | tuple[Address, ...]] = msgspec.field(default_factory=dict)
    ca_files: tuple[HostPath, ...] = ()
    upstream: UpstreamUrl | None = None
    direct: tuple[HostPattern, ...] = ()
    upstream_resolves: bool = False

    def __post_init__(self) -> None:
        for name in ("direct", "upstream_resolves"):
            if getattr(self, name) and not self.upstream:
                raise InvalidInputError("means nothing without network.upstream", field=name)

    def pinned(self) -> dict[str, tuple[str, ...]]:
        return {
            name: addresses if isinstance(addresses, tuple) else (addresses,)
            for name, addresses in self.hosts.items()
        }


class HeaderName(str):
    """This is the name of an HTTP header, in lower case."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch("[A-Za-z0-9_-]+", text):
            raise ValueError(f"{quoted(text)} is not a header's name; write one like X-Api-Key")
        return cls(text.lower())


_USUAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key", "private-token")
_ONLY_FOR = {
    "user": {Source.COMMAND},
    "refresh": {Source.COMMAND, Source.OAUTH},
    "timeout": {*MADE},
    "query": {*Source} - {Source.SIGV4},
}


class Secret(Section, frozen=True, kw_only=True):
    """A secret's entry says where the node gets it, and who may send it to which hosts."""

    file: HostPath | None = None
    env: EnvName | None = None
    hosts: tuple[HostPattern, ...]
    agents: tuple[str, ...] | None = None
    headers: tuple[HeaderName, ...] = tuple(map(HeaderName, _USUAL_HEADERS))
    query: tuple[str, ...] = ()
    allow_plaintext: bool = False
    mask: bool = True
    oauth: OAuth | None = None
    sigv4: SigV4 | None = None
    command: tuple[str, ...] | None = None
    user: str | None = None
    refresh: Duration | None = None
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, each) is not None for each in Source) != 1:
            raise InvalidInputError("a secret needs either file or env, or oauth, sigv4 or command")
        if not self.hosts:
            raise InvalidInputError("is empty; name the hosts that may be sent it", field="hosts")
        for key, sources in _ONLY_FOR.items():
            if getattr(self, key) not in (None, ()) and self.source not in sources:
                problem = f"means nothing for a secret with {self.source}; remove it"
                raise InvalidInputError(problem, field=key)
        if self.user == "":
            raise InvalidInputError("is empty; name a user, or remove the key", field="user")
        if self.command is not None and not (self.command and self.command[0]):
            raise InvalidInputError("is empty; name a program to run", field="command")
        if self.command and re.match("~|[^/]+/", self.command[0]):
            problem = f"{quoted(self.command[0])} is relative; write an absolute path"
            raise InvalidInputError(problem, field="command[0]")

    @property
    def source(self) -> Source:
        return next(each for each in Source if getattr(self, each) is not None)

    @property
    def is_made(self) -> bool:
        return self.source in MADE

    @property
    def secret_file(self) -> str | None:
        """This is the file that holds the secret, or that from which it is made."""
        for_oauth = self.oauth.client_secret_file if self.oauth else None
        return self.file or for_oauth or (self.sigv4.credentials_file if self.sigv4 else None)

    def is_for(self, agent: str) -> bool:
        """Says whether the agent may use it. A bare `*` also covers sandboxes with no agent."""
        return self.agents is None or "*" in self.agents or is_among(agent, self.agents)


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


_TIERS = {
    Tier.TRUSTED: (BackendName.BUBBLEWRAP, "nested"),
    Tier.STANDARD: (BackendName.BUBBLEWRAP, "default"),
    Tier.UNTRUSTED: (BackendName.GVISOR, "default"),
}


class Config(Section, frozen=True):
    """The config holds all of a node's settings."""

    listen: tuple[ApiAddress, ...] = ()
    tls: ServerTls | None = None
    callers: tuple[Grant, ...] = ()
    health: Endpoint | None = None
    metrics: Endpoint | None = None
    state_dir: HostPath | None = None
    ceilings: Ceilings = Ceilings()
    defaults: Defaults = Defaults()
    overcommit: Factor = Factor(4)
    allow_uncapped: bool = False
    min_tier: Tier = Tier.TRUSTED
    mounts: tuple[MountRoot, ...] = ()
    egress: tuple[Rule, ...] | None = None
    network: Network = msgspec.field(default_factory=Network)
    secrets: dict[str, Secret] = msgspec.field(default_factory=dict)
    uids: UidRange = UidRange()
    retention: Retention = Retention()
    volume: Volume = Volume()
    only_listed_agents: bool = False
    audit: Audit = Audit()
    logs: LogFormat = LogFormat.TEXT
    drain: Duration = Duration(20)
    tiers: dict[Tier, TierSettings] = msgspec.field(default_factory=dict)
    gvisor: Gvisor = Gvisor()
    images: Images = Images()
    pool: Pool = Pool()
    teams: dict[Name, Team] = msgspec.field(default_factory=dict)
    proxy: Proxy = Proxy()
    allow_root: bool | None = None
    cache_dir: HostPath | None = None
    rule_sets: dict[Name, tuple[Rule, ...]] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, rules in self.rule_sets.items():
            if any(rule.use for rule in rules):
                problem = "cannot `use` another set; list its rules"
                raise InvalidInputError(problem, field=f"rule_sets.{name}")
        self.require_tls_for(self.listen)
        if self.uids.first in self.volume.agent_uids or self.volume.agent_uids.first in self.uids:
            raise InvalidInputError("overlaps volume.agent_uids; move one of them", field="uids")
        self._refuse_overlapping_teams()
        self._refuse_client_secrets_in_the_clear()
        for index, grant in enumerate(self.callers):
            if grant.team and grant.team not in self.teams:
                fix = suggestion(grant.team, self.teams) if self.teams else "add it to `teams`"
                problem = f"{quoted(grant.team)} is unknown; {fix}"
                raise InvalidInputError(problem, field=f"callers[{index}].team")

    def _refuse_client_secrets_in_the_clear(self) -> None:
        problem = "would send the client secret in the clear; use https, or set allow_plaintext"
        for name, secret in self.secrets.items():
            if secret.oauth and not secret.allow_plaintext:
                url = secret.oauth.token_url
                if not (url.is_secure or url.loopback_addresses(self.network.pinned())):
                    raise InvalidInputError(problem, field=f"secrets.{name}.oauth.token_url")

    def _refuse_overlapping_teams(self) -> None:
        for (first, one), (second, other) in itertools.combinations(self.teams.items(), 2):
            for theirs, ours in itertools.product(one.agents, other.agents):
                if ours.overlaps(theirs):
                    problem = (
                        f"{quoted(ours)} overlaps {quoted(theirs)} of the team {first}, "
                        "and an agent can be in one team only; narrow one of them"
                    )
                    raise InvalidInputError(problem, field=f"teams.{second}.agents")

    def with_additions(self, added: "Config") -> "Config":
        """Takes in another's secrets and network. An upstream proxy of its own stays."""
        own, other = self.network, added.network
        route = own if own.upstream else other
        network = msgspec.structs.replace(
            route,
            private=(*own.private, *other.private),
            hosts=other.hosts | own.hosts,
            ca_files=(*own.ca_files, *other.ca_files),
        )
        return msgspec.structs.replace(self, network=network, secrets=self.secrets | added.secrets)

    def team_of(self, agent: str) -> str:
        """Returns the name of the agent's team, which is empty if it has none."""
        return next((str(n) for n, team in self.teams.items() if is_among(agent, team.agents)), "")

    def quota_of(self, team: str) -> TeamQuota:
        found = self.teams.get(Name(team))
        return found.quota if found else TeamQuota()

    def settings_of(self, tier: Tier) -> tuple[BackendName, str, Limits]:
        """Returns a tier's backend, profile and default limits."""
        given, (backend, profile) = self.tiers.get(tier, TierSettings()), _TIERS[tier]
        return given.backend or backend, given.profile or profile, given.limits

    def require_tls_for(self, addresses: Sequence[ApiAddress]) -> None:
        for address in addresses:
            if not (address.is_unix or self.tls):
                problem = f"{address} is a TCP address, which needs mutual TLS; add `tls`"
                raise InvalidInputError(problem, field="listen")


def load_config(path: str | os.PathLike[str] | None) -> Config:
    return load(Config, path) if path else Config()
