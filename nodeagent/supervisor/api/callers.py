"""Who is calling, and what the config lets them do."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509

from nodeagent.model.config import Config, Grant, Permission
from nodeagent.model.errors import UnauthorizedError

LOCAL = "local"
"""Whoever could open a Unix socket of the node."""


@dataclass
class Caller:
    names: tuple[str, ...]
    config: Callable[[], Config]
    expires: datetime | None = None
    """Of its certificate. None on a Unix socket."""

    @property
    def name(self) -> str:
        granted = (grant.identity for grant in self._grants())
        return next(granted, self.names[0] if self.names else "a certificate with no name")

    def may(self, *permissions: Permission, agent: str | None) -> bool:
        """With any of them. An `agent` of "" is the whole node, and None is any agent at all."""
        if self.expires is None:
            return True
        return self.expires > datetime.now(UTC) and any(
            {*permissions} & {*grant.permissions}
            and (grant.agents is None or agent is None or agent in grant.agents)
            for grant in self._grants()
        )

    def require(self, *permissions: Permission, agent: str | None) -> None:
        if self.may(*permissions, agent=agent):
            return
        if self.expires and self.expires <= datetime.now(UTC):
            raise UnauthorizedError(f"the certificate of {self.name} has expired")
        lack = f"{self.name} lacks the {permissions[0]} permission"
        if not self.may(*permissions, agent=None):
            raise UnauthorizedError(f"{lack}; see `callers` in the node's config")
        raise UnauthorizedError(f"{lack} for {agent}" if agent else f"{lack} but for named agents")

    def _grants(self) -> list[Grant]:
        callers = self.config().callers
        return [each for each in callers if _comparable(each.identity) in self.names]


current: ContextVar[Caller] = ContextVar("caller")


def identify(context: grpc.aio.ServicerContext[Any, Any], config: Callable[[], Config]) -> Caller:
    """gRPC has already verified the certificate against the client CA."""
    if context.peer().startswith("unix:"):
        return Caller((LOCAL,), config)
    for pem in context.auth_context().get("x509_pem_cert", ()):
        names, expires = _read(pem)
        return Caller(names, config, expires)
    raise UnauthorizedError("the call came with no client certificate")


@functools.lru_cache(256)
def _read(pem: bytes) -> tuple[tuple[str, ...], datetime]:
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
