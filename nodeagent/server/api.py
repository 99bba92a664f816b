"""The gRPC server and its sockets."""

import contextlib
import os
import socket
import stat
from collections.abc import AsyncIterator, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nodeagent.model.config import ApiAddress
from nodeagent.model.errors import HostError
from nodeagent.sandbox.node import Node
from nodeagent.server.node_service import NodeService
from nodeagent.server.policy_service import PolicyService
from nodeagent.server.sandbox_service import SandboxService
from nodeagent.server.session_service import SessionService
from nodeagent.sessions.sessions import Sessions
from nodeagent.v1 import node_pb2_grpc, policy_pb2_grpc, sandbox_pb2_grpc, session_pb2_grpc

_SERVICES = [f"nodeagent.v1.{name}Service" for name in ("Node", "Policy", "Sandbox", "Session")]
_LAST_WORDS_SECONDS = 2
# Left to itself gRPC widens its window for a fast sender, and buffers what a command has not read.
_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 512 * 1024)]


class Api:
    def __init__(self, node: Node) -> None:
        self.server = grpc.aio.server(options=_OPTIONS)
        self.health = health.aio.HealthServicer()
        sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(SandboxService(node), self.server)
        policy_pb2_grpc.add_PolicyServiceServicer_to_server(PolicyService(node), self.server)
        node_pb2_grpc.add_NodeServiceServicer_to_server(NodeService(node), self.server)
        self.sessions = Sessions(node)
        sessions = SessionService(self.sessions)
        session_pb2_grpc.add_SessionServiceServicer_to_server(sessions, self.server)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, self.server)
        listed = [*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self.server)

    async def turn_unready(self) -> None:
        await self.health.enter_graceful_shutdown()


@contextlib.asynccontextmanager
async def serving_api(node: Node, addresses: Sequence[ApiAddress]) -> AsyncIterator[Api]:
    api = Api(node)
    for service in _SERVICES:
        await api.health.set(service, health_pb2.HealthCheckResponse.SERVING)
    for address in addresses:
        _listen(api.server, address)
    await api.server.start()
    try:
        yield api
    finally:
        await api.server.stop(_LAST_WORDS_SECONDS)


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
