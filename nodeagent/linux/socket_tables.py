"""Reads from /proc the memory in sockets for which the kernel charges no cgroup.

That is the data of TCP connections that have not been accepted, and the queues of netlink sockets.
To list a namespace's TCP connections, the kernel walks a table of the whole host. That takes
milliseconds even if there are none, so it is avoided where it can be.
"""

import contextlib
import re
from collections.abc import Iterator

_FEW_SOCKETS = 8
"""So many may go unread, since they cannot hold much."""
_SOCKET_BYTES = 2048
"""About what the kernel needs for a TCP socket that holds nothing."""
_PIECE_BYTES = 32 * 1024
_LESS_THAN_A_LINE = 128
_LISTEN = b"0A"
_MANY_LISTENERS = 256
"""Past so many, it is quicker to read the whole table in large pieces."""
_NETLINK_QUEUE = re.compile(rb"^(?:\S+ +){4}(\d+) ", re.MULTILINE)
_IN_USE = re.compile(rb"^TCP6?: inuse (\d+)", re.MULTILINE)
# In /proc/net/tcp, a socket that is ESTABLISHED or in CLOSE_WAIT and has no inode is unaccepted.
_UNACCEPTED = re.compile(rb" 0[18] [0-9A-F]{8}:([0-9A-F]{8}) \S+ \S+ +\d+ +\d+ 0 ")


def uncharged_bytes(pid: int) -> int:
    """Returns what no cgroup is charged for, in the network namespace of that process."""
    net = f"/proc/{pid}/net"
    total, counted = sum(map(int, _found(_NETLINK_QUEUE, f"{net}/netlink"))), 0
    in_use = {
        f"{net}/tcp{family}": sum(map(int, _found(_IN_USE, f"{net}/sockstat{family}")))
        for family in ("", "6")
    }
    for table in sorted(in_use, key=in_use.__getitem__):
        counted += in_use[table]
        if counted > _FEW_SOCKETS and _may_have_backlog(table):
            total += sum(_SOCKET_BYTES + int(each, 16) for each in _found(_UNACCEPTED, table))
    return total


def _found(pattern: re.Pattern[bytes], table: str) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), open(table, "rb") as file:  # IPv6 may be absent.
        # In pieces, since a search holds the interpreter's lock and a table may be long.
        while lines := file.readlines(_PIECE_BYTES):
            yield from pattern.findall(b"".join(lines))


def _may_have_backlog(table: str) -> bool:
    """Reads only the listeners, which come first. Each shows how many connections wait for it."""
    # The kernel walks only as far as it must to fill the buffer.
    with open(table, "rb", buffering=_LESS_THAN_A_LINE) as file:
        file.readline()
        for count, line in enumerate(file):
            state, queues = line.split()[3:5]
            if state != _LISTEN:
                return False
            if int(queues.partition(b":")[2], 16) or count > _MANY_LISTENERS:
                return True
    return False
