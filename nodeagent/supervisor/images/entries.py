"""The cache's entries, each a directory of unpacked files, and the locks on them. It may block.

Whoever uses an entry has a shared flock on its directory, and whoever makes or removes one has an
exclusive flock. An entry is whole once it has its note. So one that has neither a note nor a lock
was left by a crash, and supervisors that share the cache need agree on nothing else.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from nodeagent.linux import syscalls
from nodeagent.model.images import ImageInfo
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout

ROOT, WORK = "root", "work"
_NOTE = "entry.json"
_MAX_STACK = 32
"""An overlay's options must fit in one page."""
_FLATTENED_AT_ONCE = 16
"""So many more layers are flattened at a time, so that images of like length share the result."""


class Part(NamedTuple):
    """A part of an image is one entry, with the layers that are unpacked into it."""

    key: str
    layers: tuple[str, ...]


def parts_of(layers: Sequence[str], *, can_stack: bool) -> list[Part]:
    """Returns the entries that an image needs, lowest first. Each is named by all that is in it.

    An OCI chain id will not do: a lowest "layer" that is the text of two digests would have the id
    of their chain, and so be given another team's entry.
    """
    _, *keys = itertools.accumulate(layers, lambda below, id_: _hash(f"{below} {id_}"), initial="")
    flat = len(layers)
    if can_stack:
        surplus = max(len(layers) - _MAX_STACK, 0)
        flat = 1 + surplus + -surplus % _FLATTENED_AT_ONCE
    bottom = Part(keys[flat - 1] + ".flat" * (flat > 1), (*layers[:flat],))
    return [bottom, *(Part(keys[n], (layers[n],)) for n in range(flat, len(layers)))]


def key_of_copy(image: ImageInfo) -> str:
    """Names the copy of an image that the first release imported."""
    return f"{_hash(image.digest)}.copy"


class Note(msgspec.Struct, frozen=True):
    """A note says that an entry is whole, and what is in it."""

    size: int
    root_home: str
    """Root's home in the /etc/passwd that it shows, with the entries below it."""
    volume: str
    """Only a supervisor of this volume can tell when no image needs the entry."""


class Listed(NamedTuple):
    """This is an entry as it was when the cache was listed."""

    used_ns: int
    key: str
    note: Note | None


class Entry:
    """This is an entry that is locked, until it is closed or dropped."""

    def __init__(self, path: Path, lock: int) -> None:
        """Raises BlockingIOError if it is locked otherwise, or FileNotFoundError if it is gone."""
        self.path = path
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        self.close = weakref.finalize(self, os.close, self._fd)
        try:
            fcntl.flock(self._fd, lock | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(self._fd), path.stat()):
                raise FileNotFoundError
            self.note = _read_note(path)
        except OSError:
            self.close()
            raise

    def begin(self) -> bool:
        """Makes its directories, unless a crash has left some."""
        if os.listdir(self._fd):
            return False
        for name in (ROOT, WORK):
            (self.path / name).mkdir()
        (self.path / ROOT).chmod(0o755)
        return True

    def sync(self) -> None:
        """Writes its files to disk, so that no power cut can leave a note without them."""
        with writes.opened(self.path, os.O_RDONLY) as fd:
            syscalls.syncfs(fd)

    def finish(self, note: Note) -> None:
        """Makes it whole, and lets others use it too."""
        for parent, directories, _ in os.walk(self.path / WORK):
            for name in directories:  # An overlay makes them with no permissions.
                os.chmod(f"{parent}/{name}", 0o700)
        shutil.rmtree(self.path / WORK)
        (self.path / _NOTE).write_bytes(msgspec.json.encode(note))
        fcntl.flock(self._fd, fcntl.LOCK_SH)
        self.note = note

    def release(self) -> None:
        """Notes the time of its last use, and closes it."""
        with contextlib.suppress(OSError):
            os.utime(self._fd)
        self.close()


class Entries:
    """This finds, locks and discards the entries of one cache."""

    def __init__(self, cache: Path) -> None:
        self._layout = Layout(cache)
        self.directory = self._layout.layers

    def take(self, key: str) -> Entry | None:
        """Locks an entry for use, if it is whole."""
        if (self.directory / key / _NOTE).exists() and (entry := self._lock(key, fcntl.LOCK_SH)):
            if entry.note:
                return entry
            entry.close()
        return None

    def claim(self, key: str) -> Entry | None:
        """Locks an entry in order to make it, unless it is whole or another has a lock on it."""
        writes.make_directories(self.directory)
        writes.make_directories(self._layout.trash)  # A full disk must not keep it from going.
        (self.directory / key).mkdir(mode=0o700, exist_ok=True)
        if (entry := self._lock(key, fcntl.LOCK_EX)) and entry.note:
            entry.close()
            return None
        return entry

    def listed(self) -> list[Listed]:
        """Returns them all, the least recently used first."""
        found = []
        for key in writes.names_in(self.directory):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                path = self.directory / key
                found.append(Listed(path.stat().st_mtime_ns, key, _read_note(path)))
        return sorted(found)

    def discard_if_unused(self, listed: Listed) -> Path | None:
        """Moves it to the trash, unless it is in use or has been used since it was listed."""
        if entry := self._lock(listed.key, fcntl.LOCK_EX):
            if entry.path.stat().st_mtime_ns == listed.used_ns:
                return self.discard(entry)
            entry.close()
        return None

    def discard(self, entry: Entry) -> Path:
        try:
            return self._layout.move_to_trash(entry.path)
        finally:
            entry.close()

    def _lock(self, key: str, lock: int) -> Entry | None:
        try:
            return Entry(self.directory / key, lock)
        except (BlockingIOError, FileNotFoundError):
            return None


def _read_note(path: Path) -> Note | None:
    try:
        return msgspec.json.decode((path / _NOTE).read_bytes(), type=Note)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError):
        return None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
