"""Agents' policies. Each version is a new file, so of two changes at once only one can be next."""

import json
import os
from datetime import datetime
from typing import Any

from nodeagent.model.decode import decode, written
from nodeagent.model.errors import ConflictError, NodeagentError, VolumeError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.spec import Spec
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout

_REMEMBERED = 2000


class Policies:
    """This reads and stores the versions of agents' policies, and caches the latest of each."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._read: dict[str, tuple[tuple[int, ...], AgentPolicy | None]] = {}

    def version(self, agent: str) -> int:
        stems = (name.removesuffix(".json") for name in writes.names_in(self._layout.policy(agent)))
        return max(map(int, filter(str.isdecimal, stems)), default=0)

    def latest(self, agent: str) -> tuple[int, AgentPolicy | None]:
        """Returns the version, which is 0 if there never was one, and the policy unless removed."""
        directory = self._layout.policy(agent)
        if not (version := self.version(agent)):
            return 0, None
        path = directory / f"{version:08d}.json"
        found = os.stat(path)
        stamp, known = (version, found.st_mtime_ns, found.st_size), self._read.get(agent)
        if not known or known[0] != stamp:
            try:
                known = stamp, _policy_from(agent, version, json.loads(path.read_bytes()))
            except (ValueError, KeyError, TypeError, NodeagentError) as error:
                raise VolumeError(f"{path} is damaged ({error}); set the policy anew") from None
            if len(self._read) > _REMEMBERED:
                self._read.clear()
            self._read[agent] = known
        return version, known[1]

    def store(self, policy: AgentPolicy, *, removed: bool = False) -> None:
        stored = {
            "updated": policy.updated.isoformat(),
            "actor": policy.actor,
            "reason": policy.reason,
            "disabled": policy.disabled,
            "spec": None if removed else written(policy.spec),
        }
        writes.make_directories(directory := self._layout.policy(policy.agent))
        try:
            text = json.dumps(stored, indent=2) + "\n"
            writes.create(directory / f"{policy.version:08d}.json", text.encode())
        except FileExistsError:
            raise ConflictError("another change came first; look at it, and try again") from None


def _policy_from(agent: str, version: int, stored: dict[str, Any]) -> AgentPolicy | None:
    updated = datetime.fromisoformat(stored["updated"])
    if stored["spec"] is None:
        return None
    spec, disabled = decode(Spec, stored["spec"]), stored["disabled"] is not False
    return AgentPolicy(agent, spec, disabled, version, updated, stored["actor"], stored["reason"])
