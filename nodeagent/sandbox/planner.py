"""From the node's config and a request to a plan, or to a refusal. Pure."""

from nodeagent.model import plan as inside
from nodeagent.model.config import Config
from nodeagent.model.decode import suggestion
from nodeagent.model.errors import InvalidInputError, RefusedError, UnsupportedError, quoted
from nodeagent.model.plan import EgressLayer, Plan
from nodeagent.model.spec import Spec, Tier, Workload, refuse_unsupported_rules
from nodeagent.model.status import Isolation
from nodeagent.sandbox.filesystem import GENERATED_FILES, plan_mounts
from nodeagent.sandbox.host import Host, Survey
from nodeagent.sandbox.limits import plan_caps, uncapped_warning
from nodeagent.sandbox.profiles import ReadyProfile

BACKEND = "bubblewrap"
PROXY_DOOR = f"127.0.0.1:{inside.PROXY_PORT}"

_PROFILE_OF = {Tier.TRUSTED: "nested", Tier.STANDARD: "default"}


def make_plan(workload: Workload, config: Config, host: Host, survey: Survey) -> Plan:
    _refuse_unsupported(workload)
    spec = workload.spec
    tier, profile = _tier_and_profile(spec, config, host)
    layers = [EgressLayer("request", spec.egress or ())]
    if config.egress is not None:
        layers.insert(0, EgressLayer("node", config.egress))
    return Plan(
        command=workload.command,
        env=_environment(spec),
        isolation=Isolation(
            BACKEND, tier, profile, host.rootless, not_enforced=tuple(host.not_enforced)
        ),
        limits=plan_caps(spec, config, host),
        mounts=plan_mounts(spec, host.profiles[profile], host, survey),
        files=GENERATED_FILES,
        doors=(f"unix:{inside.PROXY_SOCKET}", *([] if spec.socket_only else [PROXY_DOOR])),
        egress=tuple(layers),
        warnings=uncapped_warning(host) + _withheld_warning(spec, host.profiles[profile]),
    )


def _refuse_unsupported(workload: Workload) -> None:
    for name in ("agent", "session"):
        if getattr(workload, name):
            raise UnsupportedError.of(name)
    workload.spec.refuse_unsupported("image", "credentials", "harnesses")
    refuse_unsupported_rules(workload.spec.egress)


def _tier_and_profile(spec: Spec, config: Config, host: Host) -> tuple[Tier, str]:
    """Either one, given alone, decides the other."""
    chosen = spec if spec.tier or spec.profile else config.defaults
    if chosen.tier is Tier.UNTRUSTED:
        problem = "untrusted needs gVisor, which this version of nodeagent cannot use"
        raise UnsupportedError(problem, field="tier")
    name = _PROFILE_OF[chosen.tier or Tier.STANDARD] if chosen.profile is None else chosen.profile
    if name not in host.profiles:
        problem = f"{quoted(name)} is unknown; {suggestion(name, host.profiles)}"
        raise InvalidInputError(problem, field="profile")
    fit_for = host.profiles[name].tier
    tier = chosen.tier or fit_for
    if fit_for.weaker_than(tier):
        problem = f"{name} would weaken the {tier} tier; ask for the {fit_for} tier"
        raise RefusedError(problem, field="profile")
    if tier.weaker_than(config.min_tier):
        problem = f"the {tier} tier is below this node's min_tier of {config.min_tier}"
        raise RefusedError(problem, field="tier" if chosen.tier else "profile")
    return tier, name


def _withheld_warning(spec: Spec, profile: ReadyProfile) -> tuple[str, ...]:
    if not (spec.workspace and profile.withheld):
        return ()
    return (
        f"with a host workspace {', '.join(profile.withheld)} is refused, since it could leave a "
        "setuid file there; a bubblewrap that needs it, as Debian's 0.12 does, will not start",
    )


def _environment(spec: Spec) -> dict[str, str]:
    env = {
        "HOME": inside.HOME,
        "LANG": "C.UTF-8",
        "LOGNAME": inside.USER,
        "NODEAGENT_PROXY_SOCKET": inside.PROXY_SOCKET,
        "PATH": f"{inside.SYSTEM_PATH}:{inside.HOME}/.local/bin",
        "SHELL": "/bin/bash",
        "USER": inside.USER,
    }
    if not spec.socket_only:
        proxy = f"http://{PROXY_DOOR}"
        local = f"localhost,127.0.0.1,::1,{inside.HOSTNAME}"
        # Tools differ in which case they read.
        for name, value in (("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", local)):
            env[name] = env[name.upper()] = value
    return env | {str(name): value for name, value in spec.env.items()}
