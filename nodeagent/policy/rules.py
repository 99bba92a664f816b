"""This module finds the rules of one layer that match a destination."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from nodeagent.model.errors import InvalidInputError
from nodeagent.model.hosts import as_address, split_port
from nodeagent.model.spec import Rule
from nodeagent.policy import paths

WEB_PORTS = (80, 443)

Match = tuple[int, Rule]
"""It holds a rule's index in its list, and the rule."""


class RuleSet:
    """A rule set is one layer's ordered rules, indexed by host so that their number costs nothing.

    Every `host` given to it must be normalised.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._by_host: dict[str, list[tuple[int, int | None]]] = defaultdict(list)
        for index, rule in enumerate(rules):
            host, port = split_port(rule.pattern)
            self._by_host[host].append((index, port))

    def in_play(self, host: str, port: int) -> list[Match]:
        """Returns the rules that match a destination, up to the first with no methods or paths."""
        found = []
        for index in sorted(self._covering(host, port)):
            found.append((index, self._rules[index]))
            if not self._rules[index].is_conditional:
                break
        return found

    def allowed_ports(self, host: str) -> set[int]:
        """Returns the ports that some allow rule covers, even if an earlier rule denies them."""
        named = {port for index, port in self._for_host(host) if self._rules[index].allow}
        return {port for each in named for port in ([each] if each else WEB_PORTS)}

    def refuse_shadowed(self) -> None:
        """Refuses a restricting rule that has no effect, since a broader rule allows everything."""
        for index, rule in enumerate(self._rules):
            if not (rule.allow and rule.governs):
                continue
            host, named = split_port(rule.pattern)
            for port in [named] if named else WEB_PORTS:
                last, broad = self.in_play(host, port)[-1]
                if last == index or not broad.allow or broad.is_conditional:
                    continue
                if last < index:
                    problem = f"is never reached, since egress[{last}] ({broad}) matches first; "
                    raise InvalidInputError(problem + "move it up", field=f"egress[{index}]")
                if not rule.websocket:
                    problem = f"restricts nothing, since egress[{last}] ({broad}) allows the rest; "
                    fix = f'add {{deny: "{rule.pattern}"}} between them'
                    raise InvalidInputError(problem + fix, field=f"egress[{index}]")

    def idle_denials(self) -> Iterator[str]:
        """Yields a warning for each deny rule that an earlier allow rule overrides."""
        for index, rule in enumerate(self._rules):
            if rule.deny:
                host, named = split_port(rule.deny)
                last, broad = self.in_play(host, named or 443)[-1]
                if last < index and broad.allow:
                    yield f"egress[{index}] ({rule}) loses to egress[{last}] ({broad}); move it up"

    def _covering(self, host: str, port: int) -> Iterator[int]:
        for index, named in self._for_host(host):
            if port == named if named else self._rules[index].deny or port in WEB_PORTS:
                yield index

    def _for_host(self, host: str) -> Iterator[tuple[int, int | None]]:
        for pattern in _patterns_of(host):
            yield from self._by_host.get(pattern, ())


def _patterns_of(host: str) -> Iterator[str]:
    yield host
    if not as_address(host):
        while host := host.partition(".")[2]:
            yield f"*.{host}"


def is_listed(patterns: Iterable[str], host: str, port: int, default_port: int | None) -> bool:
    """Whether a pattern matches. One with no port means `default_port`, or any if that is None."""
    fitting = set(_patterns_of(host))
    return any(
        name in fitting and (named or default_port or port) == port
        for name, named in map(split_port, patterns)
    )


def matches_request(rule: Rule, method: str, path: str) -> bool:
    if rule.methods and method not in rule.methods:
        return False
    loosely = rule.deny is not None
    return not rule.paths or any(paths.matches(g, path, loosely=loosely) for g in rule.paths)
