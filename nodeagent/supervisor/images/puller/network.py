"""Gives skopeo a network of its own, which has nothing but the relay's listeners.

Go never uses a proxy for loopback, and an image's manifest may name any URL for a layer. So on the
node's network, whoever publishes an image could have skopeo call the node's local services.
"""

import fcntl
import socket
import struct

from nodeagent.launcher.namespaces import unshare_user_unless_root
from nodeagent.linux import syscalls
from nodeagent.model.hosts import as_address, split_port
from nodeagent.model.listeners import PROXY_PORT

_PROXY_HOST = "127.255.255.254"
PROXY_URL = f"http://{_PROXY_HOST}:{PROXY_PORT}"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def on_loopback(registry: str) -> tuple[list[str], int] | None:
    """Returns the addresses and the port of a registry to which skopeo connects directly."""
    host, port = split_port(registry)
    if host == "localhost":
        return ["127.0.0.1", "::1"], port or 443
    return ([host], port or 443) if (address := as_address(host)) and address.is_loopback else None


def enter(registry: str, relay: socket.socket) -> None:
    """Sends the relay the proxy's listener, and then one for a registry on loopback."""
    unshare_user_unless_root()
    syscalls.unshare(syscalls.CLONE_NEWNET)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    listeners = [socket.create_server((_PROXY_HOST, PROXY_PORT))]
    if place := on_loopback(registry):
        listeners.append(socket.create_server((place[0][0], place[1])))
    socket.send_fds(relay, [b"listeners"], [each.fileno() for each in listeners])
