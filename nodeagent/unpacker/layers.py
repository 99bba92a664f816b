"""Applies a layer's entries to the root directory, as the OCI image specification says."""

import contextlib
import errno
import os
import stat
import tarfile
from typing import NamedTuple

from nodeagent.model.errors import quoted
from nodeagent.unpacker import streams
from nodeagent.unpacker.reporting import BadArchiveError, Meter

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_AUFS, _AUFS_LINKS = "/.wh..wh.", "/.wh..wh.plnk"
"""aufs left its own files in layers. Hard links may lead to those in the second."""
_KEPT_BITS = 0o777 | stat.S_ISVTX
_MAX_LINKS = 40
_MAX_PASSWD = 1 << 20


class _Attributes(NamedTuple):
    """These are what a directory gets once nothing more is written in it."""

    mode: int
    mtime_ns: int | None


class Tree:
    """A tree is the root directory, which shows the lower layers and takes one more.

    Every file gets the same owner, and loses any setuid or setgid bit. Devices and extended
    attributes are left out, so that a layer cannot forge an overlay's own marks.
    """

    def __init__(self, content: streams.Content, meter: Meter) -> None:
        self._content = content
        self._meter = meter
        self._of_this_layer = {"/"}
        """This layer made these paths. A whiteout hides only what lower layers made."""
        self._copied_up: set[str] = set()
        """An overlay has copied these files of lower layers, so that they could be linked to."""
        self._entered = {"/": _Attributes(0o755, None)}
        """These directories have no link in their paths, and are open to the owner for now."""

    def add(self, entry: tarfile.TarInfo) -> None:
        self._meter.take(len(entry.linkname) if not entry.isreg() else streams.stored_size(entry))
        path = streams.clamped(entry.name)
        is_leftover = path.startswith(_AUFS) and not path.startswith(f"{_AUFS_LINKS}/")
        directory, name = os.path.split(path)
        if not name or (is_leftover and path != f"/{_OPAQUE}"):
            return
        if name.startswith(_WHITEOUT):
            self._apply_whiteout(directory, name, entry)
            return
        path = os.path.join(self._make_directory(directory), name)
        if entry.islnk():
            self._link(entry, path)
        elif entry.isdir():
            if not _is_directory(path):
                self._remove(path)
                os.mkdir(path, 0o700)
            self._enter(path)
            self._entered[path] = _Attributes(entry.mode & _KEPT_BITS, _mtime_ns(entry))
        else:
            self._remove(path)
            self._create(entry, path)
        self._note_made(path)

    def root_home(self) -> str:
        """Returns the home of uid 0 in /etc/passwd, if there is one."""
        with contextlib.suppress(OSError):
            if not stat.S_ISREG((found := os.stat(path := self._resolve("/etc/passwd"))).st_mode):
                return ""
            if is_shut := not found.st_mode & stat.S_IRUSR:
                self._meter.take(found.st_size)  # An overlay copies it up.
                os.chmod(path, stat.S_IRUSR)
            with open(path, "rb") as file:
                lines = file.read(_MAX_PASSWD).decode(errors="replace").splitlines()
            if is_shut:
                os.chmod(path, stat.S_IMODE(found.st_mode))
            for fields in (line.strip().split(":") for line in lines if not line.startswith("#")):
                if len(fields) > 5 and fields[2] == "0":
                    is_path = fields[5].startswith("/") and fields[5].isprintable()
                    return fields[5] if is_path and len(fields[5]) < 1024 else ""
        return ""

    def finish(self) -> None:
        """Gives each directory its mode and time, the deepest first."""
        self._remove(_AUFS_LINKS)
        for path, (mode, mtime_ns) in sorted(self._entered.items(), reverse=True):
            found = os.lstat(path)  # An overlay would copy it up even for no change.
            if mtime_ns not in (None, found.st_mtime_ns):
                _set_time(path, mtime_ns)
            if stat.S_IMODE(found.st_mode) != mode:
                os.chmod(path, mode)

    def _apply_whiteout(self, directory: str, name: str, entry: tarfile.TarInfo) -> None:
        if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
            raise BadArchiveError(f"the whiteout {quoted(entry.name)} leads outside its directory")
        if directory in self._of_this_layer and not _is_directory(directory):
            return  # What it hides went when a file or a link took the directory's place.
        self._note_made(directory := self._make_directory(directory))
        pending = [directory if name == _OPAQUE else os.path.join(directory, hidden)]
        while pending:
            if (path := pending.pop()) not in self._of_this_layer:
                self._remove(path)
            elif _is_directory(path):
                pending += (os.path.join(path, each) for each in os.listdir(path))

    def _link(self, entry: tarfile.TarInfo, path: str) -> None:
        directory, name = os.path.split(streams.clamped(entry.linkname))
        source = os.path.join(self._resolve(directory), name)
        if source in self._of_this_layer and not os.path.lexists(source):
            self._remove(path)  # It is another name of a device, which was left out.
            return
        if not os.path.lexists(source) or _is_directory(source):
            raise BadArchiveError(
                f"the hard link {quoted(entry.name)} leads to no file in the image"
            )
        if source not in self._of_this_layer and source not in self._copied_up:
            self._meter.take(os.lstat(source).st_size)
            self._copied_up.add(source)
        if source != path:
            self._remove(path)
            os.link(source, path, follow_symlinks=False)

    def _create(self, entry: tarfile.TarInfo, path: str) -> None:
        if entry.issym():
            os.symlink(entry.linkname, path)
        elif entry.isfifo():
            os.mkfifo(path, entry.mode & _KEPT_BITS)
        elif entry.isreg():
            with open(path, "xb") as file:
                streams.copy_content(entry, self._content, file)
                os.fchmod(file.fileno(), entry.mode & _KEPT_BITS)
        else:
            return
        _set_time(path, _mtime_ns(entry))  # Python's .pyc files depend on it.

    def _resolve(self, path: str) -> str:
        """Follows the links in a path, and enters each directory on the way. It need not exist."""
        if path in self._entered:
            return path
        resolved, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            step = os.path.normpath(os.path.join(resolved, pending.pop()))
            if step not in self._entered and os.path.islink(step):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                target = os.readlink(step)
                pending += target.split("/")[::-1]
                resolved = "/" if target.startswith("/") else resolved
            else:
                resolved = step
                if step not in self._entered and _is_directory(step):
                    self._meter.take(0)  # An overlay may copy it up.
                    self._enter(step)
        return resolved

    def _make_directory(self, path: str) -> str:
        """Makes it with its parents, where its links lead. Returns its path without links."""
        missing = [path := self._resolve(path)]
        while missing[-1] not in self._entered:
            missing.append(os.path.dirname(missing[-1]))
        for each in reversed(missing[:-1]):
            self._meter.take(0)
            self._remove(each)
            os.mkdir(each, 0o755)
            self._entered[each] = _Attributes(0o755, None)
        return path

    def _enter(self, directory: str) -> None:
        """Opens a directory to its owner, since this process has no capability to pass a mode."""
        if directory not in self._entered:
            found = os.lstat(directory)
            self._entered[directory] = _Attributes(stat.S_IMODE(found.st_mode), found.st_mtime_ns)
            if found.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(directory, 0o700)

    def _note_made(self, path: str) -> None:
        while path not in self._of_this_layer:
            self._of_this_layer.add(path)
            path = os.path.dirname(path)

    def _remove(self, top: str) -> None:
        """Is `shutil.rmtree` for any depth and any modes."""
        pending, directories = [top], []
        while pending:
            try:
                os.unlink(path := pending.pop())
            except FileNotFoundError:
                continue
            except IsADirectoryError:
                self._enter(path)
                directories.append(path)
                pending += (os.path.join(path, each) for each in os.listdir(path))
        for path in reversed(directories):
            os.rmdir(path)
            del self._entered[path]


def _mtime_ns(entry: tarfile.TarInfo) -> int:
    """A time that no filesystem can hold becomes 1970, as in containerd."""
    return round(entry.mtime * 10**6) * 1000 if abs(entry.mtime) < 2**33 else 0


def _set_time(path: str, mtime_ns: int) -> None:
    os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def _is_directory(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False
