"""One layer's ordered rules, indexed so that a match costs the same for ten as for ten thousand."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nodeagent.model.hosts import as_address, split_port
from nodeagent.model.spec import Rule

WEB_PORTS = (80, 443)


class RuleSet:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._by_host: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
        for index, rule in enumerate(rules):
            host, port = split_port(rule.pattern)
            self._by_host[host].append((index, port))

    def first_match(self, host: str, port: int) -> tuple[int, Rule] | None:
        """The first rule that covers a destination, and its place. `host` is normalised."""
        matches = [
            index
            for index, rule_port in self._for_host(host)
            if _covers_port(self._rules[index], rule_port, port)
        ]
        return (min(matches), self._rules[min(matches)]) if matches else None

    def allows_some_port(self, host: str) -> bool:
        return any(self._rules[index].allow for index, _ in self._for_host(host))

    def _for_host(self, host: str) -> Iterator[tuple[int, int | None]]:
        yield from self._by_host.get(host, ())
        if as_address(host):
            return
        while host := host.partition(".")[2]:
            yield from self._by_host.get(f"*.{host}", ())


def _covers_port(rule: Rule, rule_port: int | None, port: int) -> bool:
    if rule_port is not None:
        return port == rule_port
    return rule.deny is not None or port in WEB_PORTS
