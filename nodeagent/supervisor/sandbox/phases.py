"""Takes one sandbox through its phases, from its plan to its outcome."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.errors import (
    HaltedError,
    HostError,
    NodeagentError,
    SandboxStateError,
    shortage,
)
from nodeagent.model.status import EXIT_FAILED, Outcome, Reason, Usage
from nodeagent.supervisor.audit.sandboxes import SandboxTrail
from nodeagent.supervisor.audit.trail import Receipt
from nodeagent.supervisor.guards.keeper import GuardKeeper
from nodeagent.supervisor.planning.tightening import (
    LaunchContext,
)
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.builder import Building, SandboxBuilder
from nodeagent.supervisor.sandbox.commands.background import BackgroundProcesses
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.lifecycle import Event, Phase, Request
from nodeagent.supervisor.sandbox.limits import disk_limits
from nodeagent.supervisor.sandbox.runtime import Runtime
from nodeagent.supervisor.sandbox.summary import Summary
from nodeagent.supervisor.sandbox.terms import Terms
from nodeagent.supervisor.sandbox.tracker import LifecycleTracker

_log = logging.getLogger(__name__)


class PhaseRunner:
    """This runs a sandbox's own task, which does the work of each phase and reports the result.

    lifecycle.py decides which phase comes next, and which requests may be served in each.
    """

    def __init__(
        self,
        context: LaunchContext,
        launch_io: LaunchIO,
        summary: Summary,
        *,
        building: Building,
        builder: SandboxBuilder,
        egress: SandboxEgress,
        output: OutputLog,
        processes: BackgroundProcesses,
        trail: SandboxTrail,
        activity: Callable[[], object | None],
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._id = summary.info.id
        self._summary = summary
        self._builder = builder
        self._egress = egress
        self._output = output
        self._processes = processes
        self._trail = trail
        self._start_error: NodeagentError | None = None
        self.runtime: Runtime | None = None
        """It has one from when it has been built until it has ended."""
        self.lifecycle = LifecycleTracker(launch_io.lease_keeper, summary.show)
        self.terms = Terms(
            context,
            launch_io,
            summary=summary,
            lifecycle=self.lifecycle,
            egress=egress,
            builder=builder,
            stop=self.stop,
            activity=activity,
            catch_up=catch_up,
        )
        self.task = aio.spawn(self._live(context, building, launch_io))

    async def started(self) -> None:
        await self.lifecycle.until(lambda state: state.is_past_start)
        if self._start_error:
            raise self._start_error

    def usage(self) -> Usage:
        runtime = self.runtime
        if final := self._summary.info.usage:
            return final
        measured = runtime.meter.sample() if runtime else {}
        measured["volume_bytes"] = runtime.quota.size if runtime and runtime.quota else 0
        if runtime and (in_layers := disk_limits.bytes_in_layers(runtime)):
            measured["disk_bytes"] = measured.get("disk_bytes", 0) + in_layers
        return msgspec.convert(measured | self._egress.totals, Usage, strict=False)

    def stop(self, reason: Outcome, grace: float, actor: str = "") -> None:
        if self.runtime:
            self.runtime.commands.note_exits()
        self.lifecycle.stop(reason, grace, actor)

    async def runtime_for(self, request: Request, *, to_freeze: bool = False) -> Runtime:
        """Waits for the launch and any hold to be over, and raises if the request is refused."""
        await self.lifecycle.until(
            lambda state: state.is_ready_to_freeze if to_freeze else state.is_ready_for_requests
        )
        self.lifecycle.check_lease()
        if refusal := self.lifecycle.state.refusal(request):
            raise SandboxStateError(f"sandbox {self._id} {refusal}")
        assert self.runtime
        return self.runtime

    async def _live(self, first: LaunchContext, building: Building, launch_io: LaunchIO) -> None:
        self._summary.publish()
        if launch_io.events:
            self._egress.subscribe(launch_io.events.add_verdict)
        # The row goes to disk while the sandbox is being built.
        version = first.policy.version if first.policy else 0
        audited = self._trail.launch(first.plan, version, is_waking=bool(launch_io.waking))
        remains = None
        try:
            async with contextlib.AsyncExitStack() as held:
                built = await held.enter_async_context(building)
                env, stack = first.plan.env | self._egress.env, built.jail.network_stack
                runtime = self.runtime = Runtime(built, first.plan, env, self.lifecycle)
                isolation = replace(first.plan.isolation, host_uid=built.uid, network_stack=stack)
                warnings = self._summary.info.warnings + built.warnings
                self._summary.note(isolation=isolation, warnings=warnings)
                self.lifecycle.report(Event.BUILT)
                outcome = await self._run(runtime, launch_io, audited)
                outcome = await disk_limits.judge_layers(runtime, outcome, self.usage)
                if runtime.is_left_standing:  # Most of a short run would go on taking it down.
                    await built.marks.aclose()
                    remains = held.pop_all()
            outcome = await self._final_outcome(runtime, outcome)
        except Exception as error:
            self.lifecycle.report(Event.FAILED)
            outcome = self._outcome_of_failure(_as_node_error(error, self._id))
        await self._end(outcome, launch_io)
        if remains:
            await self._builder.take_down(remains)

    async def _run(self, runtime: Runtime, launch_io: LaunchIO, audited: Receipt) -> Outcome:
        """Does the work of each phase that the lifecycle passes through, up to KILLING."""
        lifecycle, not_executed = self.lifecycle, None
        guarding = [aio.spawn(self._keep_guarded(runtime.guards))] if runtime.guards else []
        try:
            await self._prepare(runtime, launch_io, audited)
            age = self.terms.age_at_start()
            if lifecycle.state.phase is Phase.SPAWNING:
                self.terms.set_deadlines(age)
                not_executed = await runtime.spawn(launch_io, self._output)
            if lifecycle.state.is_alive:
                self.terms.start_watching(runtime, age)
                await lifecycle.until_past(Phase.RUNNING)
            if lifecycle.state.phase is Phase.TERMINATING:
                await runtime.terminate()
        except Exception:
            lifecycle.report(Event.FAILED)
            raise
        finally:
            # A uid and the id stay taken for as long as the jail stands. So do placeholders and
            # held changes.
            is_needed = self._summary.info.hibernate or bool(runtime.guards or runtime.held_quota)
            may_stand = self._builder.has_spare_resources() and not is_needed
            async with self.terms.watchdog.closing():
                outcome = await runtime.kill(may_leave_standing=may_stand)
            await self._egress.close()
            if guarding:
                await aio.cancel(*guarding)
        return not_executed or outcome

    async def _keep_guarded(self, guards: GuardKeeper) -> None:
        """Has a guard made again, with the workload frozen, when the host takes it away."""
        path = "a path"
        try:
            while True:
                path = await guards.until_lost()
                if guards.why_not_renewable:
                    raise HostError(guards.why_not_renewable)
                runtime = await self.runtime_for(Request.CONTROL, to_freeze=True)
                async with runtime.held_still():
                    try:
                        await guards.renew()
                    except Exception as error:  # It is killed before it is let go.
                        self.stop(outcomes.unguarded(path, _as_node_error(error, self._id)), 0)
                        runtime.jail.seal()
                        return
                self._trail.record("guard", path=path)
        except Exception as error:
            self.stop(outcomes.unguarded(path, _as_node_error(error, self._id)), 0)

    async def _prepare(self, runtime: Runtime, launch_io: LaunchIO, audited: Receipt) -> None:
        await self._egress.open(runtime.jail.handles, runtime.jail.connect)
        runtime.jail.handles.store_soon()
        await audited.synced()
        if halt := self.lifecycle.state.halt_before_start:
            raise HaltedError(halt.message)
        if launch_io.on_built:
            await launch_io.on_built(self._id)
        self.lifecycle.check_lease()
        while self.lifecycle.state.phase is Phase.PREPARING:
            if self.lifecycle.state.is_outdated:
                await self.terms.apply(runtime)
            else:
                self.lifecycle.report(Event.PREPARED)

    async def _final_outcome(self, runtime: Runtime, outcome: Outcome) -> Outcome:
        self.lifecycle.check_lease()
        if self.lifecycle.state.has_lost_lease:
            return outcomes.LEASE_LOST
        if not runtime.quota:
            return outcome
        may_wait = not self.lifecycle.state.is_halted
        return await disk_limits.judge_volume(
            runtime.quota, outcome, self.usage(), may_wait=may_wait
        )

    def _outcome_of_failure(self, failure: NodeagentError) -> Outcome:
        if self.lifecycle.state.is_past_start:
            return Outcome(Reason.NODE_LOST, EXIT_FAILED, str(failure))
        self._start_error = failure
        self._trail.mark_recorded(failure)  # By the `fail` row that goes with the teardown.
        return Outcome(Reason.FAILED_TO_START, EXIT_FAILED, str(failure))

    async def _end(self, outcome: Outcome, launch_io: LaunchIO) -> None:
        self._output.close()
        self._processes.close()
        if launch_io.on_gone:
            await launch_io.on_gone()
        self._summary.note(used_tokens=self._egress.used_tokens)
        if self.terms.hibernator:
            await self.terms.hibernator.on_end(
                self._summary.info, outcome, self.lifecycle.state.stopped_by
            )
        final = replace(
            self._summary.info, ended=datetime.now(UTC), outcome=outcome, usage=self.usage()
        )
        stopped_by, rules = self.lifecycle.state.stopped_by, self._egress.lasting_rules
        await self._trail.teardown(final, stopped_by, rules).attempted()
        self._summary.info, self.runtime = final, None
        self.lifecycle.report(Event.CLEANED_UP)
        if launch_io.events:
            self._egress.unsubscribe(launch_io.events.add_verdict)
            launch_io.events.close()


def _as_node_error(error: Exception, sandbox: str) -> NodeagentError:
    if isinstance(error, NodeagentError):
        return error
    if lack := shortage(error):
        return lack
    _log.error("a sandbox failed", exc_info=error, extra={"sandbox": sandbox})
    return NodeagentError(f"internal error: {error!r}")
