"""Bounds how fast each team can make the trail grow, since all teams share its volume."""

import time
from collections.abc import Callable

from nodeagent.model.config import Config
from nodeagent.model.errors import LimitError, NodeagentError

TO_START, TO_FINISH = 1, 2
"""A team may have used this many quotas and still start work, or wind down what it has started."""
_MOST_OWED = 3
"""Otherwise a lowered quota could shut a team out for months."""
_DAY_SECONDS = 86_400


class AuditQuotas:
    """This counts each team's bytes of rows. The count falls by one `quota.audit` a day."""

    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._counted: dict[str, tuple[float, float]] = {}
        """The bytes of each team, and the time at which that was so."""

    def charge(self, agent: str, size: int) -> None:
        team, quota = self._quota_for(agent)
        if quota:
            now = time.monotonic()
            self._counted[team] = self._used(team, quota, now) + size, now

    def require_room(
        self, agent: str, quotas: int = TO_START, error: type[NodeagentError] = LimitError
    ) -> None:
        team, quota = self._quota_for(agent)
        if quota and self._used(team, quota, time.monotonic()) >= quotas * quota:
            problem = f"the team {team} has used its audit quota of {quota} a day on this node"
            raise error(problem, metadata={"quota": "audit"})

    def _quota_for(self, agent: str) -> tuple[str, int | None]:
        team = (config := self._config()).team_of(agent)
        return team, config.quota_of(team).audit if team else None

    def _used(self, team: str, quota: int, now: float) -> float:
        size, then = self._counted.get(team, (0, now))
        return max(min(size, _MOST_OWED * quota) - quota * (now - then) / _DAY_SECONDS, 0)
