"""Measures a sandbox's quotas, and decides whether one of them changes how it ended."""

from collections.abc import Callable, Iterator

from nodeagent.model.status import Outcome, Reason, Usage
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.limits.watchdog import DeletedBytes
from nodeagent.supervisor.sandbox.runtime import Runtime
from nodeagent.supervisor.storage.quota import Quota

_OF_THE_COMMAND = (Reason.EXITED, Reason.SIGNALED)


def watched(runtime: Runtime) -> dict[Quota, DeletedBytes]:
    """Returns the quotas in the form that the watchdog takes."""
    deleted_bytes, quotas = runtime.meter.deleted_bytes, dict[Quota, DeletedBytes]()
    if runtime.quota:
        quotas[runtime.quota] = deleted_bytes
    if runtime.layer_quota:  # The overlay shows its files under a device of its own.
        device = runtime.jail.handles.layer_device
        quotas[runtime.layer_quota] = lambda _: deleted_bytes(device)
    if runtime.held_quota:
        held_device = runtime.jail.handles.held_device
        quotas[runtime.held_quota] = lambda _: deleted_bytes(held_device)
    return quotas


def bytes_in_layers(runtime: Runtime) -> int:
    return sum(quota.size for quota in _of_layers(runtime))


async def judge_layers(runtime: Runtime, outcome: Outcome, usage: Callable[[], Usage]) -> Outcome:
    """A command may have passed its limit and exited before that was seen."""
    for quota in _of_layers(runtime):
        if outcome.reason in _OF_THE_COMMAND and (
            passed := await quota.judge_if_in_doubt(usage().memory_peak_bytes)
        ):
            return outcomes.disk_full(passed, outcome.exit_code)
    return outcome


async def judge_volume(quota: Quota, outcome: Outcome, usage: Usage, *, may_wait: bool) -> Outcome:
    """Does the same for its files on the volume, and finishes their quota."""
    was_passed = outcome.reason is Reason.DISK_FULL
    passed = await quota.finish(usage.memory_peak_bytes, was_passed=was_passed, may_wait=may_wait)
    if passed and outcome.reason in _OF_THE_COMMAND:
        return outcomes.disk_full(passed, outcome.exit_code)
    return outcome


def _of_layers(runtime: Runtime) -> Iterator[Quota]:
    return filter(None, (runtime.layer_quota, runtime.held_quota))
