"""Collects what a coding agent's sandbox is to have, and what the user is to be told of that."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

Json = dict[str, object]

_MAX_LINKS = 40


@dataclass
class Setup:
    """Each part of `code` adds to this, and it then becomes a spec."""

    project: Path
    scratch: Path
    """A directory for files that are mounted in place of the project's own."""
    env: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)
    """The path on the host of each read-only mount, by its place in the sandbox."""
    hide: list[str] = field(default_factory=list)
    protect: list[str] = field(default_factory=list)
    """Like `hide`, these are plain paths from the top of the project."""
    stand_ins: dict[str, bytes] = field(default_factory=dict)
    """Where the project lacks one of these files, this is shown, so the agent cannot make it."""
    hosts: list[str] = field(default_factory=list)
    credentials: list[Json] = field(default_factory=list)
    home_files: dict[str, bytes] = field(default_factory=dict)
    """These are written anew at each start, by their paths from the sandbox's home."""
    brought: list[str] = field(default_factory=list)
    """This says in a word or two what of the user's own is there to be read."""
    notices: list[str] = field(default_factory=list)

    def mount(self, path: Path, at: str | None = None) -> bool:
        """Shows a file or a directory if it exists, at its own path unless `at` is given."""
        if exists := path.is_file() or path.is_dir():
            self.mounts[at or str(path)] = str(path)
        return exists

    def replace_file(self, path: Path, content: bytes) -> None:
        """Shows that content in place of a file's."""
        (copy := self.scratch / str(len(self.mounts))).write_bytes(content)
        self.mounts[str(path)] = str(copy)

    def protect_way_to(self, path: Path) -> bool:
        """Protects each of the project's links that the path follows, and its end if that is there.

        It says whether there was any. The project then decides what the path holds.
        """
        ways = (each for each in _way_to(path) if self.project in each.parents)
        inside = [str(each.relative_to(self.project)) for each in ways]
        self.protect += inside
        return bool(inside)

    def which(self, program: str) -> str | None:
        """Finds one of the user's programs. The project, which the agent writes, is passed over."""
        places = (each for each in os.get_exec_path() if os.path.isabs(each))
        outside = (each for each in places if not Path(each).resolve().is_relative_to(self.project))
        return shutil.which(program, path=os.pathsep.join(outside))


def _way_to(path: Path) -> list[Path]:
    """Returns the links that are followed on the way to an absolute path, and then its end."""
    links: list[Path] = []
    place, names = Path("/"), [*path.parts]
    while names and len(links) < _MAX_LINKS:
        place = Path(os.path.normpath(place / names.pop(0)))
        if os.path.islink(place):
            links.append(place)
            place, names = place.parent, [*place.readlink().parts, *names]
    return [*links, place]


def users_path(variable: str, default: str) -> Path:
    """Returns the directory that a variable names, or else the usual one in the user's home."""
    return Path(os.path.expanduser(os.environ.get(variable) or Path.home() / default)).absolute()
