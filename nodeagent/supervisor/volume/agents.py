"""What belongs to an agent: its host uid, and the directories that its sandboxes write to."""

import contextlib
import os
import random
import stat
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


def last_size(path: Path) -> int | None:
    """Returns the size of a workspace or a home when it was last measured, if that is known."""
    try:
        return int(path.with_suffix(".size").read_bytes())
    except (OSError, ValueError):
        return 0 if _is_empty(path) else None


def note_size(path: Path, size: int) -> None:
    with contextlib.suppress(OSError):
        writes.replace(path.with_suffix(".size"), b"%d\n" % size, durable=False)
