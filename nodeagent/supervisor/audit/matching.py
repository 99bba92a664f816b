"""Picks out the lines that a filter wants. Most others are rejected without being decoded."""

import json
import re
from collections.abc import Callable, Iterator

import msgspec

from nodeagent.model.governance import EVENT_PREFIX, AuditFilter
from nodeagent.model.labels import has_all
from nodeagent.supervisor.audit.chain import TIME_PREFIX, timestamp

_AGENT = re.compile(rb'"agent": ?"([^"]{0,128})"')
_REMEMBERED_AGENTS = 1000


class _Keys(msgspec.Struct):
    """These are the fields of a row by which it is filtered."""

    time: str
    event: str
    sandbox: str
    agent: str
    labels: dict[str, str] = {}


_decode = msgspec.json.Decoder(_Keys).decode


class Matcher:
    """A matcher holds a filter, along with bytes that every line that it wants must contain."""

    def __init__(
        self,
        wanted: AuditFilter,
        may_see: Callable[[str], bool] = lambda _: True,
        containing: str = "",
    ) -> None:
        """`may_see` is given a row's agent."""
        self.since = wanted.since
        self._wanted = wanted
        self._ask = may_see
        self._visible: dict[str, bool] = {}
        self._since = timestamp(wanted.since) if wanted.since else ""
        self._until = timestamp(wanted.until) if wanted.until else "~"
        self._events = tuple(f"{EVENT_PREFIX}{event}." for event in wanted.events)
        texts = filter(None, (containing, wanted.sandbox, wanted.agent, *wanted.labels))
        self._all_of = [json.dumps(text).encode() for text in texts]
        self._any_of = [f'"{EVENT_PREFIX}{event}'.encode() for event in wanted.events]

    def forget_permissions(self) -> None:
        """Has `may_see` asked again, since the config may have changed."""
        self._visible.clear()

    def matches(self, lines: bytes) -> Iterator[tuple[str, int, bytes]]:
        """Gives the time, the offset and the text of each of those lines that is wanted."""
        if not (self._has_the_bytes(lines) and self._has_a_visible_agent(lines)):
            return
        first, last = (TIME_PREFIX + each.encode() for each in (self._since, self._until))
        end = 0
        while (start := end) < len(lines):
            end = lines.index(b"\n", start) + 1
            line = lines[start : end - 1]
            is_untimely = not first <= line < last and line.startswith(TIME_PREFIX)
            if not is_untimely and self._has_the_bytes(line) and (time := self._if_wanted(line)):
                yield time, start, line

    def _has_the_bytes(self, text: bytes) -> bool:
        return all(map(text.__contains__, self._all_of)) and (
            not self._any_of or any(map(text.__contains__, self._any_of))
        )

    def _has_a_visible_agent(self, lines: bytes) -> bool:
        if self._wanted.agent or self._may_see(""):
            return True
        return any(self._may_see(name.decode("latin-1")) for name in {*_AGENT.findall(lines)})

    def _may_see(self, agent: str) -> bool:
        if agent not in self._visible:
            if len(self._visible) >= _REMEMBERED_AGENTS:
                self._visible.clear()
            self._visible[agent] = self._ask(agent)
        return self._visible[agent]

    def _if_wanted(self, line: bytes) -> str | None:
        """Returns its time. A line that is no row is skipped, for `audit verify` to report."""
        try:
            row = _decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        is_wanted = (
            line.isascii()
            and self._since <= row.time < self._until
            and self._wanted.sandbox in ("", row.sandbox)
            and self._wanted.agent in ("", row.agent)
            and has_all(row.labels, self._wanted.labels)
            and (not self._events or f"{row.event}.".startswith(self._events))
            and self._may_see(row.agent)
        )
        return row.time if is_wanted else None
