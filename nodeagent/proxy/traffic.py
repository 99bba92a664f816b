"""This module counts a sandbox's verdicts, bytes and tokens."""

from collections import Counter
from collections.abc import Callable

import msgspec

from nodeagent.ipc.proxy import (
    MAX_HOSTS,
    MAX_VERDICTS,
    OTHER_HOSTS,
    HostBytes,
    Tokens,
    Traffic,
    kind_of_verdict,
)
from nodeagent.model.status import Decision, Verdict


class HostCounter:
    """This holds the bytes that a sandbox has exchanged with one host since the last report."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.sent = self.received = 0

    def count_sent(self, size: int) -> None:
        self.sent += size
        self._on_change()

    def count_received(self, size: int) -> None:
        self.received += size
        self._on_change()

    def take(self) -> HostBytes:
        counted, self.sent, self.received = HostBytes(self.sent, self.received), 0, 0
        return counted


class TrafficCounter:
    """A counter holds what one sandbox has done since the last report to the supervisor."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._hosts: dict[str, HostCounter] = {}
        self._clear()

    def _clear(self) -> None:
        self._verdicts = Counter[Verdict]()
        self._distinct = Counter[object]()
        self._totals = Counter[Decision]()
        self._injected = 0
        self._tokens = Tokens()

    def record(self, verdict: Verdict) -> None:
        self._totals[verdict.verdict] += 1
        self._injected += len(verdict.credentials)
        if verdict in self._verdicts:
            self._verdicts[verdict] += 1
        elif self._distinct[kind := kind_of_verdict(verdict)] < MAX_VERDICTS:
            self._distinct[kind] += 1
            self._verdicts[verdict] = 1
        self._on_change()

    def for_host(self, host: str) -> HostCounter:
        if host not in self._hosts and len(self._hosts) >= MAX_HOSTS:
            host = OTHER_HOSTS
        return self._hosts.setdefault(host, HostCounter(self._on_change))

    def count_tokens(self, tokens: Tokens) -> None:
        self._tokens += tokens
        self._on_change()

    def take(self, sandbox: str, serial: int = 0) -> Traffic:
        """Returns the counts as a report, and starts again from zero."""
        hosts = {host: n.take() for host, n in self._hosts.items() if n.sent or n.received}
        traffic = Traffic(
            sandbox,
            serial,
            tuple(msgspec.structs.replace(v, count=n) for v, n in self._verdicts.items()),
            allowed=self._totals[Decision.ALLOW],
            denied=self._totals[Decision.DENY],
            injected=self._injected,
            sent_bytes=sum(each.sent for each in hosts.values()),
            received_bytes=sum(each.received for each in hosts.values()),
            hosts=hosts,
            tokens=self._tokens,
        )
        self._clear()
        return traffic
