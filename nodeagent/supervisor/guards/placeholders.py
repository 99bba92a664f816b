"""Removes placeholders from the node's directories, once no sandbox needs them. It all blocks.

Each sandbox lists its own in a locked file. A list with no lock is a dead node's, or names some
that another sandbox was still using, and any node goes through it again.
"""

import contextlib
import errno
import fcntl
import json
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nodeagent.ipc.guards import is_placeholder
from nodeagent.linux import syscalls
from nodeagent.supervisor.volume import writes


class Place(NamedTuple):
    """This is where a placeholder lies: in a directory that was mounted, at a relative path."""

    top: str
    path: str


class PlaceholderList:
    """This is one sandbox's list of placeholders, in a file that is made when first needed."""

    def __init__(self, directory: Path, name: str) -> None:
        self._path = directory / name
        self._fd: int | None = None
        self._places: set[Place] = set()

    def add(self, places: Iterable[Place]) -> None:
        if not (new := {*places} - self._places):
            return
        self._places |= new
        if self._fd is None:
            writes.make_directories(self._path.parent)
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_SH)
        writes.write_all(self._fd, "".join(f"{json.dumps(each)}\n" for each in new).encode())

    def remove_all(self) -> None:
        """Call it once the sandbox has ended, and its locks on them have been let go."""
        try:
            if _remove(self._places, are_known=True):
                self._path.unlink(missing_ok=True)
        finally:
            if self._fd is not None:
                os.close(self._fd)


def sweep(directory: Path) -> None:
    for path in map(directory.joinpath, writes.names_in(directory)):
        with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lines = file.read().split(b"\n")[:-1]  # A crash may have cut the last one short.
            if lines and _remove([Place(*json.loads(each)) for each in lines], are_known=False):
                path.unlink()


def _remove(places: Iterable[Place], *, are_known: bool) -> bool:
    """Says whether none is left for later.

    A directory loses its mark as one is removed from it. So unless all `are_known` to be
    placeholders, that is looked at first.
    """
    marked = [each for each in places if are_known or _attempt(each, remove=False) is not False]
    outcomes = [_attempt(each, remove=True) for each in sorted(marked, reverse=True)]
    return None not in outcomes


def _attempt(place: Place, *, remove: bool) -> bool | None:
    """Says whether it is a placeholder, or was one. None means that a sandbox is still using it."""
    *directories, name = place.path.split("/")
    with contextlib.ExitStack() as held:

        def opened(fd: int) -> int:
            held.callback(os.close, fd)
            return fd

        try:
            parent = opened(syscalls.openat2(place.top, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS))
            owner = os.fstat(parent)
            held.enter_context(syscalls.using_files_as(owner.st_uid, owner.st_gid))
            for each in directories:
                parent = opened(os.open(each, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent))
            found = os.lstat(name, dir_fd=parent)
            is_directory = stat.S_ISDIR(found.st_mode)
            if not remove or not (is_directory or is_placeholder(found)):
                return is_placeholder(found)
            _lock(opened(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)))
            (os.rmdir if is_directory else os.unlink)(name, dir_fd=parent)
        except BlockingIOError:
            return None
        except OSError:  # It is gone, or someone has made use of it.
            return False
    return True


def _lock(fd: int) -> None:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno != errno.EBADF:  # NFS locks a file only for one who may write to it.
            raise
