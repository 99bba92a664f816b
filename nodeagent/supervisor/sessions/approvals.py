"""Answers a harness's requests to use a tool, or keeps them for a caller to answer. Pure.

A request and its answer are recorded as a function call and its output, so that any reader of
OpenResponses can show them. docs/approvals.md has their fields.
"""

import re
import secrets
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from nodeagent.model.errors import NotFoundError, quoted
from nodeagent.model.sessions import APPROVAL_TOOL, Json
from nodeagent.model.spec import Approvals, Harness
from nodeagent.model.units import Duration
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.bounds import MAX_ROWS, TooLargeError
from nodeagent.supervisor.sessions.harnesses.base import Ask

DEFAULT_TIMEOUT = Duration(300)
MAX_PENDING = 64


class Answer(NamedTuple):
    """An answer says whether a tool may be used, what decided that, and why."""

    allowed: bool
    by: str
    """This is `caller`, `spec`, `deadline`, `limit` or `end`."""
    actor: str = ""
    message: str = ""

    def __str__(self) -> str:
        verb = "allowed" if self.allowed else "denied"
        return f"{verb} by {self.actor}" if self.by == "caller" else f"{verb}: {self.message}"


_BY_THE_SPEC = Answer(False, "spec", message="This session may not use tools that need approval.")
_TOO_MANY = Answer(False, "limit", message=f"{MAX_PENDING} requests are waiting already.")
TOO_LATE = Answer(False, "deadline", message="No one approved it in time.")
AT_THE_END = Answer(False, "end", message="The turn ended before anyone answered.")


class Pending(NamedTuple):
    """This is a request that waits for its answer."""

    tool: str
    reply: Callable[[bool, str], None]


class TurnApprovals:
    """This holds the requests of one turn, and what became of each."""

    def __init__(self, harness: Harness, turn: int, clock: Callable[[], float]) -> None:
        self.timeout = harness.approval_timeout or DEFAULT_TIMEOUT
        self.pending: dict[str, Pending] = {}
        self.answered: dict[str, Answer] = {}
        self._mode = harness.approvals or Approvals.ALLOW
        self._turn = turn
        self._clock = clock
        self._is_closed = False
        self._size = 0

    def ask(self, ask: Ask) -> Iterator[Json]:
        """Yields the items to record. What the spec allows shows only as the tool's own call."""
        if self._mode is Approvals.ALLOW and not self._is_closed:
            ask.reply(True, "")
            return
        # A short request can repeat long arguments, so the record's own check would be too late.
        self._size += len(ask.arguments)
        if self._size > MAX_ROWS:
            raise TooLargeError(f"its items are over the limit of {MAX_ROWS}")
        refusal = self._refusal()
        # The harness is never told this id, so it cannot forge the answer's item.
        approval_id = f"approval_{self._turn}_{secrets.token_hex(6)}"
        self.pending[approval_id] = Pending(ask.tool[:256], ask.reply)
        arguments = {
            "tool": ask.tool,
            "arguments": ask.arguments,
            "call_id": ask.call_id,
            "expires_at": None if refusal else int(self._clock() + self.timeout),
        }
        yield items.call(approval_id, APPROVAL_TOOL, arguments)
        if refusal:
            yield self.answer(approval_id, refusal)

    def answer(self, approval_id: str, answer: Answer) -> Json:
        reason = "" if answer.allowed else answer.message or "The user did not allow it."
        self.pending.pop(approval_id).reply(answer.allowed, reason)
        self.answered[approval_id] = answer
        return items.call_output(approval_id, answer._asdict())

    def close(self) -> list[Json]:
        """Denies the requests that wait, and all later ones."""
        self._is_closed = True
        return [self.answer(each, AT_THE_END) for each in [*self.pending]]

    def _refusal(self) -> Answer | None:
        if self._mode is Approvals.DENY:
            return _BY_THE_SPEC
        if self._is_closed:
            return AT_THE_END
        return _TOO_MANY if len(self.pending) >= MAX_PENDING else None


def turn_of(approval_id: str) -> int:
    if not (named := re.fullmatch(r"approval_([0-9]{1,9})_[0-9a-f]+", approval_id)):
        raise not_found(approval_id)
    return int(named[1])


def not_found(approval_id: str) -> NotFoundError:
    return NotFoundError(f"the session has no request for approval {quoted(approval_id)}")


def answer_in(output: list[Json], approval_id: str) -> Answer | None:
    """Returns the answer that a turn's output records, or None if the request still waits."""
    found = [item for item in output if item.get("call_id") == approval_id]
    if not (found and found[0].get("name") == APPROVAL_TOOL):
        raise not_found(approval_id)
    if len(found) == 1:
        return None
    is_cut_off = found[1]["status"] == "incomplete"
    return AT_THE_END if is_cut_off else Answer(**msgspec.json.decode(found[1]["output"]))
