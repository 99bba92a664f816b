"""Chooses which of a project's files are hidden and protected."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nodeagent.cli.code import cleaning, git, secret_files
from nodeagent.cli.code.setup import Setup, users_path
from nodeagent.model.host_code import IN_A_GIT_DIR, IN_A_PROJECT

_EVEN_IF_ABSENT = (
    *(".claude", ".codex", ".cursor", ".devcontainer", ".envrc", ".gemini", ".idea", ".mcp.json"),
    *(".opencode", ".vscode", ".zed"),
)
"""Each takes a placeholder. The tools that read the others would trip over one, or ask first."""
DEPENDENCIES = ("node_modules", "site-packages", "__pycache__")
"""What lies in these is other people's, and is no secret of the user's."""
_GIT_DATA = ("objects", "lfs")
_NAMES_A_FILE = re.compile(r"include\.path|includeif\..*\.path").fullmatch
_NAMES_A_COMMAND = re.compile(
    r"(filter|pager)\..*|.*\.(\w*(command|cmd|program|helper|editor|pager|filter|askpass)"
    r"|textconv|external|driver|fsmonitor|gitproxy|uploadpack|receivepack)"
).fullmatch


def guard(setup: Setup, unguarded: Sequence[str]) -> None:
    """Adds to what is hidden and protected. Paths that match `unguarded` are left as they are."""

    def is_wanted(path: str) -> bool:
        places = (path, *map(str, Path(path).parents))
        return not any(fnmatch.fnmatchcase(each, glob) for glob in unguarded for each in places)

    top, protect, suspects = setup.project, [*_EVEN_IF_ABSENT], []
    checkouts = [] if os.path.lexists(top / ".git") else [top]
    for entry in walk(top, skipped=(*DEPENDENCIES, ".git")):
        if entry.name == ".git":
            checkouts.append(Path(entry.path).parent)
        elif entry.name in IN_A_PROJECT:
            protect.append(os.path.relpath(entry.path, top))
        if secret_files.may_hold_secrets(entry.name) and os.path.exists(entry.path):
            suspects.append(os.path.relpath(entry.path, top))
    for checkout in checkouts:
        _guard_git_dirs(setup, checkout)
        _guard_git_settings(setup, checkout)
    setup.protect_way_to(Path.home() / ".gitconfig")
    setup.protect_way_to(users_path("XDG_CONFIG_HOME", ".config") / "git/config")
    _guard_secrets(setup, sorted(filter(is_wanted, suspects)))
    for path, content in setup.stand_ins.items():
        file = Path(os.path.realpath(top / path))
        if is_wanted(path) and file.is_relative_to(top) and _is_absent(file):
            setup.replace_file(file, content)
    setup.protect = [*filter(is_wanted, dict.fromkeys([*setup.protect, *protect]))]
    setup.hide = [*filter(is_wanted, dict.fromkeys(setup.hide))]
    if not (top / ".git").exists() and (above := [e for e in top.parents if (e / ".git").exists()]):
        setup.notices.append(f"git will not work here, since the repository starts at {above[0]}")


def _is_absent(file: Path) -> bool:
    """An empty one may be another run's placeholder, which goes when that run ends."""
    return not os.path.exists(file) or (file.is_file() and not file.stat().st_size)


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
            continue
        if clean is not None and path in tracked:  # The agent would commit a cleaned copy.
            clean, told = git.content_of(setup, tracked[path]), [f"{path} is shown as git has it"]
        if clean is not None and not file.is_symlink():
            setup.replace_file(file, clean)
            setup.notices += told or [f"{path} is shown without its secrets"]
            continue
        setup.hide.append(path)
        if path in tracked:
            setup.notices.append(
                f"git tracks {path}, so its history is readable, and `git add -A`, `git commit -a` "
                f"and `git stash` will fail on it; to leave it visible, give --unguard {path}"
            )
    if left:
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
        setup.notices.append(f"not hidden, since git has them anyway: {', '.join(left[:3])}{more}")


def _guard_git_dirs(setup: Setup, checkout: Path) -> None:
    """Protects the hooks and the config of a checkout's repository, and takes its logins out."""
    dot_git = checkout / ".git"
    own = _git_dir(dot_git)
    if own != dot_git:
        setup.protect.append(str(dot_git.relative_to(setup.project)))
    if not own:
        return
    common = own.parents[1] if own.parent.name == "worktrees" else own
    is_seen = checkout == setup.project or own.is_relative_to(setup.project)
    for directory in _git_dirs_in(common):
        paths = [directory / name for name in IN_A_GIT_DIR]
        if not (directory / "modules").exists():
            paths.append(directory / "modules")
        for record in directory.glob("worktrees/*/"):
            paths += [record / "commondir", record / "config.worktree"]
        for path in paths:
            setup.protect_way_to(path)
            if is_seen and path.name.startswith("config"):
                _take_logins_out(setup, path)


def _guard_git_settings(setup: Setup, checkout: Path) -> None:
    """Guards the project's files that git's settings are read from, or that they name."""
    settings = git.settings(setup, within=checkout)
    for file in dict.fromkeys(checkout / origin for origin, _, _ in settings):
        setup.protect_way_to(file)
        if (real := file.resolve()).is_relative_to(setup.project):
            _take_logins_out(setup, real)
    for origin, key, value in settings:
        if _NAMES_A_FILE(key):
            setup.protect_way_to((checkout / origin).parent / os.path.expanduser(value))
        elif key == "core.hookspath":
            setup.protect_way_to(checkout / os.path.expanduser(value))
        elif key.endswith(".helper") and value.startswith(("store ", "!git credential-store ")):
            files = (each.resolve() for each in _files_in(value, checkout) if os.path.isfile(each))
            inside = (each for each in files if each.is_relative_to(setup.project))
            setup.hide += [str(each.relative_to(setup.project)) for each in inside]
        elif _NAMES_A_COMMAND(key):
            for script in _files_in(value, checkout):
                setup.protect_way_to(script)


def _files_in(command: str, checkout: Path) -> Iterator[Path]:
    """Yields each word that is a file, and the program if that is a path, even an absent one."""
    words = re.findall(r"""[^\s"'=;&|()<>!]+""", command)
    quoted = (text for _, text in re.findall(r"""(["'])(.*?)\1""", command))
    for word in (*words, *quoted):
        path = checkout / os.path.expanduser(os.path.expandvars(word))
        is_program = [word] == words[:1] and "/" in word
        if os.path.isfile(path) or (is_program and not os.path.exists(path)):
            yield path


def _git_dir(dot_git: Path) -> Path | None:
    """Returns the directory that it is or names, if that is a repository's."""
    with contextlib.suppress(OSError, ValueError):
        if dot_git.is_file():
            with dot_git.open(errors="surrogateescape") as file:
                named = file.readline(4096).removeprefix("gitdir: ").rstrip("\r\n")
            dot_git = dot_git.parent / named
        if (dot_git / "HEAD").is_file():
            return dot_git.resolve()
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
        if (clean := cleaning.without_logins(text)) != text:
            setup.replace_file(config, os.fsencode(clean))
            setup.notices.append(
                f"{os.path.relpath(config, setup.project)} is shown without its logins"
            )


def walk(
    top: Path, skipped: Sequence[str], unlisted: list[str] | None = None
) -> Iterator[os.DirEntry[str]]:
    """Yields all beneath it, but does not go into links, git's objects, or directories so named.

    It adds to `unlisted` each directory that it could not read.
    """
    pending = [str(top)]
    while pending:
        try:
            with os.scandir(directory := pending.pop()) as entries:
                for entry in entries:
                    yield entry
                    is_data = entry.name in _GIT_DATA and directory.endswith("/.git")
                    is_skipped = entry.name in skipped or is_data
                    if entry.is_dir(follow_symlinks=False) and not is_skipped:
                        pending.append(entry.path)
        except OSError:
            if unlisted is not None:
                unlisted.append(directory)
