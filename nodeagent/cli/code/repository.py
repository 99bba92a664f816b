"""Chooses which of a project's files are hidden and protected, and finds new ones afterwards."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeagent.cli.code import git, secret_files
from nodeagent.cli.code.setup import Setup
from nodeagent.model.host_code import IN_A_GIT_DIR, IN_A_PROJECT, why_it_runs

_EVEN_IF_ABSENT = (
    *(".claude", ".codex", ".cursor", ".devcontainer", ".envrc", ".gemini", ".idea", ".mcp.json"),
    *(".opencode", ".vscode", ".zed"),
)
"""Each takes a placeholder. The tools that read the others would trip over one, or ask first."""
_DEPENDENCIES = ("node_modules", "site-packages", "__pycache__")
"""What lies in these is other people's, and is no secret of the user's."""
_GIT_DATA = ("objects", "lfs")


def guard(setup: Setup, unguarded: Sequence[str]) -> None:
    """Adds to what is hidden and protected. Paths that match `unguarded` are left as they are."""

    def is_wanted(path: str) -> bool:
        places = (path, *map(str, Path(path).parents))
        return not any(fnmatch.fnmatchcase(each, glob) for glob in unguarded for each in places)

    top, protect, suspects = setup.project, [*_EVEN_IF_ABSENT], []
    repositories = [] if os.path.lexists(top / ".git") else [top]
    for entry in _walk(top, skipped=(*_DEPENDENCIES, ".git")):
        if entry.name == ".git":
            repositories.append(Path(entry.path).parent)
        elif entry.name in IN_A_PROJECT:
            protect.append(os.path.relpath(entry.path, top))
        if secret_files.may_hold_secrets(entry.name):
            suspects.append(os.path.relpath(entry.path, top))
    of_git = (path for each in repositories for path in _of_repository(setup, each))
    inside = [
        str(each.relative_to(top)) for each in of_git if each.is_relative_to(top) and each != top
    ]
    setup.protect += filter(is_wanted, dict.fromkeys([*inside, *protect]))
    _guard_secrets(setup, sorted(filter(is_wanted, suspects)))
    if not (top / ".git").exists() and (above := [e for e in top.parents if (e / ".git").exists()]):
        setup.notices.append(f"git will not work here, since the repository starts at {above[0]}")


def _guard_secrets(setup: Setup, paths: list[str]) -> None:
    """What git has as it is cannot be kept from the agent, and to hide it would break commits."""
    tracked, left = git.tracked(setup) if paths else {}, []
    for path in paths:
        file, told = setup.project / path, list[str]()
        is_secret = secret_files.is_secret(file, is_directory=file.is_dir())
        clean = None if is_secret else secret_files.without_secrets(file, told)
        if not is_secret and clean is None:
            continue
        if path in tracked and git.is_object(file, tracked[path]) and file.name != ".env":
            left.append(path)
        elif clean is None or file.is_symlink():
            setup.hide.append(path)
            if path in tracked:
                setup.notices.append(
                    f"git tracks {path}, so its history is readable, and `git add -A` will fail on "
                    f"it; to leave it visible, give --unguard {path}"
                )
        else:
            setup.replace_file(file, clean)
            setup.notices += told or [f"{path} is shown without its secrets"]
    if left:
        more = f" and {len(left) - 3} more" * (len(left) > 3)
        setup.notices.append(f"not hidden, since git has them anyway: {', '.join(left[:3])}{more}")


def _of_repository(setup: Setup, checkout: Path) -> Iterator[Path]:
    """Yields all by which a checkout's repository could be made to run a command."""
    dot_git = checkout / ".git"
    own = _git_dir(dot_git)
    if own != dot_git:
        yield dot_git
    if not own:
        return
    is_outside = not own.is_relative_to(setup.project)
    common = own.parents[1] if own.parent.name == "worktrees" else own
    for directory in _git_dirs_in(common):
        yield from (directory / name for name in IN_A_GIT_DIR)
        if not (directory / "modules").exists():
            yield directory / "modules"
        for record in directory.glob("worktrees/*/"):
            yield from (record / name for name in ("commondir", "config.worktree"))
        if checkout == setup.project or not is_outside:
            _take_logins_out(setup, directory / "config")
    for origin, key, value in git.settings(setup, within=checkout):
        yield (file := checkout / origin)
        if key == "include.path" or re.fullmatch(r"includeif\..*\.path", key):
            yield _normal(file.parent / Path(value).expanduser())
        elif key == "core.hookspath" or (key == "core.fsmonitor" and "/" in value):
            yield _normal(checkout / Path(value).expanduser())


def _git_dir(dot_git: Path) -> Path | None:
    """Returns the directory that it is or names, if that is a repository's."""
    with contextlib.suppress(OSError, ValueError):
        if dot_git.is_file():
            with dot_git.open(errors="surrogateescape") as file:
                named = file.readline(4096).removeprefix("gitdir: ").rstrip("\r\n")
            dot_git = (dot_git.parent / named).resolve()
        if (dot_git / "HEAD").is_file():
            return dot_git
    return None


def _git_dirs_in(common: Path) -> Iterator[Path]:
    """Yields it, and those of its submodules at any depth."""
    pending = [common]
    while pending:
        if ((directory := pending.pop()) / "HEAD").is_file():
            yield directory
            pending += [directory / "modules", *directory.glob("worktrees/*/modules")]
        elif directory.is_dir() and not directory.is_symlink():  # A submodule's name has slashes.
            pending += directory.iterdir()


def _take_logins_out(setup: Setup, config: Path) -> None:
    if config.is_file() and not config.is_symlink() and str(config) not in setup.mounts:
        text = config.read_text(errors="surrogateescape")
        if (clean := secret_files.without_logins(text)) != text:
            setup.replace_file(config, os.fsencode(clean))
            setup.notices.append(
                f"{os.path.relpath(config, setup.project)} is shown without its logins"
            )


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def newly_runnable(project: Path, since_ns: int, protected: Sequence[str]) -> dict[str, str]:
    """Returns each file that has changed since then and that the host would run, with the reason.

    No guard can keep the agent from making such a file in a new place, such as a new repository.
    """
    found, safe = {}, {*protected}
    for entry in _walk(project, skipped=()):
        path = entry.path[len(str(project)) + 1 :]
        with contextlib.suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                continue
            if (
                not (why := why_it_runs(path))
                or entry.stat(follow_symlinks=False).st_ctime_ns < since_ns
            ):
                continue
            parts = Path(path).parts
            is_guarded = any("/".join(parts[:count]) in safe for count in range(1, len(parts) + 1))
            if not is_guarded and (".git" in parts or not {*parts} & {*_DEPENDENCIES}):
                found[path] = why
    return found


def _walk(top: Path, skipped: Sequence[str]) -> Iterator[os.DirEntry[str]]:
    """Yields all beneath it, but does not go into links, git's objects, or directories so named."""
    pending = [str(top)]
    while pending:
        with contextlib.suppress(OSError), os.scandir(directory := pending.pop()) as entries:
            for entry in entries:
                yield entry
                is_data = entry.name in _GIT_DATA and directory.endswith("/.git")
                if entry.is_dir(follow_symlinks=False) and not (entry.name in skipped or is_data):
                    pending.append(entry.path)
