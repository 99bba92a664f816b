"""This module holds what all of one sandbox's connections share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.ipc.proxy import BudgetTerms, Deadlines
from nodeagent.model.plan import PlannedCredential
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.policy.steps import Steps
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.credentials.masks import MaskBook
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.dns.names import AddressBook
from nodeagent.proxy.own_dialer import OwnDialer
from nodeagent.proxy.tls.certificates import CertificateIssuer
from nodeagent.proxy.tokens.budget import TokenBudget
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.bodies import BodyAllowance
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler

MAX_HTTP2_CONNECTIONS = 32
"""This is for each sandbox. One can take far more memory than an HTTP/1 connection."""

Recheck = Callable[[], Steps[Verdict | None]]
"""It judges an open connection under the present rules, and returns the denial if there is one."""


@dataclass
class SandboxContext:
    """A context holds one sandbox's rules, credentials, counters and open connections."""

    policy: EgressPolicy
    traffic: TrafficCounter
    dialer: Dialer
    own_dialer: OwnDialer
    issuer: CertificateIssuer
    credentials: SandboxCredentials
    names: AddressBook
    scheduler: FairScheduler
    deadlines: Deadlines
    budget: TokenBudget
    masks: MaskBook = field(default_factory=MaskBook)
    bodies: BodyAllowance = field(default_factory=BodyAllowance)
    connections: dict[Recheck, asyncio.Task[object]] = field(default_factory=dict)
    _http2_clients: set[Connection] = field(default_factory=set)

    def is_governed(self, host: str, port: int) -> bool:
        """Whether the proxy must read the requests, for a rule, a credential or a budget."""
        is_bound = bool(self.credentials.bound_to(host, port))
        return self.policy.is_governed(host, port) or is_bound or self.budget.must_read(host, port)

    def intercepts(self, host: str, port: int) -> bool:
        """Whether the proxy terminates TLS to this destination. Any host might serve a model."""
        return self.is_governed(host, port) or self.budget.intercepts(host, port)

    def takes_any_protocol(self, host: str, port: int) -> bool:
        """Whether protocols other than TLS and HTTP may pass to this destination."""
        return self.policy.names_port(host, port) and not self.is_governed(host, port)

    def add_http2_client(self, client: Connection) -> bool:
        """Returns False, and adds nothing, if the sandbox is at its limit."""
        if has_room := len(self._http2_clients) < MAX_HTTP2_CONNECTIONS:
            self._http2_clients.add(client)
        return has_room

    def remove_http2_client(self, client: Connection) -> None:
        self._http2_clients.remove(client)

    async def replace_rules(
        self,
        policy: EgressPolicy,
        credentials: dict[str, PlannedCredential],
        budget: BudgetTerms | None,
    ) -> None:
        """Returns once the connections that the new rules forbid have been closed."""
        self.credentials.replace(credentials)
        self.budget.set_terms(budget)
        self.policy = policy
        revoked = await self.scheduler.in_slices(self._revoking())
        await asyncio.gather(*revoked, return_exceptions=True)

    def _revoking(self) -> Steps[list[asyncio.Task[object]]]:
        revoked = []
        for recheck in [*self.connections]:
            verdict = yield from recheck()
            if verdict and (task := self.connections.get(recheck)):  # It may have ended meanwhile.
                self.traffic.record(verdict)
                task.cancel()
                revoked.append(task)
            yield
        return revoked
