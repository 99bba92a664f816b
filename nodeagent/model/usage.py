"""What sandboxes have used over a period. proto/nodeagent/v1/usage.proto describes each field."""

import heapq
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
COUNTERS = ("wall_seconds", "cpu_seconds", "egress_sent_bytes", "egress_received_bytes", *TOKENS)
"""These only grow while a sandbox runs, and have the same names in its `Usage`."""
MAX_HOSTS = 1000


class HostTraffic(Struct, frozen=True):
    """A `HostTraffic` counts the bytes that sandboxes exchanged with one host."""

    sent_bytes: int = 0
    received_bytes: int = 0


class UsageTotal(Struct, frozen=True):
    """A `UsageTotal` is what some sandboxes have used together in a period."""

    wall_seconds: float = 0.0
    cpu_seconds: float = 0.0
    memory_byte_seconds: float = 0.0
    memory_peak_bytes: int = 0
    egress_sent_bytes: int = 0
    egress_received_bytes: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    hosts: dict[str, HostTraffic] = {}


class AgentUsage(Struct, frozen=True):
    """An `AgentUsage` is one agent's part of a `UsageReport`."""

    team: str
    agent: str
    purged: bool
    total: UsageTotal


class UsageReport(Struct, frozen=True):
    """A `UsageReport` tells what was used in a period, in all and by each agent."""

    since: datetime | None
    until: datetime | None
    total: UsageTotal
    agents: tuple[AgentUsage, ...]
    """They are sorted by team and name."""


def added(totals: Iterable[UsageTotal], max_hosts: int = MAX_HOSTS) -> UsageTotal:
    """Sums them up, and keeps the busiest hosts, busiest first."""
    parts, hosts = [*totals], dict[str, HostTraffic]()
    for host, more in (each for part in parts for each in part.hosts.items()):
        if known := hosts.get(host):
            sent, received = known.sent_bytes, known.received_bytes
            hosts[host] = HostTraffic(sent + more.sent_bytes, received + more.received_bytes)
        else:
            hosts[host] = more
    busiest = heapq.nlargest(
        max_hosts, hosts.items(), key=lambda each: each[1].sent_bytes + each[1].received_bytes
    )
    return UsageTotal(
        **{name: sum(getattr(each, name) for each in parts) for name in COUNTERS},
        memory_byte_seconds=sum(each.memory_byte_seconds for each in parts),
        memory_peak_bytes=max((each.memory_peak_bytes for each in parts), default=0),
        hosts=dict(busiest),
    )
