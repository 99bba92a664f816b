"""Reads how much a team keeps on the volume, from notes of size. It walks no user's tree."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from nodeagent.supervisor.volume import agents, layers, saved, writes
from nodeagent.supervisor.volume.hibernated import Hibernated
from nodeagent.supervisor.volume.layout import Layout

_SAVED = "saved"
"""Snapshots and hibernated sandboxes share blobs, so they have one size together."""


def read_all(
    layout: Layout,
    hibernated: Hibernated,
    team: str,
    team_of: Callable[[str], str],
    known_sizes: Mapping[str, int],
    known_stamps: Mapping[str, int],
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the sizes by path, and stamps by which the next call can reuse some of them."""
    sizes, stamps = {}, {}
    members = [each for each in layout.agents() if team_of(each) == team]
    for agent in members:
        sizes[str(layout.workspace(agent))] = noted_size(layout.workspace(agent))
        for session in layout.sessions(agent):
            sizes[str(layout.home(agent, session))] = noted_size(layout.home(agent, session))
            with contextlib.suppress(OSError):
                turns = str(layout.turns(agent, session))
                stamps[turns] = os.stat(turns).st_mtime_ns
                is_same = known_stamps.get(turns) == stamps[turns] and turns in known_sizes
                sizes[turns] = known_sizes[turns] if is_same else size_of_files(turns)
    with contextlib.suppress(FileNotFoundError):
        images = str(layout.images_of(team))
        stamps[images] = os.stat(images).st_mtime_ns
        is_same = known_stamps.get(images) == stamps[images] and images in known_sizes
        sizes[images] = known_sizes[images] if is_same else layers.size_of(images_of(layout, team))
    owners = [layout.snapshots_of(team=team), *map(layout.snapshots_of, members)]
    stamps[_SAVED] = hash(tuple(map(_time_of, [*owners, layout.hibernated])))
    if known_stamps.get(_SAVED) == stamps[_SAVED]:
        return sizes | {_SAVED: known_sizes[_SAVED]}, stamps
    directories = [owner / name for owner in owners for name in writes.names_in(owner)]
    directories += (each.directory for each in hibernated.all(lambda a: team_of(a) == team))
    return sizes | {_SAVED: saved.size_of(directories)}, stamps


def read_changed(directories: Iterable[str]) -> dict[str, int]:
    sizes = {each: noted_size(Path(each)) for each in directories}
    records = [str(path.with_name("turns")) for path in map(Path, sizes) if path.name == "home"]
    return sizes | {each: size_of_files(each) for each in records}


def images_of(layout: Layout, team: str) -> list[Path]:
    return [layout.images_of(team) / name for name in writes.names_in(layout.images_of(team))]


def _time_of(directory: Path) -> int:
    with contextlib.suppress(FileNotFoundError), writes.opened(directory, os.O_RDONLY) as fd:
        return os.fstat(fd).st_mtime_ns
    return 0


def noted_size(directory: Path) -> int:
    with contextlib.suppress(OSError):  # It was never made, or has just been removed.
        return agents.last_size(directory) or 0
    return 0


def size_of_files(directory: str) -> int:
    """Sums up a session's records, which only supervisors write."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            size += entry.stat(follow_symlinks=False).st_blocks * 512
    return size
