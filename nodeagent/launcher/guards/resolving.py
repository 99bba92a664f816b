"""Finds all that must be covered for a path to be guarded.

The host follows links, so this does too: by the node's paths, and only within the sandbox's views.
"""

import contextlib
import errno
import os
import stat
from collections import deque
from collections.abc import Sequence

from nodeagent.ipc.guards import HIDE, KEEP, PROTECT, Cover, GuardGlob, View
from nodeagent.launcher.guards.matching import Walker, as_path, is_literal
from nodeagent.launcher.guards.placeholders import NotMadeError, Placeholders
from nodeagent.linux.mountinfo import is_within, rebase

MAX_GUARDED = 5000
_MAX_LINKS = 40
_STRENGTH = {KEEP: 0, PROTECT: 1, HIDE: 2}


class Resolver:
    """The resolver collects the guarded paths of the node, and then finds them in each view."""

    def __init__(self, views: Sequence[View], placeholders: Placeholders) -> None:
        self._views = views
        self._placeholders = placeholders
        self._walker = Walker()
        self._kinds: dict[str, str] = {}
        self._inodes: dict[tuple[int, int], str] = {}
        """The kind of guard of each file that has other names."""
        self._beyond: dict[str, set[tuple[str, bytes]]] = {}
        """The guards that lead through each link, as `Cover.beyond` has them."""
        self.passed: set[tuple[int, str]] = set()
        """The directories, by view, that a link leads through without a guard lying in them."""

    def make_mount_point(self, cover: Cover) -> None:
        """Follows no link, since the mount would then be somewhere else."""
        names = os.fsdecode(cover.path).split("/")
        for count in range(1, len(names) + 1):
            kind = stat.S_IFREG if cover.is_file and count == len(names) else stat.S_IFDIR
            mode = self._placeholders.status(cover.view, "/".join(names[:count]), make=kind).st_mode
            if stat.S_ISDIR(mode) != (kind == stat.S_IFDIR):
                wrong = errno.EISDIR if cover.is_file and stat.S_ISDIR(mode) else errno.ENOTDIR
                raise OSError(errno.ELOOP if stat.S_ISLNK(mode) else wrong, "")

    def add_matches(self, guard: GuardGlob) -> bool:
        """Says whether anything matched. A path that is spelt out is made if it is absent."""
        view, count = self._views[guard.view], 0
        if is_literal(guard.glob):
            make = 0 if guard.kind == KEEP else stat.S_IFDIR
            return self._add(guard.kind, *self._on_node(guard.view, as_path(guard.glob)), make)
        for path in self._walker.matches(view.staged, guard.glob):
            count += self._add(guard.kind, *self._on_node(guard.view, path), 0)
        return bool(count)

    def add_again(self, lost: Cover) -> None:
        """A hidden file that the host has removed is apt to be written anew, so it stays a file."""
        make = stat.S_IFREG if lost.is_file and lost.kind == HIDE else stat.S_IFDIR
        path = f"{self._views[lost.view].host}/{os.fsdecode(lost.path)}"
        for kind, rest in lost.beyond:
            self._add(kind, lost.view, f"{path}/{os.fsdecode(rest)}", make)
        self._add(lost.kind, lost.view, path, make)

    def add_hard_links(self) -> None:
        for view in self._views if self._inodes else ():
            if not view.writable and HIDE not in self._inodes.values():
                continue
            for entry in self._walker.entries(view.staged):
                found = _status_of(entry) if entry.is_file(follow_symlinks=False) else None
                if kind := found and self._inodes.get((found.st_dev, found.st_ino)):
                    self._note(kind, rebase(entry.path, view.staged, view.host))

    def covers(self) -> list[Cover]:
        """Returns them in the order in which they are to be mounted."""
        found: dict[str, Cover] = {}
        for path, kind in sorted(self._kinds.items(), key=lambda each: _STRENGTH[each[1]]):
            for index, view in enumerate(self._views):
                place = path if is_within(path, view.host) else view.host
                staged = rebase(place, view.host, view.staged)
                if is_within(place, path) and (view.writable or kind == HIDE):
                    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                        is_file = not stat.S_ISDIR(os.lstat(staged).st_mode)
                        relative = os.fsencode(staged[len(view.staged) + 1 :])
                        beyond = (*sorted(self._beyond.get(path, ())),)
                        found[staged] = Cover(kind, index, relative, "", is_file, beyond)
        return [each for staged, each in sorted(found.items()) if not _is_covered(staged, found)]

    def _add(self, kind: str, view: int, path: str, make: int) -> bool:
        """Guards the path, and what a protected directory's links lead to. Says if it exists."""
        pending, has_found = [path], False
        while pending:
            if not (target := self._follow(kind, view, pending.pop(), make)):
                continue
            has_found, (index, _) = True, self._locate(view, target) or (view, "")
            if not self._note(kind, target) or kind == KEEP:
                continue
            staged = rebase(target, self._views[index].host, self._views[index].staged)
            self._note_names(kind, status := os.lstat(staged))
            for entry in self._walker.entries(staged) if stat.S_ISDIR(status.st_mode) else ():
                if entry.is_file(follow_symlinks=False):
                    self._note_names(kind, _status_of(entry))
                elif entry.is_symlink() and kind == PROTECT:
                    pending.append(rebase(entry.path, staged, target))
        return has_found

    def _follow(self, kind: str, own: int, path: str, make: int) -> str | None:
        """Returns where the path leads, if to something in a view. It protects each link passed."""
        names, here, links = deque(path.split("/")), "/", 0
        while names and links <= _MAX_LINKS:
            if (name := names.popleft()) in ("", "."):
                continue
            parent, here = here, os.path.normpath(os.path.join(here, name))
            if name == "..":
                self.passed.update(filter(None, [self._locate(own, parent)]))
                continue
            if not (located := self._locate(own, here)):
                continue
            wanted = make and (stat.S_IFDIR if any(names) else make)
            try:
                mode = self._placeholders.status(*located, make=wanted).st_mode
            except OSError as error:
                self._guard_instead(kind, parent, error)
                return None
            if stat.S_ISLNK(mode):
                self._note(PROTECT, here, leads_to_hidden=kind == HIDE)
                self._beyond.setdefault(here, set()).add((kind, os.fsencode("/".join(names))))
                target = os.readlink(f"{self._views[located[0]].staged}/{located[1]}")
                names.extendleft(reversed(target.split("/")))
                here, links = "/" if target.startswith("/") else parent, links + 1
            elif any(names) and not stat.S_ISDIR(mode):
                if make:  # Or the sandbox could put a directory in its place.
                    self._note(PROTECT, here)
                return None
        return here if not names and self._locate(own, here) else None

    def _guard_instead(self, kind: str, parent: str, error: OSError) -> None:
        """The sandbox may be able to change a mode that keeps this out, so it gets none of that."""
        if error.errno in (errno.EACCES, errno.EPERM) and kind != KEEP:
            self._note(PROTECT if isinstance(error, NotMadeError) else kind, parent)
        elif error.errno not in (errno.ENOENT, errno.EROFS, errno.EACCES):
            raise error

    def _on_node(self, own: int, path: str) -> tuple[int, str]:
        """Returns the view that really has a path, which may be one within, and the node's path."""
        staged = f"{self._views[own].staged}/{path}"
        for index, view in reversed([*enumerate(self._views)]):  # The innermost is the last.
            if index == own or staged.startswith(f"{view.staged}/"):
                break
        return index, view.host + staged[len(view.staged) :]

    def _locate(self, own: int, path: str) -> tuple[int, str] | None:
        """Finds a path of the node in the guard's own view, or else in any other."""
        for index in (own, *sorted(range(len(self._views)), key=self._is_read_only)):
            if is_within(path, host := self._views[index].host):
                return index, path[len(host) + 1 :]
        return None

    def _is_read_only(self, view: int) -> bool:
        return not self._views[view].writable

    def _note(self, kind: str, path: str, *, leads_to_hidden: bool = False) -> bool:
        """Says whether that guards the path more than before.

        A link to what is hidden needs a cover of its own even in a protected directory, since only
        the loss of that cover tells that the host has replaced the link.
        """
        if path in self._kinds and _STRENGTH[self._kinds[path]] >= _STRENGTH[kind]:
            return False
        above, needed = path, _STRENGTH[HIDE if leads_to_hidden else kind]
        while (above := os.path.dirname(above)) != "/":
            if _STRENGTH.get(self._kinds.get(above, ""), -1) >= needed:
                return False
        self._kinds[path] = kind
        if len(self._kinds) > MAX_GUARDED:
            raise OSError(errno.E2BIG, "")
        return True

    def _note_names(self, kind: str, found: os.stat_result | None) -> None:
        if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            inode = found.st_dev, found.st_ino
            self._inodes[inode] = HIDE if HIDE in (kind, self._inodes.get(inode)) else kind


def _status_of(entry: os.DirEntry[str]) -> os.stat_result | None:
    try:
        return entry.stat(follow_symlinks=False)
    except (FileNotFoundError, PermissionError):
        return None


def _is_covered(staged: str, covers: dict[str, Cover]) -> bool:
    """Says whether a directory above it has a guard that is at least as strong."""
    kinds = (covers[staged].kind, *(kind for kind, _ in covers[staged].beyond))
    above, own = staged, max(_STRENGTH[kind] for kind in kinds)
    while (above := os.path.dirname(above)) != "/":
        if above in covers and _STRENGTH[covers[above].kind] >= own:
            return True
    return False
