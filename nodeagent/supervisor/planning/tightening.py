"""Decides what a new policy or config means for a sandbox that is already live."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from nodeagent.model.config import Config, Defaults, NetworkStack
from nodeagent.model.errors import RefusedError, quoted
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import MountKind, Plan, PlannedCredential
from nodeagent.model.spec import Limits, Spec, Tier, User, Workload
from nodeagent.model.status import Caps, SandboxInfo
from nodeagent.model.units import MAX_SECONDS, Duration, Size
from nodeagent.policy.bounds import GUARDS, amounts_of, secrets_of
from nodeagent.supervisor.backends.registry import BACKENDS
from nodeagent.supervisor.planning.egress_plan import bound_credential, usable_secret
from nodeagent.supervisor.planning.filesystem import require_still_mountable
from nodeagent.supervisor.planning.host import Host, Survey
from nodeagent.supervisor.planning.planner import make_plan, under_policy
from nodeagent.supervisor.volume.saved import Base

_FIELD_OF = {
    "memory_bytes": "limits.memory",
    "pids": "limits.pids",
    "cpus": "limits.cpus",
    "timeout_seconds": "timeout",
    "idle_timeout_seconds": "idle_timeout",
    "awake_timeout_seconds": "awake_timeout",
}


@dataclass(frozen=True)
class LaunchContext:
    """A context holds a sandbox's request and plan, and the policy and config that it is under."""

    workload: Workload
    plan: Plan
    policy: AgentPolicy | None
    config: Config
    base: Base | None = None
    """The saved files that it starts from, if any."""
    request: Workload | None = None
    """The workload as it was asked for, before the policy filled it in."""


def require_still_allowed(context: LaunchContext, stack: str, host: Host, survey: Survey) -> None:
    """Raises RefusedError if a live sandbox has something forbidden that cannot be taken away."""
    asked, isolation, policy = context.workload.spec, context.plan.isolation, context.policy
    fixed = Spec(
        tier=Tier(isolation.tier),
        profile=isolation.profile,
        image=asked.image,
        limits=Limits(disk=Size(context.plan.limits.disk_bytes)),
        workspace=asked.workspace,
        mounts=asked.mounts or (),
        socket_only=bool(asked.socket_only),
        user=asked.user or User.AGENT,
        ephemeral=bool(asked.ephemeral),
        snapshot=asked.snapshot,
        hibernate=asked.hibernate,
        same_path=asked.same_path,
        review=bool(asked.review) if asked.workspace else None,
    )
    if policy:
        _require_guards(asked, context.plan, policy.spec)
    if policy and policy.spec.image and not asked.image:
        raise RefusedError(f"the agent's image is {policy.spec.image}", field="image")
    workload = replace(context.workload, spec=fixed, uses_entry_point=False)
    under_policy(workload, policy, context.config, host)
    if context.config.settings_of(Tier(isolation.tier))[0] != isolation.backend:
        raise RefusedError(f"{isolation.tier} no longer runs on {isolation.backend}", field="tier")
    backend, caps = BACKENDS[isolation.backend], context.plan.limits
    wanted = backend.network_stack(context.config, socket_only=context.plan.socket_only)
    if wanted is NetworkStack.OWN and stack == NetworkStack.HOST:
        raise RefusedError(f"{backend.traits.title} must have its own network stack", field="tier")
    if backend.traits.fixes_caps_at_boot and lowered_caps(caps, context).pids < caps.pids:
        raise RefusedError("is lower now", field="limits.pids")
    for mount in context.plan.mounts:
        if mount.kind is MountKind.HOST:
            require_still_mountable(mount, host, survey)
    bare = replace(fixed, workspace=None, mounts=(), same_path=None, review=None)
    unmounted = replace(workload, spec=bare)
    # A team's quota is left out, since a lower one holds back only new launches.
    config = replace(context.config, defaults=Defaults(), teams={}, callers=())
    make_plan(unmounted, None, config, host, survey)


def _require_guards(asked: Spec, plan: Plan, policy: Spec) -> None:
    for name in GUARDS:
        if lacking := {*(getattr(policy, name) or ())} - {*(getattr(asked, name) or ())}:
            raise RefusedError(f"{quoted(min(lacking))} is guarded now", field=name)
    named = {plan.workspace, *(each.at or each.path for each in asked.mounts or ())}
    is_unnamed = (each.kind is MountKind.HOST and each.at not in named for each in plan.mounts)
    if any(is_unnamed) and not policy.same_path:
        raise RefusedError("no longer grants the workspace's repository", field="same_path")


def lowered_caps(caps: Caps, context: LaunchContext) -> Caps:
    ceilings = amounts_of(Spec(limits=context.config.ceilings))
    for bounds in (ceilings, amounts_of(context.policy.spec) if context.policy else {}):
        for name, field in _FIELD_OF.items():
            if field in bounds and bounds[field] < (getattr(caps, name) or math.inf):
                caps = replace(caps, **{name: bounds[field].real})
    return caps


def lowered_budget(tokens: int | None, context: LaunchContext) -> int | None:
    """Like a cap, a live sandbox's budget can only fall."""
    most = context.policy.spec.budget if context.policy else None
    return int(min(most.tokens, tokens or most.tokens)) if most else tokens


def with_wake_terms(info: SandboxInfo, policy: Spec) -> SandboxInfo:
    """Returns it with what the policy now says of how it hibernates and wakes."""
    if policy.awake_timeout_hibernates is False:
        info = replace(info, awake_timeout_hibernates=False)
    return replace(info, explicit_wake=True) if policy.explicit_wake and info.hibernate else info


def moved_deadline(caps: Caps, age: float, seconds: float, policy: AgentPolicy | None) -> Caps:
    """Returns the caps under which a sandbox of that age has so many seconds left."""
    if (most := policy and policy.spec.timeout) and age + seconds > most:
        left = Duration(max(math.floor(most - age), 0))
        problem = f"{Duration(seconds)} is over the {left} that is left of the agent's {most}"
        raise RefusedError(problem, field="timeout")
    return replace(caps, timeout_seconds=min(round(age + seconds, 3), MAX_SECONDS))


def require_may_stay_awake(seconds: float, policy: AgentPolicy | None) -> None:
    if (most := policy and policy.spec.awake_timeout) and seconds > most:
        problem = f"{Duration(seconds)} is over the agent's awake_timeout of {most}"
        raise RefusedError(problem, field="timeout")


def remaining_credential(
    planned: PlannedCredential, context: LaunchContext
) -> PlannedCredential | None:
    """Returns the credential as its secret is now bound, or None if it may no longer be used."""
    if context.policy and planned.secret not in secrets_of(context.policy.spec):
        return None
    try:
        secret = usable_secret(planned.secret, context.plan.agent, context.config, "")
    except RefusedError:
        return None
    return bound_credential(planned, secret)
