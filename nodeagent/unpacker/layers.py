"""Applies layers' entries to the root directory, as the OCI image specification says."""

import contextlib
import os
import shutil
import stat
import tarfile

from nodeagent.model.errors import quoted
from nodeagent.model.units import Size
from nodeagent.unpacker.archive import BadArchiveError

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BLOCK = 4096


class Tree:
    """A tree is the image's root directory, to which layers are applied in order.

    Every file gets the same owner, is readable by all, and loses any setuid bit. Devices are left
    out.
    """

    def __init__(self, max_size: int) -> None:
        self.size = 0
        self._max_size = max_size
        self._of_this_layer: set[str] = set()
        """The current layer made these paths. A whiteout hides only what lower layers made."""

    def end_layer(self) -> None:
        self._of_this_layer.clear()

    def add(self, layer: tarfile.TarFile, entry: tarfile.TarInfo) -> None:
        self._count(entry.size + _BLOCK - entry.size % _BLOCK)
        if (path := _inside(entry.name)) == "/":
            return
        directory, name = os.path.split(path)
        self._make_parents(directory, entry.name)
        if name == _OPAQUE:
            self._hide_within(directory)
        elif name.startswith(_WHITEOUT):
            if (hidden := name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
                raise _leads_outside(entry.name)
            self._hide(os.path.join(directory, hidden))
        else:
            if not (entry.isdir() and _is_directory(path)):
                _remove(path)
            self._of_this_layer.add(path)
            _create(layer, entry, path)

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._max_size:
            raise BadArchiveError(f"unpacked, it is over the size limit of {Size(self._max_size)}")

    def _make_parents(self, directory: str, name: str) -> None:
        if directory == "/":
            return
        self._make_parents(os.path.dirname(directory), name)
        if os.path.islink(directory):
            raise BadArchiveError(f"{quoted(name)} lies behind a link, which could lead outside")
        if not _is_directory(directory):
            self._count(_BLOCK)
            _remove(directory)
            os.mkdir(directory, 0o755)
        self._of_this_layer.add(directory)

    def _hide(self, path: str) -> None:
        if path not in self._of_this_layer:
            _remove(path)
        elif _is_directory(path):
            self._hide_within(path)

    def _hide_within(self, directory: str) -> None:
        for name in os.listdir(directory):
            self._hide(os.path.join(directory, name))


def _create(layer: tarfile.TarFile, entry: tarfile.TarInfo, path: str) -> None:
    mode = entry.mode & 0o777 | 0o644
    if entry.isdir():
        os.makedirs(path, exist_ok=True)
        os.chmod(path, mode | 0o111 | entry.mode & stat.S_ISVTX)
    elif entry.issym():
        if not entry.linkname.startswith("/"):
            _inside(os.path.normpath(f".{os.path.dirname(path)}/{entry.linkname}"), entry.name)
        os.symlink(entry.linkname, path)
    elif entry.islnk():
        if not os.path.lexists(source := _inside(entry.linkname, entry.name)):
            raise BadArchiveError(f"the link {quoted(entry.name)} leads outside, or to nothing")
        os.link(source, path, follow_symlinks=False)
    elif entry.isfile() and (content := layer.extractfile(entry)):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, 1 << 20)
        os.chmod(path, mode | (0o111 if mode & 0o111 else 0))
        with contextlib.suppress(OverflowError, ValueError):
            os.utime(path, (entry.mtime, entry.mtime))  # Python's .pyc files depend on it.


def _inside(name: str, entry: str = "") -> str:
    if name.startswith("/") or ".." in name.split("/"):
        raise _leads_outside(entry or name)
    return os.path.normpath(f"/{name}")


def _leads_outside(name: str) -> BadArchiveError:
    return BadArchiveError(f"{quoted(name)} leads outside the image")


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_directory(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
