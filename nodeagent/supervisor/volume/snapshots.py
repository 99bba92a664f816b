"""Snapshots, each in a directory of its owner: a team, an agent or the node."""

import contextlib
import errno
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from nodeagent.model.errors import ConflictError, NotFoundError, VolumeError
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.saved import Base, SavedFiles

RECORD = "snapshot.json"


class Record(msgspec.Struct, frozen=True):
    """A record is the content of a snapshot's JSON file."""

    info: SnapshotInfo
    files: SavedFiles


class Snapshot(NamedTuple):
    """This is a snapshot as it was found. Its `expires` takes the node's retention into account."""

    directory: Path
    info: SnapshotInfo
    files: SavedFiles

    @property
    def base(self) -> Base:
        return Base(self.directory, self.files, self.files.layers, is_snapshot=True)

    @property
    def has_expired(self) -> bool:
        return bool(self.info.expires and self.info.expires <= datetime.now(UTC))


def read(directory: Path, retention: float | None) -> Snapshot:
    """Raises FileNotFoundError if there is none."""
    try:
        record = msgspec.json.decode((directory / RECORD).read_bytes(), type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise VolumeError(f"{directory / RECORD} is damaged; remove its directory") from None
    return Snapshot(directory, with_expiry(record.info, retention), record.files)


def with_expiry(info: SnapshotInfo, retention: float | None) -> SnapshotInfo:
    ends = [info.expires, info.created + timedelta(seconds=retention) if retention else None]
    return replace(info, expires=min(filter(None, ends), default=None))


def reachable_from(
    layout: Layout, name: str, agent: str, team: str, retention: float | None
) -> Iterator[Snapshot]:
    """Gives those of that name that an agent's launch can name: its team's, its own, the node's."""
    owners = layout.snapshots_of(agent, team), layout.snapshots_of(agent), layout.snapshots_of()
    for directory in dict.fromkeys(each / name for each in owners):
        lookups.refresh(layout.root, directory)
        with contextlib.suppress(FileNotFoundError):
            if not (found := read(directory, retention)).has_expired:
                yield found


def owners(layout: Layout) -> list[Path]:
    """Returns each directory that may hold snapshots, in the order of their paths."""
    of_teams = (layout.snapshots_of(team=team) for team in layout.teams())
    return sorted([layout.snapshots_of(), *of_teams, *map(layout.snapshots_of, layout.agents())])


def all_in(owner: Path, retention: float | None) -> Iterator[Snapshot]:
    """Passes over one that is damaged, which must not hide the others."""
    for name in writes.names_in(owner):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, VolumeError):
            yield read(owner / name, retention)


def taken_from(layout: Layout, agent: str) -> list[Snapshot]:
    """Looks in every team, since the agent may have been in another."""
    of_teams = (layout.snapshots_of(team=team) for team in layout.teams())
    found = (each for owner in (layout.snapshots_of(agent), *of_teams) for each in all_in(owner, 0))
    return [each for each in found if each.info.agent == agent]


def publish(staged: Path, record: Record, directory: Path) -> None:
    writes.create(staged / RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    writes.make_directories(directory.parent)
    try:
        staged.rename(directory)
    except OSError as error:
        is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)
        raise taken(directory.name) if is_taken else error from None
    writes.sync_directory(directory.parent)


def absent(name: str) -> NotFoundError:
    return NotFoundError(f"there is no snapshot {name}")


def unreachable(name: str, agent: str) -> NotFoundError:
    where = f"for {agent}; `snapshot ls` shows whose each one is"
    if not agent:
        where = "here; one that was taken from an agent needs that agent, or another of its team"
    return NotFoundError(f"there is no snapshot {name} {where}", field="snapshot")


def taken(name: str) -> ConflictError:
    return ConflictError(f"there already is a snapshot {name}; remove it, or choose another name")
