"""One channel for each node. A method is named like "Sandbox.Launch"."""

import importlib
import socket
import threading
from dataclasses import dataclass
from typing import Any

import grpc

from nodeagent.client import calls
from nodeagent.client.tls import Tls
from nodeagent.model.config import ApiAddress
from nodeagent.model.hosts import as_address, join_port, split_port

_OVER_TCP = [
    # Or a call to a node that has vanished would wait for ever.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True)
class Member:
    """One node."""

    address: ApiAddress
    known_as: str = ""
    """The name in the address that led to it."""


def members_at(address: ApiAddress) -> list[Member]:
    """Of one family, so that a node with both does not count twice. Raises OSError."""
    if address.is_unix:
        return [Member(address)]
    host, port = split_port(address)
    if as_address(host):
        return [Member(address, host)]
    found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    chosen = {each for each in found if ":" not in each} or found
    return [Member(ApiAddress(join_port(each, port)), host) for each in sorted(chosen)]


class _OneRequest:
    """Has a two-way stream take a lone request. It is the same on the wire, and needs no thread."""

    def __init__(self, channel: Any) -> None:
        self.unary_unary, self.stream_unary = channel.unary_unary, channel.stream_unary
        self.unary_stream = self.stream_stream = channel.unary_stream


class Channels:
    def __init__(self, library: Any, tls: Tls | None) -> None:
        """`library` is grpc or grpc.aio."""
        self._library = library
        self._tls = tls
        self._lock = threading.Lock()
        self._open: dict[Member, tuple[Any, dict[object, Any]]] = {}

    def method(self, member: Member, method: str, *, streams_requests: bool = False) -> Any:
        service, _, name = method.partition(".")
        with self._lock:
            if member not in self._open:
                self._open[member] = self._connect(member), {}
            channel, stubs = self._open[member]
        # Loaded only now, so that a command pays for what it uses.
        if (key := (service, streams_requests)) not in stubs:
            module = importlib.import_module(f"nodeagent.v1.{service.lower()}_pb2_grpc")
            stub = getattr(module, f"{service}ServiceStub")
            stubs[key] = stub(channel if streams_requests else _OneRequest(channel))
        return getattr(stubs[key], name)

    def forget(self, member: Member) -> None:
        """The next call then connects at once, with the certificates as they now are."""
        with self._lock:
            self._open.pop(member, None)

    def all(self) -> list[Any]:
        return [channel for channel, _ in self._open.values()]

    def _connect(self, member: Member) -> Any:
        if member.address.is_unix:
            options = [*calls.CHANNEL_OPTIONS, ("grpc.default_authority", "localhost")]
            return self._library.insecure_channel(member.address.target, options)
        assert self._tls
        credentials = grpc.ssl_channel_credentials(*map(self._tls.read, ("ca", "key", "cert")))
        name = ("grpc.ssl_target_name_override", self._tls.server_name or member.known_as)
        options = [*calls.CHANNEL_OPTIONS, *_OVER_TCP, name]
        return self._library.secure_channel(member.address.target, credentials, options)
