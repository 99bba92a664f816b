"""The gateway's config file. docs/gateway.md describes each key."""

import ipaddress

import msgspec

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.hosts import Endpoint, normal_host, split_port
from nodeagent.model.names import Name
from nodeagent.model.spec import Section
from nodeagent.model.units import GI, MI, Count, Duration, Size

BASE_TEMPLATE = "base"
"""This names a key's own spec."""


class Domain(str):
    """This is the name beneath which `api` and each `PORT-ID` lead to the gateway."""

    @classmethod
    def parse(cls, text: str) -> "Domain":
        return cls(normal_host(text.strip()))


class GatewayTls(Section, frozen=True):
    """These are the PEM files with which the gateway serves HTTPS."""

    cert: HostPath
    key: HostPath


class KeyEntry(Section, frozen=True):
    """An entry gives the file of one API key, the agent that it acts as, and its spec."""

    file: HostPath
    agent: Name
    spec: HostPath | None = None


class Limits(Section, frozen=True):
    """Limits bound what the gateway's callers can make it hold."""

    body: Size = Size(4 * MI)
    upload: Size = Size(GI)
    requests: Count = Count(256)
    """The open requests, streams and WebSockets of each key."""
    connections: Count = Count(4096)
    stall: Duration = Duration(30)
    port_timeout: Duration = Duration(300)
    """How long a server in a sandbox may leave a forwarded request without an answer."""


class GatewayConfig(Section, frozen=True):
    """This is the whole of a gateway's config file."""

    keys: tuple[KeyEntry, ...]
    listen: Endpoint = Endpoint("127.0.0.1:8080")
    tls: GatewayTls | None = None
    templates: dict[Name, HostPath] = msgspec.field(default_factory=dict)
    domain: Domain | None = None
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        if not (self.tls or _is_loopback(split_port(self.listen)[0])):
            problem = f"{self.listen} is not loopback, so keys would travel unencrypted; add `tls`"
            raise InvalidInputError(problem, field="listen")
        if not self.keys:
            problem = "is empty; add one like {file: helper.key, agent: helper}"
            raise InvalidInputError(problem, field="keys")
        first_of: dict[str, int] = {}
        for index, key in enumerate(self.keys):
            if (first := first_of.setdefault(key.agent, index)) != index:
                problem = f"{key.agent} is the agent of keys[{first}] too; give each key its own"
                raise InvalidInputError(problem, field=f"keys[{index}].agent")
        if BASE_TEMPLATE in self.templates:
            problem = "is each key's own spec; choose another name"
            raise InvalidInputError(problem, field=f"templates.{BASE_TEMPLATE}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
