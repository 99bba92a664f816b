"""This module counts a sandbox's verdicts, bytes and tokens."""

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
from nodeagent.model.status import Verdict

_REMEMBERED_ALLOWS = 64


class HostCounter:
    """This holds the bytes that a sandbox has exchanged with one host since the last report."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.sent = self.received = 0

    def count_sent(self, size: int) -> None:
        if not self.sent:
            self._on_change()
        self.sent += size

    def count_received(self, size: int) -> None:
        if not self.received:
            self._on_change()
        self.received += size

    def take(self) -> HostBytes:
        counted, self.sent, self.received = HostBytes(self.sent, self.received), 0, 0
        return counted


class TrafficCounter:
    """A counter holds what one sandbox has done since the last report to the supervisor.

    It calls `on_change` when there is something to report. It also calls `on_news` if that should
    not wait: a denial, a destination that is new, a secret that was sent, or tokens.
    """

    def __init__(
        self, on_change: Callable[[], None], on_news: Callable[[], None] = lambda: None
    ) -> None:
        self._on_change = on_change
        self._on_news = on_news
        self._hosts: dict[str, HostCounter] = {}
        self._known_allows: set[Verdict] = set()
        self._clear()

    def _clear(self) -> None:
        self._verdicts: dict[Verdict, int] = {}
        self._distinct: dict[object, int] = {}
        self._allowed = self._denied = self._injected = 0
        self._tokens = Tokens()

    def record(self, verdict: Verdict) -> None:
        if verdict.allowed:
            self._allowed += 1
        else:
            self._denied += 1
        self._injected += len(verdict.credentials)
        if count := self._verdicts.get(verdict):
            self._verdicts[verdict] = count + 1
            return
        if (distinct := self._distinct.get(kind := kind_of_verdict(verdict), 0)) < MAX_VERDICTS:
            self._distinct[kind] = distinct + 1
            self._verdicts[verdict] = 1
        self._on_change()
        if verdict not in self._known_allows:
            self._on_news()
            if verdict.allowed and not verdict.credentials:
                if len(self._known_allows) == _REMEMBERED_ALLOWS:
                    self._known_allows.clear()
                self._known_allows.add(verdict)

    def for_host(self, host: str) -> HostCounter:
        if known := self._hosts.get(host):
            return known
        if len(self._hosts) >= MAX_HOSTS:
            host = OTHER_HOSTS
        return self._hosts.setdefault(host, HostCounter(self._on_change))

    def count_tokens(self, tokens: Tokens) -> None:
        self._tokens += tokens
        self._on_change()
        self._on_news()

    def take(self, sandbox: str, serial: int = 0) -> Traffic:
        """Returns the counts as a report, and starts again from zero."""
        hosts = {host: n.take() for host, n in self._hosts.items() if n.sent or n.received}
        traffic = Traffic(
            sandbox,
            serial,
            tuple(msgspec.structs.replace(v, count=n) for v, n in self._verdicts.items()),
            allowed=self._allowed,
            denied=self._denied,
            injected=self._injected,
            sent_bytes=sum(each.sent for each in hosts.values()),
            received_bytes=sum(each.received for each in hosts.values()),
            hosts=hosts,
            tokens=self._tokens,
        )
        self._clear()
        return traffic
