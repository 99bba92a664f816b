"""Resolves an address to the nodes behind it, and gives the settings of a channel to one."""

import socket

import grpc
from msgspec import Struct

from nodeagent.client.tls import Tls, read_pem
from nodeagent.model.config import ApiAddress
from nodeagent.model.hosts import as_address, join_port, split_port
from nodeagent.model.units import MI

_OPTIONS: list[tuple[str, object]] = [
    ("grpc.max_receive_message_length", 64 * MI),
    ("grpc.enable_http_proxy", 0),
    # A fixed window, so that a slow reader's memory stays flat.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", MI),
    # Or a new channel would inherit an old one's back-off, and miss a node that has restarted.
    ("grpc.use_local_subchannel_pool", 1),
]
_TCP_OPTIONS = [
    # Without keepalives, a call to a node that has vanished would wait for ever.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
]


class NodeEndpoint(Struct, frozen=True):
    """An endpoint is the socket or the IP address and port of exactly one node."""

    address: ApiAddress
    host_name: str = ""
    """The host that the caller wrote, which the node's certificate must name."""


def is_one_node(address: ApiAddress) -> bool:
    """Says whether the address needs no lookup, and so cannot stand for several nodes."""
    return address.is_unix or bool(as_address(split_port(address)[0]))


def resolve(address: ApiAddress) -> list[NodeEndpoint]:
    """Returns the nodes at an address, or raises OSError if its name cannot be looked up.

    They are of one IP family, so that a node with both does not count twice.
    """
    if address.is_unix:
        return [NodeEndpoint(address)]
    host, port = split_port(address)
    if as_address(host):
        return [NodeEndpoint(address, host)]
    found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    chosen = {each for each in found if ":" not in each} or found
    return [NodeEndpoint(ApiAddress(join_port(each, port)), host) for each in sorted(chosen)]


def channel_settings(
    node: NodeEndpoint, tls: Tls | None
) -> tuple[grpc.ChannelCredentials | None, list[tuple[str, object]]]:
    """Returns the credentials, of which a Unix socket needs none, and the options."""
    if node.address.is_unix:
        return None, [*_OPTIONS, ("grpc.default_authority", "localhost")]
    assert tls
    credentials = grpc.ssl_channel_credentials(*map(read_pem, (tls.ca, tls.key, tls.cert)))
    name = ("grpc.ssl_target_name_override", tls.server_name or node.host_name)
    return credentials, [*_OPTIONS, *_TCP_OPTIONS, name]
