"""Forwards one HTTP request, with its body and its response's streaming at the same time."""

import asyncio
import contextlib

import h11
from starlette.requests import ClientDisconnect, Request

from nodeagent.gateway import bodies
from nodeagent.gateway.e2b.ports.connection import HttpExchange, first_of, no_answer, within
from nodeagent.gateway.e2b.ports.request import PortRequest


async def forward_http(request: PortRequest) -> None:
    connection, limits = request.connection, request.limits
    exchange, incoming = HttpExchange(connection), Request(request.scope, request.receive)
    framing = [(b"transfer-encoding", b"chunked")] * ("transfer-encoding" in incoming.headers)
    head = exchange.encode(request.head(*framing, (b"connection", b"close")))
    pieces = bodies.pieces(incoming, limits.upload, limits.stall)
    is_sent = asyncio.Event()

    async def send_request(piece: bytes) -> None:
        await connection.write(head + exchange.encode(h11.Data(piece)) if piece else head)
        async for piece in pieces:
            await connection.write(exchange.encode(h11.Data(piece)))
        await connection.write(exchange.encode(h11.EndOfMessage()))
        is_sent.set()
        while (await request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def give_up() -> None:
        """A server may rightly be silent for as long as a body is still coming."""
        await is_sent.wait()
        await asyncio.sleep(limits.port_timeout)
        raise no_answer(limits.port_timeout, connection)

    async def send_response() -> None:
        response = await first_of(exchange.head(), give_up())
        start = {"status": response.status_code, "headers": request.headers_of(response)}
        await request.send({"type": "http.response.start", **start})
        while True:
            async with within(limits.port_timeout, connection):
                piece = await exchange.body()
            if not piece:
                return
            await request.send({"type": "http.response.body", "body": piece, "more_body": True})

    async with contextlib.aclosing(pieces):
        first = await anext(pieces, b"")  # A body that is known to be too large stops here.
        await first_of(send_response(), send_request(first))
    await request.send({"type": "http.response.body"})
