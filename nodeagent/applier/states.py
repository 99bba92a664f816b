"""Sums a file up as a short text. Its first letter is the file's kind, and times do not count."""

import contextlib
import hashlib
import stat

from nodeagent.model.archives import KEPT_MODE
from nodeagent.packer.walking import File

ABSENT, UNKNOWN = "", "?"
"""A base is unknown if the host changed the path while the sandbox ran."""
DIRECTORY, REGULAR, LINK, PIPE, OTHER = "d", "f", "l", "p", "o"

_KINDS = {stat.S_IFDIR: DIRECTORY, stat.S_IFREG: REGULAR, stat.S_IFLNK: LINK, stat.S_IFIFO: PIPE}
_MAX_HASHED = 64 << 20


def state_of(file: File | None) -> str:
    if not file:
        return ABSENT
    kind, status = _KINDS.get(file.kind, OTHER), file.status
    if kind == LINK:
        return kind + file.target()
    state = f"{kind}{status.st_mode & KEPT_MODE:o}"
    if kind != REGULAR:
        return state
    if not is_large(file):
        # Another user's file can be deleted or replaced without being read.
        with contextlib.suppress(PermissionError):
            return f"{state}:{_digest(file)}"
    return f"{state}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


def is_large(file: File) -> bool:
    """The state of such a file tells only whether that very file has been touched."""
    return file.kind == stat.S_IFREG and file.status.st_size > _MAX_HASHED


def _digest(file: File) -> str:
    with file.opened() as fd, open(fd, "rb", closefd=False) as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:32]
