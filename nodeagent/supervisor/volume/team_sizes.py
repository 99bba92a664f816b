"""Reads how much a team keeps on the volume, from notes of size. It walks no user's tree."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from nodeagent.supervisor.volume import agents, layers, writes
from nodeagent.supervisor.volume.layout import Layout


def read_all(
    layout: Layout,
    team: str,
    team_of: Callable[[str], str],
    known_sizes: Mapping[str, int],
    known_stamps: Mapping[str, int],
) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the sizes by path, and stamps by which the next call can reuse some of them."""
    sizes, stamps = {}, {}
    for agent in (each for each in layout.agents() if team_of(each) == team):
        sizes[str(layout.workspace(agent))] = _noted_size(layout.workspace(agent))
        for session in layout.sessions(agent):
            sizes[str(layout.home(agent, session))] = _noted_size(layout.home(agent, session))
            with contextlib.suppress(OSError):
                turns = str(layout.turns(agent, session))
                stamps[turns] = os.stat(turns).st_mtime_ns
                is_same = known_stamps.get(turns) == stamps[turns] and turns in known_sizes
                sizes[turns] = known_sizes[turns] if is_same else _size_of_files(turns)
    with contextlib.suppress(FileNotFoundError):
        images = str(layout.images_of(team))
        stamps[images] = os.stat(images).st_mtime_ns
        is_same = known_stamps.get(images) == stamps[images] and images in known_sizes
        sizes[images] = known_sizes[images] if is_same else layers.size_of(images_of(layout, team))
    return sizes, stamps


def read_changed(directories: Iterable[str]) -> dict[str, int]:
    sizes = {each: _noted_size(Path(each)) for each in directories}
    records = [str(path.with_name("turns")) for path in map(Path, sizes) if path.name == "home"]
    return sizes | {each: _size_of_files(each) for each in records}


def images_of(layout: Layout, team: str) -> list[Path]:
    return [layout.images_of(team) / name for name in writes.names_in(layout.images_of(team))]


def _noted_size(directory: Path) -> int:
    with contextlib.suppress(OSError):  # It was never made, or has just been removed.
        return agents.last_size(directory) or 0
    return 0


def _size_of_files(directory: str) -> int:
    """Sums up a session's records, which only supervisors write."""
    size = 0
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            size += entry.stat(follow_symlinks=False).st_blocks * 512
    return size
