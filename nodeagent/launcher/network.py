"""A sandbox's network: loopback, and the listeners that the proxy will serve from outside."""

import fcntl
import os
import socket
import struct

from nodeagent.ipc.launcher import STAGED_PROXY, Build, Step
from nodeagent.launcher import capture
from nodeagent.launcher.child import Child
from nodeagent.launcher.namespaces import join_network, write_file
from nodeagent.launcher.steps import step
from nodeagent.model.listeners import CAPTURE_PORT, OWN_IPV4, OWN_IPV6, PROXY_PORT

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_BACKLOG = 512
_IP_FREEBIND = 15
_OWN = {socket.AF_INET: OWN_IPV4, socket.AF_INET6: OWN_IPV6}
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def raise_loopback() -> None:
    with step(Step.RAISE_LOOPBACK), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # No one here has a capability, and a workload's test server may want port 80.
        write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def open_listeners(request: Build, inner_network: int | None) -> list[socket.socket]:
    """They listen before any command starts, so an early connection waits and never fails."""
    with step(Step.LISTEN_FOR_PROXY):
        path = f"{STAGED_PROXY}/{request.proxy_socket}"
        listeners = [socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)]
        os.chmod(path, 0o666)
        if request.socket_only:
            return listeners
        if inner_network is None:
            families, addresses = capture.redirect_everything(), _LOOPBACK
        else:
            families, addresses = capture.redirect_from(inner_network), _OWN
        proxy = (_OWN if request.runsc else _LOOPBACK)[socket.AF_INET], PROXY_PORT
        listeners.append(socket.create_server(proxy, backlog=_BACKLOG))
        for family in families:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                listeners.append(listener := socket.socket(family, kind))
                listener.setsockopt(
                    socket.SOL_IP, _IP_FREEBIND, 1
                )  # A new address may not be ready.
                listener.bind((addresses[family], CAPTURE_PORT))
            listeners[-2].listen(_BACKLOG)
        return listeners


def make_socket(child: Child, family: int, pidfd: int) -> None:
    """A socket stays in the namespace where it was made, wherever its descriptor goes."""
    join_network(pidfd)
    with step(Step.MAKE_SOCKET):
        child.hand_over([socket.socket(family).detach()])
