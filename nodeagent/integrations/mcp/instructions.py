"""Tells a model, from the plan, what its sandbox has and what it may reach."""

from collections.abc import Iterable, Iterator

from nodeagent.model.errors import printable
from nodeagent.model.plan import HIDE, PROTECT, MountKind, Plan
from nodeagent.model.units import Cores, Duration, Size

_LIST_CHARACTERS = 300
"""Clients cut long instructions short, so each list has a share."""
_LASTING = (MountKind.HOST, MountKind.VOLUME)


def instructions(plan: Plan) -> str:
    opening = (
        "These tools work in one Linux sandbox, apart from the user's machine. Its files and "
        "background processes last from call to call. The user chose its settings, and no tool "
        "can change them."
    )
    facts = (*_network(plan), *_files(plan), *_limits(plan))
    return "\n".join([opening, *(f"- {printable(fact)}" for fact in facts)])


def what_outlives(plan: Plan) -> str:
    """Says what is left of a sandbox's files when it is replaced."""
    kept = [each.at for each in plan.mounts if each.kind in _LASTING and each.writable]
    if not kept:
        return "all files that were written are lost"
    return f"only the files in {_some(kept)} are kept"


def _network(plan: Plan) -> Iterator[str]:
    if not all(any(rule.allow for rule in layer.rules) for layer in plan.egress):
        yield "It has no network access, so nothing can be downloaded."
        return
    *outer, own = plan.egress
    yield f"Network access is denied, except by these rules: {_some(own.rules, '; ')}."
    for layer in outer:
        yield f"The {layer.name}'s rules must allow it too: {_some(layer.rules, '; ')}."
    if plan.credentials:
        each = (f"${one.env} for {' and '.join(one.hosts)}" for one in plan.credentials)
        yield f"Use these placeholders as keys, which a proxy swaps for real ones: {_some(each)}."


def _files(plan: Plan) -> Iterator[str]:
    programs = f"the image {plan.image.partition('@')[0]}" if plan.image else "the host, read-only"
    user = "root" if plan.isolation.root_inside else "an ordinary user with no sudo"
    yield f"Commands run as {user}, in {plan.exec_cwd}. Programs come from {programs}."
    shared = [
        f"{each.at} ({'writable' if each.writable else 'read-only'})"
        for each in plan.mounts
        if each.kind is MountKind.HOST
    ]
    if shared:
        yield f"These are the user's real files: {_some(shared)}."
    if plan.review:
        yield f"Writes to {plan.workspace} are held until the user has reviewed them."
    for kind, verb in ((HIDE, "read"), (PROTECT, "changed")):
        if globs := [each.glob for each in plan.guards if each.kind == kind]:
            yield f"These paths cannot be {verb}: {_some(globs)}."


def _limits(plan: Plan) -> Iterator[str]:
    caps = plan.limits
    yield (
        f"Its limits are memory {Size(caps.memory_bytes)}, disk {Size(caps.disk_bytes)}, "
        f"CPUs {Cores(caps.cpus)} and processes {caps.pids}."
    )
    if lives := [each for each in (caps.timeout_seconds, caps.awake_timeout_seconds) if each]:
        yield f"It ends {Duration(min(lives))} after it starts."
    if caps.idle_timeout_seconds:
        yield f"It ends once it has been idle for {Duration(caps.idle_timeout_seconds)}."
    yield f"When it ends, {what_outlives(plan)}. The next call gets a new one, and says so."


def _some(items: Iterable[object], separator: str = ", ") -> str:
    every, length = [*map(str, items)], 0
    shown: list[str] = []
    for each in every:
        if shown and length + len(each) > _LIST_CHARACTERS:
            return f"{separator.join(shown)} and {len(every) - len(shown)} more"
        shown.append(each[:_LIST_CHARACTERS])
        length += len(each) + len(separator)
    return separator.join(shown)
