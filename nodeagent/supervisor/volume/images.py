"""Images, and which supervisors are using each.

An image's directory holds its layers' blobs. One that the first release imported has none, and
holds its files, unpacked, in `ROOT`.
"""

import contextlib
import errno
import secrets
from collections.abc import Iterator
from pathlib import Path

import msgspec

from nodeagent.model.errors import ConflictError, NotFoundError, VolumeError
from nodeagent.model.images import ImageInfo
from nodeagent.supervisor.volume import layers, lookups, writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock
from nodeagent.supervisor.volume.marks import Marks

ROOT, INFO = "root", "image.json"
_IMPORTING = ".importing-"


class Images:
    """This finds, adds and removes images, and refuses to remove one that any node is using."""

    def __init__(self, layout: Layout, liveness: LivenessLock, marks: Marks) -> None:
        self._layout = layout
        self._liveness = liveness
        self._marks = marks

    def find(self, name: str, team: str = "") -> ImageInfo:
        """The node's image comes first, so that no team can replace one that a policy names."""
        for owner in dict.fromkeys(["", team]):
            lookups.refresh(self._layout.root, self._layout.image(name, owner))
            with contextlib.suppress(FileNotFoundError):
                return self._read(self._layout.image(name, owner))
        raise _absent(name)

    def all(self) -> list[ImageInfo]:
        """Returns the node's images and every team's, by name."""
        found = []
        for path in self._paths():
            with contextlib.suppress(FileNotFoundError):  # It has just been removed.
                found.append(self._read(path))
        return sorted(found, key=lambda each: (each.name, each.team))

    def readable(self) -> Iterator[ImageInfo]:
        """Is `all` for upkeep, which one damaged image must not stop."""
        for path in self._paths():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, VolumeError):
                yield self._read(path)

    def use(self, name: str, team: str, sandbox: str) -> tuple[ImageInfo, Path]:
        """Finds an image, and returns it with a mark that keeps it in place."""
        owner = self.find(name, team).team
        try:
            mark = self._marks.put(self._layout.image(name, owner), sandbox)
        except FileNotFoundError:
            raise _absent(name) from None
        try:  # Again, since it could be replaced until it had the mark.
            return self._read(self._layout.image(name, owner)), mark
        except BaseException as error:
            self._marks.remove(mark)
            raise _absent(name) if isinstance(error, FileNotFoundError) else error from None

    def tidy(self) -> list[Path]:
        """Renews our marks. Moves what dead supervisors had staged to the trash, and returns it."""
        trashed = []
        self._marks.renew()
        for partial in self._layout.images.glob(f"{_IMPORTING}*"):
            with contextlib.suppress(FileNotFoundError):
                if self._liveness.is_gone(partial.stem.removeprefix(_IMPORTING), partial):
                    trashed.append(self._layout.move_to_trash(partial))
        return trashed

    def temporary_path(self) -> Path:
        """Returns a new path for an image or a snapshot on its way in or out."""
        return self._layout.images / f"{_IMPORTING}{self._liveness.name}.{secrets.token_hex(4)}"

    def begin_import(self, partial: Path, name: str, team: str) -> None:
        self._layout.check_format()
        for owner in {"", team}:
            lookups.refresh(self._layout.root, self._layout.images_of(owner))
        if any(self._layout.image(name, owner).exists() for owner in {"", team}):
            raise _taken(name)
        self.stage(partial)

    def stage(self, partial: Path) -> None:
        """Makes a temporary path a directory for blobs, which goes if this supervisor dies."""
        writes.make_directories(partial / layers.DIRECTORY)
        self._marks.renewed.add(partial)

    def finish_import(self, partial: Path, info: ImageInfo) -> None:
        if info.team and self._layout.image(info.name).exists():
            raise _taken(info.name)
        writes.sync_directory(partial / layers.DIRECTORY)
        writes.create(partial / INFO, msgspec.json.format(msgspec.json.encode(info)) + b"\n")
        writes.make_directories(directory := self._layout.images_of(info.team))
        try:
            partial.rename(self._layout.image(info.name, info.team))
        except OSError as error:
            raise (
                _taken(info.name) if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error
            ) from None
        self._marks.renewed.discard(partial)
        writes.sync_directory(directory)

    def abandon_import(self, partial: Path) -> Path:
        self._marks.renewed.discard(partial)
        return self._layout.move_to_trash(partial)

    def move_to_trash(self, name: str, team: str) -> Path:
        path = self._layout.image(name, team)
        lookups.refresh(self._layout.root, path)
        if not path.exists():
            raise _absent(name)
        return self._layout.move_to_trash(self.set_aside(path, f"the image {name}"))

    def set_aside(self, path: Path, what: str) -> Path:
        """Moves an image or saved files to a temporary path, or raises InUseError."""
        writes.make_directories(self._layout.images)
        self._marks.set_aside(path, aside := self.temporary_path(), what)
        writes.sync_directory(path.parent)
        return aside

    def _paths(self) -> Iterator[Path]:
        for directory in map(self._layout.images_of, ["", *self._layout.teams()]):
            yield from (directory / name for name in writes.names_in(directory))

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
