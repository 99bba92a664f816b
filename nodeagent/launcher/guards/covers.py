"""Makes the mounts that hide a path, make it read-only, or keep its parents from being renamed."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from nodeagent.ipc.guards import HIDE, KEEP, MOUNT, Cover, View
from nodeagent.ipc.launcher import STAGE, STAGED_PROXY, Step
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_BLANK_FILE, _BLANK_DIRECTORY = f"{STAGE}/blank-file", f"{STAGE}/blank-directory"
_PINS = f"{STAGED_PROXY}/pins/mounts"
"""Every backend mounts the proxy's directory with all that is mounted beneath it."""
_SAFE = syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_NODEV

AsSandbox = Callable[[], contextlib.AbstractContextManager[None]]


def prepare(shared: Iterable[str]) -> None:
    """What is later mounted in the `shared` trees, or among the pins, reaches the sandbox too."""
    os.mknod(_BLANK_FILE, 0)
    os.mkdir(_BLANK_DIRECTORY, 0)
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
        places = [(each.view, os.fsdecode(each.path)) for each in covers]
        guarded = (place for each, place in zip(covers, places, strict=True) if each.kind != KEEP)
        for view, path in (*guarded, *((view, f"{path}/.") for view, path in passed)):
            with step(Step.GUARD, _shown(path)):
                self._pin_parents(self._views[view], path)
        for cover, (view, path) in zip(covers, places, strict=True):
            staged = f"{self._views[view].staged}/{path}".rstrip("/")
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
                source = held.enter_context(
                    _opened(_BLANK_FILE if cover.is_file else _BLANK_DIRECTORY)
                )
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

    def _pin_parents(self, view: View, path: str) -> None:
        """The kernel will not rename or remove what is a mount point anywhere in the namespace.

        To bind each onto itself would do, but a rename into or out of it would then fail, as in
        `git mv`. So a copy of it is mounted out of the way, and that is covered.
        """
        directory = f"{view.staged}/{path}".rstrip("/") if path else view.staged
        while len(directory := os.path.dirname(directory)) > len(view.top):
            if directory in self._pinned:
                return
            self._pinned.add(directory)
            self._watch(view, directory)
            with contextlib.ExitStack() as held, contextlib.suppress(FileExistsError):
                with self._as_sandbox():
                    found = os.fstat(pinned := held.enter_context(_opened(directory)))
                os.mkdir(name := f"{_PINS}/{found.st_dev}-{found.st_ino}")
                for source in (pinned, held.enter_context(_opened(_BLANK_DIRECTORY))):
                    with _opened(name) as place:
                        _attach(source, place, _SAFE | syscalls.MOUNT_ATTR_RDONLY)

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


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")
