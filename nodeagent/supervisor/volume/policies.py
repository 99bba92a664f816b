"""Agents' policies. Each version is a new file, so of two changes at once only one can be next."""

import contextlib
import itertools
import json
import os
import threading
import time
import weakref
from collections import OrderedDict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nodeagent.model.decode import decode, written
from nodeagent.model.errors import ConflictError, NodeagentError, VolumeError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.spec import Spec
from nodeagent.model.units import MI
from nodeagent.supervisor.volume import lookups, writes
from nodeagent.supervisor.volume.layout import Layout

MAX_VERSIONS = 1000
MAX_HISTORY_BYTES = 8 * MI
ALWAYS_KEPT = 8
"""So many of the latest versions stay whatever their size, since a reader may be opening one."""
SUPERSEDED_SECONDS = 60
LARGE_BYTES = 16 * 1024
_CACHED_BYTES = 8 * MI
_CACHED_AGENTS = 10_000
_BYTES_OF_AN_ENTRY = 1024
_CAME_FIRST = "another change came first; look at it, and try again"

Latest = tuple[int, AgentPolicy | None]
"""A version, which is 0 if there never was one, and the policy unless it was removed."""


class DamagedError(VolumeError):
    """The latest version of a policy cannot be decoded."""


class StoredPolicy(AgentPolicy, frozen=True, weakref=True):
    """This is a policy as the volume has it. It stays cached for as long as anything uses it."""


class OnlyDisabled(StoredPolicy, frozen=True):
    """This disables an agent that has no policy. Enabling the agent removes it again.

    The first release takes it for an empty policy that is disabled, which allows nothing either.
    """


class _File(NamedTuple):
    """A file is one version as it lay on the volume when it was looked at."""

    agent: str
    version: int
    mtime_ns: int
    size: int


class Policies:
    """This reads and stores the versions of agents' policies, and caches the latest of each."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._versions: dict[str, tuple[int, int]] = {}
        """For each agent, its directory's mtime when it was listed, and the version found."""
        self._lock = threading.Lock()
        self._in_use = weakref.WeakValueDictionary[_File, StoredPolicy]()
        self._recent = OrderedDict[_File, StoredPolicy | None]()
        self._recent_bytes = 0

    def version(self, agent: str) -> int:
        """Lists the versions only after a change, so their number does not slow a launch."""
        lookups.refresh(self._layout.root, (path := self._layout.policy(agent)).parent)
        try:
            # Opened, since that makes NFS forget what it thought absent.
            directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return 0
        try:
            changed, known = os.fstat(directory).st_mtime_ns, self._versions.get(agent)
            if known and known[0] == changed and _is_latest(known[1], directory):
                return known[1]
            version = max(_versions_among(os.listdir(directory)), default=0)
        finally:
            os.close(directory)
        if len(self._versions) >= _CACHED_AGENTS:
            self._versions.clear()
        self._versions[agent] = changed, version
        return version

    def latest(self, agent: str) -> Latest:
        if not (file := self._latest_file(agent)):
            return 0, None
        return self._cached(file) or self._read(file)

    def latest_if_quick(self, agent: str) -> Latest | None:
        """Is `latest`, but returns None if a large policy would have to be decoded."""
        if not (file := self._latest_file(agent)):
            return 0, None
        return self._cached(file) or (self._read(file) if file.size <= LARGE_BYTES else None)

    def read(self, agent: str, version: int) -> tuple[StoredPolicy, bool]:
        """Returns any version, and whether that one removed the policy."""
        path = self.path(agent, version)
        try:
            stored = json.loads(path.read_bytes())
            return _policy_from(agent, version, stored), stored["spec"] is None
        except (ValueError, KeyError, TypeError, OverflowError, NodeagentError) as error:
            raise DamagedError(f"{path} is damaged ({error}); set the policy anew") from None

    def size(self, agent: str) -> int:
        """Returns the bytes of all of the agent's versions."""
        return sum(size for _, size in self._sizes(agent))

    def path(self, agent: str, version: int) -> Path:
        return self._layout.policy(agent) / _name_of(version)

    def store(self, policy: StoredPolicy, text: bytes, *, removed: bool = False) -> None:
        """Stores what `encode` returned. Raises ConflictError if the version is not the next."""
        agent, version = policy.agent, policy.version
        writes.make_directories((path := self.path(agent, version)).parent)
        try:
            writes.create(path, text)
        except FileExistsError:
            raise ConflictError(_CAME_FIRST) from None
        if self.version(agent) >= version + ALWAYS_KEPT:  # It was free only for being so old.
            path.unlink(missing_ok=True)
            raise ConflictError(_CAME_FIRST)
        with contextlib.suppress(OSError):
            file = _File(agent, version, path.stat().st_mtime_ns, len(text))
            self._remember(file, None if removed else policy)

    def remove_old_versions(self, agent: str) -> None:
        """Removes the oldest first, on which `_is_latest` relies."""
        sizes = self._sizes(agent)
        count, total = len(sizes), sum(size for _, size in sizes)
        for version, size in sizes[:-ALWAYS_KEPT]:
            if count <= MAX_VERSIONS and total <= MAX_HISTORY_BYTES:
                break
            self.path(agent, version).unlink(missing_ok=True)
            count, total = count - 1, total - size

    def empty_superseded(self, agent: str) -> None:
        """Frees the space of large versions that no reader can still be opening.

        Their files stay, since a number that is in use is what stops a change that comes too late.
        """
        for (version, size), (later, _) in itertools.pairwise(self._sizes(agent)):
            with contextlib.suppress(FileNotFoundError):
                age = time.time() - self.path(agent, later).stat().st_mtime
                if size > LARGE_BYTES and age > SUPERSEDED_SECONDS:
                    os.truncate(self.path(agent, version), 0)

    def _sizes(self, agent: str) -> list[tuple[int, int]]:
        directory, sizes = self._layout.policy(agent), []
        for version in sorted(_versions_among(writes.names_in(directory))):
            with contextlib.suppress(FileNotFoundError):
                sizes.append((version, os.stat(f"{directory}/{_name_of(version)}").st_size))
        return sizes

    def _latest_file(self, agent: str) -> _File | None:
        if not (version := self.version(agent)):
            return None
        found = os.stat(self.path(agent, version))
        return _File(agent, version, found.st_mtime_ns, found.st_size)

    def _cached(self, file: _File) -> Latest | None:
        with self._lock:
            if file in self._recent:
                self._recent.move_to_end(file)
                return file.version, self._recent[file]
            policy = self._in_use.get(file)
        return (file.version, policy) if policy else None

    def _read(self, file: _File) -> Latest:
        policy, is_removed = self.read(file.agent, file.version)
        return file.version, self._remember(file, None if is_removed else policy)

    def _remember(self, file: _File, policy: StoredPolicy | None) -> StoredPolicy | None:
        """Returns the copy that others already have, if any, since that compares equal at once."""
        with self._lock:
            policy = policy and self._in_use.setdefault(file, policy)
            if file not in self._recent:
                self._recent_bytes += file.size + _BYTES_OF_AN_ENTRY
            self._recent[file] = policy
            while self._recent_bytes > _CACHED_BYTES and len(self._recent) > 1:
                oldest, _ = self._recent.popitem(last=False)
                self._recent_bytes -= oldest.size + _BYTES_OF_AN_ENTRY
        return policy


def encode(policy: AgentPolicy, *, removed: bool = False) -> bytes:
    """Returns a version's file. It takes time in proportion to the spec."""
    stored = {
        "updated": policy.updated.isoformat(),
        "actor": policy.actor,
        "reason": policy.reason,
        "disabled": policy.disabled,
        "spec": None if removed else written(policy.spec),
    }
    if isinstance(policy, OnlyDisabled):
        stored["only_disabled"] = True
    text = msgspec.json.encode(stored)
    return (msgspec.json.format(text) if len(text) <= LARGE_BYTES else text) + b"\n"


def _name_of(version: int) -> str:
    return f"{version:08d}.json"


def _versions_among(names: list[str]) -> list[int]:
    return [*map(int, filter(str.isdecimal, (name.removesuffix(".json") for name in names)))]


def _is_latest(version: int, directory: int) -> bool:
    """An mtime is too coarse to tell. Had the next been removed for its age, so would this be."""
    has_next = os.access(_name_of(version + 1), os.F_OK, dir_fd=directory)
    return not has_next and os.access(_name_of(version), os.F_OK, dir_fd=directory)


def _policy_from(agent: str, version: int, stored: dict[str, Any]) -> StoredPolicy:
    updated = datetime.fromisoformat(stored["updated"]).astimezone(UTC)
    if stored["spec"] is None:
        actor, reason = stored.get("actor", ""), stored.get("reason", "")
        return StoredPolicy(agent, Spec(), False, version, updated, actor, reason)
    spec, disabled = decode(Spec, stored["spec"]), stored["disabled"] is not False
    is_only_disabled = stored.get("only_disabled") is True and disabled and not stored["spec"]
    kind = OnlyDisabled if is_only_disabled else StoredPolicy
    return kind(agent, spec, disabled, version, updated, stored["actor"], stored["reason"])
