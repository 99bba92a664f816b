"""The exact bounds of port forwarding, and the orders of events that real peers give only by luck.

Queues stand in for the sandbox and for uvicorn here. test_ports.py has the real ones.
"""

import asyncio
import functools
import re

import h11
import pytest
from websockets.utils import accept_key

from nodeagent.gateway.config import Limits
from nodeagent.gateway.e2b.ports import websocket
from nodeagent.gateway.e2b.ports.connection import HttpExchange, PortConnection
from nodeagent.gateway.e2b.ports.http import forward_http
from nodeagent.gateway.e2b.ports.request import PortRequest
from nodeagent.gateway.e2b.ports.websocket import forward_websocket
from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import SandboxStateError
from nodeagent.model.units import Duration

KI = 1024
OK = b"HTTP/1.1 200 OK\r\n"
CLOSE, PING = b"\x88\x00", b"\x89\x00"
BRIEF = 0.01


def on_a_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(asyncio.wait_for(test(**arguments), 30))

    return run


async def settle():
    """Lets every task run until it waits for the test."""
    for _ in range(100):
        await asyncio.sleep(0)


class Peers:
    """A server on a sandbox's port and a client, each of which acts only when the test says so."""

    def __init__(self, stall=1000):
        self.from_server, self.from_client, self.to_client = (asyncio.Queue() for _ in range(3))
        self.heard = b""
        self.is_deaf = False
        self.connection = PortConnection(self, 8000, stall)

    async def connect(self, _port, sent):
        async def hear():
            async for piece in sent:
                self.heard += piece
                if self.is_deaf:
                    return

        self.hearing = asyncio.create_task(hear())
        while isinstance(said := await self.from_server.get(), bytes):
            yield said
        raise said

    def say(self, *pieces):
        for piece in pieces:
            self.from_server.put_nowait(piece)

    async def forward(self, kind, headers=(), send=None, **limits):
        scope = {"type": kind, "scheme": "http", "raw_path": b"/", "query_string": b""}
        scope |= {"headers": headers, "subprotocols": []}
        client = self.from_client.get, send or self.to_client.put
        request = PortRequest(scope, *client, self.connection, Limits(**limits), headers, True)
        forward = forward_http if kind == "http" else forward_websocket
        self.forwarding = asyncio.create_task(forward(request))
        await settle()

    async def open_websocket(self, **options):
        await self.forward("websocket", **options)
        accept = accept_key(re.search(rb"sec-websocket-key: (\S+)", self.heard)[1].decode())
        self.say(b"HTTP/1.1 101 OK\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept.encode())
        await settle()

    def last_to_client(self):
        return [self.to_client.get_nowait() for _ in range(self.to_client.qsize())][-1]


@pytest.mark.parametrize(
    ("head", "problem"),
    [
        (OK + b"X: " + b"y" * 63 * KI + b"\r\n\r\n", None),
        (OK + b"X: " + b"y" * 73 * KI + b"\r\n\r\n", "at most 64Ki"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 8 + OK + b"\r\n", None),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 9 + OK + b"\r\n", "too many interim"),
    ],
    ids=["63Ki", "73Ki", "8 interim", "9 interim"],
)
@on_a_loop
async def test_a_head_that_does_end_is_bounded_too(head, problem):
    (peers := Peers()).say(head)
    exchange = HttpExchange(peers.connection)
    exchange.encode(h11.Request(method="GET", target="/", headers=[("host", "a.test")]))
    reading = exchange.head()
    if problem:
        with pytest.raises(HttpError, match=problem):
            await reading
    else:
        assert (await reading).status_code == 200


@pytest.mark.parametrize("size", [64 * KI, 64 * KI + 1])
@on_a_loop
async def test_a_websockets_refusal_is_held_only_up_to_64_ki(size):
    await (peers := Peers()).forward("websocket")
    peers.say(b"HTTP/1.1 403 No\r\nContent-Length: %d\r\n\r\n" % size, bytes(size))
    if size > 64 * KI:
        with pytest.raises(HttpError, match="a long body"):
            await peers.forwarding
    else:
        await peers.forwarding
        assert peers.last_to_client()["body"] == bytes(size)


@on_a_loop
async def test_other_requests_get_a_turn_within_one_large_read():
    (peers := Peers()).say(bytes(32 * KI))
    assert len(await peers.connection.read()) == 8 * KI
    asyncio.get_running_loop().call_soon((another := asyncio.Event()).set)
    await peers.connection.read()
    assert another.is_set()


@on_a_loop
async def test_two_writes_never_mix_and_a_close_ends_the_sending():
    (peers := Peers()).say(b"hello")
    await peers.connection.read()
    await asyncio.gather(*(peers.connection.write(each * 200 * KI) for each in (b"a", b"b")))
    assert b"ba" not in peers.heard
    assert len(peers.heard) == 400 * KI
    await peers.connection.aclose()
    await settle()
    assert peers.hearing.done()


@on_a_loop
async def test_the_time_to_connect_is_no_stall_of_the_servers():
    peers = Peers(stall=BRIEF)
    writing = asyncio.create_task(peers.connection.write(b"hello"))
    await settle()
    await asyncio.sleep(2 * BRIEF)
    await settle()
    assert not writing.done()


@on_a_loop
async def test_a_server_may_be_silent_only_while_the_body_is_coming():
    peers = Peers()
    peers.from_client.put_nowait({"type": "http.request", "body": b"a", "more_body": True})
    await peers.forward("http", [(b"content-length", b"2")], port_timeout=Duration(BRIEF))
    await asyncio.sleep(2 * BRIEF)
    await settle()
    assert not peers.forwarding.done()
    peers.from_client.put_nowait({"type": "http.request", "body": b"b"})
    with pytest.raises(HttpError, match="stalled"):
        await peers.forwarding


@on_a_loop
async def test_a_websockets_request_announces_no_body():
    await (peers := Peers()).forward("websocket", [(b"content-length", b"9"), (b"x-own", b"1")])
    assert (b"x-own" in peers.heard, b"content-length" in peers.heard) == (True, False)


@on_a_loop
async def test_a_server_that_pings_and_takes_no_pong_is_still_read():
    await (peers := Peers()).open_websocket()
    peers.is_deaf = True
    peers.say(PING, PING, b"\x81\x02hi")
    await settle()
    assert peers.last_to_client() == {"type": "websocket.send", "text": "hi"}


@on_a_loop
async def test_nothing_of_the_clients_follows_the_servers_close():
    await (peers := Peers()).open_websocket()
    peers.heard = b""
    peers.say(CLOSE)
    await settle()
    peers.from_client.put_nowait({"type": "websocket.receive", "text": "late"})
    peers.from_client.put_nowait({"type": "websocket.disconnect", "code": 1000, "reason": "late"})
    await settle()
    peers.say(b"")
    await peers.forwarding
    assert peers.heard[:-4] == b"\x88\x80"  # Only the reply to that close, before its mask.


@on_a_loop
async def test_a_close_ends_the_relay_though_neither_side_hangs_up(monkeypatch):
    monkeypatch.setattr(websocket, "_CLOSING_SECONDS", BRIEF)
    await (peers := Peers()).open_websocket()
    peers.say(CLOSE)
    await peers.forwarding
    assert peers.last_to_client()["code"] == 1000


@pytest.mark.parametrize("error", [OSError, RuntimeError])
@on_a_loop
async def test_a_client_that_has_just_gone_is_no_error(error):
    async def send(_):
        raise error

    await (peers := Peers()).open_websocket(send=send)
    peers.say(b"\x81\x02hi", CLOSE, b"")
    assert await peers.forwarding is None


@on_a_loop
async def test_a_long_cause_is_cut_to_fit_a_close_frame():
    await (peers := Peers()).open_websocket()
    peers.say(SandboxStateError("x" + "é" * 200))
    await peers.forwarding
    close = peers.last_to_client()
    assert (close["code"], close["reason"]) == (1011, "the port was lost: x" + "é" * 51)
