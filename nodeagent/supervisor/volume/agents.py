"""What belongs to an agent: its host uid, and the directories that its sandboxes write to."""

import contextlib
import os
import random
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from nodeagent.model.config import UidRange
from nodeagent.model.errors import VolumeError
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout

_LEAST_UID = 1000


def uid_of(layout: Layout, agent: str, uids: UidRange) -> int:
    """Returns the agent's uid. It is first drawn at random, so that two volumes rarely clash."""
    path = layout.agent(agent) / "uid"
    if not path.exists():
        writes.make_directories(path.parent)
        drawn = _draw(layout, uids)
        try:
            writes.create(path, b"%d\n" % drawn)
        except OSError as error:
            (layout.uids / str(drawn)).unlink()
            if not isinstance(error, FileExistsError):
                raise
    text = path.read_bytes().strip()
    if not text.isdigit() or not _LEAST_UID <= int(text) < 2**31:
        raise VolumeError(f"{path} holds no unprivileged uid; restore it")
    return int(text)


def _draw(layout: Layout, uids: UidRange) -> int:
    writes.make_directories(layout.uids)
    start = random.randrange(uids.count)
    for step in range(uids.count):
        uid = uids.first + (start + step) % uids.count
        with contextlib.suppress(FileExistsError):
            writes.create(layout.uids / str(uid), b"")
            return int(uid)
    raise VolumeError("every uid for agents is taken; raise volume.agent_uids.count in the config")


def prepare(path: Path, uid: int | None) -> None:
    """Makes a workspace or a home usable. It looks at nothing inside, so its size is no matter."""
    writes.make_directories(path)
    found = path.lstat()
    # Its last sandbox may have locked itself out.
    if found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        with contextlib.suppress(PermissionError):
            path.chmod(0o700)
    if uid is None or found.st_uid == uid or not _is_empty(path):
        return
    try:
        os.chown(path, uid, uid)
    except OSError:  # As on NFS with root_squash. Its parent still keeps everyone else out.
        path.chmod(0o777)


def _is_empty(path: Path) -> bool:
    with os.scandir(path) as entries:
        return next(entries, None) is None


def is_surely_empty(path: Path) -> bool:
    try:
        return _is_empty(path)
    except OSError:  # Its sandbox may have locked a rootless node out.
        return False


def last_size(path: Path) -> int | None:
    """Returns the size of a workspace or a home when it was last measured, if that is known."""
    if (size := _read_number(path.with_suffix(".size"))) is not None:
        return size
    return 0 if _is_empty(path) else None


def note_size(path: Path, size: int) -> None:
    note = path.with_suffix(".size")
    if size != (_read_number(note) or 0) or (size == 0 and not is_surely_empty(path)):
        _write_number(note, size)


def read_notes(paths: Sequence[Path], limit: int) -> tuple[list[int | None], list[int]]:
    """Returns the last sizes, and the baselines from which the leeway over that limit counts."""
    sizes = [*map(last_size, paths)]
    known = [size or 0 for size in sizes]
    if sum(known) <= limit:
        return sizes, known
    stored = [_read_number(path.with_suffix(".baseline")) for path in paths]
    return sizes, [size if kept is None else kept for size, kept in zip(known, stored, strict=True)]


def note_baselines(baselines: Mapping[Path, int | None]) -> None:
    """None says that a directory's baseline is its size."""
    for path, baseline in baselines.items():
        note = path.with_suffix(".baseline")
        if baseline is None:
            with contextlib.suppress(OSError):
                note.unlink()
        elif baseline != _read_number(note):
            _write_number(note, baseline)


def _read_number(note: Path) -> int | None:
    try:
        return int(note.read_bytes())
    except (OSError, ValueError):
        return None


def _write_number(note: Path, number: int) -> None:
    data = b"%d\n" % number
    try:
        writes.replace(note, data, durable=False)
    except OSError:  # A full volume may have no room for a new file, but the old one has its own.
        with contextlib.suppress(OSError), writes.opened(note, os.O_WRONLY) as fd:
            os.write(fd, data.rjust(os.fstat(fd).st_size))
