"""Loads all that a config names, listens, and serves until it is told to stop."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import Iterator
from typing import Any

import uvicorn

from nodeagent.client.asynchronous import AsyncClient
from nodeagent.gateway.app import application
from nodeagent.gateway.config import GatewayConfig, GatewayTls
from nodeagent.gateway.connections import BoundedConnection, BoundedWebSocket, sending_in_pieces
from nodeagent.gateway.context import Gateway
from nodeagent.gateway.handshakes import over_tls
from nodeagent.gateway.keys import Keyring
from nodeagent.model.decode import load
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.model.hosts import split_port
from nodeagent.model.spec import Spec

_log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 10
_MAX_HEAD = 64 * 1024
_LONGEST_KEEPALIVE_SECONDS = 32767


class Server:
    """A server checks its files and takes its port when it is made, before a node is sought."""

    def __init__(self, path: str) -> None:
        try:
            self._config = config = load(GatewayConfig, path)
            self._keys = Keyring(config.keys)
            self._templates = {str(name): load(Spec, at) for name, at in config.templates.items()}
            self._tls = _Certificates(config.tls).context if config.tls else None
            self._socket = _listen(config.listen, config.limits.stall)
        except NodeagentError as error:
            error.source = error.source or path
            # What stands where a mapping or a list belongs may be a key, so it is not quoted.
            error.message = error.message.partition(", but found ")[0]
            raise

    async def serve(self, node: AsyncClient) -> None:
        config, limits, tls = self._config, self._config.limits, self._tls
        _allow_many_descriptors()
        protocol: Any = functools.partial(BoundedConnection, limits=limits)
        if tls:
            protocol = over_tls(protocol, tls, limits.connections)
        async with node:
            gateway = Gateway(node, self._keys, self._templates, limits, config.domain)
            settings = uvicorn.Config(
                sending_in_pieces(application(gateway)),
                interface="asgi3",
                http=protocol,
                h11_max_incomplete_event_size=_MAX_HEAD,
                ws=BoundedWebSocket,
                ws_max_size=limits.body,
                ws_ping_interval=limits.stall,
                ws_ping_timeout=limits.stall,
                ws_per_message_deflate=False,
                timeout_keep_alive=max(int(limits.stall), 1),
                timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                access_log=False,
                log_config=None,
                log_level="critical",  # Below that, its lines may quote a request.
            )
            server = _Uvicorn(settings)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            _log.info("listening on %s://%s", "https" if tls else "http", config.listen)
            await server.serve([self._socket])
            # uvicorn has cancelled these, and they need the client to end what they started.
            if cut_off := server.server_state.tasks:
                await asyncio.wait(cut_off, timeout=_SHUTDOWN_SECONDS)


class _Uvicorn(uvicorn.Server):
    """This leaves signals alone. uvicorn's own would raise one again, and skip all clean-up."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _Certificates:
    """This gives each handshake the latest valid pair of files, so that they can be rotated."""

    def __init__(self, files: GatewayTls) -> None:
        self._files = files
        self._stamps = self._stamps_now()
        self.context = self._latest = self._load()
        self.context.sni_callback = self._choose

    def _choose(self, connection: Any, *_: object) -> None:
        if (stamps := self._stamps_now()) != self._stamps:
            self._stamps = stamps
            try:
                self._latest = self._load()
            except InvalidInputError as error:
                _log.warning("the old certificate stays: %s", error)
        connection.context = self._latest

    def _stamps_now(self) -> list[int] | None:
        with contextlib.suppress(OSError):
            return [os.stat(each).st_ctime_ns for each in (self._files.cert, self._files.key)]
        return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._files.cert, self._files.key, password=b"")
        except ssl.SSLError:
            problem = "cert and key must be PEM, and a pair, and the key have no password"
            raise InvalidInputError(problem, field="tls") from None
        except OSError as error:
            problem = f"cannot read {self._files.cert} or {self._files.key}: {error.strerror}"
            raise InvalidInputError(problem, field="tls") from None
        return context


def _listen(endpoint: str, stall: float) -> socket.socket:
    host, port = split_port(endpoint)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        problem = f"cannot listen on {endpoint}: {error.strerror}"
        raise InvalidInputError(problem, field="listen") from None
    # Connections inherit this. asyncio would not set it, for a socket that it has not made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A client whose machine or network is gone sends nothing, so only a probe can tell.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        seconds = min(max(int(stall), 1), _LONGEST_KEEPALIVE_SECONDS)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    return listener


def _allow_many_descriptors() -> None:
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
