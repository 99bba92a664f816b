"""The sections about the proxy: how it reaches hosts, and the secrets that it sends them."""

import re
from typing import Self

import msgspec

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import Address, AddressRange, HostName, HostPattern
from nodeagent.model.names import is_among
from nodeagent.model.secret_sources import MADE, OAuth, SigV4, Source
from nodeagent.model.spec import EnvName, Section
from nodeagent.model.units import Count, Duration
from nodeagent.model.upstream import UpstreamUrl

_MAX_PROXIES = 64


class Proxy(Section, frozen=True):
    """These are the settings of the egress proxy."""

    processes: Count = Count(1)
    """For the sandboxes that belong to no team. Each team has one more of its own."""

    def __post_init__(self) -> None:
        if self.processes > _MAX_PROXIES:
            raise InvalidInputError(f"must be from 1 to {_MAX_PROXIES}", field="processes")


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
