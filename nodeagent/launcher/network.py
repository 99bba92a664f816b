"""A sandbox's network: loopback, and the listeners that the proxy will serve from outside."""

import fcntl
import os
import socket
import struct

from nodeagent.ipc.launcher import STAGED_PROXY, Build, Step
from nodeagent.launcher import capture
from nodeagent.launcher.child import Child
from nodeagent.launcher.namespaces import join_network, unshare_network, write_file
from nodeagent.launcher.steps import step
from nodeagent.model.listeners import PROXY_PORT

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_BACKLOG = 512
_IP_PKTINFO = 8

Families = list[socket.AddressFamily]
"""These are the address families whose traffic a network redirects to the listeners."""


def enter_usual() -> Families:
    """Enters a new network of the kind that most sandboxes have."""
    _enter_empty()
    return capture.redirect_everything()


def enter(request: Build, inner_network: int | None, usual: Families) -> Families:
    """Enters the request's network. With `usual`, this process has called `enter_usual` before."""
    if inner_network is None and not request.socket_only:
        return usual or enter_usual()
    _enter_empty()
    if inner_network is None or request.socket_only:
        return []
    return capture.redirect_from(inner_network)


def _enter_empty() -> None:
    unshare_network()
    with step(Step.RAISE_LOOPBACK), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # No one here has a capability, and a workload's test server may want port 80.
        write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def open_listeners(request: Build, families: Families) -> list[socket.socket]:
    """They listen before any command starts, so an early connection waits and never fails."""
    with step(Step.LISTEN_FOR_PROXY):
        path = f"{STAGED_PROXY}/{request.proxy_socket}"
        listeners = [socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)]
        os.chmod(path, 0o666)
        if request.socket_only:
            return listeners
        return [*listeners, *listen_on_port(has_ipv6=socket.AF_INET6 in families)]


def listen_on_port(*, has_ipv6: bool) -> list[socket.socket]:
    """One socket for TCP and one for UDP serve every address that the sandbox's network has."""
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    streams, datagrams = socket.socket(family), socket.socket(family, socket.SOCK_DGRAM)
    # An answer must leave from the address to which its query was redirected.
    if has_ipv6:
        datagrams.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
    else:
        datagrams.setsockopt(socket.SOL_IP, _IP_PKTINFO, 1)
    for each in (streams, datagrams):
        if has_ipv6:
            each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        each.bind(("", PROXY_PORT))
    streams.listen(_BACKLOG)
    return [streams, datagrams]


def make_socket(child: Child, family: int, pidfd: int) -> None:
    """A socket stays in the namespace where it was made, wherever its descriptor goes."""
    join_network(pidfd)
    with step(Step.MAKE_SOCKET):
        child.hand_over([socket.socket(family).detach()])
