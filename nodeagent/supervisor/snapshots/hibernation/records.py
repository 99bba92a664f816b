"""Turns a sandbox into the record that hibernation stores, and that record back into a launch."""

from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from nodeagent.model.decode import decode, written
from nodeagent.model.spec import Spec, Workload
from nodeagent.model.status import Outcome, Reason, SandboxInfo, State
from nodeagent.model.units import Duration
from nodeagent.supervisor.node.ended import AnySandbox
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.snapshots.saving import Packed
from nodeagent.supervisor.volume.hibernated import Record, Saved
from nodeagent.supervisor.volume.saved import SavedFiles

_FOR_GOOD = (Reason.EXITED, Reason.SIGNALED, Reason.TIMEOUT)


def record_of(sandbox: Sandbox, packed: Packed, keeps_awake_deadline: bool) -> Record:
    """This blocks."""
    request = sandbox.context.request
    assert request
    info = replace(
        sandbox.summary,
        state=State.HIBERNATED,
        ended=datetime.now(UTC),
        outcome=outcomes.HIBERNATED,
        usage=sandbox.usage(),
        used_tokens=sandbox.egress.used_tokens,
        awake_deadline=sandbox.summary.awake_deadline if keeps_awake_deadline else None,
    )
    spec = _spec_of(sandbox, packed.files)
    return Record(info, packed.files, packed.at_launch, request.command, sandbox.terminal, spec)


def with_terms_of(sandbox: Sandbox, record: Record) -> Record:
    """Returns its last save with the rules and the deadline that it now has. This blocks."""
    now = sandbox.summary
    # The save's awake deadline may be out of date, and after a crash it must not discard the files.
    info = replace(record.info, limits=now.limits, deadline=now.deadline, awake_deadline=None)
    return replace(record, info=info, spec=_spec_of(sandbox, record.files))


def _spec_of(sandbox: Sandbox, files: SavedFiles) -> msgspec.Raw:
    """Keeps the request as it was made, so that a later policy fills it in anew.

    Only what has been changed since, and what decides which files it sees, is as it now is.
    """
    request, now = sandbox.context.request, sandbox.context.workload.spec
    assert request
    timeout = sandbox.summary.limits.timeout_seconds
    spec = replace(
        request.spec,
        egress=sandbox.egress.own_rules,
        timeout=Duration(timeout) if timeout else None,
        labels=now.labels,
        workspace=now.workspace,
        same_path=now.same_path,
        review=now.review,
        ephemeral=files.has_workspace,
        user=now.user,
        user_name=now.user_name,
        hibernate=True,
    )
    return msgspec.Raw(msgspec.json.encode(written(spec)))


def workload_of(record: Record, actor: str) -> Workload:
    return Workload(
        record.command,
        decode(Spec, msgspec.json.decode(record.spec)),
        record.info.agent,
        record.info.session,
        actor,
        uses_entry_point=bool(record.command),
        may_hibernate=True,
    )


def shown(found: Saved) -> SandboxInfo:
    info = found.record.info
    if not found.awake_on:
        return info
    warning = (
        f"it was awake on the node {found.awake_on}, and ended there without being saved; its "
        f"files are as they were at {info.ended:%Y-%m-%d %H:%M:%S} UTC"
    )
    return replace(info, warnings=(*info.warnings, warning))


def is_of(found: Saved, result: AnySandbox) -> bool:
    """Says whether a result of this node's is of the same life as the record."""
    saved_at, ended_at = found.record.info.ended, result.summary.ended
    return bool(saved_at and ended_at and saved_at <= ended_at and not found.awake_on)


def ends_for_good(outcome: Outcome, stopped_by: str) -> bool:
    """If it is the node that ends a woken sandbox, and not a caller or itself, its save stays."""
    return bool(stopped_by) if outcome.reason is Reason.STOPPED else outcome.reason in _FOR_GOOD


def end_for_age(info: SandboxInfo, retention: Duration | None) -> Outcome | None:
    now = datetime.now(UTC)
    if info.deadline and info.deadline <= now:
        return outcomes.timed_out(info.limits.timeout_seconds or 0)
    if info.awake_deadline and info.awake_deadline <= now and not info.awake_timeout_hibernates:
        return outcomes.AWAKE_TOO_LONG
    if retention and info.ended and info.ended + timedelta(seconds=retention) <= now:
        return outcomes.stopped(f"hibernated for longer than the node's retention of {retention}")
    return None
