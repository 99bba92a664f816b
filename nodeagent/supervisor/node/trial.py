"""The node's own launch, at start-up. It is no caller's, so no policy or halt applies."""

from nodeagent.model.config import Config
from nodeagent.model.errors import HostError
from nodeagent.model.spec import Workload
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.planning.host import Host, Survey
from nodeagent.supervisor.planning.planner import make_plan
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.sandbox.factory import SandboxFactory
from nodeagent.supervisor.sandbox.launch_io import LaunchIO


async def trial_launch(factory: SandboxFactory, config: Config, host: Host) -> tuple[str, ...]:
    """Runs `true` in a sandbox, and returns the warnings of its plan."""
    workload = Workload(("/bin/true",))
    plan = make_plan(workload, None, config, host, Survey())
    context, no_trail = (
        LaunchContext(workload, plan, None, config),
        Trail(None, "", lambda: config.audit),
    )
    trial = factory.create(context, LaunchIO(), no_trail, lambda _: None)
    await trial.started()
    await trial.wait()
    if (outcome := trial.summary.outcome) and outcome.exit_code:
        raise HostError(f"a trial launch failed: {outcome.message}")
    return plan.warnings
