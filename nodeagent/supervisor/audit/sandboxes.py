"""The rows about one sandbox."""

import functools
import hashlib
from collections.abc import Sequence

import msgspec

from nodeagent.ipc.proxy import Traffic
from nodeagent.model.plan import MountKind, Plan
from nodeagent.model.status import Reason, SandboxInfo, Verdict
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.folding import RowLimiter
from nodeagent.supervisor.audit.trail import Receipt, Trail

_MAX_COMMAND = 8192
_MAX_RULES = 200
_REMEMBERED_HOSTS = 10_000
_BURSTS = {"egress.allow": 1000, "egress.deny": 100, "credential.inject": 100}


def command_fields(command: Sequence[str]) -> Row:
    """Returns a command's fields in a row. A long one is cut, and a hash stands for the whole."""
    whole = "\0".join(command)
    if len(whole) <= _MAX_COMMAND:
        return {"command": [*command]}
    digest = hashlib.sha256(whole.encode()).hexdigest()
    return {"command": whole[:_MAX_COMMAND].split("\0"), "command_sha256": digest}


class SandboxTrail:
    """This writes the rows about one sandbox, and limits those that its traffic causes."""

    def __init__(self, trail: Trail, sandbox: str, agent: str, actor: str) -> None:
        self.record = functools.partial(trail.record, sandbox=sandbox, agent=agent, actor=actor)
        """Its actor is whoever launched it, unless another is given."""
        self.mark_recorded = trail.mark_recorded
        self._reached: set[tuple[str, int]] = set()
        self._limiters: dict[str, RowLimiter] = {}

    def launch(self, plan: Plan, policy_version: int) -> Receipt:
        rules = [
            f"{layer.name}: {rule}" for layer in plan.egress for rule in layer.rules[:_MAX_RULES]
        ]
        return self.record(
            "launch",
            session=plan.session,
            **command_fields(plan.command),
            backend=plan.isolation.backend,
            tier=plan.isolation.tier,
            profile=plan.isolation.profile,
            image=plan.isolation.image,
            limits=msgspec.to_builtins(plan.limits),
            mounts=[
                {"path": mount.source, "at": mount.at, "writable": mount.writable}
                for mount in plan.mounts
                if mount.kind is MountKind.HOST
            ],
            rules=rules,
            rules_in_all=sum(len(layer.rules) for layer in plan.egress),
            secrets=[each.secret for each in plan.credentials],
            policy_version=policy_version,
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

    def teardown(self, info: SandboxInfo, stopped_by: str) -> Receipt:
        assert info.outcome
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
        )

    def _add(self, event: str, fields: Row | None, count: int) -> None:
        if event not in self._limiters:
            self._limiters[event] = RowLimiter(
                functools.partial(self.record, event), _BURSTS[event]
            )
        self._limiters[event].add(fields, count)


def _details(verdict: Verdict) -> Row:
    details = {
        "reason": verdict.reason,
        "address": verdict.address,
        "method": verdict.method,
        "path": verdict.path,
    }
    return {name: value for name, value in details.items() if value}
