"""Agent policies and the audit trail. proto/nodeagent/v1 describes each field."""

from datetime import datetime

from msgspec import Struct

from nodeagent.model.spec import Spec

EVENT_PREFIX = "agent_sandbox."
EVENTS = (
    *("launch", "refuse", "fail", "teardown", "exec", "signal", "pause", "unpause"),
    *("egress.allow", "egress.deny", "credential.inject"),
    *("config.update", "session.delete", "image.import", "image.delete", "halt", "audit.gap"),
    *("cordon", "deadline", "file", "hibernate", "hibernate.discard"),
    *("snapshot.create", "snapshot.delete", "workspace.restore", "agent.export", "agent.purge"),
    *("guard", "changes.diff", "changes.apply", "changes.discard", "approval"),
)


class AgentPolicy(Struct, frozen=True):
    """An `AgentPolicy` is the stored spec that fills in and bounds an agent's requests."""

    agent: str
    spec: Spec
    disabled: bool
    version: int
    updated: datetime
    actor: str
    reason: str


class PolicyChange(Struct, frozen=True):
    """A `PolicyChange` tells what setting or deleting a policy did."""

    version: int
    weakening: tuple[str, ...]


class AgentData(Struct, frozen=True):
    """An `AgentData` tells what the volume has of one agent."""

    agent: str
    team: str = ""
    has_policy: bool = False
    disabled: bool = False
    workspace_bytes: int = 0
    sessions: int = 0
    session_bytes: int = 0
    snapshots: int = 0
    hibernated: int = 0
    saved_bytes: int = 0
    last_used: datetime | None = None


class AuditFilter(Struct, frozen=True):
    """An `AuditFilter` selects the rows of the audit trail that match all of its fields."""

    sandbox: str = ""
    agent: str = ""
    events: tuple[str, ...] = ()
    since: datetime | None = None
    until: datetime | None = None
    labels: dict[str, str] = {}


class Verification(Struct, frozen=True):
    """A `Verification` is the result of checking the audit trail's hash chains."""

    rows: int
    chains: int
    problems: tuple[str, ...]
    digest: str
