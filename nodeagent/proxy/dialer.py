"""This module looks names up and opens connections. It judges nothing."""

import asyncio
import contextlib
import functools
import socket
import ssl
from ipaddress import ip_address
from typing import Any

from nodeagent.ipc.proxy import Configure
from nodeagent.linux import aio
from nodeagent.model.hosts import IPAddress, as_address, join_port
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.tls.connection import HTTP2, TlsConnection, client_context
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.outgoing import OutgoingSockets, interleaved
from nodeagent.proxy.transport.scheduler import FairScheduler

_MAX_LOOKUPS = 8
"""A sandbox has at most this many at once, since each holds a thread from a shared pool."""
RESOLVER_THREADS = 1024
"""Threads are made only when needed. The last quarter is for sandboxes that hold none."""
MAX_ADDRESSES = 64
_UPSTREAM_SLOWNESS = 4
"""An attempt through the upstream proxy takes several round trips, so the next starts later."""

_all_lookups: set[asyncio.Future[Any]] = set()


class NoCommonProtocolError(GatewayError):
    """The origin does not speak the HTTP version that it was offered in the TLS handshake."""


class Dialer:
    """A dialer opens one sandbox's outgoing connections, directly or through the upstream proxy."""

    def __init__(self, config: Configure, scheduler: FairScheduler) -> None:
        self._scheduler = scheduler
        self._upstream = config.upstream
        self._roots = config.roots
        self._deadlines = config.deadlines
        self._sockets = OutgoingSockets(scheduler)
        self._lookups: set[asyncio.Future[Any]] = set()
        self._lookup_queue = asyncio.Lock()
        self.login = config.upstream.login if config.upstream else b""
        self.login_fields = [(b"Proxy-Authorization", b"Basic " + self.login)] if self.login else []

    async def look_up(self, host: str) -> list[IPAddress]:
        lookup = functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(self._deadlines.lookup):
                await self._wait_for_thread()
                answer = asyncio.get_running_loop().run_in_executor(None, lookup)
                self._lookups.add(answer)
                _all_lookups.add(answer)
                answer.add_done_callback(self._lookup_ended)
                found = await asyncio.shield(answer)
        except OSError as error:
            raise GatewayError(f"cannot look up {host}: {_cause(error)}") from None
        return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))

    async def connect(
        self, hosts: list[str], port: int, *, via_upstream: bool
    ) -> tuple[Connection, str]:
        """Races the hosts, and returns the first connection with its host."""
        if len(hosts) == 1:
            return await self._attempt(hosts[0], port, via_upstream, is_last=True), hosts[0]
        hosts = interleaved(hosts)[:MAX_ADDRESSES]

        async def attempt(host: str) -> Connection:
            return await self._attempt(host, port, via_upstream, is_last=host == hosts[-1])

        delay = self._deadlines.attempt_delay * (_UPSTREAM_SLOWNESS if via_upstream else 1)
        return await self._sockets.race(attempt, hosts, delay)

    async def connect_to_upstream(self) -> Connection:
        """Connects to the upstream proxy. The operator chose it, so its address is not judged."""
        assert self._upstream
        host, port = self._upstream.host, self._upstream.port
        try:
            if port is None:
                return await self._connect_unix(host)
            hosts = [host] if as_address(host) else [*map(str, await self.look_up(host))]
            return (await self.connect(hosts, port, via_upstream=False))[0]
        except (OSError, GatewayError) as error:
            raise GatewayError(f"cannot reach the upstream proxy: {_cause(error)}") from None

    async def secure(self, plain: Connection, host: str, protocol: str) -> TlsConnection:
        """Starts TLS on the connection, verifies the origin, and asks for an ALPN protocol."""
        connection = TlsConnection(plain, client_context(self._roots, protocol), host)
        try:
            async with asyncio.timeout(self._deadlines.origin_handshake):
                await connection.handshake()
        except ssl.SSLCertVerificationError as error:
            raise GatewayError(
                f"certificate verification failed for {host}: {error.verify_message}; "
                "a private CA belongs in network.ca_files"
            ) from None
        except OSError as error:
            is_about_alpn = isinstance(error, ssl.SSLError) and _may_be_alpn_alert(error)
            failure = NoCommonProtocolError if is_about_alpn else GatewayError
            raise failure(f"TLS with {host} failed: {_cause(error)}") from None
        if protocol == HTTP2 and connection.protocol != HTTP2:
            raise NoCommonProtocolError(f"{host} does not speak {protocol}")
        return connection

    async def _attempt(
        self, host: str, port: int, via_upstream: bool, *, is_last: bool
    ) -> Connection:
        seconds = self._deadlines.connect if is_last else self._deadlines.next_address
        try:
            if not via_upstream:
                return await self._sockets.connect(host, port, seconds)
            async with asyncio.timeout(seconds):
                return await self._tunnel_to(host, port)
        except OSError as error:
            place = join_port(host, port)
            raise GatewayError(f"cannot connect to {place}: {_cause(error)}") from None

    async def _tunnel_to(self, host: str, port: int) -> Connection:
        connection, target = await self.connect_to_upstream(), join_port(host, port).encode()
        try:
            fields = [(b"Host", target), *self.login_fields]
            await connection.send(http1.request_head(b"CONNECT", target, fields))
            if not 200 <= (status := await _read_status(connection)) < 300:
                raise upstream_refusal(status, f"CONNECT {target.decode()}")
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connect_unix(self, path: str) -> Connection:
        async with asyncio.timeout(self._deadlines.connect):
            while True:
                try:
                    return await self._try_unix(path)
                except BlockingIOError:  # Its backlog is full, and no event says when that ends.
                    await asyncio.sleep(0.01)

    async def _try_unix(self, path: str) -> Connection:
        sock = socket.socket(socket.AF_UNIX)
        try:
            await aio.connect(sock, path)
        except BaseException:
            sock.close()
            raise
        return Connection(sock, self._scheduler)

    async def _wait_for_thread(self) -> None:
        async with self._lookup_queue:
            while self._lookups and (
                len(self._lookups) >= _MAX_LOOKUPS or len(_all_lookups) >= RESOLVER_THREADS * 3 // 4
            ):
                await asyncio.wait(self._lookups, return_when=asyncio.FIRST_COMPLETED)

    def _lookup_ended(self, answer: asyncio.Future[Any]) -> None:
        answer.exception()  # Marks it as seen, in case the client has left.
        self._lookups.remove(answer)
        _all_lookups.remove(answer)


def upstream_refusal(status: int, request: str) -> GatewayError:
    """Quotes only the status, since the rest of the upstream's reply could hold the login."""
    hint = "; check the login in network.upstream" if status == 407 else ""
    return GatewayError(f"the upstream proxy answered {status} to {request}{hint}")


async def _read_status(connection: Connection) -> int:
    """Reads the reply to a CONNECT. What follows its head is the origin's, and stays unread."""
    received = b""
    while b"\r\n\r\n" not in received and len(received) < http1.MAX_HEAD:
        if not (more := await connection.receive()):
            break
        received += more
    head, blank_line, rest = received.partition(b"\r\n\r\n")
    connection.put_back(rest)
    parser = http1.Parser(requests=False)
    parser.feed(head + blank_line)
    with contextlib.suppress(http1.ProtocolError):
        if isinstance(reply := parser.next_event(), http1.Head):
            return reply.status
    raise GatewayError("the upstream proxy gave no valid reply")


def _may_be_alpn_alert(error: ssl.SSLError) -> bool:
    """Whether the origin may have refused the offered protocol (RFC 7301, 3.2).

    Older Pythons have no name for that alert. To mistake another unnamed error for it costs only
    one attempt with HTTP/2, whose failure is then reported.
    """
    return error.library == "SSL" and error.reason in ("TLSV1_ALERT_NO_APPLICATION_PROTOCOL", None)


def _cause(error: Exception) -> str:
    words = error.strerror if isinstance(error, OSError) else None
    return words or str(error) or "timed out"
