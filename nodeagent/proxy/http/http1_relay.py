"""This module judges and relays a client's HTTP/1 requests, one after another."""

import asyncio
import functools
import re
from http import HTTPStatus

from nodeagent.ipc.proxy import Deadlines
from nodeagent.model.status import Verdict
from nodeagent.proxy.http.exchange import Exchange
from nodeagent.proxy.http.http1_connection import Http1Connection
from nodeagent.proxy.http.inspection import Inspection
from nodeagent.proxy.http.request_bodies import Http1Body
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import Head, ProtocolError
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.transport.connection import Connection

URL = re.compile(rb"(https?)://([^/?#@]+)([/?][^#]*)?", re.IGNORECASE)


async def next_request(client: Http1Connection, deadlines: Deadlines, *, is_first: bool) -> Head:
    scheduler = client.connection.scheduler
    if client.connection.unread or not client.parser.is_between_messages:
        await scheduler.enter()  # It came with earlier bytes, so no read takes a turn for it.
    if client.parser.is_between_messages:
        seconds = deadlines.first_request if is_first else deadlines.idle
        await client.read_more(scheduler.after(seconds))
    if client.parser.has_head:  # The usual case needs no timer.
        return await client.next_head()
    try:
        async with asyncio.timeout(deadlines.stall):
            return await client.next_head()
    except TimeoutError:
        raise ProtocolError(f"its head took more than {deadlines.stall:g} s") from None


def malformed(error: ProtocolError, host: str = "", port: int = 0) -> tuple[Verdict, RefusalError]:
    verdict = Verdict.denial(host, port, f"not a valid request: {error}")
    return verdict, RefusalError(HTTPStatus.BAD_REQUEST, verdict.reason)


async def relay_requests(connection: Connection, origin: Origin) -> None:
    """Relays every request on a connection whose destination is already known."""
    client, deadlines = Http1Connection(connection, requests=True), origin.context.deadlines
    try:
        request = await next_request(client, deadlines, is_first=True)
        while await relay_request(client, origin, request):
            request = await next_request(client, deadlines, is_first=False)
    except ProtocolError as error:
        verdict, refusal = malformed(error, origin.host, origin.port)
        origin.record(verdict)
        await connection.send(refusal.reply())
    except RefusalError as refusal:
        await connection.send(refusal.reply())
    origin.disconnect()
    await connection.linger(deadlines.linger)


async def relay_request(client: Http1Connection, origin: Origin, request: Head) -> bool:
    """Relays one request, and returns whether the client's connection can take another."""
    _settle_host(origin, request)
    body = Http1Body(origin.context, client, request)
    inspection = await Inspection.begin(origin, request, body)
    try:
        request.fields = request.end_to_end_fields()
        may_forward = not origin.tls and not request.upgrade
        await inspection.prepare(functools.partial(origin.connect, may_forward=may_forward))
        exchange = Exchange(client, origin, request, inspection)
        await exchange.run()
    finally:
        inspection.close()
    if not exchange.keep_origin:
        origin.disconnect()
    return exchange.keep_client


def _settle_host(origin: Origin, request: Head) -> None:
    """Reduces the target to a path, and ensures that one `Host` header names the origin."""
    names = request.hosts
    if len(names) > 1 or (not names and request.version == "1.1"):
        raise ProtocolError("it needs exactly one Host header")
    if url := URL.fullmatch(request.target):
        origin.require_own_name(url[2], "the URL")
        path = url[3] or b""
        request.target = path if path.startswith(b"/") else b"/" + path
    if names:
        origin.require_own_name(names[0], "the Host header")
    else:
        request.fields.insert(0, (b"Host", url[2] if url else str(origin).encode()))
