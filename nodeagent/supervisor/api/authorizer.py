"""Admits or refuses each call, audits refusals, and ends calls whose permission is revoked."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nodeagent.model.config import Config
from nodeagent.model.errors import NodeagentError, UnauthorizedError
from nodeagent.model.names import Name
from nodeagent.supervisor.api import callers
from nodeagent.supervisor.api.callers import Caller, Context
from nodeagent.supervisor.api.permissions import AnyOf
from nodeagent.supervisor.api.subjects import Scope, Subject
from nodeagent.supervisor.audit.folding import RowLimiter
from nodeagent.supervisor.audit.sandboxes import command_fields
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.registry import SandboxRegistry

_REFUSALS_IN_A_BURST = 1000
_MAX_REASON = 1000


class Call(NamedTuple):
    """A call is one request as the authorizer sees it: its RPC's declaration, and its subject."""

    name: str
    needs: AnyOf
    subject: Subject
    audits_any_refusal: bool


class _Admission(NamedTuple):
    """An admission records on what grounds a call under way was let in."""

    caller: Caller
    needs: AnyOf
    agent: str | None


class Authorizer:
    """The authorizer checks each caller against the grants in the node's config."""

    def __init__(
        self, config: Callable[[], Config], sandboxes: SandboxRegistry, trail: Trail
    ) -> None:
        self._config = config
        self._sandboxes = sandboxes
        self._trail = trail
        self._admitted: dict[asyncio.Task[object], _Admission] = {}
        self._refusals: dict[str, RowLimiter] = {}

    @contextlib.contextmanager
    def authorized(self, call: Call, context: Context) -> Iterator[None]:
        """Runs the block only if, and only for as long as, the caller may make the call."""
        caller = callers.identify(context, self._config)
        task = asyncio.current_task()
        assert task
        try:
            caller.require(call.needs, agent=None)  # Before it learns whether a sandbox exists.
            agent = self._agent_of(call.subject)
            caller.require(call.needs, agent=agent)
            callers.current.set(caller)
            self._admitted[task] = _Admission(caller, call.needs, agent)
            try:
                yield
            except asyncio.CancelledError:
                if task in self._admitted:
                    raise
                task.uncancel()
                raise UnauthorizedError(f"{caller.name} has just lost its permission") from None
        except NodeagentError as error:
            is_refusal = call.audits_any_refusal or isinstance(error, UnauthorizedError)
            if is_refusal and not self._trail.has_recorded(error):
                self._audit(call, caller, error)
            raise
        finally:
            self._admitted.pop(task, None)

    def end_revoked_calls(self) -> None:
        """Ends each call under way that the config no longer permits."""
        for task, (caller, needs, agent) in list(self._admitted.items()):
            if not caller.may(needs, agent=agent):
                del self._admitted[task]
                task.cancel()

    def flush(self) -> None:
        """Writes the refusals that have so far only been counted."""
        for limiter in self._refusals.values():
            limiter.flush()

    def _agent_of(self, subject: Subject) -> str | None:
        """Returns the agent for which the permission is needed, as `Caller.may` takes it."""
        match subject.scope:
            case Scope.AGENT:
                return subject.agent
            case Scope.SANDBOX:
                return (
                    self._sandboxes.find(subject.sandbox).summary.agent if subject.sandbox else ""
                )
            case Scope.VISIBLE:
                return subject.agent or None
            case Scope.NODE:
                return ""

    def _audit(self, call: Call, caller: Caller, error: NodeagentError) -> None:
        """Rows are folded for each caller, so that one's flood hides nothing of another's."""
        if caller.name not in self._refusals:
            write = functools.partial(self._trail.record, "refuse", actor=caller.name)
            self._refusals[caller.name] = RowLimiter(write, _REFUSALS_IN_A_BURST)
        subject = call.subject
        names = {"agent": subject.agent, "session": subject.session, "sandbox": subject.sandbox}
        self._refusals[caller.name].add(
            {
                "call": call.name,
                "code": error.reason,
                "reason": str(error)[:_MAX_REASON],
                **{key: name for key, name in names.items() if Name.is_valid(name)},
                **(command_fields(subject.command) if subject.command else {}),
            }
        )
