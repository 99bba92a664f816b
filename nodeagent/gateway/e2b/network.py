"""Narrows a key's egress rules as a request asks. Nothing here can widen them."""

import collections
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from nodeagent.gateway.e2b.messages import Message, not_supported
from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import quoted
from nodeagent.model.hosts import HostPattern, as_address, join_port, split_port
from nodeagent.model.spec import Rule

_EVERYTHING = {"0.0.0.0/0", "::/0"}

_Hosts = Annotated[list[Annotated[str, msgspec.Meta(max_length=256)]], msgspec.Meta(max_length=256)]


class Egress(Message):
    """These are the fields that both a new sandbox's network and an update of it have."""

    allow_out: _Hosts | None = None
    deny_out: _Hosts | None = None
    rules: object = None
    egress_proxy: object = None
    dns_servers: object = None


class NetworkUpdate(Egress):
    """This replaces what was asked before."""

    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")


class Network(Egress):
    """This is the `network` of a new sandbox."""

    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: object = None
    https_ports: object = None

    def check_ports(self) -> None:
        if self.allow_public_traffic:
            raise not_supported("network.allowPublicTraffic", "a port always needs its token")
        if self.expose_localhost_ports is False:
            raise not_supported("network.exposeLocalhostPorts", "every port is on loopback")
        if self.mask_request_host:
            raise not_supported("network.maskRequestHost", "the gateway sets no other Host")
        if self.https_ports:
            raise not_supported("network.httpsPorts", "the gateway speaks plain HTTP to a port")


def narrowed(rules: Sequence[Rule], asked: Egress, internet: bool | None) -> tuple[Rule, ...]:
    """As in E2B, `allowOut` makes exceptions to a denial of everything, and otherwise adds nothing.

    `rules` are all that the sandbox may have, with no `use` among them.
    """
    if asked.rules:
        raise not_supported("network.rules", "give the key's spec `credentials`")
    if asked.egress_proxy:
        raise not_supported("network.egressProxy", "all egress goes through the node's proxy")
    if asked.dns_servers:
        raise not_supported("network.dnsServers", "the node's proxy resolves every name")
    if some := {*(asked.deny_out or ())} - _EVERYTHING:
        problem = f"{quoted(min(some))} is not 0.0.0.0/0; deny that, and list hosts in allowOut"
        raise not_supported("network.denyOut", problem)
    allowed = {*(asked.allow_out or ())}
    kept = _only_for(rules, {_host(each) for each in allowed - _EVERYTHING})
    is_closed = (asked.deny_out or internet is False) and not allowed & _EVERYTHING
    return kept if is_closed else (*rules,)


def _only_for(rules: Sequence[Rule], hosts: set[str]) -> tuple[Rule, ...]:
    """Keeps the order, the denials, the ports and the conditions, and narrows only the hosts."""
    within = collections.defaultdict(list)
    for host in sorted(hosts):
        for pattern in _covering(host):
            within[pattern].append(host)
    kept, unmet = [], set(hosts)
    for rule in rules:
        host, port = split_port(rule.pattern)
        if rule.deny:
            kept.append(rule)
        elif wider := hosts.intersection(_covering(host)):
            kept.append(rule)
            unmet -= wider.union(within[host])
        else:
            kept += [replace(rule, allow=HostPattern(join_port(e, port))) for e in within[host]]
            unmet -= {*within[host]}
    if unmet:
        problem = f"the key's egress rules do not allow {quoted(min(unmet))}"
        raise HttpError(403, problem, param="network.allowOut")
    return (*dict.fromkeys(kept),) if hosts else ()


def _covering(host: str) -> Iterator[str]:
    """Yields each pattern that matches all that this one does."""
    yield host
    parts = [] if as_address(host) else host.split(".")
    for start in range(2 if host.startswith("*") else 1, len(parts)):
        yield ".".join(["*", *parts[start:]])


def _host(text: str) -> str:
    try:
        host, port = split_port(HostPattern.parse(text.removesuffix("/32")))
    except ValueError as error:
        raise HttpError(400, str(error), param="network.allowOut") from None
    if port:
        raise HttpError(400, f"{quoted(text)} has a port; remove it", param="network.allowOut")
    return host
