"""Compares each agent's latest policy with the trail, for changes that left no intent.

The first release stores none, so a kill in one of its changes shows only in this way. All of it may
block, and no other supervisor may be running.
"""

import contextlib
import os
from collections.abc import Generator, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import EVENT_PREFIX, AuditFilter
from nodeagent.supervisor.audit.chain import Row, timestamp
from nodeagent.supervisor.audit.changes import change_fields, policy_as_written
from nodeagent.supervisor.audit.matching import Matcher
from nodeagent.supervisor.audit.reading import Reader, list_chains
from nodeagent.supervisor.audit.upkeep import horizon_of
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.policies import Policies

_UPDATE = "config.update"
_CLOCK_SKEW = timedelta(hours=1)
_BATCH_BYTES = 128 * 1024


class _Row(msgspec.Struct):
    """These are the fields of a row that say which version it announces, or which row it voids."""

    time: str
    agent: str
    version: int = 0
    change: str = ""
    voids: dict[str, str] = {}


class PolicyCheck:
    """A check covers the time from the last one, which a file's mtime gives, up to `began`."""

    def __init__(self, layout: Layout, policies: Policies, began: float) -> None:
        self._layout = layout
        self._policies = policies
        self._began = began
        self._stamp = layout.audit / "checked"

    def corrections(self) -> Iterator[tuple[str, Row] | None]:
        """Yields each missing row's event and fields, and None wherever it may be interrupted."""
        last, latest, unrecorded = _mtime_of(self._stamp), {}, set()
        for agent in self._layout.agents():
            yield None
            latest[agent] = version = self._policies.version(agent)
            if last < _mtime_of(self._policies.path(agent, version)) < self._began:
                unrecorded.add(agent)
        since = datetime.fromtimestamp(last, UTC)
        unstored = yield from self._compare(since - _CLOCK_SKEW, latest, unrecorded)
        for agent, time in unstored:
            yield "fail", {"agent": agent, "voids": {"event": EVENT_PREFIX + _UPDATE, "time": time}}
        for agent in sorted(unrecorded):
            with contextlib.suppress(NodeagentError, FileNotFoundError):
                yield from self._row_for(agent, latest[agent], since - _CLOCK_SKEW)

    def finish(self) -> None:
        """Call it once the corrections are on disk."""
        with contextlib.suppress(FileNotFoundError):  # There is no trail yet.
            self._stamp.touch(0o600)
            os.utime(self._stamp, (self._began, self._began))

    def _compare(
        self, since: datetime, latest: dict[str, int], unrecorded: set[str]
    ) -> Generator[None, None, list[tuple[str, str]]]:
        """Takes agents out of `unrecorded`, and returns the rows whose versions are not stored."""
        began = timestamp(datetime.fromtimestamp(self._began, UTC))
        reader = Reader(
            self._layout.audit, Matcher(AuditFilter(events=(_UPDATE, "fail"), since=since))
        )
        reader.extend_to(list_chains(self._layout.audit))
        unstored, voided = set(), set()
        while reader.has_more:
            yield
            for line in reader.read(_BATCH_BYTES):
                with contextlib.suppress(msgspec.ValidationError):
                    row = msgspec.json.decode(line, type=_Row)
                    if row.voids.get("event") == EVENT_PREFIX + _UPDATE:
                        voided.add((row.agent, row.voids.get("time")))
                    elif row.version == (stored := latest.get(row.agent, 0)):
                        unrecorded.discard(row.agent)
                    elif row.version > stored and not row.change and row.time < began:
                        unstored.add((row.agent, row.time))
        return sorted(unstored - voided)

    def _row_for(self, agent: str, version: int, since: datetime) -> Iterator[tuple[str, Row]]:
        """It was no loosening, since the row of one is written first."""
        stored, is_removed = self._policies.read(agent, version)
        # The row of an older change was not looked for, or has passed its retention.
        if timestamp(stored.updated) <= max(timestamp(since), horizon_of(self._layout.audit)):
            return
        before = None
        with contextlib.suppress(NodeagentError, FileNotFoundError):
            earlier, was_removed = self._policies.read(agent, version - 1)
            before = None if was_removed else policy_as_written(earlier)
        after = None if is_removed else policy_as_written(stored)
        fields = change_fields("agent", before, after, (), stored.reason)
        who = {"actor": stored.actor, "agent": agent, "recovered": timestamp(stored.updated)}
        yield _UPDATE, who | fields | {"version": version}


def _mtime_of(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0
