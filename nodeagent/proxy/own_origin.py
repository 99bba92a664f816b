"""This module stands in for an origin when a client asks for its own sandbox's address."""

import dataclasses
from typing import Self

from nodeagent.ipc.secrets import SecretValue
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import Request
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.tokens.budget import TokenBudget
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.connection import Connection


class OwnOrigin(Origin):
    """This is a server in the client's own sandbox. Nothing leaves, so no rule applies.

    Its context has no credentials and no budget, and a counter that is never reported.
    """

    def __init__(self, context: SandboxContext, host: str, port: int) -> None:
        traffic, credentials = TrafficCounter(lambda: None), SandboxCredentials({}, _no_secret)
        context = dataclasses.replace(
            context, traffic=traffic, credentials=credentials, budget=TokenBudget(traffic)
        )
        super().__init__(context, host, port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def record(self, verdict: Verdict) -> None:
        pass

    def require_own_name(self, written: bytes, where: str) -> None:
        pass

    async def begin_request(self, request: Request) -> Verdict:
        self._requests.append(request)
        return self.context.policy.judge_name(self.host, self.port)

    async def _dial(self, may_forward: bool) -> Connection:
        return await self.context.own_dialer.connect(self.host, self.port)


async def _no_secret(name: str, only_to_mask: bool) -> SecretValue:
    return SecretValue(0, None)
