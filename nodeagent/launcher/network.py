"""A sandbox's network: loopback, and the listeners that the proxy will serve from outside."""

import fcntl
import os
import socket
import struct

from nodeagent.launcher.namespaces import write_file
from nodeagent.launcher.steps import step
from nodeagent.model.launcher_messages import STAGED_PROXY

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_BACKLOG = 512


def raise_loopback() -> None:
    with step("bring up loopback"), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        # No one here has a capability, and a workload's test server may want port 80.
        write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def open_doors(socket_name: str, port: int | None) -> list[socket.socket]:
    """They listen before any command starts, so an early connection waits and never fails."""
    with step("listen for the proxy"):
        os.mkdir(STAGED_PROXY)
        path = f"{STAGED_PROXY}/{socket_name}"
        doors = [socket.create_server(path, family=socket.AF_UNIX, backlog=_BACKLOG)]
        os.chmod(path, 0o666)
        if port is not None:
            doors.append(socket.create_server(("127.0.0.1", port), backlog=_BACKLOG))
        return doors
