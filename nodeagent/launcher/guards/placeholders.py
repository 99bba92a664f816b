"""Makes a guarded path that is absent, so that the sandbox cannot, and holds on to it.

A placeholder is an empty directory, which git and most other programs pass over. The supervisor
removes it once no sandbox has it locked.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Sequence

from nodeagent.ipc.guards import PLACEHOLDER_TIME_NS, Placeholder, View, is_placeholder
from nodeagent.linux import channel, syscalls

_IN_A_GIT_DIR = {"commondir": b".\n", "config": b"", "config.worktree": b""}
"""git fails on a directory by these names. With this content it finds the same repository,
though beside any `commondir` it reads neither `core.bare` nor `core.worktree`."""
_ATTEMPTS, _PAUSE_SECONDS = 200, 0.005
_TIMES = (PLACEHOLDER_TIME_NS, PLACEHOLDER_TIME_NS)


class NotMadeError(OSError):
    """A path is absent, and its placeholder cannot be made."""


class Placeholders:
    """This makes placeholders, and reports each one that the sandbox relies on, whoever made it."""

    def __init__(self, views: Sequence[View], line: socket.socket) -> None:
        self._views = views
        self._line = line
        self._held: set[tuple[int, str]] = set()

    def status(self, view: int, path: str, *, make: int = 0) -> os.stat_result:
        """Is `lstat`. With a kind of file as `make`, it first makes a path that is absent."""
        staged = os.path.join(self._views[view].staged, path) if path else self._views[view].staged
        for _ in range(_ATTEMPTS):
            try:
                found = os.lstat(staged)
            except FileNotFoundError:
                if not (make and self._views[view].writable):
                    raise
                try:
                    with contextlib.suppress(FileExistsError):
                        _make(staged, make)
                except PermissionError as error:
                    raise NotMadeError(*error.args) from None
                continue
            may_be_one = is_placeholder(found) or (make and _is_new(found))
            if not (path and may_be_one) or self._hold(view, path, staged):
                return found
            time.sleep(_PAUSE_SECONDS)  # Another node is removing it.
        raise OSError(errno.EBUSY, "")

    def _hold(self, view: int, path: str, staged: str) -> bool:
        if (view, path) in self._held:
            return True
        try:
            fd = _open(staged, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, PermissionError) as error:
            return isinstance(error, PermissionError)  # No node has made that.
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if not os.path.samestat(found := os.fstat(fd), os.lstat(staged)):
                return False
            report = Placeholder(view, os.fsencode(path), is_placeholder(found))
            channel.send(self._line, report, [fd])
        except BlockingIOError:
            return not is_placeholder(os.fstat(fd))  # Then the lock is some other program's.
        except FileNotFoundError:
            return False
        finally:
            os.close(fd)
        self._held.add((view, path))
        return True


def _is_new(found: os.stat_result) -> bool:
    """Says whether another node may have just made it, and not yet given it its time."""
    is_blank = stat.S_ISDIR(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size <= 2)
    return is_blank and abs(time.time() - found.st_mtime) < 1


def _make(staged: str, kind: int) -> None:
    directory, name = os.path.split(staged)
    with contextlib.ExitStack() as held:
        held.callback(os.close, parent := _open(directory, os.O_PATH | os.O_DIRECTORY))
        is_parent_one = is_placeholder(os.fstat(parent))
        in_git_dir = "/.git/" in staged or os.path.isfile(f"{directory}/HEAD")
        if kind == stat.S_IFDIR and not (in_git_dir and name in _IN_A_GIT_DIR):
            os.mkdir(name, 0o755, dir_fd=parent)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            held.callback(os.close, fd := os.open(name, flags, 0o644, dir_fd=parent))
            os.write(fd, _IN_A_GIT_DIR.get(name, b"") * in_git_dir)
        os.utime(name, ns=_TIMES, dir_fd=parent, follow_symlinks=False)
        if is_parent_one:
            os.utime(".", ns=_TIMES, dir_fd=parent)


def _open(path: str, flags: int) -> int:
    return syscalls.openat2(path, flags, syscalls.RESOLVE_NO_SYMLINKS)
