"""What belongs to an agent: its host uid, and the directories that its sandboxes write to."""

import contextlib
import os
import random
import secrets
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from nodeagent.linux.syscalls import using_files_as
from nodeagent.model.config import UidRange
from nodeagent.model.errors import VolumeError
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.layout import Layout

_LEAST_UID = 1000
_ATTEMPTS = 20
_NEXT = ".next"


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


def known_uid(layout: Layout, agent: str) -> int | None:
    """Is `uid_of` for a caller that only reads, and so draws none."""
    return _read_number(layout.agent(agent) / "uid")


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
    lookups.refresh(path.parent, path)
    if not path.is_dir():
        with contextlib.suppress(FileNotFoundError):  # A crash may have cut `replace_with` short.
            path.with_suffix(_NEXT).rename(path)
    if not path.is_dir():
        writes.make_directories(path.parent)
        if uid is not None and path.parent.stat().st_uid:  # What root makes here is not its own.
            _make_as(uid, path)
        writes.make_directories(path)
    found = path.lstat()
    _unlock(path, found)
    if uid is None or found.st_uid == uid or not _is_empty(path):
        return
    try:
        os.chown(path, uid, uid)
    except OSError:  # Its parent still keeps everyone else out.
        path.chmod(0o777)


def spare_path(workspace: Path) -> Path:
    """Names a directory beside it. One that NFS squashes cannot be moved to another parent."""
    return workspace.with_suffix(f".spare-{secrets.token_hex(4)}")


def spares_of(workspace: Path) -> list[Path]:
    """Returns the copies that a restore has left. Call it only while no restore is under way."""
    superseded = [workspace.with_suffix(_NEXT)] * workspace.is_dir()
    return [*filter(Path.is_dir, superseded), *workspace.parent.glob(f"{workspace.name}.spare-*")]


def replace_with(workspace: Path, whole: Path) -> None:
    """Puts a directory in the workspace's place. The old one becomes a spare."""
    whole.rename(workspace.with_suffix(_NEXT))
    workspace.rename(spare_path(workspace))
    workspace.with_suffix(_NEXT).rename(workspace)
    for note in (".size", ".baseline"):
        workspace.with_suffix(note).unlink(missing_ok=True)
    writes.sync_directory(workspace.parent)


def written_by_sandboxes(trashed: Path) -> list[Path]:
    """Returns the workspaces and homes in what was a session's directory, or an agent's."""
    found = [trashed / "home", *trashed.glob("workspace*"), *trashed.glob("sessions/*/home")]
    return [*filter(Path.is_dir, found)]


def release_uid(layout: Layout, trashed: Path) -> None:
    """Frees the uid of an agent that has been purged, once none of its files is left."""
    if (uid := _read_number(trashed / "uid")) is not None:
        (trashed / "uid").unlink()  # First, since another agent may soon have the uid.
        (layout.uids / str(uid)).unlink(missing_ok=True)


def _make_as(uid: int, path: Path) -> None:
    """Lets the uid into the parent for a moment. Only the node can reach that directory."""
    with writes.opened(path.parent, os.O_RDONLY | os.O_DIRECTORY) as parent:
        for _ in range(_ATTEMPTS):
            try:
                os.fchmod(parent, 0o733)  # A supervisor's group 0 is squashed to the parent's.
                with _acting_as(uid), contextlib.suppress(FileExistsError):
                    os.mkdir(path.name, 0o755, dir_fd=parent)  # The node can see if it is empty.
                return
            except PermissionError:  # Another launch has closed the parent again.
                continue
            finally:
                with contextlib.suppress(PermissionError):
                    os.fchmod(parent, 0o700)


def prepare_to_erase(home: Path) -> int:
    """Returns the uid as which it can be emptied."""
    lookups.refresh(home.parent, home)
    _unlock(home, found := home.lstat())
    if found.st_mode & stat.S_IWOTH:  # It may have been made where `chown` is refused.
        with contextlib.suppress(OSError), os.scandir(home) as entries:
            found = next((each.stat(follow_symlinks=False) for each in entries), found)
    return found.st_uid


def _unlock(path: Path, found: os.stat_result) -> None:
    """Its last sandbox may have locked itself out."""
    if found.st_mode & stat.S_IRWXU == stat.S_IRWXU:
        return
    try:
        path.chmod(0o700)
    except PermissionError:
        # By a descriptor, since the owner may not search the directories above it.
        with (
            writes.opened(path, os.O_PATH | os.O_DIRECTORY) as fd,
            contextlib.suppress(PermissionError),
            _acting_as(found.st_uid),
        ):
            os.chmod(f"/proc/self/fd/{fd}", 0o755)


def _acting_as(uid: int) -> contextlib.AbstractContextManager[None]:
    """An NFS server may give root no power at all."""
    return using_files_as(uid, uid)


def _is_empty(path: Path) -> bool:
    with os.scandir(path) as entries:
        return next(entries, None) is None


def is_surely_empty(path: Path) -> bool:
    try:
        return _is_empty(path)
    except OSError:  # Its sandbox may have locked the node out.
        return False


def last_size(path: Path) -> int | None:
    """Returns the size of a workspace or a home when it was last measured, if that is known."""
    if (size := _read_number(path.with_suffix(".size"))) is not None:
        return size
    return 0 if is_surely_empty(path) else None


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
