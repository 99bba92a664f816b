"""This module knows the ways in which a sandbox's own address is spelled.

Such an address means the sandbox, and never the node. Most programs reach it without the proxy,
which connects the others back to it.
"""

import contextlib
import socket
from ipaddress import IPv4Address, ip_address

from nodeagent.model.hosts import IPAddress, as_address, normal_host
from nodeagent.model.listeners import INNER_IPV4, INNER_IPV6, OWN_IPV4, OWN_IPV6
from nodeagent.model.plan import HOSTNAME

_LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))
_NAMES = ("localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback", HOSTNAME)

NO_PROXY = ",".join(
    [
        *("localhost", "127.0.0.1", "::1", HOSTNAME, ".localhost", "localhost.", f"{HOSTNAME}."),
        *("localhost.localdomain", "ip6-localhost", "ip6-loopback", "0.0.0.0", "::"),
        *(OWN_IPV4, OWN_IPV6, INNER_IPV4, INNER_IPV6, "127.0.0.0/8"),
        # These are the likely ones, for clients that know no ranges.
        *("0:0:0:0:0:0:0:1", "::ffff:127.0.0.1"),
        *("127.1", "127.0.1.1", *(f"127.0.0.{number}" for number in range(2, 10))),
    ]
)
"""It cannot have `[::1]`, the only form that urllib knows, since httpx then refuses to start."""


def destination_host(text: str) -> str:
    """Works as `normal_host`, but also reads the C library's forms of loopback, such as 127.1."""
    try:
        return normal_host(text)
    except ValueError:
        with contextlib.suppress(OSError, ValueError):
            if text.isprintable() and " " not in text:
                address = IPv4Address(socket.inet_aton(text))
                if address.is_loopback or address.is_unspecified:
                    return str(address)
        raise


def own_addresses_of(host: str) -> tuple[IPAddress, ...]:
    """Returns the sandbox's addresses that a normalised host means, or none if it means another."""
    if address := as_address(host):
        if address.is_unspecified:  # Linux connects it to loopback.
            return (_LOOPBACK[address.version == 6],)
        return (address,) if address.is_loopback or host in (OWN_IPV4, OWN_IPV6) else ()
    return _LOOPBACK if host in _NAMES or host.endswith(".localhost") else ()
