"""Has an NFS client look paths up anew.

For up to a minute it remembers which names a directory has and lacks, even after another machine
has changed them. It asks the server whether the directory has changed only when that is opened.
"""

import errno
import os
from pathlib import Path

_TRIES = 3


def refresh(root: Path, directory: Path) -> None:
    """Opens each directory from `root` down to that one, as far as they exist."""
    path = str(root)
    for part in ("", *directory.parts[len(root.parts) :]):
        path = f"{path}/{part}" if part else path
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return


def read_replaced(path: Path) -> bytes:
    """Reads a file that another machine may replace at any moment, which makes a handle stale."""
    for _ in range(_TRIES):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return path.read_bytes()
