"""Forwards a WebSocket. The gateway is a peer of each side, so no raw frame passes through."""

import asyncio
import contextlib

import h11
from starlette.requests import ClientDisconnect
from starlette.types import Message
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State
from websockets.utils import accept_key, generate_key

from nodeagent.gateway.e2b.ports.connection import (
    MAX_HEAD,
    HttpExchange,
    bad_gateway,
    first_of,
    within,
)
from nodeagent.gateway.e2b.ports.request import PortRequest
from nodeagent.gateway.errors import HttpError, as_http_error
from nodeagent.model.errors import NodeagentError

_CLOSING_SECONDS = 1
_MAX_REASON = 123


async def forward_websocket(request: PortRequest) -> None:
    async def client_leaves() -> None:
        while (await request.receive())["type"] == "websocket.connect":
            pass
        raise ClientDisconnect

    exchange = HttpExchange(request.connection)
    async with within(request.limits.port_timeout, request.connection):
        answer = await first_of(_handshake(request, exchange), client_leaves())
    for message in answer:
        await _tell_client(request, message)
    if answer[0]["type"] == "websocket.accept":
        await _Relay(request).run(exchange.after_head)


async def _handshake(request: PortRequest, exchange: HttpExchange) -> list[Message]:
    """Returns the messages that accept the client, or that pass the server's refusal on."""
    key, offered = generate_key(), request.scope["subprotocols"]
    head = request.head(
        (b"connection", b"Upgrade"),
        (b"upgrade", b"websocket"),
        (b"sec-websocket-version", b"13"),
        (b"sec-websocket-key", key.encode()),
        *[(b"sec-websocket-protocol", ", ".join(offered).encode())] * bool(offered),
    )

    async def ask() -> None:
        await request.connection.write(exchange.encode(head))
        await asyncio.Event().wait()

    response = await first_of(exchange.head(), ask())
    headers = request.headers_of(response)
    if isinstance(response, h11.Response):
        body = bytearray()
        while piece := await exchange.body():
            body += piece
            if len(body) > MAX_HEAD:
                problem = f"refused the WebSocket with {response.status_code} and a long body"
                raise bad_gateway(f"{request.connection.name} {problem}")
        if sum(name == b"content-type" for name, _ in headers) > 1:  # uvicorn would raise.
            raise bad_gateway(f"{request.connection.name} sent more than one Content-Type")
        start = {"status": response.status_code, "headers": headers}
        return [
            {"type": "websocket.http.response.start", **start},
            {"type": "websocket.http.response.body", "body": bytes(body)},
        ]
    said = {name: value.decode("latin-1") for name, value in response.headers}
    chosen = said.get(b"sec-websocket-protocol")
    if (
        said.get(b"sec-websocket-accept") != accept_key(key)
        or b"sec-websocket-extensions" in said
        or chosen not in (None, *offered)
    ):
        raise bad_gateway(f"{request.connection.name} sent an invalid WebSocket handshake")
    return [{"type": "websocket.accept", "subprotocol": chosen, "headers": headers}]


async def _tell_client(request: PortRequest, message: Message) -> None:
    """uvicorn raises one of these if the client has gone, which `receive` then reports."""
    with contextlib.suppress(OSError, RuntimeError):
        await request.send(message)


class _Relay:
    """A relay passes whole messages each way, until either side closes or misbehaves."""

    def __init__(self, request: PortRequest) -> None:
        self._request = request
        self._connection = request.connection
        self._server = Protocol(Side.CLIENT, max_size=request.limits.body)
        self._reply = b""
        self._has_reply = asyncio.Event()

    async def run(self, received: bytes) -> None:
        try:
            await first_of(self._outward(received), self._inward(), self._send_replies())
        except (HttpError, NodeagentError) as error:
            await self._close_client(CloseCode.INTERNAL_ERROR, as_http_error(error).message)

    async def _inward(self) -> None:
        while (message := await self._request.receive())["type"] == "websocket.receive":
            if self._server.state is not State.OPEN:
                continue
            if message.get("text") is None:
                self._server.send_binary(message["bytes"])
            else:
                self._server.send_text(message["text"].encode())
            await self._connection.write(b"".join(self._server.data_to_send()))
        if self._server.state is State.OPEN:
            if "reason" not in message:  # The client sent no close frame.
                self._server.send_close(CloseCode.GOING_AWAY)
            elif message["code"] == CloseCode.NO_STATUS_RCVD:
                self._server.send_close()
            else:
                self._server.send_close(message["code"], message["reason"])
            await self._connection.write(b"".join(self._server.data_to_send()))
        await asyncio.sleep(_CLOSING_SECONDS)  # The server's closing usually ends this sooner.

    async def _outward(self, received: bytes) -> None:
        server, parts, is_text = self._server, bytearray(), False
        while True:
            server.receive_data(received)
            if replies := server.data_to_send():
                self._reply = replies[-1]
                self._has_reply.set()
            for frame in server.events_received():
                assert isinstance(frame, Frame)
                if frame.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                    is_text = (
                        is_text if frame.opcode is Opcode.CONT else frame.opcode is Opcode.TEXT
                    )
                    parts += frame.data
                    if frame.fin:
                        await self._send_client(bytes(parts), is_text)
                        parts.clear()
            if server.close_rcvd or server.parser_exc:
                return await self._finish()
            if not (received := await self._connection.read()):
                raise bad_gateway(f"{self._connection.name} hung up")

    async def _send_replies(self) -> None:
        """Reading never waits for this. Only the latest ping is answered, as RFC 6455 allows."""
        while await self._has_reply.wait():
            self._has_reply.clear()
            await self._connection.write(self._reply)

    async def _send_client(self, data: bytes, is_text: bool) -> None:
        try:
            content = {"text": data.decode()} if is_text else {"bytes": data}
        except UnicodeDecodeError:
            raise bad_gateway(f"{self._connection.name} sent text that is not UTF-8") from None
        await _tell_client(self._request, {"type": "websocket.send", **content})

    async def _finish(self) -> None:
        """Passes the server's close on, and gives it a moment to take the reply and hang up."""
        name, close = self._connection.name, self._server.close_rcvd
        if close:
            has_code = close.code != CloseCode.NO_STATUS_RCVD
            await self._close_client(close.code if has_code else 1000, close.reason)
        elif self._server.close_sent and self._server.close_sent.code == CloseCode.MESSAGE_TOO_BIG:
            problem = f"{name} sent a message of over {self._request.limits.body}"
            await self._close_client(CloseCode.MESSAGE_TOO_BIG, problem)
        else:
            await self._close_client(CloseCode.INTERNAL_ERROR, f"{name} sent an invalid frame")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                while await self._connection.read():
                    pass

    async def _close_client(self, code: int, reason: str) -> None:
        short = reason.encode()[:_MAX_REASON].decode(errors="ignore")
        await _tell_client(
            self._request, {"type": "websocket.close", "code": code, "reason": short}
        )
