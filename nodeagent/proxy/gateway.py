"""One connection that speaks the HTTP proxy protocol: CONNECT, or requests with a full URL."""

import asyncio
import contextlib
import re
from http import HTTPStatus

from nodeagent.model.hosts import join_port, normal_host, split_port
from nodeagent.model.status import Decision, Verdict
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.forward import Exchange, Peer
from nodeagent.proxy.http1 import Head, ProtocolError
from nodeagent.proxy.ledger import Ledger
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.tunnel import tunnel

HEAD_SECONDS = 60
"""For a client to send the head of its next request."""

_URL = re.compile(rb"http://([^/?#@]+)([/?][^#]*)?", re.IGNORECASE)


class Gateway:
    def __init__(self, client: Connection, dialer: Dialer, ledger: Ledger) -> None:
        self._client = Peer(client, requests=True)
        self._dialer = dialer
        self._ledger = ledger
        self._origin: tuple[Connection, Verdict] | None = None

    async def serve(self) -> None:
        client = self._client.connection
        with contextlib.suppress(OSError, EOFError):
            try:
                await self._serve_requests()
            except RefusalError as refusal:
                await client.send(refusal.reply())
            finally:
                self._close_origin()
            await client.linger()

    async def _serve_requests(self) -> None:
        try:
            while True:
                async with asyncio.timeout(HEAD_SECONDS):
                    request = await self._client.next_head()
                if request.method == b"CONNECT":
                    return await self._connect(request)
                if not await self._forward(request):
                    return None
        except ProtocolError as error:
            verdict = Verdict(Decision.DENY, "", 0, f"not a valid proxy request: {error}")
            self._ledger.record(verdict)
            raise RefusalError(HTTPStatus.BAD_REQUEST, verdict.reason) from None

    async def _connect(self, request: Head) -> None:
        self._close_origin()
        origin = await self._reach(*_destination(request.target, None))
        await self._client.connection.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        if early := self._client.parser.after_upgrade:
            await origin.send(early)
            self._ledger.count_sent(len(early))
        await tunnel(self._client.connection, origin, self._ledger)

    async def _forward(self, request: Head) -> bool:
        """Whether the connection can take another request."""
        if not (url := _URL.fullmatch(request.target)):
            raise ProtocolError("send a full http:// URL, or CONNECT for anything else")
        authority, path = url[1], url[2] or b""
        host, port = _destination(authority, 80)
        self._check_host(request, host, port)
        exchange = Exchange(self._client, await self._reach(host, port), request, self._ledger)
        await exchange.run(path if path.startswith(b"/") else b"/" + path, authority)
        if not exchange.keep_origin:
            self._close_origin()
        return exchange.keep_client

    def _check_host(self, request: Head, host: str, port: int) -> None:
        """An address may serve many names, and `Host` picks among them."""
        names = request.values(b"host")
        if len(names) > 1 or (not names and request.version == "1.1"):
            raise ProtocolError("it needs exactly one Host header")
        if names and _destination(names[0], port) != (host, port):
            reason = f"the Host header names something other than {join_port(host, port)}"
            verdict = Verdict(Decision.DENY, host, port, reason)
            self._ledger.record(verdict)
            raise RefusalError.denied(verdict)

    async def _reach(self, host: str, port: int) -> Connection:
        if self._origin:
            connection, verdict = self._origin
            if (verdict.host, verdict.port) == (host, port) and connection.is_quiet():
                self._ledger.record(verdict)
                return connection
        self._close_origin()
        self._origin = await self._dialer.dial(host, port)
        return self._origin[0]

    def _close_origin(self) -> None:
        if self._origin:
            self._origin[0].close()
            self._origin = None


def _destination(authority: bytes, default_port: int | None) -> tuple[str, int]:
    try:
        host, port = split_port(authority.decode())
        if not (port := port or default_port):
            raise ValueError("CONNECT needs HOST:PORT")
        return normal_host(host), port
    except ValueError as error:
        raise ProtocolError(str(error)) from None
