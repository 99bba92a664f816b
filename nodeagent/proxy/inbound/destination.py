"""A connection's destination comes from an HTTP proxy request, or from the kernel's redirect."""

import socket
from ipaddress import ip_address

from nodeagent.model.hosts import IPAddress, normal_host, split_port
from nodeagent.model.listeners import OWN_IPV4, OWN_IPV6
from nodeagent.policy.own_address import destination_host
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.http.http1_connection import Http1Connection
from nodeagent.proxy.http.http1_relay import URL, malformed, next_request, relay_request
from nodeagent.proxy.inbound import queries
from nodeagent.proxy.inbound.dispatch import dispatch, refuse_client
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.own_origin import OwnOrigin
from nodeagent.proxy.parsers.http1 import Head, ProtocolError
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.tls.connection import HTTP1
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.tunnel import tunnel

_SO_ORIGINAL_DST = 80
_IPV4_LOOPBACK = b"\x7f"
_NEVER_REDIRECTED = frozenset(ip_address(each).packed for each in ("::1", OWN_IPV4, OWN_IPV6))
_DNS_PORT = 53
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


async def serve_tcp(client: Connection, context: SandboxContext) -> None:
    """Proxy clients and redirected connections arrive at one port. The kernel knows which."""
    if destination := _redirected_from(client.socket):
        await _serve_captured(client, context, *destination)
    else:
        await serve_proxy_client(client, context)


async def serve_proxy_client(connection: Connection, context: SandboxContext) -> None:
    """Serves a client that speaks the HTTP proxy protocol: CONNECT, or requests with a full URL."""
    client = Http1Connection(connection, requests=True)
    try:
        request: Head | None = await next_request(client, context.deadlines, is_first=True)
        while request and request.method != b"CONNECT":
            request = await _forward(client, context, request)
        if request:
            await _connect(client.leave_http(), context, request)
            return
    except ProtocolError as error:
        verdict, refusal = malformed(error)
        context.traffic.record(verdict)
        await connection.send(refusal.reply())
    except RefusalError as refusal:
        await connection.send(refusal.reply())
    await connection.linger(context.deadlines.linger)


async def _connect(client: Connection, context: SandboxContext, request: Head) -> None:
    host, _, port = (target := request.target).rpartition(b":")
    if b":" in host and context.policy.addresses_inside(host.decode("latin-1")):
        target = b"[%s]:%s" % (host, port)  # Older urllib leaves the brackets out.
    with _origin(context, *_authority(target, None)) as origin:
        if isinstance(origin, OwnOrigin):
            server = await origin.connect()
            await client.send(_ESTABLISHED)
            await tunnel(client, server, origin.traffic)
            return
        origin.require_allowed()
        # Connect first, so that the reply to CONNECT can report a failure. Plain HTTP need not,
        # since the reply to its first request can.
        if origin.port != 80 or context.takes_any_protocol(origin.host, origin.port):
            await origin.connect()
        await client.send(_ESTABLISHED)
        await dispatch(client, origin)


async def _forward(client: Http1Connection, context: SandboxContext, request: Head) -> Head | None:
    """Relays requests for as long as they are for one origin. Returns the first that is not."""
    host, port, secure = destination = _destination(request)
    with _origin(context, host, port) as origin:
        if secure:
            origin.use_tls(HTTP1)
        try:
            while await relay_request(client, origin, request):
                request = await next_request(client, context.deadlines, is_first=False)
                if request.method == b"CONNECT" or _destination(request) != destination:
                    return request
        except ProtocolError as error:
            verdict, refusal = malformed(error, host, port)
            origin.record(verdict)
            raise refusal from None
    return None


def _origin(context: SandboxContext, host: str, port: int) -> Origin:
    kind = OwnOrigin if context.policy.addresses_inside(host) else Origin
    return kind(context, host, port)


def _destination(request: Head) -> tuple[str, int, bool]:
    if not (url := URL.fullmatch(request.target)):
        raise ProtocolError("send a full http:// URL, or CONNECT for anything else")
    secure = url[1].lower() == b"https"
    return *_authority(url[2], 443 if secure else 80), secure


def _authority(written: bytes, default_port: int | None) -> tuple[str, int]:
    try:
        host, port = split_port(written.decode())
        if not (port := port or default_port):
            raise ValueError("CONNECT needs HOST:PORT")
        return destination_host(host), port
    except ValueError as error:
        raise ProtocolError(str(error)) from None


async def _serve_captured(
    client: Connection, context: SandboxContext, address: IPAddress, port: int
) -> None:
    if port == _DNS_PORT:
        await queries.serve_stream(client, context)
    else:
        host = context.names.name_of(address) or normal_host(str(address))
        with Origin(context, host, port) as origin:
            try:
                origin.require_allowed()
                if context.takes_any_protocol(host, port):
                    await origin.connect()
            except RefusalError as refusal:
                await refuse_client(client, refusal, context.deadlines)
            else:
                await dispatch(client, origin)


def _redirected_from(sock: socket.socket) -> tuple[IPAddress, int] | None:
    """Returns where the client meant to go, unless that was here."""
    is_ipv4 = "." in sock.getsockname()[0]  # An IPv6 socket takes both families.
    level, place = (socket.SOL_IP, slice(4, 8)) if is_ipv4 else (socket.IPPROTO_IPV6, slice(8, 24))
    try:
        sockaddr = sock.getsockopt(level, _SO_ORIGINAL_DST, 28)
    except FileNotFoundError:  # The client closed it so long ago that the kernel has forgotten.
        return None
    packed = sockaddr[place]
    if packed in _NEVER_REDIRECTED or (is_ipv4 and packed.startswith(_IPV4_LOOPBACK)):
        return None
    return ip_address(packed), int.from_bytes(sockaddr[2:4])
