"""Carries skopeo's connections, by way of the same upstream proxy and pinned names as a sandbox's.

skopeo alone could not use a Unix socket, would read `direct` otherwise, and would follow a redirect
to plain HTTP.
"""

import asyncio
import base64
import contextlib
import secrets
import socket
from http import HTTPStatus

from nodeagent.ipc.proxy import Configure
from nodeagent.linux import aio
from nodeagent.model.hosts import normal_host, split_port
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.refusals import GatewayError, RefusalError
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from nodeagent.proxy.tunnel import tunnel

REFUSAL = "relay refused"
"""skopeo quotes this, and the reason after it, if it was refused a connection."""
_MAX_CLIENTS = 256


class Relay:
    """The relay is an HTTP proxy on loopback, whose password keeps other local users out."""

    def __init__(self, config: Configure) -> None:
        self._config = config
        self._policy = EgressPolicy({}, config.network)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        login = f"skopeo:{secrets.token_hex(16)}"
        self._authorization = b"Basic " + base64.b64encode(login.encode())
        self.url = f"http://{login}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusal = ""
        """This says why it last failed to connect."""

    async def serve(self) -> None:
        scheduler, room = FairScheduler(Neighbourhood()), asyncio.Semaphore(_MAX_CLIENTS)
        dialer = Dialer(self._config, scheduler)
        while await room.acquire():
            accepted, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            carrying = aio.spawn(self._carry(Connection(accepted, scheduler), dialer))
            carrying.add_done_callback(lambda _: room.release())

    async def _carry(self, client: Connection, dialer: Dialer) -> None:
        with (
            contextlib.closing(client),
            contextlib.suppress(OSError, EOFError, http1.ProtocolError),
        ):
            async with asyncio.timeout(self._config.deadlines.stall):
                head = await _read_head(client)
            given = b"".join(head.values(b"proxy-authorization"))
            if not secrets.compare_digest(given, self._authorization):
                return
            try:
                origin = await self._connect(head, dialer)
            except RefusalError as error:
                self.refusal = error.reason
                fields = [(b"Content-Length", b"0")]
                await client.send(http1.reply_head(error.status, REFUSAL.encode(), fields))
                return
            with contextlib.closing(origin):
                await client.send(http1.reply_head(HTTPStatus.OK, b"OK", []))
                await tunnel(client, origin, TrafficCounter(lambda: None))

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
        via_upstream = policy.uses_upstream(host, port)
        return (await dialer.connect(places, port, via_upstream=via_upstream))[0]


async def _read_head(client: Connection) -> http1.Head:
    parser = http1.Parser(requests=True)
    while not isinstance(head := parser.next_event(), http1.Head):
        if not (more := await client.receive()):
            raise EOFError
        parser.feed(more)
    return head
