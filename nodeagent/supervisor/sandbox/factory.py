"""Puts a `Sandbox` together from its parts."""

from collections.abc import Callable

from nodeagent.model.status import Event
from nodeagent.supervisor.audit.sandboxes import SandboxTrail
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.egress.identity import IdentityIssuer
from nodeagent.supervisor.egress.proxies import Proxies
from nodeagent.supervisor.egress.record import EgressRecord
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.sandbox.builder import PrebuiltSandbox, SandboxBuilder
from nodeagent.supervisor.sandbox.commands.background import BackgroundProcesses
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog
from nodeagent.supervisor.sandbox.egress import SandboxEgress
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.sandbox import Sandbox


class SandboxFactory:
    """The factory makes a `Sandbox` for each launch that has been admitted."""

    def __init__(
        self,
        builder: SandboxBuilder,
        identities: IdentityIssuer,
        proxies: Proxies,
        new_output_log: Callable[[str], OutputLog],
        new_processes: Callable[[], BackgroundProcesses],
    ) -> None:
        self._builder = builder
        self._identities = identities
        self._proxies = proxies
        self._new_output_log = new_output_log
        self._new_processes = new_processes

    def create(
        self,
        context: LaunchContext,
        launch_io: LaunchIO,
        trail: Trail,
        publish: Callable[[Event], None],
        prebuilt: PrebuiltSandbox | None = None,
    ) -> Sandbox:
        """Returns a sandbox that has begun to start. `publish` is told of each change in it."""
        plan = context.plan
        proxy = self._proxies.for_team(plan.team)
        if prebuilt:
            identity, building = prebuilt.identity, prebuilt.claimed(plan)
        else:
            waking = launch_io.waking
            identity = self._identities.new(waking.info.id) if waking else self._identities.take()
            building = self._builder.build(
                identity,
                plan,
                launch_io.lease_keeper,
                lambda: sandbox.until_stopped(),  # noqa: PLW0108 (it is made below)
                context.base,
            )
        own_trail = SandboxTrail(trail, identity.id, plan, context.workload.actor)
        record = EgressRecord(lambda verdict: publish(Event(identity.id, verdict=verdict)))
        used_tokens = launch_io.waking.info.used_tokens if launch_io.waking else 0
        sandbox: Sandbox = Sandbox(
            identity.id,
            context,
            launch_io,
            building=building,
            builder=self._builder,
            egress=SandboxEgress(identity, context, proxy, record, own_trail, used_tokens),
            output=self._new_output_log(identity.id),
            processes=self._new_processes(),
            trail=own_trail,
            publish=publish,
        )
        return sandbox

    def prepare_next(self) -> None:
        """Does ahead of time what the next launch would have to wait for."""
        self._identities.prepare_next()
