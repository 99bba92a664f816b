"""Finds out who is calling, and what the config lets them do."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509

from nodeagent.model.config import Config, Grant
from nodeagent.model.errors import InvalidInputError, UnauthorizedError, quoted
from nodeagent.model.names import is_among
from nodeagent.supervisor.api.permissions import ANY_PERMISSION, READ_OR_LAUNCH, AnyOf

Context = grpc.aio.ServicerContext[Any, Any]

LOCAL = "local"
"""This names any caller on a Unix socket, who may do everything."""


@dataclass
class Caller:
    """A caller is the other end of one call, known by the names in its certificate."""

    names: tuple[str, ...]
    config: Callable[[], Config]
    expires: datetime | None = None
    """This is when its certificate expires, or None on a Unix socket."""

    @property
    def name(self) -> str:
        granted = (grant.identity for grant in self._grants())
        return next(granted, self.names[0] if self.names else "a certificate with no name")

    def may(self, permissions: AnyOf, *, agent: str | None) -> bool:
        """Says whether it holds any of the permissions for the agent.

        An `agent` of "" stands for the whole node, and None for any agent at all.
        """
        if self.expires is None:
            return True
        return self.expires > datetime.now(UTC) and any(
            {*permissions} & {*grant.permissions} and (agent is None or self._covers(grant, agent))
            for grant in self._grants()
        )

    def may_for_team(self, permissions: AnyOf, team: str) -> bool:
        """Says whether it holds any of the permissions for every agent that the team may have."""
        return self.may(permissions, agent="") or team in self._teams_with(permissions)

    def acting_team(self, permissions: AnyOf, named: str) -> str:
        """Returns the team for which a call acts, or "" for the node. Raises if it may not."""
        if self.may(permissions, agent=""):
            return named
        own = self._teams_with(permissions)
        if not own:
            self.require(permissions, agent="")
        if named and named not in own:
            lack = f"{self.name} lacks the {permissions[0]} permission"
            raise UnauthorizedError(f"{lack} for the team {quoted(named)}")
        if not named and len(own) > 1:
            raise InvalidInputError(f"is missing; name one of {', '.join(own)}", field="team")
        return named or own[0]

    def account(self, agent: str) -> str:
        """Names whose share a call about that agent is charged to. See `fair_share`."""
        config = self.config()
        if not config.teams:
            return self.name
        own, team = [grant.team for grant in self._grants() if grant.team], config.team_of(agent)
        if own:
            return f"team {team if team in own else own[0]}"
        # A control plane that acts for several teams has a share for each.
        is_for_team = team and self.may(ANY_PERMISSION, agent=agent)
        return f"{self.name} for {team}" if is_for_team else self.name

    def sees(self, team: str) -> bool:
        """Says whether it may see how much of its quota the team has taken."""
        is_its_own = any(grant.team == team for grant in self._grants())
        return is_its_own or self.may(ANY_PERMISSION, agent="")

    def require(self, permissions: AnyOf, *, agent: str | None, what: str = "") -> None:
        """Raises UnauthorizedError unless `may` is true. It names `what`, or else the agent."""
        if self.may(permissions, agent=agent):
            return
        if self.expires and self.expires <= datetime.now(UTC):
            raise UnauthorizedError(f"the certificate of {self.name} has expired")
        lack = f"{self.name} lacks the {permissions[0]} permission"
        if not self.may(permissions, agent=None):
            raise UnauthorizedError(f"{lack}; see `callers` in the node's config")
        if agent:
            raise UnauthorizedError(f"{lack} for {what or agent}")
        problem = f"{lack} but for named agents"
        if team := next((grant.team for grant in self._grants() if grant.team), None):
            problem += (
                f"; those of the team {team} are {', '.join(self.config().teams[team].agents)}"
            )
        raise UnauthorizedError(problem)

    def _teams_with(self, permissions: AnyOf) -> list[str]:
        held = (each for each in self._grants() if {*permissions} & {*each.permissions})
        whole = {str(grant.team) for grant in held if grant.team and grant.agents is None}
        return sorted(whole) if self.may(permissions, agent=None) else []

    def _covers(self, grant: Grant, agent: str) -> bool:
        is_in_team = not grant.team or is_among(agent, self.config().teams[grant.team].agents)
        return is_in_team and (grant.agents is None or is_among(agent, grant.agents))

    def _grants(self) -> list[Grant]:
        callers = self.config().callers
        return [each for each in callers if _comparable(each.identity) in self.names]


current: ContextVar[Caller] = ContextVar("caller")
"""This holds the caller of the RPC that the current task serves."""


def actor() -> str:
    """Returns the current caller's name, as the audit trail records it."""
    return current.get().name


def may_read(agent: str) -> bool:
    """Says whether the current caller may see that agent's files."""
    return current.get().may(READ_OR_LAUNCH, agent=agent)


def identify(context: Context, config: Callable[[], Config]) -> Caller:
    """Returns the caller, whose certificate gRPC has already verified against the client CA."""
    if context.peer().startswith("unix:"):
        return Caller((LOCAL,), config)
    for pem in context.auth_context().get("x509_pem_cert", ()):
        names, expires = _names_and_expiry(pem)
        return Caller(names, config, expires)
    raise UnauthorizedError("the call came with no client certificate")


@functools.lru_cache(256)
def _names_and_expiry(pem: bytes) -> tuple[tuple[str, ...], datetime]:
    certificate = x509.load_pem_x509_certificate(pem)
    try:
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        listed = x509.SubjectAlternativeName([])
    uris = [uri for uri in listed.get_values_for_type(x509.UniformResourceIdentifier) if ":" in uri]
    hosts = [host for host in listed.get_values_for_type(x509.DNSName) if ":" not in host]
    return (*uris, *map(_comparable, hosts)), certificate.not_valid_after_utc


def _comparable(identity: str) -> str:
    return identity if ":" in identity else identity.lower().removesuffix(".")
