"""The terms on which one sandbox runs: its policy, its caps and its deadlines."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from nodeagent.linux import aio
from nodeagent.model import status
from nodeagent.model.spec import Spec
from nodeagent.model.status import Outcome, SandboxInfo
from nodeagent.supervisor.planning.tightening import (
    LaunchContext,
    lowered_caps,
    moved_deadline,
    require_may_stay_awake,
    with_wake_terms,
)
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.builder import SandboxBuilder
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Phase
from nodeagent.supervisor.sandbox.limits import disk_limits
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS, Watchdog
from nodeagent.supervisor.sandbox.runtime import Runtime
from nodeagent.supervisor.sandbox.summary import Summary
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker


class Terms:
    """This keeps a sandbox to its terms, which callers, policies and the config may change."""

    def __init__(
        self,
        context: LaunchContext,
        launch_io: LaunchIO,
        *,
        summary: Summary,
        lifecycle: LifecycleTracker,
        egress: SandboxEgress,
        builder: SandboxBuilder,
        stop: Callable[[Outcome, float], None],
        activity: Callable[[], object | None],
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self.context = context
        self.watchdog = Watchdog(stop, activity, catch_up, self._on_idle)
        self.hibernator = launch_io.hibernator if context.plan.hibernate else None
        self._waking = launch_io.waking
        self._summary = summary
        self._lifecycle = lifecycle
        self._egress = egress
        self._builder = builder
        self._stop = stop

    @property
    def _has_ended(self) -> bool:
        return self._lifecycle.state.phase is Phase.ENDED

    def age_at_start(self) -> float:
        return _age_of(self._waking.info) if self._waking else 0

    def set_deadlines(self, age: float) -> None:
        self._note_deadline(age)
        self._begin_awake_time()

    def start_watching(self, runtime: Runtime, age: float) -> None:
        quotas = disk_limits.watched(runtime)
        self.watchdog.start(runtime.meter, quotas, self._summary.info.limits, age)
        self.set_deadlines(age)

    def set_timeout(self, seconds: float) -> None:
        limits, policy = self._summary.info.limits, self.context.policy
        self._set_caps(moved_deadline(limits, self.watchdog.age, seconds, policy))

    def set_awake_timeout(self, seconds: float) -> None:
        require_may_stay_awake(seconds, self.context.policy)
        self._stay_awake_for(seconds)
        self._summary.publish()

    def stay_awake(self, warning: str) -> None:
        self.watchdog.watch_idleness_anew()
        if warning and self._lifecycle.state.is_alive:
            self._summary.publish(warnings=(*self.context.plan.warnings, warning))

    async def apply(self, runtime: Runtime) -> None:
        """Brings its rules, credentials and caps under the latest `context`."""
        self._lifecycle.report(Event.POLICY_TAKEN_UP)
        await self._egress.revise(context := self.context)
        if self._egress.budget_tokens != self._summary.info.budget_tokens and not self._has_ended:
            self._summary.publish(budget_tokens=self._egress.budget_tokens)
        if context.policy and not self._has_ended:
            self._bound_awake_time(context.policy.spec)
        caps = lowered_caps(self._summary.info.limits, context)
        if caps != self._summary.info.limits and not self._has_ended:
            runtime.commands.set_caps(caps)
            self._set_caps(caps)
            host_caps = self._builder.host_caps(context.plan, caps)
            await aio.in_reserved_thread(runtime.cgroup.apply, host_caps)

    def _set_caps(self, caps: status.Caps) -> None:
        self.watchdog.set_caps(caps)
        self._summary.note(limits=caps)
        if self._lifecycle.state.is_alive:
            self._note_deadline(self.watchdog.age)
        self._summary.publish()

    def _bound_awake_time(self, policy: Spec) -> None:
        before = self._summary.info
        self._summary.info = with_wake_terms(before, policy)
        most, left = policy.awake_timeout, _seconds_until(before.awake_deadline)
        if most and self._lifecycle.state.is_alive and (left is None or left > most):
            self._stay_awake_for(most)
        if self._summary.info != before:
            self._summary.publish()

    def _begin_awake_time(self) -> None:
        """One that idled or was drained goes on with the time that it has left."""
        left = _seconds_until(self._waking.info.awake_deadline) if self._waking else None
        if seconds := left or self._summary.info.limits.awake_timeout_seconds:
            policy = self.context.policy
            self._stay_awake_for(min(seconds, (policy and policy.spec.awake_timeout) or seconds))

    def _stay_awake_for(self, seconds: float) -> None:
        deadline = datetime.now(UTC) + timedelta(seconds=seconds)
        self._summary.note(awake_deadline=deadline)
        self.watchdog.set_awake_timeout(seconds, self._on_awake_timeout)

    def _on_awake_timeout(self) -> None:
        if self.hibernator and self._summary.info.awake_timeout_hibernates:
            self.hibernator.on_awake_timeout(self._summary.info.id)
        else:
            self._stop(outcomes.AWAKE_TOO_LONG, GRACE_SECONDS)

    def _on_idle(self, seconds: float) -> None:
        if self.hibernator:
            self.hibernator.on_idle(self._summary.info.id)
        else:
            self._stop(outcomes.idle(seconds), GRACE_SECONDS)

    def _note_deadline(self, age: float) -> None:
        if seconds := self._summary.info.limits.timeout_seconds:
            deadline = datetime.now(UTC) + timedelta(seconds=seconds - age)
            self._summary.note(deadline=deadline)


def _age_of(hibernated: SandboxInfo) -> float:
    """Returns how much of its timeout a waking sandbox has used, since that runs on meanwhile."""
    began, timeout = hibernated.created, hibernated.limits.timeout_seconds
    if hibernated.deadline and timeout:
        began = hibernated.deadline - timedelta(seconds=timeout)
    return max((datetime.now(UTC) - began).total_seconds(), 0)


def _seconds_until(deadline: datetime | None) -> float | None:
    return max((deadline - datetime.now(UTC)).total_seconds(), 0) if deadline else None
