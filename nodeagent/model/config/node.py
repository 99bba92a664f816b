"""The whole config, with the checks that span its sections."""

import itertools
import os
from collections.abc import Sequence

import msgspec

from nodeagent.model.config.network import Network, Proxy, Secret
from nodeagent.model.config.sandboxes import (
    BackendName,
    Ceilings,
    Defaults,
    Gvisor,
    MountRoot,
    Pool,
    TierSettings,
    UidRange,
)
from nodeagent.model.config.serving import (
    ApiAddress,
    Grant,
    LogFormat,
    ServerTls,
    Team,
    TeamQuota,
)
from nodeagent.model.config.storage import Audit, Images, Retention, Volume
from nodeagent.model.decode import HostPath, load, suggestion
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import Endpoint
from nodeagent.model.names import Name, is_among
from nodeagent.model.spec import Limits, Rule, Section, Tier
from nodeagent.model.units import Duration, Factor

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
