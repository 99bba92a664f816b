"""Which ended sandboxes the node remembers, with each bound shared out between teams.

Past a bound, the team that has the most of what is bounded gives way. So a team never loses a
result to another while it has no more than an equal share.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodeagent.model.config import Retention
from nodeagent.model.units import MI
from nodeagent.supervisor.node.ended import EndedSandbox

MAX_RECORD_BYTES = 64 * MI
"""This bounds the commands and verdicts of all ended sandboxes together."""


class _Weight(NamedTuple):
    """A weight is what one ended sandbox counts for under each bound."""

    sandboxes: int
    output: int
    record: int


class Retained:
    """This holds the ended sandboxes, and says which of them to forget."""

    def __init__(self, retention: Callable[[], Retention]) -> None:
        self._retention = retention
        self._by_id: dict[str, EndedSandbox] = {}
        self._by_team: dict[str, dict[str, _Weight]] = defaultdict(dict)
        self._totals = [Counter[str]() for _ in _Weight._fields]

    def __iter__(self) -> Iterator[EndedSandbox]:
        """Gives them in the order in which they ended."""
        return iter(self._by_id.values())

    def get(self, sandbox_id: str) -> EndedSandbox | None:
        return self._by_id.get(sandbox_id)

    def add(self, sandbox: EndedSandbox) -> list[EndedSandbox]:
        """Returns those that it has forgotten to make room. The newest is never among them."""
        self._by_id[sandbox.id] = sandbox
        self.weigh(sandbox)
        retention, forgotten = self._retention(), []
        bounds = _Weight(retention.ended, retention.ended_output, MAX_RECORD_BYTES)
        for kind, bound in enumerate(bounds):
            while self._totals[kind].total() > bound and (victim := self._victim(kind, sandbox)):
                forgotten.append(self._by_id.pop(victim))
                self._set_weight(forgotten[-1], None)
        return forgotten

    def remove(self, sandbox: EndedSandbox) -> None:
        if self._by_id.pop(sandbox.id, None):
            self._set_weight(sandbox, None)

    def weigh(self, sandbox: EndedSandbox) -> None:
        """Notes what it takes now, as after its output has been shed."""
        if sandbox.id in self._by_id:
            self._set_weight(sandbox, _Weight(1, sandbox.output.size, sandbox.record_size))

    def _set_weight(self, sandbox: EndedSandbox, weight: _Weight | None) -> None:
        team, nothing = sandbox.summary.team, _Weight(0, 0, 0)
        before = self._by_team[team].get(sandbox.id, nothing)
        for totals, old, new in zip(self._totals, before, weight or nothing, strict=True):
            totals[team] += new - old
        if weight:
            self._by_team[team][sandbox.id] = weight
        else:
            del self._by_team[team][sandbox.id]

    def _victim(self, kind: int, newest: EndedSandbox) -> str | None:
        """Picks the heaviest team's oldest, but passes over any that would free little."""
        team, total = self._totals[kind].most_common(1)[0]
        weights = self._by_team[team]
        others = total - (weights[newest.id][kind] if newest.id in weights else 0)
        if others:
            least = others / len(weights)
            return next(id_ for id_, each in weights.items() if each[kind] >= least)
        # All of that team's is in the newest, which no other team has to pay for in bytes.
        return next((id_ for id_ in self._by_id if id_ != newest.id), None) if not kind else None
