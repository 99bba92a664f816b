"""The node's own launch, at start-up. It is no caller's, so no policy or halt applies."""

from nodeagent.model.errors import HostError
from nodeagent.model.spec import Workload
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.planning.host import Survey
from nodeagent.supervisor.planning.planner import make_plan
from nodeagent.supervisor.planning.tightening import LaunchContext
from nodeagent.supervisor.sandbox.launch_io import LaunchIO
from nodeagent.supervisor.sandbox.machinery import Machinery
from nodeagent.supervisor.sandbox.sandbox import Sandbox


async def trial_launch(machinery: Machinery) -> tuple[str, ...]:
    """Returns its warnings."""
    workload, config = Workload(("/bin/true",)), machinery.config
    context = LaunchContext(
        workload, make_plan(workload, None, config, machinery.host, Survey()), None, config
    )
    no_trail = Trail(None, "", config.audit)
    trial = Sandbox(
        machinery.identities.take(), context, LaunchIO(), machinery, no_trail, lambda _: None
    )
    await trial.started()
    await trial.wait()
    if trial.summary.outcome and trial.summary.outcome.exit_code:
        raise HostError(f"a trial launch failed: {trial.summary.outcome.message}")
    return trial.summary.warnings
