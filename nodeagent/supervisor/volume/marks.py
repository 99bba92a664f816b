"""Marks, by which a supervisor shows every node that it is using a directory.

A mark is an empty file in the directory's `users/`. It counts until it is removed, or until its
supervisor has died or has long failed to renew it.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from nodeagent.model.errors import InUseError
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.liveness import LivenessLock

USERS = "users"
CALL = "call-"
"""A user whose name starts so is a call under way. Any other is a sandbox."""


def in_use(user: str, what: str) -> InUseError:
    if user.startswith(CALL):
        return InUseError(f"another call is using {what}; try again")
    return InUseError(f"sandbox {user} uses {what}; stop it first")


class Marks:
    """This puts and renews one supervisor's marks, and reads those of any."""

    def __init__(self, liveness: LivenessLock) -> None:
        self._liveness = liveness
        self.renewed: set[Path] = set()
        """Our marks, and whatever else shows by its time that this supervisor is still there."""

    def put(self, directory: Path, user: str) -> Path:
        """Raises FileNotFoundError if the directory is gone."""
        mark = directory / USERS / f"{self._liveness.name}.{user}"
        try:
            mark.touch()
        except FileNotFoundError:
            mark.parent.mkdir(exist_ok=True)
            mark.touch()
        self.renewed.add(mark)
        return mark

    def remove(self, mark: Path) -> None:
        self.renewed.discard(mark)
        with contextlib.suppress(OSError):  # Then it goes stale.
            mark.unlink()

    def renew(self) -> None:
        for mark in list(self.renewed):
            with contextlib.suppress(FileNotFoundError):
                os.utime(mark)

    def names_in(self, directory: Path) -> list[str]:
        lookups.refresh(self._liveness.volume, directory)
        return writes.names_in(directory / USERS)

    def counts(self, directory: Path, name: str) -> bool:
        """Says whether that mark still counts. One of a supervisor that is gone is removed."""
        mark = directory / USERS / name
        with contextlib.suppress(FileNotFoundError):
            if not self._liveness.is_gone(name.partition(".")[0], mark):
                return True
            if self._liveness.is_surely_dead(name.partition(".")[0]):
                mark.unlink()
        return False

    def users_of(self, directory: Path) -> Iterator[str]:
        live = (name for name in self.names_in(directory) if self.counts(directory, name))
        return (name.partition(".")[2] for name in live)

    def require_unused(self, directory: Path, what: str) -> None:
        for user in self.users_of(directory):
            raise in_use(user, what)

    def set_aside(self, directory: Path, aside: Path, what: str) -> None:
        """Renames a directory, so that no one can begin to use it, unless someone already does."""
        self.require_unused(directory, what)
        directory.rename(aside)
        try:  # Again, now that no launch can find it.
            self.require_unused(aside, what)
        except InUseError:
            aside.rename(directory)
            raise


def call_name() -> str:
    """Names a call to those who find its mark."""
    return f"{CALL}{secrets.token_hex(6)}"
