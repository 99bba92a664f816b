"""Saved files, which are what both a snapshot and a hibernated sandbox consist of.

They are up to three trees, and each tree is a list of layers. The directory that holds them has a
hard link to the blob of every layer. So it depends on no image and no other snapshot, shares their
space all the same, and a blob goes with the last directory that has it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from nodeagent.model import plan as inside
from nodeagent.model.images import ImageInfo
from nodeagent.supervisor.volume import layers, writes

ROOT, WORKSPACE, HOME = "root", "workspace", "home"
PLACES = {ROOT: "/", WORKSPACE: inside.WORKSPACE, HOME: inside.HOME}
"""These are the usual places of the trees. `places_in` gives those of one sandbox."""


def places_in(plan: inside.Plan) -> dict[str, str]:
    return PLACES | {HOME: inside.home_of(plan.user_name)}


Chains = Mapping[str, tuple[str, ...]]
"""The ids of each tree's layers, the lowest first."""


class SavedFiles(Struct, frozen=True):
    """This describes saved files. The root's layers begin with those of its image."""

    layers: dict[str, tuple[str, ...]] = {}
    image: ImageInfo | None = None
    is_root: bool = False
    """Whether the sandbox had `user: root`, whose workspace and home are in the root's tree."""
    has_workspace: bool = False
    sizes: dict[str, int] = {}
    """What each layer of changes takes once it is unpacked."""

    def unpacked_size(self, chain: Iterable[str]) -> int:
        return sum(self.sizes.get(each, 0) for each in chain)


class Base(NamedTuple):
    """A base is what a sandbox starts from: an image, a snapshot, or its own saved files."""

    directory: Path
    """This has the blobs."""
    files: SavedFiles
    at_launch: Chains
    """What the sandbox had before it first hibernated, which is what a diff compares with."""
    is_snapshot: bool = False


NOTHING = Base(Path(), SavedFiles(), {})


def ids_in(*chains: Chains) -> set[str]:
    return {each for trees in chains for chain in trees.values() for each in chain}


def link_blobs(ids: Iterable[str], source: Path, target: Path) -> None:
    """Gives `target` each of those blobs that it lacks."""
    for each in ids:
        if not (blob := layers.blob(target, each)).exists():
            os.link(layers.blob(source, each), blob)


def drop_blobs(directory: Path, kept: Iterable[str]) -> None:
    names = {layers.blob(directory, each).name for each in kept}
    for name in {*writes.names_in(directory / layers.DIRECTORY)} - names:
        (directory / layers.DIRECTORY / name).unlink(missing_ok=True)


def sync(directory: Path) -> None:
    """Writes the blobs that have just been packed there to disk."""
    for blob in (directory / layers.DIRECTORY).iterdir():
        if blob.stat().st_nlink == 1:
            with writes.opened(blob, os.O_RDONLY) as fd:
                os.fsync(fd)
    writes.sync_directory(directory / layers.DIRECTORY)


def remove(directory: Path) -> None:
    """Only supervisors have written there, so nothing in it can mislead."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(directory)


def size_of(directories: Iterable[Path]) -> int:
    """Sums up saved files. A blob that several share counts once, and an image's not at all."""
    sizes = {}
    for directory in directories:
        with contextlib.suppress(FileNotFoundError):
            blobs = (directory / layers.DIRECTORY).glob(f"*{layers.OF_CHANGES}")
            for found in map(os.stat, [*directory.glob("*.json"), *blobs]):
                sizes[found.st_ino] = layers.in_blocks(found.st_size)
    return sum(sizes.values())
