"""Notices that an agent's stored policy has changed, at far less cost than reading it."""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nodeagent.linux import quick_reads
from nodeagent.model.governance import AgentPolicy
from nodeagent.supervisor.storage.policies import latest_policy
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume.policies import DamagedError

_STAMPS_IN_A_POLL = 8

PolicyOrDamage = AgentPolicy | DamagedError | None


class Reading(msgspec.Struct, frozen=True):
    """A reading is an agent's policy, with what would show that it is no longer the latest."""

    policy: PolicyOrDamage
    directory: Path
    next_file: bytes
    """Every node stores a change as the next version, so this appears with any change."""
    file: Path
    stamp: tuple[int, ...]
    """This changes if the files are edited, removed or restored by hand."""

    def has_new_stamp(self) -> bool:
        return _stamp(self.directory, self.file) != self.stamp

    def is_outdated_on_server(self) -> bool:
        """Opens the directory first, since only that makes NFS forget what it thought absent."""
        for directory in (self.directory, self.directory.parent):
            with contextlib.suppress(FileNotFoundError):
                os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
                break
        return os.access(self.next_file, os.F_OK)


class PolicyWatch:
    """The watch holds the last reading of each policy that a live sandbox is under."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.readings: dict[str, Reading] = {}
        self._unstamped: list[str] = []

    async def read(self, agent: str) -> PolicyOrDamage:
        """Reads it in full. Of two such calls for one agent, one must end before the next."""
        # The files come first, so that a change during the read shows at the next poll.
        reading = await self._storage.run(self._find_files, agent)
        policy: PolicyOrDamage
        try:
            _, policy = await latest_policy(self._storage, agent)
        except DamagedError as error:
            policy = error
        self.readings[agent] = replace(reading, policy=policy)
        return policy

    async def changed(self, agents: set[str]) -> set[str]:
        """Returns those of the agents whose policy must be read anew, and forgets all others."""
        readings = self.readings
        for agent in readings.keys() - agents:
            del readings[agent]
        self._unstamped = self._unstamped or [*readings]
        in_turn = {a: readings[a] for a in self._unstamped[-_STAMPS_IN_A_POLL:] if a in readings}
        del self._unstamped[-_STAMPS_IN_A_POLL:]
        found, asked = agents - readings.keys(), {}
        if self._storage.is_local:
            exists = quick_reads.exists
            found.update(agent for agent, each in readings.items() if exists(each.next_file))
        else:
            asked = {**readings}
        if in_turn or asked:
            found |= await self._storage.run_for("policy poll", _outdated, asked, in_turn)
        return found

    def _find_files(self, agent: str) -> Reading:
        policies = self._storage.policies
        file = policies.path(agent, version := policies.version(agent))
        next_file = os.fsencode(policies.path(agent, version + 1))
        return Reading(None, file.parent, next_file, file, _stamp(file.parent, file))


def _outdated(readings: dict[str, Reading], in_turn: dict[str, Reading]) -> set[str]:
    found = {agent for agent, each in readings.items() if each.is_outdated_on_server()}
    return found | {agent for agent, each in in_turn.items() if each.has_new_stamp()}


def _stamp(*paths: Path) -> tuple[int, ...]:
    stamp: list[int] = []
    with contextlib.suppress(OSError):
        for path in paths:
            found = os.stat(path)
            stamp += found.st_ino, found.st_mtime_ns, found.st_size
    return tuple(stamp)
