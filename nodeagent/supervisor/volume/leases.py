"""One holder for a session at a time, among all nodes.

A lease is an empty file named by a number, and the highest number holds. A second link to it names
the holder and the term. Its modification time is the last renewal, and zero once it is released.
None of that needs free space, so a full volume can still be cleaned up. Where there is room, a
symbolic link beside it names the sandbox, for the message to whoever finds the session in use.
"""

import contextlib
import os
from pathlib import Path

import msgspec

from nodeagent.model.errors import SessionBusyError
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.liveness import LivenessLock

_ATTEMPTS = 20
_NAMES = 2
_USER = "sandbox"


class Claim(msgspec.Struct, frozen=True):
    """A claim describes the latest lease of a session, whoever holds it."""

    number: int = 0
    holder: str = ""
    seconds_left: float = 0
    """Until it may be taken over."""

    @property
    def name(self) -> str:
        return f"{self.number}.{self.holder}"

    @property
    def is_live(self) -> bool:
        return self.seconds_left > 0


class Lease:
    """A lease is this supervisor's hold on one session. It keeps only its own file open."""

    def __init__(self, path: Path, file: int, claim: Claim) -> None:
        self._path = path
        self._file = file
        self.claim = claim

    def renew(self) -> bool:
        """Returns False if another supervisor has taken the session over, or it is gone."""
        os.utime(self._file)
        with contextlib.suppress(FileNotFoundError), writes.opened(self._path, os.O_RDONLY) as fd:
            if max(_numbers(fd), default=0) == self.claim.number:
                # A session that was removed and made again counts from 1 again.
                highest = os.stat(str(self.claim.number), dir_fd=fd)
                return os.path.samestat(highest, os.fstat(self._file))
        return False

    def renew_cheaply(self) -> bool:
        """Is `renew` for a lease that has been taken. Whoever takes it over removes its names."""
        os.utime(self._file)
        return os.fstat(self._file).st_nlink == _NAMES or self.renew()

    def name_user(self, sandbox_id: str, caller_pid: int | None) -> None:
        """`caller_pid` is the command that started the node, if that is a private one."""
        with contextlib.suppress(OSError):
            note = f"{sandbox_id}:{caller_pid or ''}"
            os.symlink(note, self._path / f"{self.claim.number}.{_USER}")

    def release(self) -> None:
        with contextlib.suppress(OSError):  # Then it runs out.
            os.utime(self._file, (0, 0))
            os.utime(self._path)  # This tells when the session was last used.
        os.close(self._file)


class Leases:
    """This takes leases for one supervisor, and reads those of any."""

    def __init__(self, liveness: LivenessLock, term: float) -> None:
        self._liveness = liveness
        self.term = term

    def latest(self, path: Path) -> Claim:
        for _ in range(_ATTEMPTS):
            # A lease that goes while it is read has made way for a higher one.
            with contextlib.suppress(FileNotFoundError), writes.opened(path, os.O_RDONLY) as fd:
                return self._latest(fd)
        return Claim()

    def take(self, path: Path) -> Lease:
        for _ in range(_ATTEMPTS):
            with (
                contextlib.suppress(FileExistsError, FileNotFoundError),
                contextlib.ExitStack() as unless_kept,
            ):
                lookups.refresh(self._liveness.volume, path.parent)
                writes.make_directories(path)
                with writes.opened(path, os.O_RDONLY) as directory:
                    lease = self._take(path, directory)
                    unless_kept.callback(lease.release)
                    # Meanwhile the session may have been removed, or this number used and dropped.
                    lookups.refresh(self._liveness.volume, path.parent)
                    if os.path.samestat(path.stat(), os.fstat(directory)) and lease.renew():
                        _drop_those_before(directory, lease.claim.number)
                        unless_kept.pop_all()
                        return lease
        raise SessionBusyError("others keep taking the session; try again")

    def _take(self, path: Path, directory: int) -> Lease:
        if (latest := self._latest(directory)).is_live:
            raise SessionBusyError(f"the session is in use by {self._user_of(latest, directory)}")
        claim = Claim(latest.number + 1, self._liveness.name)
        own_name = f"{claim.name}.{self.term * 1000:.0f}"
        with contextlib.ExitStack() as undo:
            file = os.open(own_name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
            undo.callback(os.unlink, own_name, dir_fd=directory)
            undo.callback(os.close, file)
            os.link(own_name, str(claim.number), src_dir_fd=directory, dst_dir_fd=directory)
            undo.pop_all()
        return Lease(path, file, claim)

    def _user_of(self, claim: Claim, directory: int) -> str:
        sandbox_id = pid = ""
        with contextlib.suppress(OSError, ValueError):
            sandbox_id, pid = os.readlink(f"{claim.number}.{_USER}", dir_fd=directory).split(":")
        user = f"sandbox {sandbox_id}" if sandbox_id else "a sandbox"
        if claim.holder == self._liveness.name:
            return f"{user} on this node"
        if not self._liveness.may_be_alive_here(claim.holder):
            return (
                f"{user} on another node; if that has died, try in {claim.seconds_left + 1:.0f} s"
            )
        if not pid:
            return f"{user} on another node"
        fix = f"end that, or run `nodeagent stop {sandbox_id}`"
        return f"{user}, which process {pid} started, as in another terminal; {fix}"

    def _latest(self, directory: int) -> Claim:
        if not (number := max(_numbers(directory), default=0)):
            return Claim()
        # Opened, since only that makes NFS ask the server for its time.
        with writes.opened(str(number), os.O_RDONLY, directory) as file:
            found = os.fstat(file)
        holder, term = "", self.term
        for name in os.listdir(directory):
            parts = name.split(".")
            if len(parts) == 3 and parts[0] == str(number):
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(found, os.stat(name, dir_fd=directory)):
                        holder, term = parts[1], int(parts[2]) / 1000
        if not found.st_mtime or self._liveness.is_surely_dead(holder):
            return Claim(number, holder)
        # Its launcher kills the sandbox after one term. The second is the margin.
        return Claim(number, holder, found.st_mtime + 2 * term - self._liveness.now())


def _numbers(directory: int) -> list[int]:
    with writes.opened(".", os.O_RDONLY, directory) as afresh:
        return [int(name) for name in os.listdir(afresh) if name.isdecimal()]


def _drop_those_before(directory: int, number: int) -> None:
    for name in os.listdir(directory):
        if (older := name.partition(".")[0]).isdecimal() and int(older) < number:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=directory)
