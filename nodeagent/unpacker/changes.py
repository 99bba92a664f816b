"""Applies a layer that the packer wrote of a sandbox's files to the root directory.

Such a layer is a pax archive in which each directory comes right before its content. It cannot use
OCI's whiteouts, since a sandbox may have files with those very names. Its paths may be longer than
the kernel takes, so all is done from descriptors, and no link is ever followed.
"""

import contextlib
import os
import stat
import tarfile
from collections.abc import Iterator

from nodeagent.model import archives
from nodeagent.model.errors import quoted
from nodeagent.unpacker import streams
from nodeagent.unpacker.reporting import BadArchiveError, Meter

PREFIX = "changes:"
"""The id of such a layer is this, followed by its digest."""
REMOVED = tarfile.CHRTYPE
"""A member of this type says that its path is gone, as in an overlay."""
REPLACES = "NODEAGENT.replaces"
"""A directory with this pax header keeps nothing of what was there."""

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class ChangedTree:
    """This is the root directory, which shows the lower layers and takes one layer of changes."""

    def __init__(self, content: streams.Content, meter: Meter) -> None:
        self._content = content
        self._meter = meter
        self._names: list[str] = []
        self._open = [os.open("/", _DIRECTORY)]
        """The root, and then the directory of each of those names."""
        self._directories: list[tuple[int, str, int, int]] = []
        """The depth, name, mode and time of each. Until the end, all are open to their owner."""

    def add(self, entry: tarfile.TarInfo) -> None:
        *parents, name = _parts(entry.name)
        if parents != self._names[: len(parents)]:
            raise BadArchiveError(f"{quoted(entry.name)} does not follow its directory")
        while len(self._names) > len(parents):
            self._names.pop()
            os.close(self._open.pop())
        self._meter.take(streams.stored_size(entry) if entry.isreg() else len(entry.linkname))
        parent, mode, time = (
            self._open[-1],
            entry.mode & archives.KEPT_MODE,
            archives.time_of(entry),
        )
        if not (
            entry.isdir() and REPLACES not in entry.pax_headers and _is_directory(parent, name)
        ):
            _remove(parent, name)
        if entry.isdir():
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=parent)
            self._open.append(_enter(parent, name))
            self._names.append(name)
            self._directories.append((len(parents), name, mode, time))
        elif entry.islnk():
            *above, source = _parts(entry.linkname)
            with self._directory_at(above) as fd:
                os.link(source, name, src_dir_fd=fd, dst_dir_fd=parent, follow_symlinks=False)
        elif entry.type != REMOVED:
            self._create(entry, parent, name, mode)
            os.utime(name, ns=(time, time), dir_fd=parent, follow_symlinks=False)

    def finish(self) -> None:
        """Gives each directory its mode and its time, once those beneath it have theirs."""
        for fd in self._open[1:]:
            os.close(fd)
        entered: list[tuple[int, int, int]] = []
        for depth, name, mode, time in [*self._directories, (0, "", 0, 0)]:
            while len(entered) > depth:
                fd, its_mode, its_time = entered.pop()
                os.utime(fd, ns=(its_time, its_time))
                os.fchmod(fd, its_mode)
                os.close(fd)
            if name:
                parent = entered[-1][0] if entered else self._open[0]
                entered.append((os.open(name, _DIRECTORY, dir_fd=parent), mode, time))

    def _create(self, entry: tarfile.TarInfo, parent: int, name: str, mode: int) -> None:
        if entry.issym():
            os.symlink(entry.linkname, name, dir_fd=parent)
        elif entry.isfifo():
            os.mkfifo(name, mode, dir_fd=parent)
        else:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            with open(fd, "wb") as file:
                streams.copy_content(entry, self._content, file)
                os.fchmod(fd, mode)

    @contextlib.contextmanager
    def _directory_at(self, names: list[str]) -> Iterator[int]:
        fd = os.dup(self._open[0])
        try:
            for name in names:
                fd, above = os.open(name, _DIRECTORY, dir_fd=fd), fd
                os.close(above)
            yield fd
        finally:
            os.close(fd)


def _parts(path: str) -> list[str]:
    if {"", ".", ".."} & {*(parts := path.split("/"))}:
        raise BadArchiveError(f"{quoted(path)} is not a plain path")
    return parts


def _is_directory(parent: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False


def _enter(parent: int, name: str) -> int:
    """Opens a directory to its owner, since this process has no capability to pass a mode."""
    if os.lstat(name, dir_fd=parent).st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(name, 0o700, dir_fd=parent)
    return os.open(name, _DIRECTORY, dir_fd=parent)


def _remove(top: int, name: str) -> None:
    """Is `shutil.rmtree` for any depth and any modes. Each level has the names left in it."""
    levels = [(top, [name])]
    while levels:
        directory, names = levels[-1]
        if names:
            try:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(names[-1], dir_fd=directory)
                names.pop()
            except IsADirectoryError:
                levels.append((below := _enter(directory, names[-1]), os.listdir(below)))
            continue
        levels.pop()
        if levels:
            os.close(directory)
            os.rmdir(levels[-1][1].pop(), dir_fd=levels[-1][0])
