"""Admits or refuses each call, audits refusals, and ends calls whose permission is revoked."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from msgspec.structs import replace

from nodeagent.model.config import Config
from nodeagent.model.errors import (
    HaltedError,
    NodeagentError,
    NodeFullError,
    RefusedError,
    UnauthorizedError,
)
from nodeagent.model.names import Name
from nodeagent.model.status import SandboxInfo
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import callers
from nodeagent.supervisor.api.callers import Caller, Context
from nodeagent.supervisor.api.permissions import ANY_PERMISSION, GOVERN, AnyOf
from nodeagent.supervisor.api.subjects import Scope, Subject
from nodeagent.supervisor.audit.folding import RowLimiter
from nodeagent.supervisor.audit.sandboxes import command_fields
from nodeagent.supervisor.audit.team_quotas import AuditQuotas
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.node.registry import unknown_sandbox
from nodeagent.supervisor.storage.storage import Storage

_REFUSALS_IN_A_BURST = 1000
_MAX_REASON = 1000
_REFUSALS_TO_WAKE = (RefusedError, HaltedError, NodeFullError)


class Call(NamedTuple):
    """A call is one request as the authorizer sees it: its RPC's declaration, and its subject."""

    name: str
    needs: AnyOf
    subject: Subject
    audits_any_refusal: bool
    is_urgent: bool
    audit_quotas: int


class _Admission(NamedTuple):
    """An admission records on what grounds a call under way was let in."""

    caller: Caller
    needs: AnyOf
    agent: str | None
    team: str = ""

    def still_holds(self) -> bool:
        if self.team:
            return self.caller.may_for_team(self.needs, self.team)
        return self.caller.may(self.needs, agent=self.agent)


class Authorizer:
    """The authorizer checks each caller against the grants in the node's config."""

    def __init__(
        self,
        config: Callable[[], Config],
        find_sandbox: Callable[[str], Awaitable[SandboxInfo | None]],
        storage: Storage,
        trail: Trail,
        audit_quotas: AuditQuotas,
    ) -> None:
        self._config = config
        self._find_sandbox = find_sandbox
        self._storage = storage
        self._trail = trail
        self._audit_quotas = audit_quotas
        self._admitted: dict[asyncio.Task[object], _Admission] = {}
        self._refusals: dict[str, RowLimiter] = {}

    @contextlib.asynccontextmanager
    async def authorized(self, call: Call, context: Context) -> AsyncIterator[None]:
        """Runs the block only if, and only for as long as, the caller may make the call.

        The block's work is charged to the caller's account.
        """
        caller, config = callers.identify(context, self._config), self._config()
        task = asyncio.current_task()
        assert task
        sandbox = None
        try:
            if call.subject.scope is Scope.SANDBOX:
                sandbox = await self._find_sandbox(call.subject.sandbox)
            admission = self._admit(call, caller, sandbox)
        except NodeagentError as error:
            await self._audit_refusal(call, caller, sandbox, error)
            raise
        callers.current.set(caller)
        self._admitted[task], agent = admission, admission.agent
        # A halt has an account of its own, so that it never waits for its caller's other work.
        account = f"calls of {call.name}" if call.is_urgent else caller.account(agent or "")
        try:
            with fair_share.charged_to(account, is_metered=bool(config.teams)):
                # An operator must be able to look into, pause and govern a team that is over it.
                if call.audit_quotas and agent and not caller.may(GOVERN, agent=""):
                    self._audit_quotas.require_room(agent, call.audit_quotas)
                yield
        except asyncio.CancelledError:
            if task in self._admitted:
                raise
            task.uncancel()
            revoked = UnauthorizedError(f"{caller.name} has just lost its permission")
            self._audit(call, call.subject, caller, revoked)
            raise revoked from None
        except NodeagentError as error:
            is_refusal = call.audits_any_refusal or isinstance(error, UnauthorizedError)
            if is_refusal and not self._trail.has_recorded(error):
                self._audit(call, call.subject, caller, error)
            elif sandbox and sandbox.outcome and isinstance(error, _REFUSALS_TO_WAKE):
                self._audit(call, replace(call.subject, agent=sandbox.agent), caller, error)
            raise
        finally:
            self._admitted.pop(task, None)

    def name_of(self, context: Context) -> str:
        return callers.identify(context, self._config).name

    def end_revoked_calls(self) -> None:
        """Ends each call under way that the config no longer permits."""
        for task, admission in list(self._admitted.items()):
            if not admission.still_holds():
                del self._admitted[task]
                task.cancel()

    def flush(self) -> None:
        """Writes the refusals that have so far only been counted."""
        for limiter in self._refusals.values():
            limiter.flush()

    def _admit(self, call: Call, caller: Caller, info: SandboxInfo | None) -> _Admission:
        caller.require(call.needs, agent=None)  # Before it learns whether a sandbox exists.
        subject = call.subject
        match subject.scope:
            case Scope.AGENT:
                agent: str | None = subject.agent
            case Scope.SANDBOX if subject.sandbox:
                if not info:
                    raise unknown_sandbox(subject.sandbox)
                if self._config().teams and not caller.may(ANY_PERMISSION, agent=info.agent):
                    raise unknown_sandbox(info.id)
                caller.require(call.needs, agent=info.agent, what=f"the sandbox {info.id}")
                return _Admission(caller, call.needs, info.agent)
            case Scope.TEAM:
                team = caller.acting_team(call.needs, subject.team)
                return _Admission(caller, call.needs, "", team)
            case Scope.VISIBLE:
                agent = subject.agent or None
            case Scope.NODE | Scope.SANDBOX:
                agent = ""
        caller.require(call.needs, agent=agent)
        return _Admission(caller, call.needs, agent)

    async def _audit_refusal(
        self, call: Call, caller: Caller, sandbox: SandboxInfo | None, error: NodeagentError
    ) -> None:
        """The row goes under the agent in question, whose own people can then see it.

        They must not be shown what an outsider wrote, which could mislead them or fill their trail.
        """
        subject = call.subject
        if not isinstance(error, UnauthorizedError):
            if not sandbox:
                return None
            error = UnauthorizedError(f"{caller.name} has no permission in this team")
        agent = sandbox.agent if sandbox else subject.agent
        team = self._config().team_of(agent)
        if team and not (
            sandbox or await self._exists(agent)
        ):  # Even its name is the caller's text.
            error = UnauthorizedError(f"{error}, which does not exist")
            return self._audit(call, replace(subject, agent=""), caller, error)
        if agent and (team or caller.may(call.needs, agent=None)):
            subject = Subject(subject.scope, sandbox=sandbox.id if sandbox else "")
        return self._audit(call, replace(subject, agent=agent), caller, error)

    async def _exists(self, agent: str) -> bool:
        with contextlib.suppress(NodeagentError, ValueError):
            return await self._storage.run_quick(self._storage.layout.agent(agent).is_dir)
        return False

    def _audit(self, call: Call, subject: Subject, caller: Caller, error: NodeagentError) -> None:
        """Rows are folded for each caller, so that one's flood hides nothing of another's."""
        if caller.name not in self._refusals:
            write = functools.partial(
                self._trail.record,
                "refuse",
                actor=caller.name,
                account=f"refusals of {caller.name}",
            )
            self._refusals[caller.name] = RowLimiter(write, _REFUSALS_IN_A_BURST)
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
