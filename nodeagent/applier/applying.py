"""Chooses changes, and makes them in the host's directory.

Each file is made whole under another name and then renamed, and stays in the upper layer until the
host's copy is on disk. So a kill at any moment loses nothing, and the next apply goes on from it.
"""

import contextlib
import os
import stat
from collections.abc import Sequence

from nodeagent.applier.comparing import UNFINISHED, Entry
from nodeagent.applier.settling import directory_of
from nodeagent.applier.states import ABSENT, DIRECTORY
from nodeagent.ipc.applier import Conflicts
from nodeagent.model.archives import KEPT_MODE
from nodeagent.model.errors import ConflictError, FileError, NotFoundError, quoted
from nodeagent.packer.walking import File, extents

_SHOWN = 5
_CHUNK = 1 << 30


def beneath(entries: list[Entry], paths: Sequence[str]) -> list[Entry]:
    """Returns the changes at or beneath those paths, or all if there are none."""
    wanted, inside = {*paths}, set[Entry]()
    for entry in entries:
        if not paths or entry.path in wanted or entry.parent in inside:
            inside.add(entry)
    return [each for each in entries if each.is_change and each in inside]


def choose(entries: list[Entry], paths: Sequence[str], conflicts: str) -> list[Entry]:
    """Returns the changes to make, with the directories that they need."""
    chosen = {*beneath(entries, paths)}
    matched = {each.path for entry in chosen for each in _lineage(entry)}
    if unmatched := [each for each in paths if each not in matched]:
        raise NotFoundError(f"nothing has changed at {quoted(unmatched[0])}; nothing was applied")
    for entry in reversed(entries):
        parent = entry.parent
        if parent and entry in chosen and entry.ours != ABSENT and parent.theirs[:1] != DIRECTORY:
            chosen.add(parent)
    refused = [each for each in entries if each in chosen and each.is_conflict]
    if refused and conflicts == Conflicts.REFUSE:
        names = ", ".join(quoted(each.path) for each in refused[:_SHOWN])
        more = f" and {len(refused) - _SHOWN} more" * (len(refused) > _SHOWN)
        raise ConflictError(f"{names}{more} changed on the host meanwhile; nothing was applied")
    if conflicts == Conflicts.SKIP:
        chosen -= {up for each in refused for up in _lineage(each) if up.removes_directory}
        chosen -= {*refused}
        for entry in entries:
            if (parent := entry.parent) and parent.theirs[:1] != DIRECTORY and parent not in chosen:
                chosen.discard(entry)
    return [each for each in entries if each in chosen]


def _lineage(entry: Entry | None) -> list[Entry]:
    found = []
    while entry:
        found.append(entry)
        entry = entry.parent
    return found


def remove_unfinished(host: int, entries: list[Entry]) -> None:
    """Removes what an apply that was cut off has left."""
    for path in ("", *(f"{each.path}/" for each in entries if each.theirs[:1] == DIRECTORY)):
        with contextlib.suppress(OSError), directory_of(host, path + UNFINISHED) as (directory, _):
            _remove(directory, UNFINISHED)


def apply(upper: int, host: int, changes: list[Entry]) -> None:
    first_names: dict[int, str] = {}
    path = ""
    try:
        for entry in reversed(changes):
            if entry.theirs != ABSENT and (entry.ours == ABSENT or _changes_kind(entry)):
                with directory_of(host, path := entry.path) as (directory, name):
                    _require_untouched(entry, directory, name)
                    _remove(directory, name)
                entry.host_status = None
        for entry in (each for each in changes if each.ours != ABSENT):
            with directory_of(upper, path := entry.path) as (held, name):
                source = File(held, name, os.lstat(name, dir_fd=held))
                with directory_of(host, path) as (directory, _):
                    _put(entry, source, directory, host, first_names)
    except OSError as error:
        problem = f"cannot apply {quoted(path)}: {error.strerror}"
        raise FileError(f"{problem}; what is not applied yet is still held") from None


def _changes_kind(entry: Entry) -> bool:
    return (entry.ours[:1] == DIRECTORY) != (entry.theirs[:1] == DIRECTORY)


def _put(
    entry: Entry, source: File, directory: int, host: int, first_names: dict[int, str]
) -> None:
    status = source.status
    if entry.host_status and source.kind == stat.S_IFDIR:
        _set_mode(File(directory, source.name, entry.host_status), status)
        return
    try:
        if first := first_names.get(status.st_ino):
            with directory_of(host, first) as (other, name):
                os.link(
                    name, UNFINISHED, src_dir_fd=other, dst_dir_fd=directory, follow_symlinks=False
                )
        else:
            _copy(source, directory)
        _require_untouched(entry, directory, source.name)
        os.rename(UNFINISHED, source.name, src_dir_fd=directory, dst_dir_fd=directory)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove(directory, UNFINISHED)
        raise
    if source.kind == stat.S_IFREG and status.st_nlink > 1:
        first_names.setdefault(status.st_ino, entry.path)


def _copy(source: File, directory: int) -> None:
    status = source.status
    if source.kind == stat.S_IFDIR:
        os.mkdir(UNFINISHED, 0o700, dir_fd=directory)
    elif source.kind == stat.S_IFLNK:
        os.symlink(source.target(), UNFINISHED, dir_fd=directory)
    elif source.kind == stat.S_IFIFO:
        os.mkfifo(UNFINISHED, dir_fd=directory)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with (
            source.opened() as content,
            open(os.open(UNFINISHED, flags, 0o600, dir_fd=directory), "wb") as copy,
        ):
            _copy_content(content, copy.fileno(), status.st_size)
            _keep_attributes(File.find(directory, source.name), copy.fileno())
    with contextlib.suppress(OSError):  # An ordinary user can give a file to no one else.
        os.chown(UNFINISHED, status.st_uid, status.st_gid, dir_fd=directory, follow_symlinks=False)
    if source.kind != stat.S_IFLNK:
        _set_mode(File(directory, UNFINISHED, os.lstat(UNFINISHED, dir_fd=directory)), status)
    times = status.st_atime_ns, status.st_mtime_ns
    os.utime(UNFINISHED, ns=times, dir_fd=directory, follow_symlinks=False)


def _copy_content(source: int, target: int, size: int) -> None:
    """Keeps holes, so that a sparse file costs the host no more than it cost the sandbox."""
    for start, length in extents(source, size):
        os.lseek(target, offset := start, os.SEEK_SET)
        while offset < start + length:
            if not (
                sent := os.sendfile(target, source, offset, min(start + length - offset, _CHUNK))
            ):
                break
            offset += sent
    os.ftruncate(target, size)


def _keep_attributes(replaced: File | None, target: int) -> None:
    """Without its ACL, a file's group would gain what the ACL's mask allows."""
    if replaced and replaced.kind == stat.S_IFREG:
        with contextlib.suppress(PermissionError), replaced.opened() as fd:
            for name in os.listxattr(fd):
                if name == "system.posix_acl_access" or name.startswith("user."):
                    os.setxattr(target, name, os.getxattr(fd, name))


def _set_mode(file: File, wanted: os.stat_result) -> None:
    """A directory keeps the setgid bit that it has inherited. Nothing is given one."""
    inherited = file.status.st_mode & stat.S_ISGID * (file.kind == stat.S_IFDIR)
    with file.opened() as fd:
        os.fchmod(fd, wanted.st_mode & KEPT_MODE | inherited)


def _require_untouched(entry: Entry, directory: int, name: str) -> None:
    """The host may have changed it since it was compared."""

    def stamp(status: os.stat_result | None) -> object:
        if not status or stat.S_ISDIR(status.st_mode):
            return status and status.st_ino
        return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns

    now = File.find(directory, name)
    if stamp(now.status if now else None) != stamp(entry.host_status):
        problem = f"{quoted(entry.path)} changed on the host during the apply"
        raise ConflictError(f"{problem}; what is not applied yet is still held")


def _remove(directory: int, name: str) -> None:
    try:
        os.unlink(name, dir_fd=directory)
    except IsADirectoryError:
        os.rmdir(name, dir_fd=directory)
