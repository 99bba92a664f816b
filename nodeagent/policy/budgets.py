"""This module decides which hosts a budget treats as models', and which it leaves unread."""

import contextlib
import enum
import functools
import re
from collections.abc import Collection, Iterable, Iterator

from nodeagent.ipc.proxy import BudgetTerms
from nodeagent.model.errors import NodeagentError
from nodeagent.model.hosts import join_port, split_port
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule, Spec
from nodeagent.policy.layers import NODE, REQUEST, LayerCache
from nodeagent.policy.rule_sets import RuleSets, expanded

_MAKERS = re.compile(
    r"(?:.+\.)?api\.openai\.com|.+\.openai\.azure\.com|api\.anthropic\.com"
    r"|generativelanguage\.(?:mtls\.)?googleapis\.com|(?:.+[.-])?aiplatform\.(?:.+\.)?googleapis\.com"
    r"|bedrock-runtime(?:-fips)?\..+\.amazonaws\.com"
)
_SHARED = re.compile(
    r"chatgpt\.com|(?:.+-)?cloudcode-pa\.(?:.+\.)?googleapis\.com"
    r"|.+\.(?:services\.ai|cognitiveservices)\.azure\.com"
)
"""A maker serves models on these, beside much else."""
_MAX_WARNINGS = 5


class HostKind(enum.Enum):
    """This says how sure it is that a host serves models."""

    OTHER = enum.auto()
    MODEL = enum.auto()
    MAKER = enum.auto()
    """It is a maker's own API, where whatever is not known to be free may spend tokens."""


def kind_of(host: str, port: int, model_hosts: Collection[str]) -> HostKind:
    if (kind := _known_kind(host)) is HostKind.OTHER and join_port(host, port) in model_hosts:
        return HostKind.MODEL
    return kind


@functools.lru_cache(256)
def _known_kind(host: str) -> HostKind:
    if _MAKERS.fullmatch(host):
        return HostKind.MAKER
    return HostKind.MODEL if _SHARED.fullmatch(host) else HostKind.OTHER


def terms_of(
    tokens: int | None, spec: Spec, policy: Spec | None, layers: Iterable[EgressLayer]
) -> BudgetTerms | None:
    """The node's rules exempt no host, nor do a request's from a budget that its policy sets."""
    if tokens is None:
        return None
    hosts = _model_hosts(spec) | (_model_hosts(policy) if policy else set())
    ignored = (NODE, REQUEST) if policy and policy.budget else (NODE,)
    trusted = (each for each in layers if each.name not in ignored)
    exempt = frozenset(pattern for layer in trusted for pattern in _uninspected(layer))
    return BudgetTerms(int(tokens), frozenset(hosts), exempt)


def new_exemptions(before: Spec, after: Spec, sets: RuleSets) -> Iterator[str]:
    """Yields each host that one policy's budget counted, and that the next may leave unread."""
    if not (before.budget and after.budget):
        return
    with contextlib.suppress(NodeagentError):  # An unknown set counts as loosening by itself.
        was, now = ({*_unread_by(expanded(each.egress or (), sets))} for each in (before, after))
        yield from sorted(now - was)
        if now:
            yield from sorted(_model_hosts(before) - _model_hosts(after))


def intercepted(terms: BudgetTerms | None, layers: tuple[EgressLayer, ...]) -> Iterator[str]:
    """Yields the patterns that the innermost rules allow, and that the budget does not exempt."""
    for rule in layers[-1].rules if terms else ():
        if terms and rule.allow and not _is_exempt(rule.allow, terms):
            yield str(rule.allow)


def warnings(terms: BudgetTerms | None, layers: tuple[EgressLayer, ...]) -> list[str]:
    patterns = {each: None for layer in layers for each in _uninspected(layer)} if terms else {}
    return [
        f"the budget does not count TLS to {pattern}, which has `inspect: false`"
        if terms and _is_exempt(pattern, terms)
        else f"{pattern} is inspected in spite of `inspect: false`, for the budget's sake"
        for pattern in [*patterns][:_MAX_WARNINGS]
    ]


def _is_exempt(pattern: str, terms: BudgetTerms) -> bool:
    if pattern not in terms.exempt:
        return False
    host, port = split_port(pattern)
    return kind_of(host, port or 443, terms.model_hosts) is HostKind.OTHER


def _model_hosts(spec: Spec) -> set[str]:
    urls = (each.base_url for each in spec.harnesses.values() if each.base_url)
    return {join_port(*url.split_up()[:2]) for url in urls}


def _unread_by(rules: tuple[Rule, ...]) -> tuple[str, ...]:
    return tuple(str(rule.allow) for rule in rules if rule.allow and rule.inspect is False)


_uninspected = LayerCache(_unread_by)
