"""Agent policies and the audit trail. proto/nodeagent/v1 describes each field."""

from datetime import datetime

from msgspec import Struct

from nodeagent.model.spec import Spec

EVENT_PREFIX = "agent_sandbox."
EVENTS = (
    *("launch", "refuse", "fail", "teardown", "exec", "signal", "pause", "unpause"),
    *("egress.allow", "egress.deny", "credential.inject"),
    *("config.update", "session.delete", "image.import", "image.delete", "halt", "audit.gap"),
)


class AgentPolicy(Struct, frozen=True):
    agent: str
    spec: Spec
    disabled: bool
    version: int
    updated: datetime
    actor: str
    reason: str


class PolicyChange(Struct, frozen=True):
    version: int
    weakening: tuple[str, ...]


class AuditFilter(Struct, frozen=True):
    sandbox: str = ""
    agent: str = ""
    events: tuple[str, ...] = ()
    since: datetime | None = None
    until: datetime | None = None


class Verification(Struct, frozen=True):
    rows: int
    chains: int
    problems: tuple[str, ...]
    digest: str
