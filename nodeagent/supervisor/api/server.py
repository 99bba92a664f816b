"""The gRPC server and its sockets."""

import asyncio
import contextlib
import importlib
import os
import socket
import stat

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nodeagent.model.config import ApiAddress
from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.supervisor.api.agent_service import AgentService
from nodeagent.supervisor.api.audit_service import AuditService
from nodeagent.supervisor.api.gate import Gate
from nodeagent.supervisor.api.image_service import ImageService
from nodeagent.supervisor.api.node_service import NodeService
from nodeagent.supervisor.api.policy_service import PolicyService
from nodeagent.supervisor.api.sandbox_service import SandboxService
from nodeagent.supervisor.api.session_service import SessionService
from nodeagent.supervisor.api.tls import Certificates
from nodeagent.supervisor.governance.governor import Governor
from nodeagent.supervisor.node.node import Node
from nodeagent.supervisor.sessions.sessions import Sessions

_LIVENESS = "liveness"
_LAST_WORDS_SECONDS = 2
_OPTIONS = [
    # Left to itself gRPC widens its window for a fast sender, and buffers what is not yet read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 512 * 1024),
    ("grpc.so_reuseport", 0),
    # So that a caller which vanishes over TCP is noticed, and may do the same.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


class Api:
    def __init__(self, node: Node, governor: Governor) -> None:
        self.sessions = Sessions(node)
        self.certificates = Certificates(lambda: node.machinery.config.tls)
        self._node = node
        self._gate = gate = Gate(node)
        governor.reloader.on_reload = gate.close_those_no_longer_allowed
        self._health = health.aio.HealthServicer()
        self._servers = [server := grpc.aio.server(options=_OPTIONS)]
        services = [
            AgentService(node, gate, governor.agents),
            AuditService(node, gate),
            ImageService(node, gate),
            NodeService(node, gate, governor.halter),
            PolicyService(node, gate),
            SandboxService(node, gate),
            SessionService(node, gate, self.sessions),
        ]
        self._names = [_add(service, server) for service in services]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        listed = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, server)

    async def start(self) -> None:
        machinery, server = self._node.machinery, self._servers[0]
        for name in (*self._names, _LIVENESS):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        on_tcp = [address for address in machinery.invoked.addresses if not address.is_unix]
        credentials = self.certificates.credentials() if on_tcp else None
        for address in machinery.invoked.addresses:
            if address.is_unix:
                _listen(server, address)
            else:
                _listen_on_tcp(server, address, credentials)
        if machinery.config.health and not machinery.invoked.private:
            self._servers.append(probed := grpc.aio.server(options=_OPTIONS))
            health_pb2_grpc.add_HealthServicer_to_server(self._health, probed)
            _listen_on_tcp(probed, machinery.config.health, None)
        for each in self._servers:
            await each.start()

    async def turn_unready(self) -> None:
        for name in (health.OVERALL_HEALTH, *self._names):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(_LAST_WORDS_SECONDS) for server in self._servers))
        self._gate.flush()


def _add(service: object, server: grpc.aio.Server) -> str:
    """Returns its full name."""
    name = type(service).__name__
    module = importlib.import_module(
        f"nodeagent.v1.{name.removesuffix('Service').lower()}_pb2_grpc"
    )
    getattr(module, f"add_{name}Servicer_to_server")(service, server)
    return f"nodeagent.v1.{name}"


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
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise HostError(f"cannot listen on {address}: {cause}") from None


def _listen(server: grpc.aio.Server, address: ApiAddress) -> None:
    try:
        os.makedirs(os.path.dirname(address.path), mode=0o700, exist_ok=True)
        _clear_the_way(address.path)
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


def _clear_the_way(path: str) -> None:
    """gRPC would take a living node's socket from it."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise FileExistsError(0, "something other than a socket is there")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
        probe.connect(path)
        raise FileExistsError(0, "another node is listening there")
    os.unlink(path)
