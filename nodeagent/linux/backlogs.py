"""Asks the kernel, by sock_diag(7), whether any TCP connection waits to be accepted.

Unlike /proc/net/tcp, this lists a namespace's listeners without a walk of the host's connections.
"""

import functools
import os
import socket
import struct

from nodeagent.linux import syscalls

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLMSG_DONE = 4, 20, 3
_DUMP_REQUEST = 0x301
_ONLY_LISTENERS = 1 << 10
_REQUEST = struct.Struct("=IHH8xBB2xI48x")
"""This is a `nlmsghdr` and an `inet_diag_req_v2`."""
_REPLY_START = struct.Struct("=IH10xi")
"""This has a reply's length and type, and the error if it is the last."""
_BACKLOG = struct.Struct("=72xI")
"""This is `idiag_rqueue` in the reply about a listener."""
_READ_BYTES, _MOST_READS = 32 * 1024, 8
_OWN_NETWORK = "/proc/thread-self/ns/net"


def are_empty(pid: int) -> bool:
    """Whether it is sure that no listener in the network namespace of that process has a backlog.

    Only root can be sure, and only of some hundreds of listeners.
    """
    try:
        return _can_ask() and _are_empty(f"/proc/{pid}/ns/net")
    except OSError:
        return False


@functools.cache
def _can_ask() -> bool:
    """This is tried once, since a kernel that lacks the module runs modprobe for each request."""
    try:
        _are_empty(_OWN_NETWORK)
    except (PermissionError, FileNotFoundError):
        return False
    return True


def _are_empty(namespace: str) -> bool:
    with _socket_in(namespace) as diag:
        diag.connect((0, 0))  # From now on, only the kernel can send to it.
        return _are_empty_for(diag, socket.AF_INET) and _are_empty_for(diag, socket.AF_INET6)


def _socket_in(namespace: str) -> socket.socket:
    with open(_OWN_NETWORK, "rb", 0) as home, open(namespace, "rb", 0) as other:
        syscalls.setns(home.fileno(), syscalls.CLONE_NEWNET)  # This proves that it can come back.
        syscalls.setns(other.fileno(), syscalls.CLONE_NEWNET)
        try:
            kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
            return socket.socket(socket.AF_NETLINK, kind, _NETLINK_SOCK_DIAG)
        finally:
            syscalls.setns(home.fileno(), syscalls.CLONE_NEWNET)


def _are_empty_for(diag: socket.socket, family: int) -> bool:
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST
    diag.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ONLY_LISTENERS))
    for _ in range(_MOST_READS):
        replies, start = diag.recv(_READ_BYTES), 0
        while start < len(replies):
            length, kind, error = _REPLY_START.unpack_from(replies, start)
            if kind == _NLMSG_DONE and not error:
                return True
            if kind != _SOCK_DIAG_BY_FAMILY:
                raise OSError(-error, os.strerror(-error))
            if _BACKLOG.unpack_from(replies, start)[0]:
                return False
            start += length
    return False
