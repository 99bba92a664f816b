"""How a copy's tar archive holds names, modes, times and hard links, for the client and the node.

Times are in nanoseconds, which `TarInfo.mtime` is too coarse for.
"""

import re
import tarfile
from decimal import Decimal

ENCODING = "utf-8"
KEPT_MODE = 0o1777
"""A copy keeps all of a mode but setuid and setgid."""

_MAX_TIME = 2**63 - 1
_IDENTITY = "inode "


def as_text(name: bytes) -> str:
    return name.decode(ENCODING, "surrogateescape")


def as_bytes(name: str) -> bytes:
    return name.encode(ENCODING, "surrogateescape")


def clamped(time: int) -> int:
    """Returns the nearest time that fits in 64 bits, which reach from the year 1678 to 2262."""
    return max(-_MAX_TIME, min(time, _MAX_TIME))


def time_of(member: tarfile.TarInfo) -> int:
    exact = member.pax_headers.get("mtime", "")
    is_plain = re.fullmatch(r"-?[0-9]{1,19}(\.[0-9]{1,30})?", exact)
    return clamped(int(Decimal(exact if is_plain else member.mtime) * 10**9))


def set_time(member: tarfile.TarInfo, time: int) -> None:
    member.mtime, fraction = divmod(time, 10**9)
    if fraction:
        member.pax_headers = {**member.pax_headers, "mtime": f"{Decimal(time).scaleb(-9):f}"}


def identity_of(member: tarfile.TarInfo) -> str:
    """Returns what a downloaded member shares with its hard links, or nothing if it has none."""
    comment = member.pax_headers.get("comment", "")
    return comment if comment.startswith(_IDENTITY) else ""


def set_identity(member: tarfile.TarInfo, identity: str) -> None:
    """It goes in a comment, so that a reader which knows nothing of it still gets whole files."""
    if identity:
        member.pax_headers = {**member.pax_headers, "comment": _IDENTITY + identity}
