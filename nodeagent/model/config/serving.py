"""The sections that say where a node listens, and who may call it."""

import enum
import urllib.parse
from typing import Self

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import Endpoint, split_port
from nodeagent.model.names import AgentGlob, Name
from nodeagent.model.spec import Section
from nodeagent.model.units import Size, Whole

_MAX_SOCKET_PATH = 107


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


class LogFormat(enum.StrEnum):
    """This is the format of the node's own log."""

    TEXT = "text"
    JSON = "json"
