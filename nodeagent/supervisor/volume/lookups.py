"""Has an NFS client look paths up anew.

For up to a minute it remembers which names a directory has and lacks, even after another machine
has changed them. It asks the server whether the directory has changed only when that is opened.
"""

import os
from pathlib import Path


def refresh(root: Path, directory: Path) -> None:
    """Opens each directory from `root` down to that one, as far as they exist."""
    path = str(root)
    for part in ("", *directory.parts[len(root.parts) :]):
        path = f"{path}/{part}" if part else path
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
