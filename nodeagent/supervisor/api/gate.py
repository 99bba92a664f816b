"""Lets a call in or refuses it, audits refusals, and ends calls whose permission is taken away."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from nodeagent.model.config import Permission
from nodeagent.model.errors import NodeagentError, UnauthorizedError
from nodeagent.model.names import Name
from nodeagent.supervisor.api import callers
from nodeagent.supervisor.api.callers import Caller
from nodeagent.supervisor.api.permissions import AUDITED_IF_REFUSED, NEEDS, Scope
from nodeagent.supervisor.audit.folding import Folder
from nodeagent.supervisor.audit.sandboxes import command_fields
from nodeagent.supervisor.node.node import Node

_REFUSALS_IN_A_BURST = 1000
_MAX_REASON = 1000


class Gate:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._open: dict[asyncio.Task[Any], tuple[Caller, tuple[Permission, ...], str | None]] = {}
        self._refusals: dict[str, Folder] = {}

    @contextlib.contextmanager
    def passing(self, call: str, request: Any, context: Any) -> Iterator[None]:
        """`request` is the one message, or the first of a stream."""
        caller = callers.identify(context, lambda: self._node.machinery.config)
        subject, task = _subject_of(request), asyncio.current_task()
        assert task
        try:
            if call not in NEEDS:
                raise UnauthorizedError(f"no permission covers {call}")
            any_of, scope = NEEDS[call]
            caller.require(*any_of, agent=None)  # Before it learns whether a sandbox exists.
            agent = self._agent_for(scope, subject)
            caller.require(*any_of, agent=agent)
            callers.current.set(caller)
            self._open[task] = caller, any_of, agent
            try:
                yield
            except asyncio.CancelledError:
                if task in self._open:
                    raise
                task.uncancel()
                raise UnauthorizedError(f"{caller.name} has just lost its permission") from None
        except NodeagentError as error:
            is_refusal = call in AUDITED_IF_REFUSED or isinstance(error, UnauthorizedError)
            if is_refusal and not error.is_audited:
                self._audit(call, subject, caller, error)
            raise
        finally:
            self._open.pop(task, None)

    def close_those_no_longer_allowed(self) -> None:
        for task, (caller, any_of, agent) in list(self._open.items()):
            if not caller.may(*any_of, agent=agent):
                del self._open[task]
                task.cancel()

    def flush(self) -> None:
        for folder in self._refusals.values():
            folder.flush()

    def _agent_for(self, scope: Scope, subject: Any) -> str | None:
        match scope:
            case Scope.AGENT:
                return str(getattr(subject, "agent", ""))
            case Scope.SANDBOX:
                named = getattr(subject, "id", "")
                return self._node.find(named).summary.agent if named else ""
            case Scope.FILTERED:
                return getattr(subject, "agent", "") or None
            case Scope.NODE:
                return ""

    def _audit(self, call: str, subject: Any, caller: Caller, error: NodeagentError) -> None:
        """Folded for each caller, so that one's flood hides nothing of another's."""
        if caller.name not in self._refusals:
            write = functools.partial(self._node.trail.record, "refuse", actor=caller.name)
            self._refusals[caller.name] = Folder(write, _REFUSALS_IN_A_BURST)
        fields: dict[str, Any] = {
            "call": call,
            "code": error.reason,
            "reason": str(error)[:_MAX_REASON],
        }
        for key, field in (("agent", "agent"), ("session", "session"), ("sandbox", "id")):
            if Name.is_valid(value := getattr(subject, field, "")):
                fields[key] = value
        if command := getattr(subject, "command", None):
            fields |= command_fields(command)
        self._refusals[caller.name].add(fields)


def _subject_of(request: Any) -> Any:
    """The part that names an agent or a sandbox."""
    return next(
        (getattr(request, part) for part in ("start", "target") if hasattr(request, part)), request
    )
