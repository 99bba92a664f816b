"""Finds the files that are a live sandbox's own, for a snapshot or a diff. It reads none."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from nodeagent.ipc.launcher import OWN_ENTRIES, UPPER_ROOT, Layers, upper_layer
from nodeagent.linux.mountinfo import is_within
from nodeagent.model.plan import WORKSPACE, MountKind, Plan
from nodeagent.supervisor.backends.jail import Jail
from nodeagent.supervisor.backends.request import scratch_name
from nodeagent.supervisor.sandbox.files.browser_trust import DATABASE_DIR
from nodeagent.supervisor.volume.saved import ROOT, Base, places_in


class OwnTree(msgspec.Struct, frozen=True):
    """This is a sandbox's root, workspace or home. Its descriptors are only paths."""

    name: str
    directory: int
    upper: int | None
    """If it is an overlay, this has what the sandbox has written, and `lower` has the rest."""
    lower: Layers | None
    generated: tuple[str, ...] = ()
    """The mount points and files that the node makes anew for each sandbox, as relative paths."""
    made_directories: tuple[str, ...] = ()
    written_by_node: tuple[str, ...] = ()
    """Like `made_directories`, these go into a snapshot, but are no change of the sandbox's."""


@dataclass
class OwnFiles:
    """This says what a sandbox started from, and where its trees lie on the host."""

    base: Base
    lower: dict[str, Layers]
    """The layers that are mounted for each tree that has any."""
    writable_layer: Path | None
    written_by_node: list[str] = field(default_factory=list)
    """The paths in the sandbox of files that the node has written to, and that are kept."""
    placeholders: list[str] = field(default_factory=list)
    """The paths in its own workspace that were made only to be guarded."""

    @contextlib.contextmanager
    def opened(self, plan: Plan, jail: Jail) -> Iterator[list[OwnTree]]:
        """The descriptors hold for as long as the block runs, even if the sandbox ends."""
        places = places_in(plan)
        with contextlib.ExitStack() as held:
            held.callback(os.close, scratch := jail.handles.open_scratch())

            def path_of(name: str | Path) -> int:
                held.callback(os.close, fd := os.open(name, os.O_PATH, dir_fd=scratch))
                return fd

            def overlay(tree: str, upper: str | Path, *made: tuple[str, ...]) -> OwnTree:
                held.callback(os.close, view := jail.handles.open_view(places[tree]))
                return OwnTree(tree, view, path_of(upper), self.lower[tree], *made)

            trees = []
            for tree in own_trees(plan):
                name = scratch_name(places[tree])
                if tree == ROOT:
                    upper = (self.writable_layer or Path()) / UPPER_ROOT
                    generated, made = _own_entries(scratch)
                    trees.append(overlay(tree, upper, (*generated, DATABASE_DIR.lstrip("/")), made))
                elif tree in self.lower:
                    trees.append(overlay(tree, upper_layer(name)))
                else:
                    trees.append(OwnTree(tree, path_of(name), None, None))
            yield [self._with_nodes_files(tree, places[tree.name]) for tree in trees]

    def _with_nodes_files(self, tree: OwnTree, at: str) -> OwnTree:
        paths = [PurePosixPath(p).relative_to(at) for p in self.written_by_node if is_within(p, at)]
        made_to_guard = (PurePosixPath(WORKSPACE, each) for each in self.placeholders)
        leaves = (p for p in made_to_guard if not self._has_placeholder_in(p))
        guarded = [str(p.relative_to(at)) for p in leaves if is_within(str(p), at)]
        tree = replace(tree, generated=(*tree.generated, *guarded))
        # It may have made those before a hibernation, and then finds them there.
        above = (each for p in (*paths, *map(PurePosixPath, tree.generated)) for each in p.parents)
        made = (*dict.fromkeys((*tree.made_directories, *map(str, above))),)
        return replace(tree, made_directories=made, written_by_node=(*map(str, paths),))

    def _has_placeholder_in(self, directory: PurePosixPath) -> bool:
        """Such a directory is not guarded itself, and may have gained files."""
        return any(
            directory in PurePosixPath(WORKSPACE, each).parents for each in self.placeholders
        )


def own_trees(plan: Plan) -> list[str]:
    """Names those of the three trees that the sandbox has, and that end with it."""
    own = {each.at for each in plan.mounts if each.kind in (MountKind.IMAGE, MountKind.TEMPORARY)}
    return [tree for tree, at in places_in(plan).items() if at in own]


def _own_entries(scratch: int) -> list[tuple[str, ...]]:
    with open(os.open(OWN_ENTRIES, os.O_RDONLY, dir_fd=scratch), "rb") as file:
        return [(*(path.lstrip("/") for path in paths),) for paths in json.load(file)]
