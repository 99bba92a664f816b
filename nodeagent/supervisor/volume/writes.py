"""Writes that a crash cannot leave half done, and that are on disk when they return."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from nodeagent.model.errors import NodeagentError, VolumeError, VolumeFullError, shortage

PARTIAL = ".partial-"

_writer = ""


def sign_as(supervisor: str) -> None:
    """Has this process name its partial files so that others can tell when it has left them."""
    global _writer  # noqa: PLW0603
    _writer = supervisor


def writer_of(partial: str) -> str:
    """Returns the supervisor that a partial file names. The first release named none."""
    return partial.removeprefix(PARTIAL).partition(".")[2]


def volume_error(error: OSError) -> NodeagentError:
    if lack := shortage(error):
        return lack
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return VolumeFullError("the volume is full; free some space, or enlarge it")
    place = f"{error.filename}: " if isinstance(error.filename, str) else ""
    return VolumeError(f"cannot use the volume: {place}{error.strerror}")


@contextlib.contextmanager
def opened(path: Path | str, flags: int, dir_fd: int | None = None) -> Iterator[int]:
    fd = os.open(path, flags | os.O_NOFOLLOW, 0o600, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def sync_directory(path: Path) -> None:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as fd:
        os.fsync(fd)


def make_directories(path: Path) -> None:
    if not path.is_dir():
        make_directories(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        sync_directory(path.parent)


def write_all(fd: int, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(fd, unwritten) :]


def create(path: Path, data: bytes) -> None:
    """Raises FileExistsError if another was first."""
    with _beside(path, data, durable=True) as partial:
        os.link(partial, path)
    sync_directory(path.parent)


def replace(path: Path, data: bytes, *, durable: bool = True) -> None:
    with _beside(path, data, durable=durable) as partial:
        partial.replace(path)
    if durable:
        sync_directory(path.parent)


@contextlib.contextmanager
def _beside(path: Path, data: bytes, *, durable: bool) -> Iterator[Path]:
    partial = path.with_name(f"{PARTIAL}{secrets.token_hex(8)}.{_writer}")
    try:
        with opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write_all(fd, data)
            if durable:
                os.fsync(fd)
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def names_in(path: Path) -> list[str]:
    """Sorted, and none if there is no such directory."""
    try:
        return sorted(name for name in os.listdir(path) if not name.startswith("."))
    except FileNotFoundError:
        return []
