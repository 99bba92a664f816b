"""What the planner needs to know about the machine. This file looks; the planner decides."""

import os
import stat
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from nodeagent.linux.links import links_and_end
from nodeagent.linux.mountinfo import is_within, other_views, read_mounts
from nodeagent.model.errors import HostError
from nodeagent.model.images import ImageInfo
from nodeagent.model.plan import MountKind
from nodeagent.model.spec import Spec, Tier
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.planning import git_dirs
from nodeagent.supervisor.planning.git_dirs import GitDirs
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.saved import SavedFiles


class Host(msgspec.Struct, frozen=True):
    """A host holds the facts about the machine. It is made at start-up, and at each reload."""

    rootless: bool
    memory_bytes: int
    cpus: float
    not_enforced: dict[str, str]
    """For each cap that no cgroup can enforce: the cause and the remedy."""
    profiles: dict[str, ReadyProfile]
    mount_roots: dict[str, bool] | None
    """What callers may mount, with links resolved, and whether writable. None for a private
    node, whose caller is its owner."""
    protected: dict[str, str]
    """What no mount may expose, and its name in an error. Links in these may still change."""
    read_only: dict[str, str]
    """The same, for what no writable mount may expose."""
    own_code: tuple[str, ...]
    volume: Layout
    volume_bytes: int
    lacks: dict[str, str]
    """For each backend that the node cannot use: the cause and the remedy."""
    private: bool = False
    """Whether the node serves only its owner, as a private node or a workstation's does."""
    kernel: tuple[int, ...] = ()
    """The first two numbers of its version."""

    @property
    def tiers(self) -> dict[str, Tier]:
        return {name: profile.tier for name, profile in self.profiles.items()}


class FoundPath(msgspec.Struct, frozen=True):
    """This is a path with its links resolved. `problem` says why it cannot be mounted, if so."""

    real: str
    is_directory: bool = False
    problem: str = ""
    mount_flags: int = 0


class Survey(msgspec.Struct, frozen=True):
    """A survey describes the paths, image and snapshot that one spec names, as they now are."""

    paths: dict[str, FoundPath] = msgspec.field(default_factory=dict)
    protected: dict[str, str] = msgspec.field(default_factory=dict)
    """`Host.protected`, and every other place where a bind mount shows the same files."""
    read_only: dict[str, str] = msgspec.field(default_factory=dict)
    image: ImageInfo | None = None
    saved: SavedFiles = msgspec.field(default_factory=SavedFiles)
    git: GitDirs = msgspec.field(default_factory=GitDirs)
    mounted_in_workspace: str = ""
    """One of the node's own mounts that lies in the workspace, if any does."""


def named_paths(spec: Spec) -> list[str]:
    return [*(mount.path for mount in spec.mounts or ()), *filter(None, [spec.workspace])]


def survey(paths: list[str], host: Host, workspace: str | None = None) -> Survey:
    """Looks at each path. This may block, as a path may lie on a network filesystem."""
    mounts = read_mounts()

    def views(named: dict[str, str], places_of: Callable[[str], set[str]]) -> dict[str, str]:
        places = ((place, name) for path, name in named.items() for place in places_of(path))
        return {view: name for place, name in places for view in other_views(place, mounts)}

    found = {path: _find(path) for path in paths}
    surveyed = Survey(
        found, views(host.protected, _places_of), views(host.read_only, links_and_end)
    )
    if not (workspace and found[workspace].is_directory):
        return surveyed
    top = found[workspace].real
    git, points = git_dirs.find(top), (each.point for each in mounts if each.point != top)
    found |= {git.common: _find(git.common)} if git.common else {}
    inner = next((point for point in points if is_within(point, top)), "")
    return replace(surveyed, git=git, mounted_in_workspace=inner)


def exposed_by(source: str, protected: dict[str, str]) -> str | None:
    for path, name in protected.items():
        if is_within(path, source) or is_within(source, path):
            return f"{name} ({path})"
    return None


def refuse_exposed_state(host: Host) -> None:
    protected = survey([], host).protected
    for mount in (mount for profile in host.profiles.values() for mount in profile.system):
        if (exposed := exposed_by(mount.source, protected)) and mount.kind is MountKind.SYSTEM:
            raise HostError(f"every sandbox sees {mount.source}; move {exposed} out of it")


def _places_of(path: str) -> set[str]:
    """A secret may be a link, which a sandbox must no more redirect than follow."""
    directory, name = os.path.split(path)
    return {os.path.realpath(path), os.path.join(os.path.realpath(directory), name)}


def _find(path: str) -> FoundPath:
    real = os.path.realpath(path)
    try:
        mode, flags = os.stat(real).st_mode, os.statvfs(real).f_flag
    except OSError as error:
        return FoundPath(real, problem=f"cannot be mounted: {error.strerror}")
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        return FoundPath(real, problem="is neither a file nor a directory")
    return FoundPath(real, stat.S_ISDIR(mode), mount_flags=flags)
