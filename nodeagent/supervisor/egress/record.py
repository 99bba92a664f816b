"""All that the proxy has reported about one sandbox."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from nodeagent.ipc.proxy import (
    MAX_HOSTS,
    MAX_VERDICTS,
    OTHER_HOSTS,
    HostBytes,
    Traffic,
    kind_of_verdict,
)
from nodeagent.model.status import Verdict

_VERDICTS_IN_A_PIECE = 16


def in_pieces(traffic: Traffic) -> Iterator[Traffic]:
    """Splits a report into small ones that add up to it, each counting the verdicts it lists."""
    while len(traffic.verdicts) > _VERDICTS_IN_A_PIECE:
        listed = traffic.verdicts[:_VERDICTS_IN_A_PIECE]
        denied = min(sum(each.count for each in listed if not each.allowed), traffic.denied)
        injected = min(sum(each.count * len(each.credentials) for each in listed), traffic.injected)
        yield Traffic(traffic.sandbox, verdicts=listed, denied=denied, injected=injected)
        traffic = msgspec.structs.replace(
            traffic,
            verdicts=traffic.verdicts[_VERDICTS_IN_A_PIECE:],
            denied=traffic.denied - denied,
            injected=traffic.injected - injected,
        )
    yield traffic


class EgressRecord:
    """The record sums up a sandbox's traffic, and counts a bounded number of distinct verdicts."""

    def __init__(self, on_new_verdict: Callable[[Verdict], None]) -> None:
        self._on_new_verdict = on_new_verdict
        self._counts = Counter[Verdict]()
        self._distinct = Counter[object]()
        self.totals = {
            "egress_sent_bytes": 0,
            "egress_received_bytes": 0,
            "egress_allowed": 0,
            "egress_denied": 0,
            "credentials_injected": 0,
            "input_tokens": 0,
            "output_tokens": 0,
            "cached_tokens": 0,
            "reasoning_tokens": 0,
        }
        """Fields of `Usage`."""
        self.hosts: dict[str, HostBytes] = {}

    def add(self, traffic: Traffic) -> None:
        self.totals["egress_sent_bytes"] += traffic.sent_bytes
        self.totals["egress_received_bytes"] += traffic.received_bytes
        self.totals["egress_allowed"] += traffic.allowed
        self.totals["egress_denied"] += traffic.denied
        self.totals["credentials_injected"] += traffic.injected
        self.totals["input_tokens"] += traffic.tokens.input
        self.totals["output_tokens"] += traffic.tokens.output
        self.totals["cached_tokens"] += traffic.tokens.cached
        self.totals["reasoning_tokens"] += traffic.tokens.reasoning
        for host, more in traffic.hosts.items():
            key = host if host in self.hosts or len(self.hosts) < MAX_HOSTS else OTHER_HOSTS
            so_far = self.hosts.get(key, HostBytes())
            self.hosts[key] = HostBytes(so_far.sent + more.sent, so_far.received + more.received)
        for reported in traffic.verdicts:
            verdict = msgspec.structs.replace(reported, count=1)
            if verdict not in self._counts:
                if self._distinct[kind := kind_of_verdict(verdict)] == MAX_VERDICTS:
                    continue
                self._distinct[kind] += 1
                self._on_new_verdict(verdict)
            self._counts[verdict] += reported.count

    def verdicts(self) -> list[Verdict]:
        return [msgspec.structs.replace(each, count=n) for each, n in self._counts.items()]
