"""Remembers a project's settings in the user's own directory, out of the project's reach."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import asdict

from nodeagent.client.saving import whole_file
from nodeagent.model import locations
from nodeagent.model.decode import load, written
from nodeagent.model.errors import InvalidInputError, RefusedError, printable, quoted
from nodeagent.model.globs import WorkspaceGlob
from nodeagent.model.spec import Spec

S = TypeVar("S", bound=msgspec.Struct)


class ProjectSettings(Spec, frozen=True):
    """These are a spec's keys, and two for the flags that only `code` has."""

    unguard: tuple[WorkspaceGlob, ...] | None = None
    allow_mirrors: bool | None = None


def name_of(project: Path) -> str:
    """Returns a name that tells the project from any other of its user's."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", project.name).strip("-_")[:40] or "project"
    return f"{readable}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:12]}"


def file_of(project: Path) -> Path:
    return Path(locations.settings_dir(), "projects", f"{name_of(project)}.yaml")


def read(project: Path) -> ProjectSettings:
    path = file_of(project)
    return load(ProjectSettings, path) if path.exists() else ProjectSettings()


def require_mounts_exist(project: Path, remembered: ProjectSettings) -> None:
    for mount in remembered.mounts or ():
        if not os.path.exists(mount.path):
            problem = f"{quoted(mount.path)} is gone; remove it from this file"
            raise InvalidInputError(problem, field="mounts", source=str(file_of(project)))


def remember(project: Path, added: ProjectSettings) -> None:
    import yaml

    settings = msgspec.structs.replace(merged(read(project), added), workspace=None, changes=None)
    (path := file_of(project)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    head = f"# For `nodeagent code` in {printable(str(project))}. It rewrites this file.\n"
    with whole_file(path, 0o600) as file:
        file.write((head + yaml.safe_dump(written(settings), sort_keys=False)).encode())


def require_out_of_reach(project: Path, spec: Spec, own_files: Sequence[Path]) -> None:
    """The agent must not be able to change its own settings, its harness, or the node's state.

    `own_files` may lie in the project, where they are protected, but not in a writable mount.
    """
    mounted = [Path(each.path) for each in spec.mounts or () if each.writable]
    directories = (
        locations.data_dir(),
        locations.default_state_dir(private=True),
        locations.default_cache_dir(private=True),
        locations.runtime_dir(),
    )
    for own in (file_of(project), *map(Path, directories), *own_files):
        writable = mounted if own in own_files else [project, *mounted]
        for path in (each.resolve() for each in writable):
            if any(
                each.is_relative_to(path) or path.is_relative_to(each)
                for each in (own, own.resolve())
            ):
                problem = f"the agent could change {own}, since it may write to {quoted(path)}"
                raise RefusedError(f"{problem}; run this in a project's own directory")


def merged(first: S, second: msgspec.Struct) -> S:
    """Lists and mappings add up, and any other value of the second replaces the first's."""
    fields = asdict(first).items()
    return type(first)(**{name: _merged(was, getattr(second, name, None)) for name, was in fields})


def _merged(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return first if second is None else second
    if isinstance(first, tuple):
        return (*dict.fromkeys((*first, *second)),)
    if isinstance(first, dict):
        return first | second
    return merged(first, second) if isinstance(first, msgspec.Struct) else second
