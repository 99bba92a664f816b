"""This module classifies IP addresses.

The table is explicit because Python's `is_global` and `is_private` differ between versions and call
some of these public. The ranges come from IANA's special-purpose address registries.
"""

import enum
import functools
from ipaddress import IPv4Address, IPv6Address, ip_network

from nodeagent.model.hosts import IPAddress


class Kind(enum.Enum):
    """An address's kind decides what the operator must do before a sandbox may reach it.

    A PUBLIC address needs nothing, a PRIVATE one needs its range in `network.private`, and a LOCAL
    one needs a name in `network.hosts`. No setting opens a NEVER address.
    """

    PUBLIC = enum.auto()
    PRIVATE = enum.auto()
    LOCAL = enum.auto()
    NEVER = enum.auto()


_METADATA = "a cloud metadata endpoint"
# The first row that holds an address decides.
_TABLE = [
    (ip_network(network), kind, description)
    for network, kind, description in (
        ("169.254.169.254/32", Kind.NEVER, _METADATA),
        ("100.100.100.200/32", Kind.NEVER, _METADATA),  # Alibaba
        ("168.63.129.16/32", Kind.NEVER, _METADATA),  # Azure
        ("192.0.0.192/32", Kind.NEVER, _METADATA),  # Oracle
        ("fd00:ec2::/32", Kind.NEVER, _METADATA),  # AWS
        ("fd20:ce::254/128", Kind.NEVER, _METADATA),  # Google
        ("fd00:c1::a9fe:a9fe/128", Kind.NEVER, _METADATA),  # Oracle
        ("fd00:a9fe:a9fe::1/128", Kind.NEVER, _METADATA),  # Akamai
        ("fd00:42::42/128", Kind.NEVER, _METADATA),  # Scaleway
        ("169.254.0.0/16", Kind.NEVER, "link-local"),
        ("fe80::/10", Kind.NEVER, "link-local"),
        ("224.0.0.0/4", Kind.NEVER, "multicast"),
        ("ff00::/8", Kind.NEVER, "multicast"),
        ("255.255.255.255/32", Kind.NEVER, "broadcast"),
        ("0.0.0.0/8", Kind.NEVER, "unspecified"),  # Linux connects 0.0.0.0 to loopback.
        ("::/128", Kind.NEVER, "unspecified"),
        ("127.0.0.0/8", Kind.LOCAL, "loopback"),
        ("::1/128", Kind.LOCAL, "loopback"),
        ("10.0.0.0/8", Kind.PRIVATE, "private"),
        ("172.16.0.0/12", Kind.PRIVATE, "private"),
        ("192.168.0.0/16", Kind.PRIVATE, "private"),
        ("100.64.0.0/10", Kind.PRIVATE, "private"),
        ("fc00::/7", Kind.PRIVATE, "private"),
        # No public host has these, and some sites use them as more private space.
        ("192.0.0.0/24", Kind.PRIVATE, "reserved"),
        ("192.0.2.0/24", Kind.PRIVATE, "reserved"),
        ("192.88.99.0/24", Kind.PRIVATE, "reserved"),
        ("198.18.0.0/15", Kind.PRIVATE, "reserved"),
        ("198.51.100.0/24", Kind.PRIVATE, "reserved"),
        ("203.0.113.0/24", Kind.PRIVATE, "reserved"),
        ("240.0.0.0/4", Kind.PRIVATE, "reserved"),
        ("2001::/23", Kind.PRIVATE, "reserved"),
        ("2001:db8::/32", Kind.PRIVATE, "reserved"),
        ("3fff::/20", Kind.PRIVATE, "reserved"),
        ("0.0.0.0/0", Kind.PUBLIC, "public"),
        ("2000::/3", Kind.PUBLIC, "public"),
        ("::/0", Kind.PRIVATE, "reserved"),
    )
]

# Mapped, compatible, translated, and NAT64's well-known and local prefixes.
_IPV4_AT_THE_END = [
    ip_network(prefix)
    for prefix in ("::ffff:0:0/96", "::/96", "::ffff:0:0:0/96", "64:ff9b::/96", "64:ff9b:1::/96")
]


def unwrap(address: IPAddress) -> IPAddress:
    """Returns the IPv4 address that an IPv6 address embeds, or else the address itself."""
    if not isinstance(address, IPv6Address) or int(address) <= 1:
        return address
    if any(address in prefix for prefix in _IPV4_AT_THE_END):
        return IPv4Address(address.packed[-4:])
    if address.teredo:
        return address.teredo[1]
    return address.sixtofour or address


@functools.lru_cache(1024)
def classify(address: IPAddress) -> tuple[Kind, str]:
    """Returns the kind of an unwrapped address, and a description such as "link-local"."""
    return next((kind, words) for network, kind, words in _TABLE if address in network)
