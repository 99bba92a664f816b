"""This module learns what protocol a client speaks, and hands it to a relay or a tunnel."""

import asyncio
import contextlib
import ssl

from nodeagent.ipc.proxy import Deadlines
from nodeagent.model.status import Cause, Verdict
from nodeagent.proxy.dialer import NoCommonProtocolError
from nodeagent.proxy.http.http1_relay import relay_requests
from nodeagent.proxy.http.http2_relay import relay_streams
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers import sniffing
from nodeagent.proxy.parsers.sniffing import ClientHello, Protocol
from nodeagent.proxy.refusals import GatewayError, RefusalError
from nodeagent.proxy.tls.connection import HTTP1, HTTP2, TlsConnection
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.tunnel import tunnel

_ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"


async def dispatch(client: Connection, origin: Origin) -> None:
    """Serves a client of a known origin. One that takes any protocol must already be connected."""
    try:
        protocol = await _sniff(client, origin)
        if protocol is Protocol.TLS:
            await _dispatch_tls(client, origin, await _read_hello(client, origin))
        elif protocol is Protocol.HTTP1:
            await relay_requests(client, origin)
        elif protocol is Protocol.HTTP2:
            await relay_streams(client, origin)
        elif origin.context.takes_any_protocol(origin.host, origin.port):
            await _tunnel(client, origin, Protocol.OTHER)
        elif origin.context.is_governed(origin.host, origin.port):
            origin.deny(f"only HTTP may pass to {origin}, since its requests are read")
        else:
            origin.deny(f"it is neither TLS nor HTTP, and no rule names {origin}", Cause.PROTOCOL)
    except RefusalError as refusal:
        await refuse_client(client, refusal, origin.context.deadlines)


async def refuse_client(client: Connection, refusal: RefusalError, deadlines: Deadlines) -> None:
    """Refuses in the client's own protocol if that shows soon enough, or else with a reset."""
    with contextlib.suppress(OSError, EOFError):
        async with asyncio.timeout(deadlines.sniff):
            while not sniffing.classify(client.unread):
                await client.read_ahead()
    protocol = sniffing.classify(client.unread)
    if protocol is Protocol.HTTP1:
        await client.send(refusal.reply())
    elif protocol is Protocol.TLS and not isinstance(refusal, GatewayError):
        await client.send(_ACCESS_DENIED_ALERT)
    else:
        client.abort()
    await client.linger(deadlines.linger)


async def _sniff(client: Connection, origin: Origin) -> Protocol:
    deadlines = origin.context.deadlines
    lenient = origin.connection and origin.context.takes_any_protocol(origin.host, origin.port)
    has_budget = origin.context.budget.intercepts(origin.host, origin.port)
    if lenient and (server := origin.connection) and await _speaks_first(server, client):
        # An HTTP/2 server without TLS may speak first too.
        if not has_budget or not server.read_ready() or not sniffing.may_be_settings(server.unread):
            return Protocol.OTHER
        origin.disconnect()
        lenient = False
    if not (lenient or client.unread):
        await client.read_ahead(client.scheduler.after(deadlines.first_byte))
    classify = sniffing.classify_warily if has_budget else sniffing.classify
    if protocol := classify(client.unread):
        return protocol
    # A client must not escape the check of its SNI by pausing after a TLS record's first byte.
    # Nor must it escape a budget by pausing within a request's first line.
    lenient = lenient and not (has_budget or client.unread.startswith(b"\x16"))
    try:
        async with asyncio.timeout(deadlines.sniff if lenient else deadlines.stall):
            while not (protocol := classify(client.unread)):
                await client.read_ahead()
                await origin.context.scheduler.enter()
    except (TimeoutError, EOFError) as error:
        if not lenient and client.unread.startswith(b"\x16"):
            return Protocol.TLS
        may_go_on = isinstance(error, TimeoutError)
        return Protocol.HTTP1 if has_budget and may_go_on else Protocol.OTHER
    return protocol


async def _speaks_first(server: Connection, client: Connection) -> bool:
    """Whether the server sends first, as SSH and SMTP servers do and no TLS or HTTP server does."""
    if client.unread or server.unread:
        return not client.unread
    server_spoke = await server.is_readable_before(client)
    return not client.read_ready() and server_spoke


async def _read_hello(client: Connection, origin: Origin) -> ClientHello:
    try:
        if hello := sniffing.read_hello(client.unread):
            return hello
        async with asyncio.timeout(origin.context.deadlines.stall):
            while not (hello := sniffing.read_hello(client.unread)):
                await client.read_ahead()
                await origin.context.scheduler.enter()
    except (ValueError, TimeoutError, EOFError) as error:
        origin.deny(f"a malformed ClientHello: {str(error) or 'it was not finished'}")
    return hello


async def _tunnel(client: Connection, origin: Origin, protocol: Protocol) -> None:
    connection = await origin.connect_for_tunnel(protocol)
    await tunnel(client, connection, origin.traffic)


async def _dispatch_tls(plain: Connection, origin: Origin, hello: ClientHello) -> None:
    if hello.server_name is not None:
        origin.require_own_name(hello.server_name, "the TLS server name")
    if not origin.context.intercepts(origin.host, origin.port):
        await _tunnel(plain, origin, Protocol.TLS)
        return
    origin.use_tls(protocol := await _choose_protocol(origin, hello))
    await origin.context.scheduler.enter()
    client = TlsConnection(plain, origin.context.issuer.context_for(origin.host, protocol))
    seconds = origin.context.deadlines.client_handshake
    try:
        async with asyncio.timeout(seconds):
            await client.handshake()
    except TimeoutError:
        fault = f"took more than {seconds:g} s"
    except ssl.SSLError as error:  # A client that just hangs up was not refused.
        fault = f"failed ({error.reason or 'it was not finished'}); does it trust $SSL_CERT_FILE?"
    else:
        await (relay_streams if protocol == HTTP2 else relay_requests)(client, origin)
        return
    origin.record(Verdict.denial(origin.host, origin.port, f"the client's TLS handshake {fault}"))


async def _choose_protocol(origin: Origin, hello: ClientHello) -> str:
    """Chooses the HTTP version for both the client and the origin.

    HTTP/2 costs three times as much to relay, so it is chosen only if either of them needs it.
    """
    if HTTP2.encode() not in hello.protocols:
        return HTTP1
    if HTTP1.encode() not in hello.protocols:
        return HTTP2
    origin.use_tls(HTTP1)
    try:
        await origin.connect()
    except NoCommonProtocolError:
        return HTTP2
    except RefusalError:
        pass  # The first request will fail in the same way, and its reply can say why.
    return HTTP1
