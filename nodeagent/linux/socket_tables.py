"""Reads from /proc the memory in sockets for which the kernel charges no cgroup.

That is the data of TCP connections that have not been accepted, and the queues of netlink sockets.
"""

import re
from pathlib import Path

_FEW_SOCKETS = 8
_SOCKET_BYTES = 2048
"""About what the kernel needs for a TCP socket that holds nothing."""
_IN_USE = re.compile(rb"^TCP6?: inuse (\d+)", re.MULTILINE)
# In /proc/net/tcp, a socket that is ESTABLISHED or in CLOSE_WAIT and has no inode is unaccepted.
_UNACCEPTED = re.compile(rb" 0[18] [0-9A-F]{8}:([0-9A-F]{8}) \S+ \S+ +\d+ +\d+ 0 ")


def uncharged_bytes(pid: int) -> int:
    """Returns what no cgroup is charged for, in the network namespace of that process."""

    def table(name: str) -> bytes:
        try:
            return Path(f"/proc/{pid}/net/{name}").read_bytes()
        except FileNotFoundError:  # The kernel may have no IPv6.
            return b""

    total = sum(int(line.split()[4]) for line in table("netlink").splitlines()[1:])
    # To list TCP sockets the kernel walks a table of the whole host, which takes milliseconds.
    if sum(map(int, _IN_USE.findall(table("sockstat") + table("sockstat6")))) > _FEW_SOCKETS:
        queues = _UNACCEPTED.findall(table("tcp") + table("tcp6"))
        total += sum(_SOCKET_BYTES + int(each, 16) for each in queues)
    return total
