"""An agent's policy fills in what a request leaves out, and bounds the rest."""

import enum
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec.structs import asdict, replace

from nodeagent.model.errors import RefusedError, quoted
from nodeagent.model.spec import Budget, Limits, Spec, Tier, User
from nodeagent.policy import harness_bounds

Tiers = Mapping[str, Tier]
"""This maps each profile to the strongest tier that it is fit for."""

_FILLED_IN = (
    "image",
    "timeout",
    "idle_timeout",
    "workspace",
    "mounts",
    "socket_only",
    "credentials",
    "user",
    "cwd",
    "ephemeral",
    "hibernate",
    "same_path",
    "review",
    "budget",
    "user_name",
    "awake_timeout",
    "awake_timeout_hibernates",
    "explicit_wake",
)
GUARDS = ("hide", "protect")
"""A request adds to the policy's lists of these, and cannot drop an entry."""


class _Resource(enum.StrEnum):
    """These are the kinds of thing that a sandbox may have only if the policy lists them."""

    SECRET = "secret"
    MOUNT = "mount"
    WRITABLE_MOUNT = "writable mount"
    WORKSPACE = "workspace"


def bounded(request: Spec, policy: Spec, tiers: Tiers) -> Spec:
    """Returns the request with the policy's values filled in, or refuses it if it asks for more.

    `egress` stays the request's own, since the policy's rules are a separate layer above it.
    """
    for field, problem in excesses(request, policy, tiers):
        raise RefusedError(problem, field=field)
    asked, given = asdict(request), asdict(policy)
    filled = {name: given[name] for name in _FILLED_IN if asked[name] is None}
    if not (request.image or policy.image):  # Only an image has a root.
        filled.pop("user", None)
    if request.ephemeral:
        filled.pop("workspace", None)
    if not (request.workspace or filled.get("workspace")):  # These are about a host workspace.
        filled.pop("same_path", None)
        filled.pop("review", None)
    for name in (name for name in GUARDS if given[name]):
        filled[name] = (*dict.fromkeys((*given[name], *(asked[name] or ()))),)
    profile = request.profile or policy.profile
    if request.tier and not request.profile and _is_weaker(tiers.get(profile or ""), request.tier):
        profile = None
    return replace(
        request,
        **filled,
        limits=Limits(**_given(policy.limits) | _given(request.limits)),
        tier=request.tier or policy.tier,
        profile=profile,
        env=policy.env | request.env,
        labels=policy.labels | request.labels,
        harnesses=harness_bounds.merged(request, policy),
    )


def excesses(request: Spec, policy: Spec, tiers: Tiers) -> Iterator[tuple[str, str]]:
    """Yields each field in which the request asks for more than the policy, with the problem."""
    for field, most in amounts_of(policy).items():
        if (asked := amounts_of(request).get(field, most)) > most:
            yield field, f"{asked} is over the agent's {most}"
    floor, fit_for = tier_of(policy, tiers), tiers.get(request.profile or "")
    if _is_weaker(request.tier, floor):
        yield "tier", f"{request.tier} is weaker than the agent's {floor}"
    if request.profile not in (None, policy.profile):
        if policy.profile and not _is_weaker(tiers.get(policy.profile), fit_for):
            problem = f"is not known to be as strong as the agent's {policy.profile}"
            yield "profile", f"{quoted(request.profile)} {problem}"
        # The untrusted tier does not get its strength from a profile.
        elif floor is not Tier.UNTRUSTED and _is_weaker(fit_for, floor):
            yield "profile", f"{request.profile} is weaker than the agent's {floor} tier"
    if policy.image and request.image not in (None, policy.image):
        yield "image", f"the agent's image is {policy.image}"
    if request.user is User.ROOT and policy.user is not User.ROOT:
        yield "user", "the agent's policy does not grant `user: root`"
    if policy.socket_only and request.socket_only is False:
        yield "socket_only", "the agent's policy sets it"
    yield from _excesses_of_files(request, policy)
    if policy.awake_timeout_hibernates is False and request.awake_timeout_hibernates:
        yield "awake_timeout_hibernates", "the agent's policy forbids it"
    may_hibernate = policy.hibernate if request.hibernate is None else request.hibernate
    if policy.explicit_wake and request.explicit_wake is False and may_hibernate:
        yield "explicit_wake", "the agent's policy sets it"
    yield from harness_bounds.excesses(request, policy)
    for key, label in policy.labels.items():
        if request.labels.get(key, label) != label:
            yield f"labels.{key}", f"the agent's policy sets it to {quoted(label)}"
    listed = {(kind, value) for _, kind, value in _resources(policy)}
    for field, kind, value in _resources(request):
        if (kind, value) not in listed:
            yield field, f"the agent's policy does not list the {kind} {quoted(value)}"


def _excesses_of_files(request: Spec, policy: Spec) -> Iterator[tuple[str, str]]:
    """Yields the excesses in what files a sandbox starts from, and which of them it keeps."""
    if policy.ephemeral and request.ephemeral is False:
        yield "ephemeral", "the agent's policy sets it"
    mounts = policy.mounts if request.mounts is None else request.mounts
    is_guarded = policy.workspace and (policy.hide or policy.protect or policy.review)
    if request.ephemeral and mounts and is_guarded:
        problem = "would drop the guards of the agent's workspace, which a mount may show"
        yield "ephemeral", f"{problem}; give `mounts: []` too"
    if policy.review and request.review is False:
        yield "review", "the agent's policy sets it"
    if policy.same_path is False and request.same_path:
        yield "same_path", "the agent's policy forbids it"
    if policy.hibernate is False and request.hibernate:
        yield "hibernate", "the agent's policy forbids it"
    if request.snapshot and not policy.snapshot:
        yield "snapshot", 'the agent\'s policy grants none; give it `snapshot: "*"`, or a name'
    elif request.snapshot and not _is_within(request.snapshot, policy.snapshot or ""):
        yield "snapshot", f"the agent's policy grants only {policy.snapshot}"


def _is_within(name: str, glob: str) -> bool:
    """`name` is itself a glob when two policies are compared. A `?` does not cover its `*`."""
    return fnmatchcase(name, glob.replace("?", "[!*]"))


def within_amounts(request: Spec, bounds: Spec) -> Spec:
    """Returns the request with each limit, timeout and budget lowered to what `bounds` allows."""
    most = amounts_of(bounds)
    lowered = {name: min(each, most.get(name, each)) for name, each in amounts_of(request).items()}
    limits = {name: lowered.pop(f"limits.{name}") for name in _given(request.limits)}
    budget = Budget(tokens=lowered.pop("budget.tokens")) if request.budget else None
    return replace(request, limits=Limits(**limits), budget=budget, **lowered)


def amounts_of(spec: Spec) -> dict[str, Any]:
    """Returns the limits, timeouts and budget that the spec sets, by the name of their field."""
    amounts = {f"limits.{name}": value for name, value in _given(spec.limits).items()}
    amounts |= {"budget.tokens": spec.budget.tokens} if spec.budget else {}
    clocks = {name: getattr(spec, name) for name in ("timeout", "idle_timeout", "awake_timeout")}
    return amounts | {name: value for name, value in clocks.items() if value}


def tier_of(spec: Spec, tiers: Tiers) -> Tier | None:
    return spec.tier or tiers.get(spec.profile or "")


def secrets_of(spec: Spec) -> set[str]:
    return {value for _, kind, value in _resources(spec) if kind is _Resource.SECRET}


def _resources(spec: Spec) -> Iterator[tuple[str, _Resource, str]]:
    """Yields the field, the kind and the name of each of the node's resources that it uses."""
    for index, credential in enumerate(spec.credentials or ()):
        yield f"credentials[{index}]", _Resource.SECRET, credential.secret
    for field, secret in harness_bounds.secrets_of(spec):
        yield field, _Resource.SECRET, secret
    for index, mount in enumerate(spec.mounts or ()):
        yield f"mounts[{index}]", _Resource.MOUNT, mount.path
        if mount.writable:
            yield f"mounts[{index}]", _Resource.WRITABLE_MOUNT, mount.path
    if spec.workspace:
        yield "workspace", _Resource.WORKSPACE, spec.workspace


def _is_weaker(one: Tier | None, other: Tier | None) -> bool:
    return bool(one and other and one.weaker_than(other))


def _given(limits: Limits) -> dict[str, Any]:
    return {name: value for name, value in asdict(limits).items() if value is not None}
