"""Runs the gRPC server, and opens its sockets."""

import asyncio
import contextlib
import os
import socket
import stat
from collections import defaultdict
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nodeagent.linux import descriptors
from nodeagent.model.config import ApiAddress
from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.supervisor.api.authorizer import Authorizer
from nodeagent.supervisor.api.call_limits import CallLimits
from nodeagent.supervisor.api.rpc import Service, add_service
from nodeagent.supervisor.api.tls import Certificates

_LIVENESS = "liveness"
_STOP_GRACE_SECONDS = 2
_MAX_NEW_CALLS = 50_000
_CONNECTION_SHARE = 4
_Options = list[tuple[str, int]]
_OPTIONS: _Options = [
    # Left to itself gRPC widens its window for a fast sender, and buffers what is not yet read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 512 * 1024),
    ("grpc.so_reuseport", 0),
    # With more than 1,000 new calls in its queue, gRPC would cancel calls of any caller at random.
    ("grpc.server.max_pending_requests", _MAX_NEW_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_NEW_CALLS),
    # So that a caller which vanishes over TCP is noticed, and may do the same.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class Api:
    """The API is the node's gRPC server, with its services, health checks and reflection."""

    def __init__(
        self, services: Sequence[Service], authorizer: Authorizer, certificates: Certificates
    ) -> None:
        self._services = services
        self._authorizer = authorizer
        self._certificates = certificates
        self._health = health.aio.HealthServicer()
        self._limits = defaultdict[str, CallLimits](CallLimits)
        self._names = [service.descriptor.full_name for service in services]
        self._servers: list[grpc.aio.Server] = []

    async def start(self, addresses: Sequence[ApiAddress], health_address: str | None) -> None:
        """Each Unix socket has its own server, so a burst of calls over TCP delays none there."""
        for name in (*self._names, _LIVENESS):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        if on_tcp := [address for address in addresses if not address.is_unix]:
            server, credentials = self._api_server(_tcp_options()), self._certificates.credentials()
            for address in on_tcp:
                _listen_on_tcp(server, address, credentials)
        for address in addresses:
            if address.is_unix:
                _listen_on_unix(self._api_server(_OPTIONS), address)
        if health_address:
            _listen_on_tcp(self._health_server(_tcp_options()), health_address, None)
        for each in self._servers:
            await each.start()

    def _health_server(self, options: _Options) -> grpc.aio.Server:
        self._servers.append(server := grpc.aio.server(options=options))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        return server

    def _api_server(self, options: _Options) -> grpc.aio.Server:
        server = self._health_server(options)
        for service in self._services:
            add_service(server, service, self._authorizer, self._limits)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server)
        return server

    async def turn_unready(self) -> None:
        """Fails the readiness checks from now on. The liveness check still passes."""
        for name in (health.OVERALL_HEALTH, *self._names):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_STOP_GRACE_SECONDS) for server in self._servers))
        self._authorizer.flush()


def _tcp_options() -> _Options:
    """Anyone on the network can connect, and must not take the descriptors that sandboxes need."""
    most = descriptors.limit() // _CONNECTION_SHARE
    return [*_OPTIONS, ("grpc.max_allowed_incoming_connections", most)]


def _listen_on_tcp(
    server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None
) -> None:
    host, port = split_port(address)
    try:  # gRPC would not say why it cannot bind.
        if host != "::":  # Where there is no IPv6, gRPC takes that for every IPv4 address.
            family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            socket.create_server(place[:2], family=family).close()
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except OSError as error:
        raise HostError(f"cannot listen on {address}: {error.strerror or error}") from None
    except RuntimeError as error:
        raise HostError(f"cannot listen on {address}: {error}") from None


def _listen_on_unix(server: grpc.aio.Server, address: ApiAddress) -> None:
    try:
        os.makedirs(os.path.dirname(address.path), mode=0o700, exist_ok=True)
        _remove_stale_socket(address.path)
        with socket.socket(socket.AF_UNIX) as trial:  # gRPC would not say why it cannot bind.
            trial.bind(address.path)
        os.unlink(address.path)
    except OSError as error:
        raise HostError(f"cannot listen on {address}: {error.strerror}") from None
    # A chmod afterwards would leave a moment in which anyone could connect.
    umask = os.umask(0o177)
    try:
        server.add_insecure_port(address.target)
    finally:
        os.umask(umask)


def _remove_stale_socket(path: str) -> None:
    """Removes a dead node's socket. Left to itself, gRPC would also remove a live node's."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError(0, "something other than a socket is there")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
        probe.connect(path)
        raise FileExistsError(0, "another node is listening there")
    os.unlink(path)
