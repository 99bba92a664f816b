"""This module counts a sandbox's verdicts and bytes."""

from collections import Counter
from collections.abc import Callable

import msgspec

from nodeagent.ipc.proxy import MAX_VERDICTS, Traffic
from nodeagent.model.status import Decision, Verdict


class TrafficCounter:
    """A counter holds what one sandbox has done since the last report to the supervisor."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._clear()

    def _clear(self) -> None:
        self._verdicts = Counter[Verdict]()
        self._distinct = Counter[Decision]()
        self._totals = Counter[Decision]()
        self._injected = self._sent = self._received = 0

    def record(self, verdict: Verdict) -> None:
        self._totals[verdict.verdict] += 1
        self._injected += len(verdict.credentials)
        if verdict in self._verdicts:
            self._verdicts[verdict] += 1
        elif self._distinct[verdict.verdict] < MAX_VERDICTS:
            self._distinct[verdict.verdict] += 1
            self._verdicts[verdict] = 1
        self._on_change()

    def count_sent(self, size: int) -> None:
        self._sent += size
        self._on_change()

    def count_received(self, size: int) -> None:
        self._received += size
        self._on_change()

    def take(self, sandbox: str, serial: int = 0) -> Traffic:
        """Returns the counts as a report, and starts again from zero."""
        traffic = Traffic(
            sandbox,
            serial,
            tuple(msgspec.structs.replace(v, count=n) for v, n in self._verdicts.items()),
            allowed=self._totals[Decision.ALLOW],
            denied=self._totals[Decision.DENY],
            injected=self._injected,
            sent_bytes=self._sent,
            received_bytes=self._received,
        )
        self._clear()
        return traffic
