"""Looks at what a host workspace has to do with git's other checkouts of the same repository.

A sandbox may have written anything in the workspace. So a directory outside counts as its
repository only if that directory itself names the workspace, as git has it do.
"""

import contextlib
import itertools
import os
import re
import stat

import msgspec

from nodeagent.linux.mountinfo import is_within

_MAX_FILE, _MAX_WORKTREES = 64 * 1024, 1000


class GitDirs(msgspec.Struct, frozen=True):
    """These are the paths, with no link in them, of the repository that a workspace belongs to."""

    common: str = ""
    """The directory with its objects, hooks and config."""
    own: str = ""
    """The directory with the workspace's HEAD and index. Only a worktree's is not `common`."""
    worktrees: dict[str, str] = msgspec.field(default_factory=dict)
    """Where each other worktree lies, by the name of its record in `common`."""


def find(workspace: str) -> GitDirs:
    dot_git = os.path.join(workspace, ".git")
    if os.path.isdir(dot_git) and not os.path.islink(dot_git):
        return GitDirs(dot_git, dot_git, _worktrees(dot_git))
    if not (pointer := re.fullmatch(r"gitdir: (.+?)[\r\n]*", _read(dot_git))):
        return GitDirs()
    own = _resolved(workspace, pointer[1])
    records, is_outside = os.path.dirname(own), not is_within(own, workspace)
    if os.path.basename(records) == "worktrees" and _worktree_of(own) == workspace:
        common = os.path.dirname(records)
    elif (named := _core_worktree(own)) and _resolved(own, named) == workspace:  # A submodule.
        common = own
    else:
        return GitDirs()
    if not (is_outside and os.path.isdir(f"{common}/objects") and _read(f"{common}/HEAD")):
        return GitDirs()
    others = {name: at for name, at in _worktrees(common).items() if at != workspace}
    return GitDirs(common, own, others)


def _worktrees(common: str) -> dict[str, str]:
    with contextlib.suppress(OSError):
        if not os.path.islink(records := f"{common}/worktrees"):
            with os.scandir(records) as entries:
                first = itertools.islice(entries, _MAX_WORKTREES)
                found = (each for each in first if each.is_dir(follow_symlinks=False))
                return {each.name: at for each in found if (at := _worktree_of(each.path))}
    return {}


def _worktree_of(record: str) -> str:
    named = _read(f"{record}/gitdir").rstrip("\r\n")
    return named and _resolved(record, os.path.dirname(named))


def _core_worktree(git_dir: str) -> str:
    """Reads the line as git writes it."""
    found = re.search(r'^\s*worktree\s*=\s*"?(.+?)"?\s*$', _read(f"{git_dir}/config"), re.MULTILINE)
    return found[1] if found else ""


def _resolved(start: str, path: str) -> str:
    return os.path.realpath(os.path.join(start, path))


def _read(path: str) -> str:
    """Returns nothing for what is not a plain file of text."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                text = os.fsdecode(file.read(_MAX_FILE) or b"")
                return "" if "\0" in text else text
    return ""
