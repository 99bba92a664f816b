"""How full the volume is."""

import os
from dataclasses import dataclass
from pathlib import Path

from nodeagent.model.units import GI

_SHARE = 20
_FILES = 10_000


@dataclass(frozen=True)
class Space:
    """This is one measurement of the volume, in bytes. `floor` is how much is to stay free."""

    total: int
    free: int
    floor: int
    margin: float
    """What is free, in bytes or in files, as a multiple of the floor."""

    @property
    def leeway(self) -> int:
        """How much one writer may add while the volume is under its floor."""
        return self.floor // 16


def space_of(root: Path, min_free: int | None) -> Space:
    found = os.statvfs(root)
    total, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
    floor = min_free or min(GI, total // _SHARE)
    # A filesystem that does not count one of the two gives a total of 0.
    pairs = ((free, floor if total else 0), (found.f_favail, min(_FILES, found.f_files // _SHARE)))
    margin = min((left / least for left, least in pairs if least), default=float("inf"))
    return Space(total, free, floor, margin)
