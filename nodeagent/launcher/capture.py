"""Sends a sandbox's TCP and DNS to the proxy's listeners, whatever address they were meant for.

The messages come ready-made from `capture_encoder`, which describes them.
"""

import contextlib
import errno
import os
import socket
import struct

import msgspec

from nodeagent.ipc.launcher import INNER_NETWORK_FD, Step
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_NETLINK_NETFILTER = 12
_HEADER = struct.Struct("IHHII")
_NLM_F_ACK = 0x4
_NO_IPV6 = (errno.EACCES, errno.EOPNOTSUPP, errno.EAFNOSUPPORT)


def _load() -> dict[str, dict[str, list[bytes]]]:
    with open(os.path.join(os.path.dirname(__file__), "capture.json"), "rb") as file:
        families = msgspec.json.decode(file.read())
    return {
        family: {part: [*map(bytes.fromhex, messages)] for part, messages in parts.items()}
        for family, parts in families.items()
    }


_MESSAGES = _load()


def redirect_everything() -> list[socket.AddressFamily]:
    """Returns the families that this kernel has. One that it lacks has no route, so no way out."""
    with _netlink(socket.NETLINK_ROUTE) as routing:
        families = [family for family in _FAMILIES if _add_address(routing, family, "addressing")]
    return _load_rules(families, "firewall")


def redirect_from(inner: int) -> list[socket.AddressFamily]:
    """The same for all that comes from that namespace, over a veth that ends here."""
    with step(Step.MAKE_VETH), _netlink(socket.NETLINK_ROUTE) as here:
        home = os.open("/proc/self/ns/net", os.O_RDONLY)
        syscalls.setns(inner, syscalls.CLONE_NEWNET)
        there = _netlink(socket.NETLINK_ROUTE)
        syscalls.setns(home, syscalls.CLONE_NEWNET)
        os.dup2(inner, INNER_NETWORK_FD)
        _replay(here, _MESSAGES["veth"]["outer"])
        with there:
            _replay(there, _MESSAGES["veth"]["inner"])
            families = [family for family in _FAMILIES if _add_address(here, family, "outer")]
            for family in families:
                _replay(there, _MESSAGES[family.name]["inner"])
    return _load_rules(families, "gateway")


def _load_rules(families: list[socket.AddressFamily], part: str) -> list[socket.AddressFamily]:
    with step(Step.LOAD_FIREWALL), _netlink(_NETLINK_NETFILTER) as netfilter:
        for family in families:
            _replay(netfilter, _MESSAGES[family.name][part])
    return families


def _add_address(routing: socket.socket, family: socket.AddressFamily, part: str) -> bool:
    with step(Step.ADD_ADDRESSES):
        try:
            _replay(routing, _MESSAGES[family.name][part])
        except OSError as error:
            if family == socket.AF_INET6 and error.errno in _NO_IPV6:
                return False
            raise
    return True


def _netlink(protocol: int) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)


def _replay(kernel: socket.socket, messages: list[bytes]) -> None:
    """The kernel has answered by the time that `send` returns, so a missing answer is an error."""
    kernel.send(b"".join(messages))
    failure = 0
    for message in messages:
        if _HEADER.unpack_from(message)[2] & _NLM_F_ACK:
            with contextlib.suppress(*[BlockingIOError] * bool(failure)):  # A batch may end early.
                (answer,) = struct.unpack_from("i", kernel.recv(4096), _HEADER.size)
                failure = failure or answer
    if failure:
        raise OSError(-failure, os.strerror(-failure))
