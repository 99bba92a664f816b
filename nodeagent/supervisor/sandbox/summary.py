"""What callers are shown of one sandbox."""

from collections.abc import Callable
from datetime import UTC, datetime

from msgspec.structs import replace

from nodeagent.model import status
from nodeagent.model.plan import Plan
from nodeagent.model.status import Reason, SandboxInfo, State
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.launch_io import Waking


class Summary:
    """A summary has what is known of a sandbox without measuring it, and publishes its changes."""

    def __init__(
        self,
        sandbox_id: str,
        plan: Plan,
        waking: Waking | None,
        egress: SandboxEgress,
        publish: Callable[[status.Event], None],
    ) -> None:
        self._publish = publish
        self.info = SandboxInfo(
            id=sandbox_id,
            agent=plan.agent,
            session=plan.session,
            state=State.STARTING,
            command=plan.command,
            created=waking.info.created if waking else datetime.now(UTC),
            isolation=plan.isolation,
            limits=plan.limits,
            warnings=plan.warnings,
            team=plan.team,
            labels=plan.labels,
            snapshot=plan.snapshot,
            hibernate=plan.hibernate,
            budget_tokens=egress.budget_tokens,
            used_tokens=egress.used_tokens,
            awake_timeout_hibernates=plan.awake_timeout_hibernates,
            explicit_wake=plan.explicit_wake,
        )

    def note(self, **fields: object) -> None:
        """Changes it without telling watchers, who get the change with the next event."""
        self.info = replace(self.info, **fields)

    def publish(self, **fields: object) -> None:
        self.note(**fields)
        self._publish(status.Event(self.info.id, sandbox=self.info))

    def show(self, state: State) -> None:
        has_hibernated = self.info.outcome and self.info.outcome.reason is Reason.HIBERNATED
        self.publish(state=State.HIBERNATED if has_hibernated else state)
