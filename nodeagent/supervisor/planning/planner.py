"""Turns the node's config and a request into a plan, or into a refusal."""

from collections.abc import Iterator

from msgspec.structs import replace

from nodeagent.linux.mountinfo import is_within
from nodeagent.model import plan as inside
from nodeagent.model.config import Config
from nodeagent.model.decode import suggestion
from nodeagent.model.errors import (
    HostError,
    InvalidInputError,
    NodeagentError,
    RefusedError,
    quoted,
)
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.images import ImageInfo
from nodeagent.model.plan import EgressLayer, Plan
from nodeagent.model.spec import Spec, Tier, User, Workload
from nodeagent.model.status import Isolation
from nodeagent.policy import budgets, harness_bounds
from nodeagent.policy.bounds import bounded
from nodeagent.supervisor.backends.profiles import ReadyProfile
from nodeagent.supervisor.backends.registry import BACKENDS
from nodeagent.supervisor.planning import egress_plan, environment, guards, saved_files
from nodeagent.supervisor.planning.filesystem import (
    plan_mounts,
    repository_outside,
    workspace_place,
)
from nodeagent.supervisor.planning.host import Host, Survey
from nodeagent.supervisor.planning.limits import plan_caps
from nodeagent.supervisor.volume.space import mount_faults


def under_policy(
    workload: Workload, policy: AgentPolicy | None, config: Config, host: Host
) -> Workload:
    """Applies the agent's policy. This comes first, as it settles which paths to survey."""
    if policy is None and config.only_listed_agents:
        problem = "this node launches only for agents that have a policy; see `agent set`"
        raise RefusedError(problem, field="agent")
    if policy and policy.disabled:
        raise RefusedError(f"{policy.agent} is disabled", field="agent")
    if workload.spec.hibernate and not workload.may_hibernate:
        problem = "is for a sandbox that no call waits for; use `run -d`, or `launch`"
        raise InvalidInputError(problem, field="hibernate")
    spec = bounded(workload.spec, policy.spec, host.tiers) if policy else workload.spec
    if spec.hibernate and not workload.may_hibernate:
        spec = replace(spec, hibernate=None)
    for name in ("awake_timeout_hibernates", "explicit_wake"):
        if getattr(workload.spec, name) and not spec.hibernate:
            raise InvalidInputError("goes with `hibernate`; add that, or remove it", field=name)
    if spec.user is User.ROOT or workload.session:
        if workload.spec.user_name:
            problem = "does not go with `user: root` or a session, whose homes are fixed; remove it"
            raise InvalidInputError(problem, field="user_name")
        spec = replace(spec, user_name=None)
    for name, harness in spec.harnesses.items():
        harness.check(name)
    return replace(workload, spec=spec)


def make_plan(
    workload: Workload, policy: AgentPolicy | None, config: Config, host: Host, survey: Survey
) -> Plan:
    spec = workload.spec
    tier, profile = _tier_and_profile(spec, config, host)
    backend_name, _, tier_limits = config.settings_of(tier)
    backend, image = BACKENDS[backend_name], survey.image
    if backend.traits.is_optional and (lack := host.lacks.get(backend_name)):
        raise HostError(f"{tier} runs on {backend.traits.title}, and {lack}", field="tier")
    proxy_address, socket_only = backend.traits.proxy_address, bool(spec.socket_only)
    is_root = _is_root(spec, config, host)
    workspace = workspace_place(spec, survey)
    if policy and repository_outside(spec, survey) and not policy.spec.same_path:
        problem = "would mount the workspace's repository too, which the agent's policy must grant"
        raise RefusedError(f"{problem} with `same_path: true`", field="same_path")
    exec_cwd = environment.exec_cwd(workload, image, workspace)
    command, cwd = _command_and_cwd(workload, image, exec_cwd)
    layers = egress_plan.plan_layers(spec.egress, policy, config)
    credentials = egress_plan.plan_credentials(spec, workload.agent, config)
    tokens = spec.budget.tokens if spec.budget else None
    budget = budgets.terms_of(tokens, spec, policy.spec if policy else None, layers)
    governed = egress_plan.inspected_hosts(layers, credentials)
    inspected = tuple(dict.fromkeys([*governed, *budgets.intercepted(budget, layers)]))
    network = egress_plan.network_variables(
        spec, proxy_address, has_own_roots=bool(inspected or budget or config.network.ca_files)
    )
    limits = plan_caps(spec, tier_limits, config, host, workload.agent)
    mounts = plan_mounts(workload, host.profiles[profile], host, survey)
    return Plan(
        command=command,
        env=environment.base_variables(workload, image)
        | network
        | egress_plan.credential_variables(spec, credentials, config)
        | {str(name): value for name, value in spec.env.items()},
        isolation=Isolation(
            backend_name,
            tier,
            profile,
            host.rootless,
            not_enforced=tuple(host.not_enforced),
            network_stack=backend.network_stack(config, socket_only=socket_only),
            image=f"{image.name}@{image.digest}" if image else "",
            own_kernel=backend.traits.has_own_kernel,
            root_inside=is_root,
        ),
        limits=limits,
        mounts=mounts,
        files=environment.generated_files(workload),
        doors=egress_plan.plan_listeners(spec, proxy_address),
        egress=layers,
        warnings=(
            *_warnings(workload, layers, host.profiles[profile], host, survey),
            *guards.warnings(spec, mounts, survey),
            *budgets.warnings(budget, layers),
        ),
        credentials=credentials,
        budget=spec.budget,
        harnesses=harness_bounds.filled_in(spec),
        inspected=inspected,
        trust_stores=(inside.CA_BUNDLE, inside.JAVA_TRUST_STORE),
        agent=workload.agent,
        session=workload.session,
        cwd=cwd,
        socket_only=socket_only,
        image=image.name if image else "",
        team=config.team_of(workload.agent),
        exec_cwd=exec_cwd,
        optional_files=environment.optional_files(workload),
        labels={str(key): str(value) for key, value in spec.labels.items()},
        snapshot=str(spec.snapshot or ""),
        hibernate=bool(spec.hibernate),
        workspace=workspace,
        guards=guards.plan_guards(spec, mounts, host.profiles[profile], survey),
        review=bool(spec.review),
        changes=str(spec.changes or ""),
        user_name=str(spec.user_name or ""),
        awake_timeout_hibernates=bool(spec.hibernate and spec.awake_timeout_hibernates),
        explicit_wake=bool(spec.hibernate and spec.explicit_wake),
    )


def check_defaults(config: Config, host: Host) -> None:
    for tier in (None, *(each for each in config.tiers if not each.weaker_than(config.min_tier))):
        try:
            make_plan(Workload(spec=Spec(tier=tier)), None, config, host, Survey())
        except NodeagentError as error:
            section = f"tiers.{tier}" if tier else "defaults"
            raise type(error)(error.message, field=f"{section}.{error.field}") from None


def _is_root(spec: Spec, config: Config, host: Host) -> bool:
    if spec.user is not User.ROOT:
        return False
    if not (host.private if config.allow_root is None else config.allow_root):
        problem = "this node does not allow root; set `allow_root: true` in its config"
        raise RefusedError(problem, field="user")
    if not spec.image:
        problem = "root needs an image, as the node's own files are read-only; name one"
        raise InvalidInputError(problem, field="user")
    return True


def _command_and_cwd(
    workload: Workload, image: ImageInfo | None, cwd: str
) -> tuple[tuple[str, ...], str]:
    """As in docker, a command takes the place of the image's own, after its entry point."""
    if not workload.uses_entry_point:
        return workload.command, cwd
    command = workload.command
    if image and (image.entry_point or not command):
        command = (*image.entry_point, *(command or image.command))
        cwd = cwd if workload.spec.cwd or workload.spec.same_path else image.cwd or cwd
    if not command:
        raise InvalidInputError("is empty; name a program to run", field="command")
    return command, cwd


def _tier_and_profile(spec: Spec, config: Config, host: Host) -> tuple[Tier, str]:
    """Where neither the request nor the config gives one of the two, the other decides it."""
    tier = spec.tier or config.defaults.tier
    if tier is None and config.min_tier is Tier.UNTRUSTED:
        tier = config.min_tier
    name = config.defaults.profile if spec.profile is None and not spec.tier else spec.profile
    if name is None:
        tier = tier or Tier.STANDARD
        name = config.settings_of(tier)[1]
    if name not in host.profiles:
        problem = f"{quoted(name)} is unknown; {suggestion(name, host.profiles)}"
        raise InvalidInputError(problem, field="profile")
    fit_for = host.profiles[name].tier
    # What sets untrusted above standard is its backend.
    if tier and fit_for.weaker_than(Tier.STANDARD if tier is Tier.UNTRUSTED else tier):
        problem = f"{name} would weaken the {tier} tier; ask for the {fit_for} tier"
        raise RefusedError(problem, field="profile")
    if (tier or fit_for).weaker_than(config.min_tier):
        problem = f"the {tier or fit_for} tier is below this node's min_tier of {config.min_tier}"
        raise RefusedError(problem, field="tier" if tier else "profile")
    return tier or fit_for, name


def _warnings(
    workload: Workload,
    layers: tuple[EgressLayer, ...],
    profile: ReadyProfile,
    host: Host,
    survey: Survey,
) -> Iterator[str]:
    spec = workload.spec
    if host.not_enforced:
        cause = next(iter(host.not_enforced.values()))
        yield f"the default caps on {', '.join(host.not_enforced)} are not enforced: {cause}"
    yield from egress_plan.rule_warnings(layers[-1].rules if spec.egress else None)
    yield from saved_files.warnings(workload, host, survey.saved)
    is_kept = spec.workspace or workload.session or (workload.agent and not spec.ephemeral)
    if spec.user is User.ROOT and is_kept:
        yield (
            "with a workspace that is kept, root cannot make a setuid or setgid file, so packages "
            "that have one, such as sudo and openssh-client, will not install"
        )
    if not spec.workspace:
        return
    if profile.withheld:
        yield (
            f"with a host workspace {', '.join(profile.withheld)} is refused, since it could leave "
            "a setuid file there; a bubblewrap that needs it, as Debian's 0.12 does, will not start"
        )
    workspace = survey.paths[spec.workspace].real
    yield from mount_faults("the workspace", survey.paths[spec.workspace].mount_flags)
    if any(is_within(code, workspace) or is_within(workspace, code) for code in host.own_code):
        yield "the workspace holds nodeagent's own code, which the sandbox can therefore change"
