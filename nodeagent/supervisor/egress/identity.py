"""Gives each sandbox an id, and a CA of its own for the proxy to sign with."""

import contextlib
import secrets
from collections.abc import Callable

import msgspec

from nodeagent.ipc.proxy import Authority
from nodeagent.linux import channel
from nodeagent.supervisor.egress.trust import Roots, new_authority


class SandboxIdentity(msgspec.Struct, frozen=True):
    """An identity is a sandbox's id, its own CA, and the trust stores that include that CA."""

    id: str
    authority: Authority
    trust_stores: dict[str, int]
    """Descriptors, by the path at which the sandbox finds each."""
    own_roots: tuple[bytes, ...]
    """The operator's certificates and its own CA's, in DER."""

    def close(self) -> None:
        """Closes the trust stores, which are needed only until the sandbox has been built."""
        channel.close_all([*self.trust_stores.values()])
        self.trust_stores.clear()


class IdentityIssuer:
    """The issuer makes identities, and keeps one ready so that a launch need not wait for it."""

    def __init__(self, roots: Callable[[], Roots]) -> None:
        self._roots = roots
        self._next: tuple[SandboxIdentity, Roots] | None = None

    def take(self) -> SandboxIdentity:
        """Returns the one that is ready, unless it trusts the roots of an earlier config."""
        if self._next:
            (identity, roots), self._next = self._next, None
            if roots is self._roots():
                return identity
            identity.close()
        return self.new()

    def prepare_next(self) -> None:
        with contextlib.suppress(OSError):  # Then the next launch says so.
            self._next = self.take(), self._roots()

    def new(self, sandbox_id: str = "") -> SandboxIdentity:
        """A sandbox that wakes keeps its id, but gets a new CA."""
        sandbox_id = sandbox_id or secrets.token_hex(6)
        authority = new_authority(sandbox_id)
        roots = self._roots()
        own_roots = (*roots.operators, authority.certificate)
        return SandboxIdentity(sandbox_id, authority, roots.stores_with(authority), own_roots)
