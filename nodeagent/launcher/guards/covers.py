"""Makes the mounts that hide a path, make it read-only, or keep its parents from being renamed."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from nodeagent.ipc.guards import HIDE, KEEP, MOUNT, Cover, View, is_placeholder
from nodeagent.ipc.launcher import STAGE, STAGED_PROXY, Step
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_BLANK_FILE, _BLANK_DIRECTORY = f"{STAGE}/blank-file", f"{STAGE}/blank-directory"
_EMPTY_DIRECTORY = f"{STAGE}/empty-directory"
"""This one can be read. It hides a placeholder, where git would warn of one that cannot."""
_PINS = f"{STAGED_PROXY}/pins/mounts"
"""Every backend mounts the proxy's directory with all that is mounted beneath it."""
_SAFE = syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV

AsSandbox = Callable[[], contextlib.AbstractContextManager[None]]


def prepare(shared: Iterable[str]) -> None:
    """What is later mounted in the `shared` trees, or among the pins, reaches the sandbox too."""
    os.mknod(_BLANK_FILE, 0)
    os.mkdir(_BLANK_DIRECTORY, 0)
    os.mkdir(_EMPTY_DIRECTORY)
    os.chmod(_EMPTY_DIRECTORY, 0o555)
    os.makedirs(_PINS)
    syscalls.mount("tmpfs", _PINS, syscalls.MS_NOSUID | syscalls.MS_NODEV, "size=8m,mode=700")
    for tree in (*shared, _PINS):
        syscalls.mount("none", tree, syscalls.MS_REC | syscalls.MS_SHARED)


def bind_onto_itself(path: str) -> None:
    with _opened(path) as place:
        _attach(place, place, _SAFE)


class Mounter:
    """The mounter makes covers, pins the directories above them, and has those watched."""

    def __init__(
        self, views: Sequence[View], as_sandbox: AsSandbox, inotify: int | None, standing: set[str]
    ) -> None:
        """`standing` has the paths that were covered before."""
        self._views = views
        self._as_sandbox = as_sandbox
        self._inotify = inotify
        self._standing = standing
        self._pinned: set[str] = set()

    def mount(self, covers: Sequence[Cover], passed: Iterable[tuple[int, str]]) -> None:
        """`passed` has directories to pin, by view, besides those above the covers."""
        for cover in (each for each in covers if each.kind != KEEP):
            view, path = self._views[cover.view], os.fsdecode(cover.path)
            with step(Step.GUARD, _shown(path)):
                self._pin(view, os.path.dirname(_staged(view, path)))
        for index, path in passed:
            with step(Step.GUARD, _shown(path)):
                self._pin(self._views[index], _staged(self._views[index], path))
        for cover in covers:
            staged = _staged(self._views[cover.view], path := os.fsdecode(cover.path))
            with step(Step.GUARD, _shown(path)):
                if staged not in self._standing:
                    self._cover(cover, staged)

    def _cover(self, cover: Cover, staged: str) -> None:
        with contextlib.ExitStack() as held:
            with self._as_sandbox():
                source = place = held.enter_context(_opened(staged))
            if cover.kind != KEEP:
                self._watch(self._views[cover.view], staged)
            if cover.kind == HIDE:
                blank = _EMPTY_DIRECTORY if is_placeholder(os.fstat(place)) else _BLANK_DIRECTORY
                source = held.enter_context(_opened(_BLANK_FILE if cover.is_file else blank))
            elif cover.kind == KEEP:
                source = held.enter_context(_opened(self._pointer_to_itself(cover)))
            elif cover.kind == MOUNT:
                source = held.enter_context(_opened(cover.source))
            _attach(source, place, _SAFE | syscalls.MOUNT_ATTR_RDONLY * (cover.kind != MOUNT))

    def _pointer_to_itself(self, cover: Cover) -> str:
        """git keeps a worktree's record if the path in its `gitdir` exists, and is its alone."""
        with open(name := f"{_PINS}/gitdir-{os.urandom(8).hex()}", "xb") as file:
            file.write(os.fsencode(self._views[cover.view].at) + b"/" + cover.path + b"\n")
        return name

    def _pin(self, view: View, directory: str) -> None:
        """Keeps that directory, and those above it, from being renamed or removed.

        The kernel does neither to what is a mount point anywhere in the namespace. To bind each
        onto itself would do, but a rename into or out of it would then fail, as in `git mv`. So a
        copy of it is mounted out of the way, and that is covered.
        """
        while len(directory) > len(view.top) and directory not in self._pinned:
            self._pinned.add(directory)
            self._watch(view, directory)
            with contextlib.ExitStack() as held, contextlib.suppress(FileExistsError):
                with self._as_sandbox():
                    found = os.fstat(pinned := held.enter_context(_opened(directory)))
                os.mkdir(name := f"{_PINS}/{found.st_dev}-{found.st_ino}")
                for source in (pinned, held.enter_context(_opened(_BLANK_DIRECTORY))):
                    with _opened(name) as place:
                        _attach(source, place, _SAFE | syscalls.MOUNT_ATTR_RDONLY)
            directory = os.path.dirname(directory)

    def _watch(self, view: View, staged: str) -> None:
        """The sandbox can move none of these, so it cannot flood the queue."""
        if self._inotify is not None and view.is_shared:
            mask = syscalls.IN_MOVE_SELF | syscalls.IN_DONT_FOLLOW
            # It takes permission to read. Without a watch, its removal is still noticed.
            with step(Step.WATCH_GUARDS), contextlib.suppress(PermissionError):
                syscalls.inotify_add_watch(self._inotify, staged, mask)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = syscalls.openat2(path, os.O_PATH | os.O_NOFOLLOW, syscalls.RESOLVE_NO_SYMLINKS)
    try:
        yield fd
    finally:
        os.close(fd)


def _attach(source: int, place: int, attributes: int) -> None:
    tree = syscalls.open_tree(source)
    try:
        syscalls.mount_setattr(tree, attributes)
        syscalls.move_mount_onto(tree, place)
    finally:
        os.close(tree)


def _staged(view: View, path: str) -> str:
    return f"{view.staged}/{path}".rstrip("/")


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")
