"""Sends a sandbox's TCP and DNS to the proxy's listeners, whatever address they were meant for.

The messages come ready-made from `capture_encoder`, which describes them.
"""

import errno
import os
import socket
import struct

import msgspec

from nodeagent.launcher.steps import step
from nodeagent.model.launcher_messages import STEP_CAPTURE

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
    families = [family for family in (socket.AF_INET, socket.AF_INET6) if _add_address(family)]
    with step(STEP_CAPTURE), _netlink(_NETLINK_NETFILTER) as netfilter:
        for family in families:
            _replay(netfilter, _MESSAGES[family.name]["firewall"])
    return families


def _add_address(family: socket.AddressFamily) -> bool:
    with step("give loopback its addresses"), _netlink(socket.NETLINK_ROUTE) as routing:
        try:
            _replay(routing, _MESSAGES[family.name]["addressing"])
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
    for message in messages:
        if _HEADER.unpack_from(message)[2] & _NLM_F_ACK:
            (failure,) = struct.unpack_from("i", kernel.recv(4096), _HEADER.size)
            if failure:
                raise OSError(-failure, os.strerror(-failure))
