"""Who is using an agent's files, on any node, so that a restore or a purge can have them alone.

Each party first puts its mark, and then looks for one that it conflicts with. So of two that come
at once, at least one sees the other.
"""

import contextlib
import enum
from pathlib import Path

from nodeagent.model.errors import InUseError
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.marks import Marks, in_use


class Use(enum.StrEnum):
    """A use says how much of an agent a party needs, and whether it can share that."""

    AGENT = "agent"
    """Its uid, and perhaps a session's home."""
    WORKSPACE = "workspace"
    WORKSPACE_ALONE = "copy"
    AGENT_ALONE = "purge"


_CONFLICTS = {
    Use.AGENT: (Use.AGENT_ALONE,),
    Use.WORKSPACE: (Use.WORKSPACE_ALONE, Use.AGENT_ALONE),
    Use.WORKSPACE_ALONE: (Use.WORKSPACE, Use.WORKSPACE_ALONE, Use.AGENT_ALONE),
    Use.AGENT_ALONE: (*Use,),
}


def begin(layout: Layout, marks: Marks, agent: str, user: str, use: Use) -> Path:
    """Returns the mark that is to be removed afterwards, or raises InUseError."""
    directory = layout.agent(agent)
    writes.make_directories(directory)
    with contextlib.ExitStack() as unless_allowed:
        unless_allowed.callback(marks.remove, mark := marks.put(directory, f"{user}.{use}"))
        if mark.name not in (names := marks.names_in(directory)):
            raise InUseError(f"{agent} has just been purged; try again")
        for name in names:
            other, _, its_use = name.partition(".")[2].partition(".")
            if name != mark.name and its_use in _CONFLICTS[use] and marks.counts(directory, name):
                raise _refusal(agent, other, its_use)
        unless_allowed.pop_all()
    return mark


def _refusal(agent: str, user: str, use: str) -> InUseError:
    if use == Use.AGENT_ALONE:
        return InUseError(f"{agent} is being purged")
    if use == Use.WORKSPACE_ALONE:
        return InUseError(f"the workspace of {agent} is being saved or restored; try again")
    return in_use(
        user, f"the workspace of {agent}" if use == Use.WORKSPACE else f"the agent {agent}"
    )
