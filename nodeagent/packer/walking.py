"""Visits a directory tree without recursion, by descriptors alone."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from nodeagent.model.errors import quoted
from nodeagent.unpacker.reporting import BadArchiveError

MAX_DEPTH, MAX_PATH = 2048, 64 * 1024
"""Each level takes descriptors, and an archive repeats a path for every name beneath it."""

_TO_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


@dataclass(frozen=True, slots=True)
class File:
    """A file is one name in an open directory, with its status."""

    directory: int
    name: str
    status: os.stat_result

    @classmethod
    def find(cls, directory: int | None, name: str) -> "File | None":
        if directory is None:
            return None
        try:
            return cls(directory, name, os.lstat(name, dir_fd=directory))
        except FileNotFoundError:
            return None

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.status.st_mode)

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Raises FileNotFoundError if the name has since gone, or passed to another kind."""
        try:
            fd = os.open(self.name, _TO_READ, dir_fd=self.directory)
        except OSError as error:
            raise (
                FileNotFoundError if error.errno in (errno.ELOOP, errno.ENXIO) else error
            ) from None
        try:
            if stat.S_IFMT(os.fstat(fd).st_mode) != self.kind:
                raise FileNotFoundError
            yield fd
        finally:
            os.close(fd)

    def target(self) -> str:
        return os.readlink(self.name, dir_fd=self.directory)


@dataclass(frozen=True, slots=True)
class Visit:
    """A visit is one path, as the tree has it now and as its base has it."""

    path: str
    now: File | None
    before: File | None
    replaces: bool
    """Whether it is a directory that shows nothing of what lower layers have under its name."""
    base_directory: int | None = None
    """The directory of the base that has, or would have, the path."""


@dataclass
class _Level:
    """A level is a directory that is being visited."""

    prefix: str
    now: int | None
    before: int | None
    uppers: list[int] | None
    names: Iterator[str]
    held: contextlib.ExitStack


@dataclass(frozen=True)
class Tree:
    """A tree is a directory, and says which parts of it to visit."""

    directory: int
    base: int | None = None
    uppers: list[int] | None = None
    """If it is an overlay, its top layers. Then only the names that these have are visited."""
    is_marked: Callable[[int], bool] = lambda _: False
    """Says whether a directory of an upper layer hides the lower ones, or came from elsewhere."""
    skipped: Container[str] = ()
    only: Sequence[str] = ()
    """The parts of the one path to visit, with all that lies beneath it."""

    def visits(self) -> Iterator[Visit]:
        """Gives each directory before its content. A visit holds only until the next."""
        stack = [self._level("", self.directory, self.base, self.uppers, contextlib.ExitStack(), 0)]
        while stack:
            if (name := next((level := stack[-1]).names, None)) is None:
                stack.pop().held.close()
            elif (path := level.prefix + name) not in self.skipped:
                with reading(path):
                    now, before = File.find(level.now, name), File.find(level.before, name)
                    below = self._enter(level, path, now, before, len(stack))
                if len(stack) >= len(self.only):
                    replaces = bool(below and level.uppers is not None and below.uppers is None)
                    yield Visit(path, now, before, replaces, level.before)
                stack += filter(None, [below])

    def _enter(
        self, level: _Level, path: str, now: File | None, before: File | None, depth: int
    ) -> _Level | None:
        if not any(each and each.kind == stat.S_IFDIR for each in (now, before)):
            return None
        if depth > MAX_DEPTH or len(path) > MAX_PATH:
            raise BadArchiveError(
                f"{quoted(path)} is more than {MAX_DEPTH:,} directories or {MAX_PATH:,} "
                "characters deep"
            )
        held = contextlib.ExitStack()

        def descend(file: File | None) -> int | None:
            with contextlib.suppress(FileNotFoundError):
                if file and file.kind == stat.S_IFDIR:
                    return held.enter_context(file.opened())
            return None

        directory, uppers = descend(now), None
        if now and directory is not None and level.uppers is not None:
            found = [descend(file) for fd in level.uppers if (file := File.find(fd, now.name))]
            plain = [fd for fd in found if fd is not None and not self.is_marked(fd)]
            uppers = plain if plain == found else None
        return self._level(f"{path}/", directory, descend(before), uppers, held, depth)

    def _level(
        self,
        prefix: str,
        now: int | None,
        before: int | None,
        uppers: list[int] | None,
        held: contextlib.ExitStack,
        depth: int,
    ) -> _Level:
        listed = [fd for fd in (now, before) if fd is not None] if uppers is None else uppers
        names = {name for fd in listed for name in os.listdir(fd)}
        if depth < len(self.only):
            names &= {self.only[depth]}
        return _Level(prefix, now, before, uppers, iter(sorted(names)), held)


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the path in an error. A full disk is no fault of the path's."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EPIPE):
            raise
        raise BadArchiveError(f"{quoted(path)} cannot be read: {error.strerror}") from None


def extents(fd: int, size: int) -> list[tuple[int, int]]:
    """Returns the offset and the length of each part of a file that is not a hole."""
    found, end = [], 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        if start >= end:
            break
        found.append((start, end - start))
    return found
