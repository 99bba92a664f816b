"""How held changes lie on disk. Every function here blocks.

    NAME/record.json  says whose they are
    NAME/files/       is the workspace's owner's, and has the overlay's directories and the bases

Whoever changes them has NAME locked. A name that starts with a dot is on its way in or out.
"""

import contextlib
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from nodeagent.ipc.launcher import HELD_UPPER, HELD_WORK
from nodeagent.linux import syscalls
from nodeagent.model.changes import HeldChangesInfo
from nodeagent.supervisor.volume import writes

_RECORD = "record.json"
_REMEMBERED_IDS = 100
_ATTEMPTS, _PAUSE_SECONDS = 5, 0.01


class Record(msgspec.Struct, frozen=True):
    """A record says which directory the changes are to, and which sandboxes made them."""

    workspace: str
    agent: str
    sandboxes: tuple[str, ...]
    started_ns: int
    """When the last of those was launched."""


class Held(msgspec.Struct, frozen=True):
    """These are one directory's held changes."""

    directory: Path
    record: Record

    @property
    def id(self) -> str:
        return self.record.sandboxes[-1]

    @property
    def files(self) -> Path:
        return self.directory / "files"

    def describe(self) -> HeldChangesInfo:
        record = self.record
        return HeldChangesInfo(
            id=self.id,
            earlier_ids=record.sandboxes[:-1],
            workspace=record.workspace,
            agent=record.agent,
            updated=datetime.fromtimestamp(record.started_ns / 1e9, UTC),
            in_use=_is_locked(self.directory),
        )


def listed(root: Path) -> list[Held]:
    """Returns the oldest first."""
    found = (_read(root / name) for name in writes.names_in(root))
    return sorted(filter(None, found), key=lambda each: each.record.started_ns)


def _read(directory: Path) -> Held | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return Held(directory, msgspec.json.decode((directory / _RECORD).read_bytes(), type=Record))
    return None


def lock(held: Held) -> tuple[Held, int] | None:
    """Returns them as they now are, with the lock, unless they are in use or gone."""
    for _ in range(_ATTEMPTS):  # One who only looks has the lock for a moment.
        with contextlib.suppress(BlockingIOError):
            try:
                fd = _lock(held.directory, fcntl.LOCK_EX)
            except FileNotFoundError:
                return None
            if now := _read(held.directory):
                return now, fd
            os.close(fd)
            return None
        time.sleep(_PAUSE_SECONDS)
    return None


def create(root: Path, workspace: str, agent: str, sandbox_id: str) -> tuple[Held, int]:
    """Returns empty ones, with their lock. Only the node can reach what lies in them."""
    top = syscalls.openat2(workspace, os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS)
    owner = os.fstat(top)
    os.close(top)
    writes.make_directories(root)
    with contextlib.ExitStack() as unless_made, _sweeps_kept_out(root):
        (staged := root / f".{secrets.token_hex(8)}").mkdir(0o700)
        unless_made.callback(os.close, fd := _lock(staged, fcntl.LOCK_EX))
        held = Held(staged, Record(workspace, agent, (sandbox_id,), time.time_ns()))
        for directory in (held.files, held.files / HELD_UPPER, held.files / HELD_WORK):
            directory.mkdir(0o700)
            if os.geteuid() == 0:
                os.chown(directory, owner.st_uid, owner.st_gid)
        (held.files / HELD_UPPER).chmod(stat.S_IMODE(owner.st_mode))  # The overlay's top has this.
        # A sync would slow the launch, so that is left to `make_durable`.
        (staged / _RECORD).write_bytes(msgspec.json.encode(held.record))
        directory = staged.rename(root / f"{sandbox_id}.{staged.name[1:9]}")
        unless_made.pop_all()
    return Held(directory, held.record), fd


def make_durable(held: Held) -> None:
    with writes.opened(held.directory / _RECORD, os.O_RDONLY) as fd:
        os.fsync(fd)
    writes.sync_directory(held.directory.parent)


def hand_on(held: Held, sandbox_id: str) -> Held:
    """Notes that another sandbox is about to go on from them. Hold their lock."""
    earlier = [each for each in held.record.sandboxes if each != sandbox_id][-_REMEMBERED_IDS:]
    record = msgspec.structs.replace(
        held.record, sandboxes=(*earlier, sandbox_id), started_ns=time.time_ns()
    )
    writes.replace(held.directory / _RECORD, msgspec.json.encode(record))
    return Held(held.directory, record)


def is_empty(held: Held) -> bool:
    with contextlib.suppress(PermissionError), os.scandir(held.files / HELD_UPPER) as entries:
        return next(entries, None) is None
    return False


def withdraw(held: Held) -> Path:
    """Takes them out of use in one step, and returns where they now lie. Hold their lock."""
    return held.directory.rename(held.directory.with_name(f".{held.directory.name}"))


def abandoned(root: Path) -> list[Path]:
    """Returns what dead nodes were making or erasing."""
    with (
        contextlib.suppress(BlockingIOError),
        _sweeps_kept_out(root, fcntl.LOCK_EX | fcntl.LOCK_NB),
    ):
        return [path for path in root.glob(".*") if not _is_locked(path)]
    return []


@contextlib.contextmanager
def _sweeps_kept_out(root: Path, operation: int = fcntl.LOCK_SH) -> Iterator[None]:
    """A sweep must not find a new directory before that is locked."""
    with writes.opened(root, os.O_RDONLY | os.O_DIRECTORY) as fd:
        fcntl.flock(fd, operation)
        yield


def _is_locked(directory: Path) -> bool:
    try:
        os.close(_lock(directory, fcntl.LOCK_SH))
    except (BlockingIOError, FileNotFoundError):
        return True
    return False


def _lock(directory: Path, operation: int) -> int:
    with writes.opened(directory, os.O_RDONLY | os.O_DIRECTORY) as fd:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
        return os.dup(fd)
