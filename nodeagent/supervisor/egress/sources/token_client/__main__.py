"""Gives up its privileges, and then asks for a token each time that the supervisor says so."""

import contextlib
import encodings.idna
import encodings.utf_8_sig  # noqa: F401
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import idna.uts46data  # noqa: F401
import uvloop

from nodeagent.linux import aio, channel, privileges
from nodeagent.linux.clock import boot_seconds
from nodeagent.model.secret_sources import TokenUrl
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from nodeagent.supervisor.egress.sources.failures import SourceError
from nodeagent.supervisor.egress.sources.token_client import grant
from nodeagent.supervisor.egress.sources.token_client.messages import NoToken, Token, TokenRequest

_MAX_REPLY = 256 * 1024


def main() -> None:
    """Takes the channel as standard input and, under root, the uid to become as its argument."""
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals a whole unit.
    os.environ["LOCALDOMAIN"] = "."  # So that it looks names up as the proxy does.
    loop = uvloop.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    if len(sys.argv) > 1:
        privileges.empty_bounding_set()
        privileges.become(int(sys.argv[1]))
    privileges.drop_capabilities()
    privileges.hide_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        loop.run_until_complete(_serve(supervisor))
    os._exit(0)


async def _serve(line: socket.socket) -> None:
    """It has no deadline of its own, since the supervisor kills it at the secret's."""
    supervisor = aio.Channel(line, channel.Receiver[TokenRequest](TokenRequest))
    scheduler = FairScheduler(Neighbourhood())
    while True:
        request, _ = await supervisor.receive()
        try:
            await supervisor.send(await _ask(request, Dialer(request.network, scheduler)))
        except SourceError as error:
            await supervisor.send(NoToken(error.kind, error.detail))


async def _ask(request: TokenRequest, dialer: Dialer) -> Token:
    host, port, _ = (url := TokenUrl(request.url)).split_up()
    policy = EgressPolicy({}, request.network.network)
    on_loopback = url.loopback_addresses(request.network.network.pinned)
    with contextlib.ExitStack() as held:
        failure = "its token server cannot be reached"
        try:
            places = [*on_loopback] or [host]
            if not (on_loopback or policy.is_resolved_upstream(host, port)):
                places = [*map(str, policy.known_addresses(host) or await dialer.look_up(host))]
            via_upstream = policy.uses_upstream(host, port) and not on_loopback
            server, _ = await dialer.connect(places, port, via_upstream=via_upstream)
            held.callback(server.close)
            failure = "TLS with its token server failed"
            server = await dialer.secure(server, host, "http/1.1") if url.is_secure else server
        except GatewayError as error:
            raise SourceError(failure, error.reason) from None
        asked_at = boot_seconds()
        try:
            await server.send(grant.request_bytes(request))
            status, body = await _read_reply(server)
        except (OSError, EOFError, http1.ProtocolError):
            raise SourceError("its token server gave no valid reply") from None
    return Token(*grant.token_in(status, body), asked_at)


async def _read_reply(server: Connection) -> tuple[int, bytes]:
    parser, head, body, received = http1.Parser(requests=False), http1.Head(), b"", 0
    while True:
        event = parser.next_event()
        if isinstance(event, http1.Head):
            head = event
        elif isinstance(event, bytes):
            body += event
        elif event and head.status >= 200:
            return head.status, body
        elif not event:
            if not (data := await server.receive()):
                if head.status < 200 or head.chunked or head.length is not None:
                    raise EOFError
                return head.status, body
            if (received := received + len(data)) > _MAX_REPLY:
                raise SourceError("its token server's reply is over the limit of 256Ki")
            parser.feed(data)


main()
