"""Files and changes to them. proto/nodeagent/v1 describes each field.

A name that is not UTF-8 is text with surrogates here, as `os.listdir` gives it.
"""

import stat
from datetime import datetime
from typing import Self

from msgspec import Struct

from nodeagent.model.enums import UNKNOWN_VALUE, OpenEnum


class FileKind(OpenEnum):
    """A `FileKind` says what a path is. Named pipes, sockets and devices are `OTHER`."""

    FILE = "file"
    DIRECTORY = "directory"
    LINK = "link"
    OTHER = "other"
    UNKNOWN = UNKNOWN_VALUE

    @classmethod
    def of_mode(cls, mode: int) -> Self:
        kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}
        return cls(kinds.get(mode & 0o170000, "other"))


class FileInfo(Struct, frozen=True):
    """A `FileInfo` describes a file, a directory or a link."""

    name: str
    kind: FileKind
    size: int
    mode: int
    modified: datetime
    target: str = ""

    @property
    def is_directory(self) -> bool:
        """Whether it is a directory itself, and not a link to one."""
        return self.kind is FileKind.DIRECTORY


class ChangeKind(OpenEnum):
    """A `ChangeKind` says what happened to a path."""

    ADDED = "added"
    MODIFIED = "modified"
    DELETED = "deleted"
    UNKNOWN = UNKNOWN_VALUE


class Change(Struct, frozen=True):
    """A `Change` is one path that differs from what a sandbox started with."""

    path: str
    change: ChangeKind
    kind: FileKind
