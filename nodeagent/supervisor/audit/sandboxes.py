"""The rows about one sandbox."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import msgspec

from nodeagent.ipc.proxy import Traffic
from nodeagent.model.decode import written
from nodeagent.model.plan import EgressLayer, MountKind, Plan
from nodeagent.model.spec import Rule
from nodeagent.model.status import Reason, SandboxInfo, Verdict
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.cutting import joined, size_of
from nodeagent.supervisor.audit.folding import RowLimiter
from nodeagent.supervisor.audit.trail import Receipt, Trail

_MAX_COMMAND = 8192
_MAX_HASHED_WORDS = 32_768
_MAX_RULES = 200
_MAX_LAYER_BYTES = 20 * 1024
_MAX_RULE = 4096
_MAX_GUARDS, _MAX_GUARD = 64, 200
_REMEMBERED_HOSTS = 10_000
_BURSTS = {"egress.allow": 1000, "egress.deny": 100, "credential.inject": 100}


def command_fields(command: Sequence[str]) -> Row:
    """Returns a command's fields in a row. A long one is cut, and a hash stands for the whole."""
    text = "\0".join(command[:_MAX_HASHED_WORDS])
    if len(text) <= _MAX_COMMAND:
        return {"command": [*command]}
    fields = {"command": text[:_MAX_COMMAND].split("\0"), "command_words": len(command)}
    if len(command) <= _MAX_HASHED_WORDS:  # Going through more would hold up the event loop.
        fields["command_sha256"] = hashlib.sha256(text.encode()).hexdigest()
    return fields | {"cut": ["command"]}


def naming_fields(sandbox: str, agent: str, labels: Mapping[str, str]) -> Row:
    """Returns the fields by which a sandbox's rows are found."""
    return {"sandbox": sandbox, "agent": agent} | ({"labels": labels} if labels else {})


def _rule_fields(layers: Sequence[EgressLayer]) -> Row:
    """Each layer has room of its own, so that a long one hides nothing of the next."""
    texts, is_cut = [], False
    for layer in layers:
        room = _MAX_LAYER_BYTES
        is_cut |= len(layer.rules) > _MAX_RULES
        for rule in layer.rules[:_MAX_RULES]:
            is_long = len(words := rule.abridged(_MAX_RULE)) == _MAX_RULE
            text = f"{layer.name}: {words}{'...' * is_long}"
            room -= size_of(text, room) + 1
            is_cut |= is_long or room < 0
            if room < 0:
                break
            texts.append(text)
    in_all = sum(len(layer.rules) for layer in layers)
    return {"rules": texts, "rules_in_all": in_all, "cut": ["rules"] * is_cut}


def _guard_fields(plan: Plan) -> Row:
    texts = [f"{each.kind}: {each.within}/{each.glob}" for each in plan.guards[:_MAX_GUARDS]]
    shown = [text[:_MAX_GUARD] for text in texts]
    is_cut = len(plan.guards) > _MAX_GUARDS or shown != texts
    return {"guards": shown, "cut": ["guards"] * is_cut}


class SandboxTrail:
    """This writes the rows about one sandbox, and limits those that its traffic causes."""

    def __init__(self, trail: Trail, sandbox: str, plan: Plan, actor: str) -> None:
        names = naming_fields(sandbox, plan.agent, plan.labels)
        self.record: Callable[..., Receipt] = functools.partial(trail.record, actor=actor, **names)
        """Its actor is whoever launched it, unless another is given."""
        self.mark_recorded = trail.mark_recorded
        self._account = fair_share.current_account()
        self._reached: set[tuple[str, int]] = set()
        self._limiters: dict[str, RowLimiter] = {}

    def launch(self, plan: Plan, policy_version: int, *, is_waking: bool) -> Receipt:
        return self.record(
            "launch",
            session=plan.session,
            **joined(command_fields(plan.command), _rule_fields(plan.egress), _guard_fields(plan)),
            backend=plan.isolation.backend,
            tier=plan.isolation.tier,
            profile=plan.isolation.profile,
            image=plan.isolation.image,
            user="root" if plan.isolation.root_inside else "agent",
            limits=msgspec.to_builtins(plan.limits),
            mounts=[
                {"path": mount.source, "at": mount.at, "writable": mount.writable}
                for mount in plan.mounts
                if mount.kind is MountKind.HOST
            ],
            secrets=[each.secret for each in plan.credentials],
            policy_version=policy_version,
            snapshot=plan.snapshot,
            hibernate=plan.hibernate,
            woken=is_waking,
            review=plan.review,
            budget_tokens=int(plan.budget.tokens) if plan.budget else None,
        )

    def traffic(self, traffic: Traffic) -> None:
        """Records a report of the proxy. That lists only so many verdicts, but counts them all."""
        denied, injected = traffic.denied, traffic.injected
        for verdict in traffic.verdicts:
            place = {"host": verdict.host, "port": verdict.port}
            if not verdict.allowed:
                denied -= verdict.count
                self._add("egress.deny", place | _details(verdict), verdict.count)
            elif (verdict.host, verdict.port) not in self._reached:
                if len(self._reached) < _REMEMBERED_HOSTS:
                    self._reached.add((verdict.host, verdict.port))
                self._add("egress.allow", place | _details(verdict), 1)
            for secret in verdict.credentials:
                injected -= verdict.count
                self._add("credential.inject", place | {"secret": secret}, verdict.count)
        for event, unlisted in (("egress.deny", denied), ("credential.inject", injected)):
            if unlisted > 0:
                self._add(event, None, unlisted)

    def teardown(self, info: SandboxInfo, stopped_by: str, rules: tuple[Rule, ...]) -> Receipt:
        """After a denial the row has the sandbox's last rules, to which a suggestion can add."""
        assert info.outcome
        was_denied = info.usage and info.usage.egress_denied
        is_short = was_denied and size_of(rules, _MAX_LAYER_BYTES) <= _MAX_LAYER_BYTES
        while self._limiters:
            self._limiters.popitem()[1].flush()
        self._reached.clear()
        if info.outcome.reason is Reason.FAILED_TO_START:
            self.record("fail", reason=info.outcome.message)
        return self.record(
            "teardown",
            **msgspec.to_builtins(info.outcome),
            stopped_by=stopped_by,
            backend=info.isolation.backend,
            network_stack=info.isolation.network_stack,
            host_uid=info.isolation.host_uid,
            usage=msgspec.to_builtins(info.usage),
            **({"egress": written(rules)} if is_short else {}),
        )

    def _add(self, event: str, fields: Row | None, count: int) -> None:
        if event not in self._limiters:
            # The proxy's reports arrive in a task that is not the sandbox's own.
            write = functools.partial(self.record, event, account=self._account)
            self._limiters[event] = RowLimiter(write, _BURSTS[event])
        self._limiters[event].add(fields, count)


def _details(verdict: Verdict) -> Row:
    details = {
        "reason": verdict.reason,
        "cause": verdict.cause and str(verdict.cause),
        "address": verdict.address,
        "method": verdict.method,
        "path": verdict.path,
    }
    return {name: value for name, value in details.items() if value}
