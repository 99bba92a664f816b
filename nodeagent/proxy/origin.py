"""This module judges a client's destination, and connects to it if it is allowed."""

import asyncio
import functools
import time
from typing import NoReturn, Self

from msgspec.structs import replace

from nodeagent.linux.interfaces import own_addresses
from nodeagent.model.hosts import IPAddress, join_port, normal_host, split_port
from nodeagent.model.status import Cause, Verdict
from nodeagent.policy.egress import Request
from nodeagent.policy.steps import Steps
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.parsers.sniffing import Protocol
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.tls.connection import TlsConnection
from nodeagent.proxy.traffic import HostCounter
from nodeagent.proxy.transport.connection import Connection


@functools.lru_cache(maxsize=1)
def _own_addresses_at(_second: int) -> frozenset[IPAddress]:
    return own_addresses()


class Origin:
    """An origin is the destination of one client connection, with the proxy's connection to it.

    It is used as a context manager. Inside, a change of rules that forbids the destination cancels
    the task. On leaving, it records a verdict if none has been recorded yet.
    """

    def __init__(self, context: SandboxContext, host: str, port: int) -> None:
        self.context = context
        self.host = host
        self.port = port
        self.tls: str | None = None
        """If the proxy itself speaks TLS to the origin, this is the ALPN protocol to ask for."""
        self.connection: Connection | None = None
        self.is_upstream = False
        """If this is set, the connection is to the upstream proxy, which wants full URLs."""
        self._tunnelled: Protocol | None = None
        self._requests: list[Request] = []
        """These requests are under way."""
        self._plain_names = () if ":" in host else (host.encode(), f"{host}:{port}".encode())
        self._address = ""
        self._has_verdict = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task
        self.context.connections[self._recheck] = task
        return self

    def __exit__(self, *_: object) -> None:
        del self.context.connections[self._recheck]
        self.disconnect()
        if not self._has_verdict:
            self.record(self.context.policy.judge_name(self.host, self.port))

    def __str__(self) -> str:
        return join_port(self.host, self.port)

    @property
    def traffic(self) -> HostCounter:
        return self.context.traffic.for_host(self.host)

    def record(self, verdict: Verdict) -> None:
        if verdict.allowed:
            if self.context.policy.is_resolved_upstream(self.host, self.port):
                verdict = self.context.policy.judge_address(verdict, None, ())
            verdict = replace(verdict, address=self._address)
        self.context.traffic.record(verdict)
        self._has_verdict = True

    def refuse(self, verdict: Verdict) -> NoReturn:
        self.record(verdict)
        raise RefusalError.denied(verdict)

    def deny(self, reason: str, cause: Cause = Cause.BAD_REQUEST) -> NoReturn:
        self.refuse(Verdict.denial(self.host, self.port, reason, cause))

    def require_allowed(self) -> Verdict:
        if not (verdict := self.context.policy.judge_name(self.host, self.port)).allowed:
            self.refuse(verdict)
        return verdict

    def require_own_name(self, written: bytes, where: str) -> None:
        """Refuses an SNI or `Host` that names another host, which the same address may serve."""
        if written in self._plain_names:
            return
        try:
            host, port = split_port(written.decode())
            if (normal_host(host), port or self.port) == (self.host, self.port):
                return
            other = join_port(normal_host(host), port)
        except ValueError:
            other = "no valid host"
        self.deny(f"{where} names {other}, not {self}")

    async def begin_request(self, request: Request) -> Verdict:
        """Refuses a denied request. An allowed one is judged again if the rules change."""
        context, policy = self.context, None
        if not context.policy.has_conditions(self.host, self.port):
            policy, verdict = context.policy, context.policy.judge_name(self.host, self.port)
        while policy is not context.policy:  # The rules may change while a long judgement waits.
            policy = context.policy
            judging = policy.judging_request(self.host, self.port, request)
            verdict = await context.scheduler.in_slices(judging)
        if not verdict.allowed:
            self.refuse(verdict)
        self._requests.append(request)
        return verdict

    def end_request(self, request: Request) -> None:
        self._requests.remove(request)

    def use_tls(self, protocol: str) -> None:
        """Makes `connect` speak TLS to the origin, and ask it for this ALPN protocol."""
        self.tls = protocol

    async def connect_for_tunnel(self, protocol: Protocol) -> Connection:
        """Records the verdict, and returns a connection for bytes that the proxy will not read."""
        self._tunnelled = protocol
        connection = self.connection
        # A TLS server may have hung up while a slow client prepared its hello.
        if not connection or protocol is Protocol.TLS:
            connection = await self.connect()
        self.record(self.require_allowed())
        return connection

    async def connect(self, *, may_forward: bool = False) -> Connection:
        """Returns the open connection if it is still usable, or else a new one.

        With `may_forward` the caller will send only plain HTTP, which an upstream proxy can take
        without a CONNECT.
        """
        if self.connection and (not self.connection.is_quiet() or self.is_upstream > may_forward):
            self.disconnect()
        try:
            self.connection = self.connection or await self._dial(may_forward)
            if self.tls and not isinstance(self.connection, TlsConnection):
                secure = self.context.dialer.secure
                self.connection = await secure(self.connection, self.host, self.tls)
        except BaseException:
            self.disconnect()
            raise
        return self.connection

    def disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection, self.is_upstream = None, False

    async def _dial(self, may_forward: bool) -> Connection:
        named, policy, dialer = self.require_allowed(), self.context.policy, self.context.dialer
        if policy.is_resolved_upstream(self.host, self.port):
            if may_forward:  # Many proxies refuse a CONNECT to port 80.
                self.is_upstream = True
                return await dialer.connect_to_upstream()
            return (await dialer.connect([self.host], self.port, via_upstream=True))[0]
        addresses = policy.known_addresses(self.host) or await dialer.look_up(self.host)
        own = _own_addresses_at(int(time.monotonic()))
        verdicts = [policy.recall_address(named, address, own) for address in addresses]
        if not (allowed := [verdict.address for verdict in verdicts if verdict.allowed]):
            self.refuse(verdicts[0])
        via_upstream = policy.uses_upstream(self.host, self.port)
        connection, self._address = await dialer.connect(
            allowed, self.port, via_upstream=via_upstream
        )
        return connection

    def _recheck(self) -> Steps[Verdict | None]:
        context, destination = self.context, (self.host, self.port)
        verdicts = [context.policy.judge_name(*destination)]
        for request in dict.fromkeys(self._requests):
            verdict = yield from context.policy.judging_request(*destination, request)
            if request.websocket and (
                yield from context.budget.forbids_websocket(*destination, request.path)
            ):
                verdict = Verdict.denial(*destination, "a budget cannot count a WebSocket's tokens")
            verdicts += [verdict] if request in self._requests else []
            yield
        must_read = context.intercepts if self._tunnelled is Protocol.TLS else context.is_governed
        if self._tunnelled and must_read(*destination):
            verdicts.append(Verdict.denial(*destination, "its requests must now be read"))
        if self._tunnelled is Protocol.OTHER and not context.policy.names_port(*destination):
            verdicts.append(Verdict.denial(*destination, "no rule names its port", Cause.PROTOCOL))
        if not (denial := next((each for each in verdicts if not each.allowed), None)):
            return None
        self._has_verdict = True
        return replace(denial, reason=f"closed by a change of rules: {denial.reason}")
