"""Keeps what sandboxes have used: a file for each team, agent, day and writer.

Only one supervisor writes a file, and it replaces the file whole. A file holds differences, not
running totals, so any set of files adds up to the use in their time.
"""

import contextlib
import itertools
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from nodeagent.model.names import Name
from nodeagent.model.usage import AgentUsage, UsageTotal, added
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.layout import Layout

_log = logging.getLogger(__name__)

DAY = 86400
HOSTS_IN_AN_ENTRY = 32
_STEPS = ((60, 1), (3600, 300))
"""Entries up to each age are merged into steps of that many seconds, and older ones by hour."""
_NOBODY, _PURGING, _PURGED = "_", "_purging.", "_purged."
"""No name of a team or an agent starts like these."""


class Owner(NamedTuple):
    """This is whose use is counted. Either name may be empty."""

    team: str
    agent: str


class Entry(msgspec.Struct, frozen=True):
    """An entry is the use in one step of time."""

    time: float
    """This is when the last of it was measured, in seconds since 1970."""
    total: UsageTotal


class Batch(NamedTuple):
    """A batch is some entries of one day. Its id lets a write that is in doubt be repeated."""

    id: str
    entries: list[Entry]


class _File(msgspec.Struct, frozen=True):
    """This is what one supervisor after another has written for an agent on one day."""

    last_batch: str = ""
    entries: list[Entry] = []


def merged(entries: Iterable[Entry], now: float) -> list[Entry]:
    """Returns about a hundred entries at most for each day, with the older ones in longer steps."""
    steps = defaultdict[tuple[int, float], list[Entry]](list)
    for entry in entries:
        length = next((length for age, length in _STEPS if now - entry.time < age), 3600)
        steps[length, entry.time // length].append(entry)
    return [
        Entry(max(e.time for e in step), added((e.total for e in step), HOSTS_IN_AN_ENTRY))
        if len(step) > 1
        else step[0]
        for step in steps.values()
    ]


class UsageFiles:
    """These are the records of use on one volume. Generators yield wherever they may pause."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._top = layout.usage

    def volume_id(self) -> str:
        lookups.refresh(self._layout.root, self._top)
        if not (path := self._top / "id").exists():
            writes.make_directories(self._top)
            with contextlib.suppress(FileExistsError):
                writes.create(path, secrets.token_hex(16).encode())
        return path.read_text(errors="replace")

    def teams(self) -> list[str]:
        """Returns those that have records, with "" for none."""
        lookups.refresh(self._layout.root, self._top)
        names = writes.names_in(self._top / "by-team")
        return ["" if each == _NOBODY else each for each in names if _is_owner(each)]

    def append(self, owner: Owner, writer: str, batch: Batch) -> None:
        """Adds the batch, unless it was the last to be added."""
        directory = self._of_team(owner.team) / (
            Name.parse(owner.agent) if owner.agent else _NOBODY
        )
        path = directory / f"{_day_of(batch.entries[0].time)}.{writer}.json"
        try:
            self._append(path, batch)
        except FileNotFoundError:  # A purge or an expiry has just taken the directory.
            self._append(path, batch)
        if owner.agent:
            lookups.refresh(self._layout.root, home := self._layout.agent(owner.agent))
            if not home.is_dir():  # Another node has purged it since its sandbox ended.
                for _ in self.anonymize(owner.agent):
                    pass

    def read(
        self, is_wanted: Callable[[Owner], bool], since: float, until: float
    ) -> Iterator[AgentUsage | None]:
        """Yields the use of each owner that had any. Purged agents count as having no name."""
        for team in self.teams():
            top = self._of_team(team)
            names = writes.names_in(top)
            rows = [(True, "", [each for each in names if each.startswith((_PURGING, _PURGED))])]
            rows += ((False, "" if e == _NOBODY else e, [e]) for e in names if _is_owner(e))
            for is_purged, agent, directories in rows:
                total = UsageTotal()
                for name in directories if is_wanted(Owner(team, agent)) else ():
                    for part in _totals_in(top / name, since, until):
                        total = added([total, replace(part, hosts={}) if is_purged else part])
                        yield None
                yield AgentUsage(team, agent, is_purged, total) if total != UsageTotal() else None

    def anonymize(self, agent: str) -> Iterator[None]:
        """Leaves the agent's figures to its teams, without its name or its hosts."""
        for top in map(self._of_team, self.teams()):
            lookups.refresh(self._top, top)
            with contextlib.suppress(FileNotFoundError):
                (top / Name.parse(agent)).rename(top / f"{_PURGING}{secrets.token_hex(8)}")
                writes.sync_directory(top)
            # This also finishes what a purge that died has left.
            for name in (each for each in writes.names_in(top) if each.startswith(_PURGING)):
                with contextlib.suppress(FileNotFoundError):
                    for path in [*(top / name).iterdir()]:
                        _remove_hosts(path)
                        yield None
                    (top / name).rename(top / name.replace(_PURGING, _PURGED))

    def prune(self, before: float) -> Iterator[None]:
        """Removes the days that had ended by then."""
        first_kept = _day_of(before)
        for top in map(self._of_team, self.teams()):
            for directory in (top / each for each in writes.names_in(top)):
                names = writes.names_in(directory)
                for name in itertools.takewhile(first_kept.__gt__, names):
                    (directory / name).unlink(missing_ok=True)
                    yield None
                if names and names[-1] < first_kept:
                    with contextlib.suppress(OSError):  # It has been written to since.
                        directory.rmdir()
                yield None

    def _append(self, path: Path, batch: Batch) -> None:
        lookups.refresh(self._layout.root, path.parent)
        writes.make_directories(path.parent)
        if (stored := _load(path)).last_batch != batch.id:
            entries = merged([*stored.entries, *batch.entries], time.time())
            writes.replace(path, msgspec.json.encode(_File(batch.id, entries)))

    def _of_team(self, team: str) -> Path:
        return self._top / "by-team" / (Name.parse(team) if team else _NOBODY)


def _is_owner(name: str) -> bool:
    return name == _NOBODY or Name.is_valid(name)


def _day_of(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(min(max(moment, 0), 2**37)))


def _totals_in(directory: Path, since: float, until: float) -> Iterator[UsageTotal]:
    """Yields the use in that period which each file holds."""
    first, last = _day_of(since), _day_of(until)
    for name in writes.names_in(directory):
        if first <= name.partition(".")[0] <= last:
            entries = _load(directory / name).entries
            yield added(each.total for each in entries if since <= each.time < until)


def _load(path: Path) -> _File:
    try:
        return msgspec.json.decode(lookups.read_replaced(path), type=_File)
    except FileNotFoundError:
        return _File()
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        _log.warning("%s is damaged, so its usage is not counted: %s", path, error)
        return _File()


def _remove_hosts(path: Path) -> None:
    entries = [] if path.name.startswith(writes.PARTIAL) else _load(path).entries
    if not entries:
        path.unlink(missing_ok=True)
    elif any(each.total.hosts for each in entries):
        bare = [Entry(each.time, replace(each.total, hosts={})) for each in entries]
        writes.replace(path, msgspec.json.encode(_File(entries=bare)))
