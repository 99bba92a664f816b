"""How full the volume is, and whether it is mounted so that a workspace can be used."""

import os
from pathlib import Path

import msgspec

from nodeagent.model.units import GI, rounded_size

_SHARE = 20
_FILES = 10_000
_ST_NOSYMFOLLOW = 0x2000
_HARMFUL_FLAGS = {
    os.ST_RDONLY: ("read-only", "nothing can be written to it", "rw"),
    os.ST_NOEXEC: ("noexec", "no program or library on it can be run", "exec"),
    _ST_NOSYMFOLLOW: ("nosymfollow", "no symbolic link on it can be followed", "symfollow"),
}


class Space(msgspec.Struct, frozen=True):
    """This is one measurement of the volume, in bytes. `floor` is how much is to stay free."""

    total: int
    free: int
    floor: int
    margin: float
    """What is free, in bytes or in files, as a multiple of the floor."""
    flags: int = 0
    """How it is mounted, as statvfs(3) gives it."""
    free_files: int = 0

    @property
    def leeway(self) -> int:
        """How much one writer may add while the volume is under its floor."""
        return self.floor // 16

    @property
    def is_shorter_of_files(self) -> bool:
        """Whether it is the free inodes that set the margin."""
        return not (self.total and self.floor) or self.margin < self.free / self.floor


def space_of(root: Path, min_free: int | None) -> Space:
    found = os.statvfs(root)
    total, free = found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize
    floor = min_free or min(GI, total // _SHARE)
    # A filesystem that does not count one of the two gives a total of 0.
    pairs = ((free, floor if total else 0), (found.f_favail, min(_FILES, found.f_files // _SHARE)))
    margin = min((left / least for left, least in pairs if least), default=float("inf"))
    return Space(total, free, floor, margin, found.f_flag, found.f_favail)


def mount_faults(what: str, flags: int) -> list[str]:
    """Names each mount option that a sandbox inherits and that spoils a workspace."""
    return [
        f"{what} is mounted {option}, so {effect}; mount it with `{remedy}`"
        for flag, (option, effect, remedy) in _HARMFUL_FLAGS.items()
        if flags & flag
    ]


def volume_faults(root: Path, space: Space) -> tuple[str, ...]:
    """Says what keeps agents from using the volume, each time with the remedy."""
    faults = mount_faults(what := f"the volume at {root}", space.flags)
    if space.total and space.free < space.floor:
        faults.append(
            f"{what} has {rounded_size(space.free)} free, which is under its floor of "
            f"{rounded_size(space.floor)}, so sandboxes that write to it are stopped; "
            "free some space, or enlarge it"
        )
    elif space.margin < 1:
        faults.append(
            f"{what} is nearly out of inodes, so sandboxes that write to it are stopped; "
            "remove some files, or enlarge it"
        )
    return tuple(faults)
