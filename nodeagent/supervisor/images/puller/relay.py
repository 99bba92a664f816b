"""Carries skopeo's connections, by way of the same upstream proxy and pinned names as a sandbox's.

skopeo alone could not use a Unix socket, would read `direct` otherwise, and would follow a redirect
to plain HTTP.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from nodeagent.ipc.proxy import Configure
from nodeagent.linux import aio
from nodeagent.model.hosts import normal_host, split_port
from nodeagent.policy.egress import EgressPolicy
from nodeagent.policy.own_address import own_addresses_of
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.refusals import GatewayError, RefusalError
from nodeagent.proxy.traffic import HostCounter
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from nodeagent.proxy.tunnel import tunnel
from nodeagent.supervisor.images.puller import network

REFUSAL = "relay refused"
"""skopeo quotes this, and the reason after it, if it was refused a connection."""
_MAX_CLIENTS = 256

_Carry = Callable[[Connection, Dialer], Awaitable[None]]


class Relay:
    """The relay is an HTTP proxy in skopeo's network. It also stands in for a registry there."""

    def __init__(self, config: Configure, registry: str, listeners: list[int]) -> None:
        self._config = config
        self._policy = EgressPolicy({}, config.network)
        self._registry_host, _ = split_port(registry)
        self._loopback = network.on_loopback(registry)
        self._listeners = [socket.socket(fileno=each) for each in listeners]
        self.refusal = ""
        """This says why it last failed to connect."""
        self.is_registry_down = False

    async def serve(self) -> None:
        scheduler, room = FairScheduler(Neighbourhood()), asyncio.Semaphore(_MAX_CLIENTS)
        dialer = Dialer(self._config, scheduler)

        async def accept(listener: socket.socket, carry: _Carry) -> None:
            listener.setblocking(False)
            while await room.acquire():
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                carrying = aio.spawn(_carried(carry, Connection(accepted, scheduler), dialer))
                carrying.add_done_callback(lambda _: room.release())

        await asyncio.gather(*map(accept, self._listeners, (self._as_proxy, self._as_registry)))

    async def _as_proxy(self, client: Connection, dialer: Dialer) -> None:
        async with asyncio.timeout(self._config.deadlines.stall):
            head = await _read_head(client)
        try:
            origin = await self._connect(head, dialer)
        except RefusalError as error:
            self.refusal = error.reason
            fields = [(b"Content-Length", b"0")]
            await client.send(http1.reply_head(error.status, REFUSAL.encode(), fields))
            return
        with contextlib.closing(origin):
            await client.send(http1.reply_head(HTTPStatus.OK, b"OK", []))
            await tunnel(client, origin, HostCounter(lambda: None))

    async def _as_registry(self, client: Connection, dialer: Dialer) -> None:
        assert self._loopback
        try:
            origin, _ = await dialer.connect(*self._loopback, via_upstream=False)
        except RefusalError as error:
            self.refusal, self.is_registry_down = error.reason, True
            return
        with contextlib.closing(origin):
            await tunnel(client, origin, HostCounter(lambda: None))

    async def _connect(self, head: http1.Head, dialer: Dialer) -> Connection:
        if head.method != b"CONNECT":
            raise GatewayError("it led on to a URL in plain HTTP, and only HTTPS is followed")
        try:
            written, port = split_port(head.target.decode())
            host, port, policy = normal_host(written), port or 443, self._policy
        except ValueError as error:
            raise GatewayError(str(error)) from None
        places = [host]
        if not policy.is_resolved_upstream(host, port):
            places = [*map(str, policy.known_addresses(host) or await dialer.look_up(host))]
        is_chosen = host == self._registry_host or host in self._config.network.pinned
        if not is_chosen and any(map(own_addresses_of, places)):
            raise GatewayError(f"it led on to {host}, which is the node itself")
        via_upstream = policy.uses_upstream(host, port)
        return (await dialer.connect(places, port, via_upstream=via_upstream))[0]


async def _carried(carry: _Carry, client: Connection, dialer: Dialer) -> None:
    with contextlib.closing(client), contextlib.suppress(OSError, EOFError, http1.ProtocolError):
        await carry(client, dialer)


async def _read_head(client: Connection) -> http1.Head:
    parser = http1.Parser(requests=True)
    while not isinstance(head := parser.next_event(), http1.Head):
        if not (more := await client.receive()):
            raise EOFError
        parser.feed(more)
    return head
