"""The request ids that launches have used, so that none runs twice.

Each is a symbolic link whose text says which sandbox it started. Making a link is one atomic step
that only one node can win, even on NFS, and a short one takes no block.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from nodeagent.model.errors import VolumeError
from nodeagent.model.names import Name
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.results import Results


class Claim(NamedTuple):
    """A claim says that a request has started a sandbox on a node."""

    fingerprint: str
    sandbox: str
    node: str


class RequestClaims:
    """This reads and makes claims. On a shared volume they hold for all nodes, or else for one."""

    def __init__(self, layout: Layout, node: str, *, is_shared: bool) -> None:
        self._layout = layout
        self._scope = "" if is_shared else node

    def find(self, team: str, request_id: str) -> Claim | None:
        path = self._path(team, request_id)
        lookups.refresh(self._layout.root, path.parent)
        try:
            return _claim_at(path)
        except FileNotFoundError:
            return None

    def find_request(self, team: str, request_id: str, fingerprint: str) -> Claim | None:
        """Is `find`, but also finds the same request from when its agent was in another team."""
        if own := self.find(team, request_id):
            return own
        names = writes.names_in(self._layout.requests(team).parent)
        others = (self.find(each if Name.is_valid(each) else "", request_id) for each in names)
        return next((each for each in others if each and each.fingerprint == fingerprint), None)

    def make(self, team: str, request_id: str, claim: Claim) -> bool:
        """Returns False if another was first."""
        path = self._path(team, request_id)
        writes.make_directories(path.parent)
        try:
            path.symlink_to(" ".join(claim))
        except FileExistsError:
            return self.find(team, request_id) == claim  # NFS may have sent our own twice.
        writes.sync_directory(path.parent)
        return True

    def withdraw(self, team: str, request_id: str, claim: Claim) -> None:
        if self.find(team, request_id) == claim:
            self._path(team, request_id).unlink(missing_ok=True)

    def prune(self, team: str, keep: int) -> None:
        """Removes all claims but the team's latest, and those of live or remembered sandboxes."""
        directory, made = self._layout.requests(team), []
        if len(names := writes.names_in(directory)) > keep:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    made.append((os.lstat(f"{directory}/{name}").st_mtime_ns, name))
            for _, name in sorted(made)[:-keep]:
                with contextlib.suppress(FileNotFoundError, VolumeError):
                    claim = _claim_at(directory / name)
                    if not Results(self._layout, claim.node).has(claim.sandbox):
                        (directory / name).unlink()

    def _path(self, team: str, request_id: str) -> Path:
        name = hashlib.sha256(f"{self._scope}\0{request_id}".encode()).hexdigest()[:32]
        return self._layout.requests(team) / name


def _claim_at(path: Path) -> Claim:
    try:
        return Claim(*os.readlink(path).split(" ", 2))
    except TypeError:
        raise VolumeError(f"{path} is damaged; remove it") from None
