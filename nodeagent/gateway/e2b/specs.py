"""Makes a sandbox's spec from its key's spec, its template and the request. It does no I/O."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict, replace

from nodeagent.gateway.config import BASE_TEMPLATE
from nodeagent.gateway.e2b import labels
from nodeagent.gateway.e2b.messages import Message, not_supported
from nodeagent.gateway.e2b.network import Network
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, child_field, quoted
from nodeagent.model.labels import MAX_LABELS
from nodeagent.model.plan import home_of
from nodeagent.model.spec import EnvName, Limits, Rule, SandboxPath, Spec, User, UserName
from nodeagent.model.units import MAX_SECONDS, MI, Cores, Duration, Size

USER = UserName("user")
HOME = home_of(USER)
DEFAULT_TIMEOUT, OLDER_DEFAULT_TIMEOUT = 300, 15
"""Seconds, on the routes with and without /v2."""
CANNOT_PAUSE = "the sandbox cannot pause, since its spec or its agent's policy forbids hibernation"

Seconds = Annotated[int, msgspec.Meta(ge=0, le=MAX_SECONDS)]

_OF_HOST_WORKSPACE = ("workspace", "same_path", "review", "changes", "hide", "protect")
_ONLY_FROM_KEY = ("egress", "credentials", "harnesses")
_ONLY_FROM_REQUEST = ("awake_timeout_hibernates", "explicit_wake")
_CLOCKS = ("timeout", "idle_timeout", "awake_timeout")


class _AutoResume(Message):
    enabled: bool


class NewSandbox(Message):
    """This asks for a sandbox."""

    template_id: str = msgspec.field(default=BASE_TEMPLATE, name="templateID")
    timeout: Seconds | None = None
    cpu_count: Annotated[int, msgspec.Meta(ge=1, le=2**16)] | None = None
    memory_mb: Annotated[int, msgspec.Meta(ge=8, le=2**32)] | None = msgspec.field(
        default=None, name="memoryMB"
    )
    auto_pause: bool | None = None
    auto_pause_memory: bool | None = None
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: object = None
    secure: bool | None = None
    """E2B defines this as having no effect, since a sandbox always needs its token."""
    allow_internet_access: bool | None = msgspec.field(default=None, name="allow_internet_access")
    network: Network | None = None
    metadata: Annotated[dict[str, str], msgspec.Meta(max_length=MAX_LABELS)] | None = None
    env_vars: Annotated[dict[str, str], msgspec.Meta(max_length=4096)] | None = None
    mcp: object = None
    iam: object = None
    volume_mounts: object = None


def spec_for(key: Key, spec: Spec, asked: NewSandbox, default_timeout: float) -> Spec:
    """Lays a request over what `with_template` made. `network` narrows the egress rules later."""
    _refuse_unsupported(asked)
    sizes = Limits(
        memory=Size(asked.memory_mb * MI) if asked.memory_mb else None,
        cpus=Cores(asked.cpu_count) if asked.cpu_count else None,
    )
    awake_timeout = duration(default_timeout if asked.timeout is None else asked.timeout)
    _require_within(Spec(limits=sizes, awake_timeout=awake_timeout), key.spec, "the request")
    auto_resume = bool(asked.auto_resume and asked.auto_resume.enabled)
    if (asked.auto_pause or auto_resume) and not spec.hibernate:
        raise HttpError(403, CANNOT_PAUSE, param="autoPause" if asked.auto_pause else "autoResume")
    own = labels.for_sandbox(key.agent, asked.template_id)
    metadata = labels.for_metadata(asked.metadata or {})
    for name, value in labels.metadata_in(spec.labels).items():
        if (asked.metadata or {}).get(name, value) != value:
            problem = "the key's spec or the template gives it another value"
            raise HttpError(400, problem, param=child_field("metadata", name))
    env = decode(dict[EnvName, str], asked.env_vars or {}, field="envVars")
    try:
        return replace(
            spec,
            limits=replace(spec.limits, **_given(sizes)),
            env=spec.env | env,
            labels=metadata | spec.labels | own,
            awake_timeout=awake_timeout,
            awake_timeout_hibernates=bool(asked.auto_pause),
            explicit_wake=not auto_resume if spec.hibernate else None,
        )
    except InvalidInputError as error:
        problem = f"{error.message}, counted with the labels of the gateway and the spec"
        raise HttpError(400, problem, param="metadata") from None


def with_template(key: Key, templates: Mapping[str, Spec], name: str) -> Spec:
    """Lays a template over the key's spec, and gives the sandbox what E2B's programs expect."""
    if name != BASE_TEMPLATE and name not in templates:
        known = ", ".join([BASE_TEMPLATE, *templates])
        raise HttpError(404, f"the template {quoted(name)} was not found; there are {known}")
    own, template = key.spec, templates.get(name, Spec())
    _require_within(template, own, f"the template {name}")
    fields = _given(own) | _given(template) | {each: getattr(own, each) for each in _ONLY_FROM_KEY}
    if fields.get("mounts") and any(fields.get(each) for each in ("hide", "protect", "review")):
        problem = "a mount might show the files that the spec guards in its host workspace"
        raise HttpError(403, f"{problem}, and a sandbox of this API has no such guards")
    is_root = fields.get("user") is User.ROOT
    home = {EnvName("HOME"): HOME} if is_root else {}
    fields |= dict.fromkeys((*_OF_HOST_WORKSPACE, *_ONLY_FROM_REQUEST)) | {
        "limits": replace(own.limits, **_given(template.limits)),
        "env": home | own.env | template.env,
        "labels": template.labels | own.labels,
        "socket_only": own.socket_only or template.socket_only,
        "ephemeral": True,
        "hibernate": False not in (own.hibernate, template.hibernate),
        "user": User.ROOT if is_root else User.AGENT,
        "user_name": None if is_root else USER,
        "cwd": template.cwd or (None if own.workspace else own.cwd) or SandboxPath(HOME),
    }
    return Spec(**fields)


def under_template(rules: tuple[Rule, ...], template: Spec | None) -> tuple[Rule, ...]:
    """A template's `egress` can only take from the key's rules: by denials, or by being empty."""
    if not template or template.egress is None:
        return rules
    return template.egress and (*(each for each in template.egress if each.deny), *rules)


def fields_without_effect(template: Spec) -> Iterator[str]:
    """Yields what a template has and cannot give a sandbox."""
    if any(not rule.deny for rule in template.egress or ()):
        yield "egress (but for its own `deny` rules)"
    others = ("credentials", "harnesses", "user_name", *_ONLY_FROM_REQUEST, *_OF_HOST_WORKSPACE)
    yield from (each for each in others if getattr(template, each))


def duration(seconds: float) -> Duration:
    """A timeout of 0 passes at once."""
    return Duration(seconds or 0.001)


def _refuse_unsupported(asked: NewSandbox) -> None:
    if asked.paused_retention_seconds is not None:
        raise not_supported("pausedRetentionSeconds", "the node's `retention.hibernated` decides")
    if asked.mcp is not None:
        raise not_supported("mcp", "start MCP servers as commands")
    if asked.iam:
        raise not_supported("iam", "give the key's spec `credentials`")
    if asked.volume_mounts:
        raise not_supported("volumeMounts", "give a template `mounts`")
    if asked.network:
        asked.network.check_ports()


def _require_within(spec: Spec, own: Spec, what: str) -> None:
    asked = _amounts(spec)
    for field, most in _amounts(own).items():
        if asked.get(field, most) > most:
            problem = f"{what} asks for {asked[field]}, which is over the key's {field} of {most}"
            raise HttpError(403, problem)
    if spec.tier and own.tier and spec.tier.weaker_than(own.tier):
        raise HttpError(403, f"{what} has a weaker tier than the key's, which is {own.tier}")
    if own.profile and spec.profile not in (None, own.profile):
        raise HttpError(403, f"{what} has another profile than the key's, which is {own.profile}")


def _amounts(spec: Spec) -> dict[str, Any]:
    amounts = {f"limits.{name}": value for name, value in _given(spec.limits).items()}
    amounts |= {"budget.tokens": spec.budget.tokens} if spec.budget else {}
    return amounts | {name: getattr(spec, name) for name in _CLOCKS if getattr(spec, name)}


def _given(section: msgspec.Struct) -> dict[str, Any]:
    return {name: value for name, value in asdict(section).items() if value is not None}
