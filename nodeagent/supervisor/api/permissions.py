"""What each call needs. One that is not listed here is refused."""

import enum
from typing import NamedTuple

from nodeagent.model.config import Permission

READ, LAUNCH, GOVERN, _, HALT = Permission
WATCHING = (READ, LAUNCH)
"""Whoever may run things in a sandbox can see all of it anyway."""
REVIEWING = (READ, GOVERN)


class Scope(enum.Enum):
    AGENT = enum.auto()
    """The agent that the request names. With none, the whole node."""
    SANDBOX = enum.auto()
    """The agent of the sandbox that the request names."""
    FILTERED = enum.auto()
    """Any agent will do: the call gives only what the caller may see."""
    NODE = enum.auto()


class Need(NamedTuple):
    any_of: tuple[Permission, ...]
    scope: Scope


def _each(calls: str, any_of: tuple[Permission, ...], scope: Scope) -> dict[str, Need]:
    return dict.fromkeys(calls.split(), Need(any_of, scope))


NEEDS = {
    **_each("Launch Run RunStream StartTurn CancelTurn", (LAUNCH,), Scope.AGENT),
    **_each("Exec Upload Download PortForward SetEgress", (LAUNCH,), Scope.SANDBOX),
    **_each("Signal Stop Pause Unpause", (LAUNCH,), Scope.SANDBOX),
    **_each("Get Wait Attach", WATCHING, Scope.SANDBOX),
    **_each("List Watch ListSessions", WATCHING, Scope.FILTERED),
    **_each("FollowTurn GetHistory ReadRawOutput", WATCHING, Scope.AGENT),
    **_each("Plan Check", (*WATCHING, GOVERN), Scope.AGENT),
    **_each("GetAgent", REVIEWING, Scope.AGENT),
    **_each("ListAgents", REVIEWING, Scope.FILTERED),
    **_each("SetAgent DeleteAgent DeleteSession", (GOVERN,), Scope.AGENT),
    **_each("ReadAudit", (READ,), Scope.FILTERED),
    **_each("VerifyAudit", (READ,), Scope.NODE),
    **_each("ImportImage DeleteImage", (GOVERN,), Scope.NODE),
    **_each("Halt Lift", (HALT,), Scope.NODE),
    **_each("Describe ListImages", (*Permission,), Scope.FILTERED),
}

AUDITED_IF_REFUSED = {"Launch", "Run", "RunStream", "StartTurn", "SetAgent", "DeleteAgent"}
"""For whatever cause. The others, only for want of a permission."""
