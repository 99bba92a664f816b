"""What the supervisor tells the packer. It imports little, so that the packer starts quickly."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_MESSAGE = 128 * 1024
MAX_UPPERS = 16
FIRST_VIEW_FD = 3
"""Where a volume tool finds the first of its `views`."""


class TreeRequest(NamedTuple):
    """A request describes one tree that the packer is to read. Paths in it are relative to it."""

    at: str
    """The tree's own path, in the sandbox or in an archive."""
    skipped: Sequence[str] = ()
    own_directories: Sequence[str] = ()
    """The node may have made these, so a diff does not show them as added."""
    base: int | None = None
    """Which of the packer's views the tree is compared with."""
    only: Sequence[str] = ()
    """The parts of the one path that is wanted."""
    relative_to: str = "/"
    """The absolute path from which a patch's names start."""
    binary: bool = False
    """Whether a patch has the content of binary files."""
