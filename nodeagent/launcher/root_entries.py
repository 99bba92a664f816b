"""Makes the mount points and generated files in an image, while it is the root directory.

An image's links to directories are followed, so that /bin or /etc/ssl/certs keeps its content. But
a backend is given only paths with no link in them, since it would follow one on the host.
"""

import contextlib
import os

from nodeagent.ipc.launcher import Root
from nodeagent.linux.mountinfo import is_within

_MAX_FILE = 64 * 1024 * 1024


class RootEntries:
    """This makes a `Root`'s entries, in the place of whatever the image has under their names."""

    def __init__(self, root: Root, owner: int | None) -> None:
        self._root = root
        self._owner = owner
        self._mounted = {point.path for point in root.mount_points}
        self.files: list[str] = []
        self.directories: list[str] = []
        """Like `files`, this lists those that it has made."""

    def make(self, copies: list[int]) -> list[str]:
        """Returns where each mount point lies."""
        root, points = self._root, []
        for point in root.mount_points:
            points.append(path := self._place_for(point.path))
            self._mounted.add(path)
            if point.is_file:
                os.close(self._new_file(path))
            else:
                self._make_directory(path)
        for name, content in generated_files(root, copies):
            fill(self._new_file(self._place_for(name)), content)
        for name, mode in root.directories.items():
            if not os.path.lexists(name):
                with contextlib.suppress(OSError):  # Then a command that needs it says so.
                    self._make_missing(name, mode)
        for name, text in root.optional_files.items():
            if os.path.isdir(os.path.dirname(name)):
                fill(self._new_file(name), text)
        for name, target in root.links.items():
            os.symlink(target, self._place_for(name))
        return points

    def _place_for(self, path: str) -> str:
        """Makes the directories above it, and returns where it then lies."""
        directory, name = os.path.split(path)
        place = os.path.join(os.path.realpath(directory), name)
        if place != path and not self._may_move(path, place):
            place = path
        self._make_directory(os.path.dirname(place))
        return place

    def _may_move(self, path: str, place: str) -> bool:
        """A link must not put one mount in another, whose own links would then be followed."""
        others = self._mounted - {path}
        is_in_the_way = any(
            is_within(path, each) or is_within(place, each) or is_within(each, place)
            for each in others
        )
        return place.isascii() and not is_in_the_way and not _has_link(os.path.dirname(place))

    def _make_directory(self, path: str) -> None:
        """Replaces each link or file on the way to it."""
        if path == "/":
            return
        self._make_directory(os.path.dirname(path))
        if os.path.islink(path) or not os.path.isdir(path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            self._new_directory(path, 0o755)

    def _make_missing(self, path: str, mode: int) -> None:
        if not os.path.lexists(parent := os.path.dirname(path)):
            self._make_missing(parent, 0o755)
        self._new_directory(path, mode)

    def _new_directory(self, path: str, mode: int) -> None:
        os.mkdir(path)
        self.directories.append(path)
        os.chmod(path, mode)
        if self._owner is not None:
            os.chown(path, self._owner, self._owner)

    def _new_file(self, path: str) -> int:
        try:
            os.unlink(path)
        except IsADirectoryError:
            os.rmdir(path)
        except FileNotFoundError:
            pass
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        self.files.append(os.path.realpath(path))
        os.fchmod(fd, 0o644)
        if self._owner is not None:
            os.fchown(fd, self._owner, self._owner)
        return fd


def generated_files(root: Root, copies: list[int]) -> list[tuple[str, str | int]]:
    """Returns each one's path, with its text or else a descriptor of its content."""
    return [*root.files.items(), *zip(root.copies, copies, strict=True)]


def fill(fd: int, content: str | int) -> None:
    """Writes text, or the file that a descriptor has open, and closes `fd`."""
    with open(fd, "wb") as file:
        if isinstance(content, str):
            file.write(content.encode())
        else:
            offset = 0
            while sent := os.sendfile(fd, content, offset, _MAX_FILE):
                offset += sent


def _has_link(path: str) -> bool:
    """`realpath` leaves a loop of links as it is."""
    return path != "/" and (os.path.islink(path) or _has_link(os.path.dirname(path)))
