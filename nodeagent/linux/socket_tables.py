"""Reads from /proc the memory in sockets for which the kernel charges no cgroup.

That is the data of TCP connections that have not been accepted, and the queues of netlink sockets.
"""

import contextlib
import re
from collections.abc import Iterator

from nodeagent.linux import backlogs

_FEW_SOCKETS = 8
_SOCKET_BYTES = 2048
"""About what the kernel needs for a TCP socket that holds nothing."""
_PIECE_BYTES = 32 * 1024
_NETLINK_QUEUE = re.compile(rb"^(?:\S+ +){4}(\d+) ", re.MULTILINE)
_NETLINK_IN_USE = re.compile(rb"^NETLINK +\d+ +(\d+) ", re.MULTILINE)
_IN_USE = re.compile(rb"^TCP6?: inuse (\d+)", re.MULTILINE)
# In /proc/net/tcp, a socket that is ESTABLISHED or in CLOSE_WAIT and has no inode is unaccepted.
_UNACCEPTED = re.compile(rb" 0[18] [0-9A-F]{8}:([0-9A-F]{8}) \S+ \S+ +\d+ +\d+ 0 ")


def uncharged_bytes(pid: int) -> int:
    """Returns what no cgroup is charged for, in the network namespace of that process."""

    def found(pattern: re.Pattern[bytes], *tables: str) -> Iterator[bytes]:
        for name in tables:
            # The kernel may have no IPv6.
            with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/net/{name}", "rb") as f:
                # In pieces, since a search holds the interpreter's lock and a table may be long.
                while lines := f.readlines(_PIECE_BYTES):
                    yield from pattern.findall(b"".join(lines))

    # To list either kind of socket, the kernel walks a table of the whole host for milliseconds.
    total = 0
    if [*found(_NETLINK_IN_USE, "protocols")] != [b"0"]:
        total += sum(map(int, found(_NETLINK_QUEUE, "netlink")))
    in_use = sum(map(int, found(_IN_USE, "sockstat", "sockstat6")))
    if in_use > _FEW_SOCKETS and not backlogs.are_empty(pid):
        total += sum(_SOCKET_BYTES + int(each, 16) for each in found(_UNACCEPTED, "tcp", "tcp6"))
    return total
