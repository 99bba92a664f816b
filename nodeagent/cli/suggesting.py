"""Finds what a live or ended sandbox was refused, and the rules that would have allowed it."""

import collections
import contextlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nodeagent.cli.context import Options, say
from nodeagent.model.decode import decode, written
from nodeagent.model.errors import (
    InvalidInputError,
    NotFoundError,
    SandboxStateError,
    UnauthorizedError,
    UnavailableError,
    UnsupportedError,
    quoted,
)
from nodeagent.model.hosts import join_port
from nodeagent.model.spec import Rule
from nodeagent.model.status import Cause, Decision, Verdict

if TYPE_CHECKING:
    from nodeagent.client.blocking import Client

WrittenRule = dict[str, object]
Found = tuple[list[Verdict], list[WrittenRule] | None]
"""These are a sandbox's denials, and its rules if they are known."""


def denials_and_rules(options: Options, sandbox_id: str) -> Found:
    """A private node forgets its sandboxes as it ends, but the audit trail has them."""
    if not sandbox_id:
        with options.connect(may_start=True) as node:
            sandbox_id = _last_refused(node)
        say(f"this is about sandbox {sandbox_id}")
    with (
        contextlib.suppress(NotFoundError, UnavailableError),
        options.connect(may_start=False) as node,
    ):
        denials = [each for each in node.sandbox(sandbox_id).info().egress if not each.allowed]
        with contextlib.suppress(SandboxStateError, UnsupportedError):
            return denials, written(node.sandbox(sandbox_id).egress())
        with contextlib.suppress(UnauthorizedError, NotFoundError):
            return denials, _from_trail(node, sandbox_id)[1]
        return denials, None
    with options.connect(may_start=True) as node:
        return _from_trail(node, sandbox_id)


def _last_refused(node: "Client") -> str:
    for row in collections.deque(node.audit(events=["egress.deny"]), maxlen=1):
        return str(row["sandbox"])
    raise NotFoundError("no sandbox has been refused anything")


def _from_trail(node: "Client", sandbox_id: str) -> Found:
    rows = [*node.audit(sandbox=sandbox_id, events=["launch", "egress.deny", "teardown"])]
    if not rows:
        raise NotFoundError(f"there is no sandbox {quoted(sandbox_id)}")
    denials = [_denial(row) for row in rows if row.get("host")]
    return denials, next((row["egress"] for row in reversed(rows) if "egress" in row), None)


def _denial(row: dict[str, Any]) -> Verdict:
    cause = Cause(row["cause"]) if "cause" in row else None
    request = {name: row.get(name, "") for name in ("method", "path")}
    return Verdict(Decision.DENY, row["host"], row["port"], row["reason"], cause=cause, **request)


def new_rules(denials: Iterable[Verdict], own: list[WrittenRule]) -> list[WrittenRule]:
    """Leaves out those for a host that the sandbox has since been allowed as a whole."""
    rules = {json.dumps(rule): rule for rule in map(rule_for, denials) if rule}
    return [
        rule for rule in rules.values() if rule not in own and {"allow": rule["allow"]} not in own
    ]


def rule_for(denial: Verdict) -> WrittenRule | None:
    """Returns the narrowest rule that allows what was denied, or None if no rule would help."""
    if denial.cause not in (Cause.NO_RULE, Cause.PROTOCOL, Cause.WEBSOCKET):
        return None
    if denial.path.endswith("..."):  # It was too long to keep.
        return None
    is_usual = denial.port in (0, 80, 443) and denial.cause is not Cause.PROTOCOL
    rule: WrittenRule = {"allow": join_port(denial.host, None if is_usual else denial.port)}
    if denial.method:
        rule |= {"methods": [denial.method], "paths": [denial.path.replace("*", "%2A")]}
    if denial.cause is Cause.WEBSOCKET:
        rule["websocket"] = True
    try:
        decode(Rule, rule)
    except InvalidInputError:
        return None
    return rule
