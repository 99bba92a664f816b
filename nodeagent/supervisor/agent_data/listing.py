"""Tells how much each agent keeps, by the notes on the volume. It walks no tree, and may block."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from nodeagent.model.governance import AgentData
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import marks, saved, snapshots, team_sizes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.policies import DamagedError


class AgentListing:
    """This describes the agents of which the volume has anything."""

    def __init__(self, storage: Storage, team_of: Callable[[str], str]) -> None:
        self._storage = storage
        self._team_of = team_of

    def described(self, is_wanted: Callable[[str], bool]) -> Iterator[AgentData | None]:
        """Yields each agent that is wanted, by name, and None wherever it may be interrupted."""
        storage, layout = self._storage, self._storage.layout
        layout.check_format()
        taken, asleep = (collections.defaultdict[str, list[Path]](list) for _ in range(2))
        for owner in snapshots.owners(layout):
            for snapshot in snapshots.all_in(owner, None):
                taken[snapshot.info.agent].append(snapshot.directory)
                yield None
        for sandbox in storage.hibernated.all(is_wanted):
            asleep[sandbox.record.info.agent].append(sandbox.directory)
            yield None
        for agent in filter(is_wanted, layout.agents()):
            sessions, session_bytes = layout.sessions(agent), 0
            # Each mark changes its directory. The first release left none, but noted a size.
            note = layout.workspace(agent).with_suffix(".size")
            uses = [time_of(layout.agent(agent) / marks.USERS) or time_of(note)]
            for session in sessions:
                session_bytes += team_sizes.noted_size(layout.home(agent, session))
                session_bytes += team_sizes.size_of_files(str(layout.turns(agent, session)))
                uses.append(last_use_of(layout, agent, session))
                yield None
            try:
                policy = storage.policies.latest(agent)[1]
                has_policy, is_disabled = bool(policy), bool(policy and policy.disabled)
            except DamagedError:
                has_policy = is_disabled = True
            yield AgentData(
                agent,
                self._team_of(agent),
                has_policy,
                is_disabled,
                team_sizes.noted_size(layout.workspace(agent)),
                len(sessions),
                session_bytes,
                len(taken[agent]),
                len(asleep[agent]),
                saved.size_of(taken[agent] + asleep[agent]),
                datetime.fromtimestamp(max(uses), UTC) if max(uses) else None,
            )


def last_use_of(layout: Layout, agent: str, session: str) -> float:
    """Returns a time by the volume's clock. No sandbox can set that of these directories."""
    places = (
        layout.session(agent, session),
        layout.lease(agent, session),
        layout.turns(agent, session),
        layout.last_call(agent, session),
    )
    return max(map(time_of, places))


def time_of(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0
