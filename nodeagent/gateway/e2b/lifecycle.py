"""The routes that create a sandbox, describe it, move its timeout, pause it and kill it."""

import contextlib
import hashlib
import re
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nodeagent.gateway.bodies import read_json
from nodeagent.gateway.config import BASE_TEMPLATE
from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import access, labels, specs, views
from nodeagent.gateway.e2b.access import Owned
from nodeagent.gateway.e2b.messages import Message, answer, not_supported, query_of
from nodeagent.gateway.e2b.network import Egress, NetworkUpdate, narrowed
from nodeagent.gateway.e2b.specs import NewSandbox, Seconds
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.errors import NotFoundError, RefusedError, SandboxStateError, quoted
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Spec
from nodeagent.model.status import SandboxInfo, State
from nodeagent.model.units import Duration

_SDK = re.compile(r"e2b-(?:python|js)-sdk/([0-9]{1,9})\.([0-9]{1,9})")
_FIRST_TO_OMIT_DEFAULTS = (2, 68)


class _Timeout(Message):
    timeout: Seconds


class _Refresh(Message):
    duration: Seconds = specs.OLDER_DEFAULT_TIMEOUT


class _Connect(Message):
    timeout: Seconds | None = None
    memory: bool | None = None
    auto_pause: bool | None = None
    cpu_count: object = None
    memory_mb: object = msgspec.field(default=None, name="memoryMB")


class _Pause(Message):
    memory: bool | None = None
    require_healthy_guest: bool | None = None
    """This always holds, since saving a sandbox's files needs nothing inside it."""


async def create(gateway: Gateway, request: Request, key: Key) -> Response:
    query_of(request, Message)
    asked = await read_json(request, gateway.limits, NewSandbox)
    _refuse_memory(request, "autoPauseMemory", asked.auto_pause and asked.auto_pause_memory)
    spec, plan = await _planned(gateway, key, asked.template_id)
    usual = _default_timeout(request, plan.limits.awake_timeout_seconds)
    spec = specs.spec_for(key, spec, asked, usual)
    _require_within_life(asked.timeout, plan.limits.timeout_seconds)
    template = gateway.templates.get(asked.template_id)
    rules = specs.under_template(plan.egress[-1].rules, template)
    rules = narrowed(rules, asked.network or Egress(), asked.allow_internet_access)
    # Any other sandbox follows its agent's policy as that changes, if the key has no rules.
    is_restricted = asked.network or asked.allow_internet_access is False
    if is_restricted or (template and template.egress is not None):
        spec = replace(spec, egress=rules)
    request_id = ""
    if name := request.headers.get("idempotency-key"):  # Request ids are a whole team's.
        request_id = "e2b-" + hashlib.sha256(f"{key.agent} {name}".encode()).hexdigest()
    # A launch cannot be called off, so this waits for it even if the client has left.
    sandbox = await gateway.node.launch(spec=spec, agent=key.agent, request_id=request_id)
    if await request.is_disconnected() and not request_id:
        await sandbox.stop(0)
        raise ClientDisconnect
    if not access.is_own(info := await sandbox.info(), key):
        raise HttpError(409, "was used for another request", param="Idempotency-Key")
    return answer(views.connection(Owned(key, sandbox, info), gateway.domain), 201)


async def get(gateway: Gateway, request: Request, key: Key) -> Response:
    owned, has_egress = await _named(gateway, request, key), None
    with contextlib.suppress(SandboxStateError):  # A hibernated sandbox does not tell its rules.
        has_egress = any(not rule.deny for rule in await owned.sandbox.egress())
    return answer(views.detail(owned, gateway.domain, has_egress))


async def kill(gateway: Gateway, request: Request, key: Key) -> Response:
    with contextlib.suppress(NotFoundError):
        await (await _named(gateway, request, key)).sandbox.stop(0)
    return Response(status_code=204)


async def set_timeout(gateway: Gateway, request: Request, key: Key) -> Response:
    asked = await read_json(request, gateway.limits, _Timeout)
    owned = await _named(gateway, request, key, must_run=True)
    _require_within_life(asked.timeout, _life_left(owned))
    await _move_timeout(owned, asked.timeout)
    return Response(status_code=204)


async def refresh(gateway: Gateway, request: Request, key: Key) -> Response:
    asked = await read_json(request, gateway.limits, _Refresh)
    owned = await _named(gateway, request, key, must_run=True)
    _require_within_life(asked.duration, _life_left(owned))
    await _extend(owned, asked.duration)
    return Response(status_code=204)


async def connect(gateway: Gateway, request: Request, key: Key) -> Response:
    """This also serves the older route `resume`, which is only for a paused sandbox."""
    asked = await read_json(request, gateway.limits, _Connect)
    owned = await _named(gateway, request, key)
    was_paused = access.is_paused(owned.info)
    _refuse_memory(request, "memory", asked.memory and was_paused)
    if asked.cpu_count is not None or asked.memory_mb is not None:
        field = "memoryMB" if asked.cpu_count is None else "cpuCount"
        raise not_supported(field, "a sandbox keeps the size that it was created with")
    if asked.auto_pause not in (None, owned.info.awake_timeout_hibernates):
        raise not_supported("autoPause", "a sandbox keeps the choice that it was created with")
    if request.scope["path"].endswith("/resume") and not was_paused:
        raise HttpError(409, f"the sandbox {owned.info.id} is already running")
    if asked.timeout is None or (asked.timeout == specs.DEFAULT_TIMEOUT and _is_older_sdk(request)):
        await _extend_as_usual(owned, asked.timeout or _default_timeout(request))
    else:
        _require_within_life(asked.timeout, _life_left(owned))
        await _extend(owned, asked.timeout)
    return answer(views.connection(owned, gateway.domain), 201 if was_paused else 200)


async def pause(gateway: Gateway, request: Request, key: Key) -> Response:
    asked = await read_json(request, gateway.limits, _Pause)
    owned = await _named(gateway, request, key)
    _refuse_memory(request, "memory", asked.memory)
    if access.is_paused(owned.info):
        raise HttpError(409, f"the sandbox {owned.info.id} is already paused")
    # The SDK takes any 409 to mean that it is paused, so no failure below may have that status.
    if not owned.info.hibernate:
        raise HttpError(403, specs.CANNOT_PAUSE)
    if owned.info.state is State.PAUSED:  # A pause and a resume would undo that.
        raise HttpError(403, "an operator of the node has frozen the sandbox")
    try:
        await owned.sandbox.hibernate()
    except SandboxStateError as error:
        await _named(gateway, request, key)
        raise HttpError(500, f"the sandbox could not be paused: {error}") from None
    return Response(status_code=204)


async def update_network(gateway: Gateway, request: Request, key: Key) -> Response:
    asked = await read_json(request, gateway.limits, NetworkUpdate)
    owned = await _named(gateway, request, key, must_run=True)
    name = owned.info.labels.get(labels.TEMPLATE, BASE_TEMPLATE)
    _, plan = await _planned(gateway, key, name)
    rules = specs.under_template(plan.egress[-1].rules, gateway.templates.get(name))
    rules = narrowed(rules, asked, asked.allow_internet_access)
    await _wake_if_drained(owned)
    await owned.sandbox.set_egress(rules)
    return Response(status_code=204)


async def _planned(gateway: Gateway, key: Key, template: str) -> tuple[Spec, Plan]:
    """The plan shows what the agent's policy gives, which the gateway has no permission to read."""
    spec = specs.with_template(key, gateway.templates, template)
    try:
        return spec, await gateway.node.plan(spec=spec, agent=key.agent)
    except RefusedError as error:
        if error.field != "hibernate" or key.spec.hibernate:
            raise
    spec = replace(spec, hibernate=False)  # Only the gateway had asked for it.
    return spec, await gateway.node.plan(spec=spec, agent=key.agent)


async def _named(gateway: Gateway, request: Request, key: Key, *, must_run: bool = False) -> Owned:
    query_of(request, Message)
    if not (owned := await access.find(gateway, key, sandbox_id := request.path_params["id"])):
        raise _not_found(sandbox_id)
    if must_run and access.is_paused(owned.info):
        raise HttpError(404, f"the sandbox {sandbox_id} is paused; connect to it first")
    return owned


async def _wake_if_drained(owned: Owned) -> None:
    if owned.info.state is State.HIBERNATED:
        await owned.sandbox.unpause()


async def _extend_as_usual(owned: Owned, seconds: float) -> None:
    """The caller has named no timeout, so no bound on it may keep them from their sandbox."""
    try:
        await _extend(owned, min(seconds, owned.key.spec.awake_timeout or seconds))
    except RefusedError as error:
        if error.field != "timeout" or not (own := owned.info.limits.awake_timeout_seconds):
            raise
        await _extend(owned, min(seconds, own))  # The agent's policy allows that one.


async def _extend(owned: Owned, seconds: float) -> None:
    deadline = None if access.is_paused(owned.info) else owned.info.awake_deadline
    if not deadline or _seconds_until(deadline) < seconds:
        await _move_timeout(owned, seconds)


async def _move_timeout(owned: Owned, seconds: float) -> SandboxInfo:
    """This wakes a hibernated sandbox. Unlike `unpause`, it leaves an operator's freeze alone."""
    if (most := owned.key.spec.awake_timeout) and seconds > most:
        problem = f"{Duration(seconds)} is over the key's awake_timeout of {most}"
        raise HttpError(403, problem, param="timeout")
    try:
        return await owned.sandbox.set_timeout(specs.duration(seconds), awake=True)
    except SandboxStateError:
        if (await owned.sandbox.info()).state in (State.STOPPING, State.ENDED):
            raise _not_found(owned.info.id) from None
        raise


def _is_older_sdk(request: Request) -> bool:
    """Those send E2B's defaults even if their caller said nothing, such as memory in a pause."""
    sdk = _SDK.match(request.headers.get("user-agent", ""))
    return bool(sdk and (int(sdk[1]), int(sdk[2])) < _FIRST_TO_OMIT_DEFAULTS)


def _refuse_memory(request: Request, field: str, is_asked: bool | None) -> None:
    if is_asked and not _is_older_sdk(request):
        why = "a pause keeps files and not processes; leave it out, or ask for the filesystem alone"
        raise not_supported(field, why)


def _require_within_life(asked: int | None, most: float | None) -> None:
    if asked and most is not None and asked > most:
        problem = f"{Duration(asked)} is over the {Duration(int(most))} left to the sandbox"
        cause = "by the `timeout` of its spec, its agent's policy or the node"
        raise HttpError(403, f"{problem}, {cause}", param="timeout")


def _life_left(owned: Owned) -> float | None:
    return _seconds_until(owned.info.deadline) if owned.info.deadline else None


def _default_timeout(request: Request, most: float | None = None) -> float:
    is_new = request.scope["path"].startswith("/v2/")
    usual = specs.DEFAULT_TIMEOUT if is_new else specs.OLDER_DEFAULT_TIMEOUT
    return min(usual, most or usual)


def _seconds_until(deadline: datetime) -> float:
    return max((deadline - datetime.now(UTC)).total_seconds(), 0)


def _not_found(sandbox_id: str) -> HttpError:
    return HttpError(404, f"the sandbox {quoted(sandbox_id)} was not found")
