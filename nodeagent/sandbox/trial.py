"""The node's own launch, at start-up. It is no caller's, so no policy or halt applies."""

from nodeagent.audit.trail import Trail
from nodeagent.model.errors import HostError
from nodeagent.model.spec import Workload
from nodeagent.sandbox.host import Survey
from nodeagent.sandbox.machinery import Machinery
from nodeagent.sandbox.planner import make_plan
from nodeagent.sandbox.sandbox import Sandbox
from nodeagent.sandbox.tightening import Charter
from nodeagent.sandbox.wiring import Wiring


async def trial_launch(machinery: Machinery) -> tuple[str, ...]:
    """Returns its warnings."""
    workload, config = Workload(("/bin/true",)), machinery.config
    charter = Charter(
        workload, make_plan(workload, None, config, machinery.host, Survey()), None, config
    )
    no_trail = Trail(None, "", config.audit)
    trial = Sandbox(
        machinery.identities.take(), charter, Wiring(), machinery, no_trail, lambda _: None
    )
    await trial.started()
    await trial.wait()
    if trial.summary.outcome and trial.summary.outcome.exit_code:
        raise HostError(f"a trial launch failed: {trial.summary.outcome.message}")
    return trial.summary.warnings
