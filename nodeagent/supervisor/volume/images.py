"""Unpacked images, and which supervisors are using each."""

import contextlib
import errno
import os
import secrets
from pathlib import Path

import msgspec

from nodeagent.model.errors import ConflictError, InUseError, NotFoundError, VolumeError
from nodeagent.model.images import ImageInfo
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock

ROOT, INFO = "root", "image.json"
_IMPORTING = ".importing-"


class Images:
    """This finds, adds and removes images, and refuses to remove one that any node is using."""

    def __init__(self, layout: Layout, liveness: LivenessLock) -> None:
        self._layout = layout
        self._liveness = liveness
        self._marks: set[Path] = set()

    def find(self, name: str, team: str = "") -> ImageInfo:
        """The node's image comes first, so that no team can replace one that a policy names."""
        for owner in dict.fromkeys(["", team]):
            with contextlib.suppress(FileNotFoundError):
                return self._read(self._layout.image(name, owner))
        raise _absent(name)

    def all(self) -> list[ImageInfo]:
        found = []
        for name in writes.names_in(self._layout.images):
            with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                found.append(self._read(self._layout.images / name))
        return found

    def mark(self, name: str, sandbox: str) -> Path:
        """Says that a sandbox uses it, until `unmark`."""
        mark = self._layout.image(name) / "users" / f"{self._liveness.name}.{sandbox}"
        try:
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
        except FileNotFoundError:
            raise _absent(name) from None
        self._marks.add(mark)
        return mark

    def unmark(self, mark: Path) -> None:
        self._marks.discard(mark)
        with contextlib.suppress(OSError):  # Then it goes stale.
            mark.unlink()

    def tidy(self) -> list[Path]:
        """Renews our marks. Moves dead supervisors' imports to the trash, and returns them."""
        trashed = []
        for mark in list(self._marks):
            with contextlib.suppress(FileNotFoundError):
                os.utime(mark)
        for partial in self._layout.images.glob(f"{_IMPORTING}*"):
            with contextlib.suppress(FileNotFoundError):
                if self._liveness.is_gone(partial.stem.removeprefix(_IMPORTING), partial):
                    trashed.append(self._layout.move_to_trash(partial))
        return trashed

    def temporary_path(self) -> Path:
        """Returns a new path for an image on its way in or out."""
        return self._layout.images / f"{_IMPORTING}{self._liveness.name}.{secrets.token_hex(4)}"

    def begin_import(self, partial: Path, name: str) -> None:
        self._layout.check_format()
        if self._layout.image(name).exists():
            raise _taken(name)
        writes.make_directories(partial / ROOT)
        self._marks.add(partial)

    def finish_import(self, partial: Path, info: ImageInfo) -> None:
        writes.create(partial / INFO, msgspec.json.format(msgspec.json.encode(info)) + b"\n")
        try:
            partial.rename(self._layout.image(info.name))
        except OSError as error:
            raise (
                _taken(info.name) if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error
            ) from None
        self._marks.discard(partial)
        writes.sync_directory(self._layout.images)

    def abandon_import(self, partial: Path) -> Path:
        self._marks.discard(partial)
        return self._layout.move_to_trash(partial)

    def move_to_trash(self, name: str) -> Path:
        path = self._layout.image(name)
        if not path.exists():
            raise _absent(name)
        self._require_unused(name, path)
        aside = path.rename(self.temporary_path())
        try:  # Again, now that no launch can find it.
            self._require_unused(name, aside)
        except InUseError:
            aside.rename(path)
            raise
        return self._layout.move_to_trash(aside)

    def _require_unused(self, name: str, path: Path) -> None:
        for mark in writes.names_in(path / "users"):
            holder, _, sandbox = mark.partition(".")
            with contextlib.suppress(FileNotFoundError):
                if not self._liveness.is_gone(holder, path / "users" / mark):
                    raise InUseError(f"sandbox {sandbox} uses the image {name}; stop it first")

    def _read(self, path: Path) -> ImageInfo:
        try:
            return msgspec.json.decode((path / INFO).read_bytes(), type=ImageInfo)
        except msgspec.DecodeError:
            raise VolumeError(
                f"{path / INFO} is damaged; remove the image and import it anew"
            ) from None


def _absent(name: str) -> NotFoundError:
    return NotFoundError(
        f"this node has no image {name}; see `nodeagent image import`", field="image"
    )


def _taken(name: str) -> ConflictError:
    return ConflictError(f"there already is an image {name}; remove it, or choose another name")
