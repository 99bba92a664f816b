"""From the node's config and a request to a plan, or to a refusal. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from nodeagent.linux.mountinfo import is_within
from nodeagent.model import plan as inside
from nodeagent.model.config import Config
from nodeagent.model.decode import suggestion
from nodeagent.model.errors import (
    InvalidInputError,
    NodeagentError,
    RefusedError,
    UnsupportedError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Spec, Tier, Workload
from nodeagent.model.status import Isolation
from nodeagent.policy.bounds import bounded
from nodeagent.sandbox import egress_plan
from nodeagent.sandbox.filesystem import GENERATED_FILES, plan_mounts
from nodeagent.sandbox.host import Host, Survey
from nodeagent.sandbox.limits import plan_caps
from nodeagent.sandbox.profiles import ReadyProfile

BACKEND = "bubblewrap"

_PROFILE_OF = {Tier.TRUSTED: "nested", Tier.STANDARD: "default"}
_ENVIRONMENT = {
    "HOME": inside.HOME,
    "LANG": "C.UTF-8",
    "LOGNAME": inside.USER,
    "PATH": f"{inside.SYSTEM_PATH}:{inside.HOME}/.local/bin",
    "SHELL": "/bin/bash",
    "USER": inside.USER,
}


def under_policy(
    workload: Workload, policy: AgentPolicy | None, config: Config, host: Host
) -> Workload:
    """The first step, which gives the paths that `make_plan` needs a survey of."""
    if policy is None and config.only_listed_agents:
        problem = "this node launches only for agents that have a policy; see `agent set`"
        raise RefusedError(problem, field="agent")
    if policy and policy.disabled:
        raise RefusedError(f"{policy.agent} is disabled", field="agent")
    spec = bounded(workload.spec, policy.spec, host.tiers) if policy else workload.spec
    for name, harness in spec.harnesses.items():
        harness.check(name)
    return replace(workload, spec=spec)


def make_plan(
    workload: Workload, policy: AgentPolicy | None, config: Config, host: Host, survey: Survey
) -> Plan:
    spec = workload.spec
    if spec.image is not None:
        raise UnsupportedError.of("image")
    tier, profile = _tier_and_profile(spec, config, host)
    layers = egress_plan.plan_layers(spec.egress, policy, config)
    credentials = egress_plan.plan_credentials(spec, workload.agent, config)
    inspected = egress_plan.inspected_hosts(layers, credentials)
    network = egress_plan.network_variables(
        spec, has_own_roots=bool(inspected or config.network.ca_files)
    )
    return Plan(
        command=workload.command,
        env=_ENVIRONMENT | network | {str(name): value for name, value in spec.env.items()},
        isolation=Isolation(
            BACKEND, tier, profile, host.rootless, not_enforced=tuple(host.not_enforced)
        ),
        limits=plan_caps(spec, config, host, on_volume=bool(workload.agent)),
        mounts=plan_mounts(workload, host.profiles[profile], host, survey),
        files=GENERATED_FILES,
        doors=egress_plan.plan_doors(spec),
        egress=layers,
        warnings=tuple(_warnings(spec, host.profiles[profile], host, survey)),
        credentials=credentials,
        inspected=inspected,
        trust_stores=(inside.CA_BUNDLE, inside.JAVA_TRUST_STORE),
        agent=workload.agent,
        session=workload.session,
    )


def check_defaults(config: Config, host: Host) -> None:
    try:
        make_plan(Workload(), None, config, host, Survey())
    except NodeagentError as error:
        error.field = f"defaults.{error.field}"
        raise


def _tier_and_profile(spec: Spec, config: Config, host: Host) -> tuple[Tier, str]:
    """Where neither the request nor the config gives one of the two, the other decides it."""
    tier = spec.tier or config.defaults.tier
    if tier is Tier.UNTRUSTED:
        problem = "untrusted needs gVisor, which this version of nodeagent cannot use"
        raise UnsupportedError(problem, field="tier")
    name = config.defaults.profile if spec.profile is None and not spec.tier else spec.profile
    if name is None:
        name = _PROFILE_OF[tier or Tier.STANDARD]
    if name not in host.profiles:
        problem = f"{quoted(name)} is unknown; {suggestion(name, host.profiles)}"
        raise InvalidInputError(problem, field="profile")
    fit_for = host.profiles[name].tier
    if tier and fit_for.weaker_than(tier):
        problem = f"{name} would weaken the {tier} tier; ask for the {fit_for} tier"
        raise RefusedError(problem, field="profile")
    if (tier or fit_for).weaker_than(config.min_tier):
        problem = f"the {tier or fit_for} tier is below this node's min_tier of {config.min_tier}"
        raise RefusedError(problem, field="tier" if tier else "profile")
    return tier or fit_for, name


def _warnings(spec: Spec, profile: ReadyProfile, host: Host, survey: Survey) -> Iterator[str]:
    if host.not_enforced:
        cause = next(iter(host.not_enforced.values()))
        yield f"the default caps on {', '.join(host.not_enforced)} are not enforced: {cause}"
    yield from egress_plan.rule_warnings(spec.egress)
    if not spec.workspace:
        return
    if profile.withheld:
        yield (
            f"with a host workspace {', '.join(profile.withheld)} is refused, since it could leave "
            "a setuid file there; a bubblewrap that needs it, as Debian's 0.12 does, will not start"
        )
    workspace = survey.paths[spec.workspace].real
    if any(is_within(code, workspace) or is_within(workspace, code) for code in host.own_code):
        yield "the workspace holds nodeagent's own code, which the sandbox can therefore change"
