"""A sandbox's network: loopback, and the listeners that the proxy will serve from outside."""

import fcntl
import os
import socket
import struct

from nodeagent.launcher import capture
from nodeagent.launcher.child import Child
from nodeagent.launcher.namespaces import join_network, write_file
from nodeagent.launcher.steps import step
from nodeagent.model.doors import CAPTURE_PORT, PROXY_PORT
from nodeagent.model.launcher_messages import STAGED_PROXY

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_BACKLOG = 512
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def raise_loopback() -> None:
    with step("bring up loopback"), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # No one here has a capability, and a workload's test server may want port 80.
        write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def open_doors(socket_name: str, *, socket_only: bool) -> list[socket.socket]:
    """They listen before any command starts, so an early connection waits and never fails."""
    with step("listen for the proxy"):
        os.mkdir(STAGED_PROXY)
        path = f"{STAGED_PROXY}/{socket_name}"
        doors = [socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)]
        os.chmod(path, 0o666)
        if socket_only:
            return doors
        doors.append(socket.create_server(("127.0.0.1", PROXY_PORT), backlog=_BACKLOG))
        for family in capture.redirect_everything():
            address = (_LOOPBACK[family], CAPTURE_PORT)
            doors.append(socket.create_server(address, family=family, backlog=_BACKLOG))
            doors.append(socket.socket(family, socket.SOCK_DGRAM))
            doors[-1].bind(address)
        return doors


def make_socket(child: Child, family: int, holder: int) -> None:
    """A socket stays in the namespace where it was made, wherever its descriptor goes."""
    join_network(holder)
    with step("make a socket"):
        child.hand_over([socket.socket(family).detach()])
