"""This module holds what one sandbox has used, and lets its model requests go a few at a time."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.ipc.proxy import BudgetTerms, Tokens
from nodeagent.policy import budgets
from nodeagent.policy.budgets import HostKind
from nodeagent.policy.rules import spellings_of
from nodeagent.policy.steps import Steps
from nodeagent.proxy.tokens import endpoints
from nodeagent.proxy.tokens.replies import ReplyReader
from nodeagent.proxy.traffic import TrafficCounter

MAX_AT_ONCE = 4
BYTES_PER_TOKEN, TOKENS_PER_SECOND = 4, 100
"""An estimate takes text to be this dense, and a model to write this fast even if none is seen."""
_MAX_LEARNT = 100


@dataclass(eq=False)
class ModelCall:
    """A call is one request to a model, from when it is let go until its reply is over."""

    input_estimate: int = 0
    most_output: int | None = None
    is_limited: bool = False
    """Whether it began under a budget. Otherwise nothing is ever estimated."""
    sent_at: float | None = None
    """This is None until it is sent, and again if the provider has answered with an error."""
    reply: ReplyReader = field(default_factory=ReplyReader)
    is_whole: bool = False
    counted: Tokens = field(default_factory=Tokens)

    def cost(self) -> Tokens:
        """Returns what it costs if its reply ends now."""
        reply, told = self.reply, self.reply.tokens
        if not self.is_limited or self.sent_at is None or reply.has_final_usage:
            return told
        if reply.has_error and not reply.text_bytes:
            return told
        if self.is_whole and reply.has_usage and not (reply.has_error or reply.awaits_usage):
            return told
        output = math.ceil(reply.text_bytes / BYTES_PER_TOKEN)
        if not self.is_whole:
            unseen = math.ceil((time.monotonic() - self.sent_at) * TOKENS_PER_SECOND)
            output = max(output, min(unseen, self.most_output or unseen))
        return told + Tokens(told.input or self.input_estimate, output).beyond(told)


class TokenBudget:
    """This counts one sandbox's tokens, with or without `terms` that limit them.

    `keep` is given all that this process has counted, with what the calls under way would cost, so
    that the supervisor can read it if the process dies.
    """

    def __init__(
        self,
        traffic: TrafficCounter,
        used_before: int = 0,
        keep: Callable[[Tokens], None] = lambda _: None,
    ) -> None:
        self.terms: BudgetTerms | None = None
        self.largest_call = 0
        self._traffic = traffic
        self._used_before = used_before
        self._keep = keep
        self._counted = Tokens()
        self._calls: set[ModelCall] = set()
        self._learnt: set[tuple[str, int]] = set()
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()

    @property
    def used(self) -> int:
        return self._used_before + self._counted.total

    @property
    def is_spent(self) -> bool:
        return bool(self.terms and self.used >= self.terms.tokens)

    def set_terms(self, terms: BudgetTerms | None) -> None:
        self.terms = terms
        self._changed.set()

    def kind_of(self, host: str, port: int) -> HostKind:
        kind = budgets.kind_of(host, port, self.terms.model_hosts if self.terms else ())
        return HostKind.MODEL if kind is HostKind.OTHER and (host, port) in self._learnt else kind

    def learn(self, host: str, port: int) -> None:
        """Notes that a reply with usage has come from there."""
        if len(self._learnt) < _MAX_LEARNT:
            self._learnt.add((host, port))

    def must_read(self, host: str, port: int) -> bool:
        """Whether nothing may pass there but HTTP that the proxy reads."""
        return bool(self.terms) and self.kind_of(host, port) is not HostKind.OTHER

    def intercepts(self, host: str, port: int) -> bool:
        """Whether any TLS to there is intercepted."""
        if not self.terms or self.must_read(host, port):
            return bool(self.terms)
        return spellings_of(host, port, 443).isdisjoint(self.terms.exempt)

    def forbids_websocket(self, host: str, port: int, path: str) -> Steps[bool]:
        if not self.terms:
            return False
        try:
            kind = self.kind_of(host, port)
            return bool((yield from endpoints.finding(path, kind, protocol="WebSocket")))
        except ValueError:
            return True

    @property
    def has_room(self) -> bool:
        return not self._queue.locked() and self._has_room()

    async def admit(self, call: ModelCall) -> bool:
        """Waits for the call's turn, and returns False if the budget is spent by then."""
        async with self._queue:
            while not (self.is_spent or self._has_room()):
                self._changed.clear()
                await self._changed.wait()
        if not self.is_spent:
            self._calls.add(call)
        return not self.is_spent

    def update(self, call: ModelCall) -> None:
        """Counts what the call's reply has told so far."""
        self._count(call, call.reply.tokens)

    def settle(self, call: ModelCall) -> None:
        self._calls.discard(call)
        self._count(call, call.cost())
        self._changed.set()

    def _has_room(self) -> bool:
        """Near the end of a budget, a call waits to see what those before it cost."""
        expected = sum(max(each.input_estimate - each.counted.total, 0) for each in self._calls)
        left = self.terms.tokens - self.used if self.terms else math.inf
        return len(self._calls) < MAX_AT_ONCE and expected < left

    def _count(self, call: ModelCall, so_far: Tokens) -> None:
        if has_grown := so_far != call.counted:
            more = so_far.beyond(call.counted)
            call.counted += more
            self._counted += more
            self.largest_call = max(self.largest_call, call.counted.total)
            self._traffic.count_tokens(more)
        if has_grown or call.is_limited:
            self._keep(
                sum((each.cost().beyond(each.counted) for each in self._calls), self._counted)
            )
