"""Host names, addresses and patterns, normalised in one way for every part that compares them."""

import ipaddress
import re
from typing import Self

from nodeagent.model.errors import quoted

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
# The C library reads 127.1 and 0x7f000001 as addresses, so they must not pass for names.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")


def as_address(host: str) -> IPAddress | None:
    """Returns the address that `host` spells, if any. A mapped IPv4 address comes back as IPv4."""
    if "%" in host or not (":" in host or host[-1:].isdigit()):
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def normal_host(text: str) -> str:
    """Returns a name in lower-case ASCII with no final dot, or an address in its shortest form."""
    if address := as_address(text.removesuffix(".")):
        return str(address)
    name = (text if text.isascii() else _to_ascii(text)).lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError(f"{quoted(text)} is not a host name or an IP address")
    if _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]):
        raise ValueError(f"{quoted(text)} is not an IP address in its usual form")
    return name


def _to_ascii(name: str) -> str:
    import idna  # Its tables take long to load, and few names need them.

    try:
        return idna.encode(name[:1024], uts46=True).decode()
    except UnicodeError as error:
        raise ValueError(f"{quoted(name)} is not a valid international name") from error


def split_port(text: str) -> tuple[str, int | None]:
    """Splits `host`, `host:port` or `[IPv6]:port`, and leaves the host as it was written."""
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", text):
        host, port = bracketed.groups()
    elif text.count(":") == 1:
        host, port = text.split(":")
    else:
        host, port = text, None
    if port is None:
        return host, None
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError(f"{quoted(port)} is not a port; write a number from 1 to 65535")
    return host, int(port)


def join_port(host: str, port: int | None) -> str:
    if port is None:
        return host
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class HostPattern(str):
    """This is what a rule matches: `host`, `*.suffix` or an address, with or without a port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if "/" in text:
            raise ValueError(
                f"{quoted(text)} is a URL or a range; write one host, like api.example.com:8443"
            )
        host, port = split_port(text.strip())
        wildcard = "*." if host.startswith("*.") else ""
        host = host.removeprefix(wildcard)
        if host == "*" or (wildcard and not host):
            raise ValueError('a bare * would match every host; name a domain, like "*.example.com"')
        if "*" in host or (wildcard and as_address(normal_host(host))):
            raise ValueError(f'{quoted(text)}: a * goes only before a domain, like "*.example.com"')
        return cls(join_port(wildcard + normal_host(host), port))


class HostName(str):
    """This is one host name, with no wildcard or port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        host = normal_host(text.strip())
        if as_address(host):
            raise ValueError(f"{quoted(text)} is an address; write a name, like api.example.com")
        return cls(host)


class Address(str):
    """This is one IP address."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (address := as_address(text.strip())):
            raise ValueError(f"{quoted(text)} is not an IP address; write one like 10.20.0.5")
        return cls(address)


class AddressRange(str):
    """This is a network in CIDR form."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            interface = ipaddress.ip_interface(text.strip())
        except ValueError:
            raise ValueError(f"{quoted(text)} is no range; write one like 10.20.0.0/16") from None
        if interface.ip != interface.network.network_address:
            raise ValueError(f"{quoted(text)} has host bits set; write {interface.network}")
        return cls(interface.network)


class Endpoint(str):
    """This is the `HOST:PORT` at which a TCP server listens."""

    @classmethod
    def parse(cls, text: str) -> Self:
        host, port = split_port(text.strip())
        if port is None:
            raise ValueError(f"{quoted(text)} is not HOST:PORT; write one like 127.0.0.1:9464")
        return cls(join_port(normal_host(host or "0.0.0.0"), port))
