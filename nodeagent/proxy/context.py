"""What all of one sandbox's connections share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.ipc.proxy import Deadlines
from nodeagent.linux import aio
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.dns.names import AddressBook
from nodeagent.proxy.tls.certificates import CertificateIssuer
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.scheduler import FairScheduler

Recheck = Callable[[], Verdict | None]
"""Why an open connection is not allowed under the present policy, if it is not."""


@dataclass
class SandboxContext:
    policy: EgressPolicy
    traffic: TrafficCounter
    dialer: Dialer
    issuer: CertificateIssuer
    credentials: SandboxCredentials
    names: AddressBook
    scheduler: FairScheduler
    deadlines: Deadlines
    connections: dict[Recheck, asyncio.Task[object]] = field(default_factory=dict)
    http2_connections: int = 0

    def is_governed(self, host: str, port: int) -> bool:
        return self.policy.is_governed(host, port) or bool(self.credentials.bound_to(host, port))

    def takes_any_protocol(self, host: str, port: int) -> bool:
        return self.policy.names_port(host, port) and not self.is_governed(host, port)

    async def replace_policy(self, policy: EgressPolicy) -> None:
        self.policy = policy
        revoked = []
        for recheck, task in self.connections.items():
            if verdict := recheck():
                self.traffic.record(verdict)
                revoked.append(task)
        await aio.cancel(*revoked)
