"""This module counts the tokens of one request, and holds it to the sandbox's budget."""

import math
import re
import time
from typing import NoReturn
from urllib.parse import unquote_to_bytes as unquote

from nodeagent.model.status import Cause, Verdict
from nodeagent.policy.egress import Request
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import Fields, Head
from nodeagent.proxy.tokens import endpoints, requests
from nodeagent.proxy.tokens.budget import BYTES_PER_TOKEN, ModelCall
from nodeagent.proxy.tokens.endpoints import Api, Endpoint
from nodeagent.proxy.tokens.errors import SPENT, UNCOUNTABLE, BudgetError
from nodeagent.proxy.tokens.replies import ReplyReader, UsageChunkHider
from nodeagent.proxy.transport.bodies import RequestBody

_KEPT_NAME = 64
_SAFE_METHODS = frozenset(("GET", "HEAD", "OPTIONS", "DELETE"))
_METHOD_IN_QUERY = re.compile(rb"method=(?:post|put|patch)", re.IGNORECASE)
"""Some servers take the method from the query, as in `$httpMethod=POST`."""


class ClientLeftError(EOFError):
    """A client hung up while its request waited, so the request is not sent."""


class Meter:
    """A meter follows one request. It does nothing unless that goes to a model.

    With no budget it only counts, and neither changes nor refuses anything.
    """

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._budget = origin.context.budget
        self._client = b""
        self._call: ModelCall | None = None
        self._hider: UsageChunkHider | None = None

    @property
    def is_counting(self) -> bool:
        return self._call is not None

    @property
    def must_drain(self) -> bool:
        """Whether to read on for a while if the client leaves, since the usage is yet to come."""
        call = self._call
        return bool(call and call.is_limited and call.sent_at and not call.reply.has_final_usage)

    async def admit(self, head: Head, request: Request, body: RequestBody) -> None:
        """Returns once the request may go. It may change the head and the body."""
        is_safe = _SAFE_METHODS.issuperset(request.methods) and body.is_empty
        is_safe = is_safe and not request.websocket
        if is_safe and not (self._budget.terms and _METHOD_IN_QUERY.search(unquote(head.target))):
            return
        endpoint = await self._endpoint_of(head, request)
        if endpoint and self._budget.terms:
            await self._admit_under_budget(endpoint, head, body)
        elif endpoint and not endpoint.problem:
            self._call = ModelCall()

    def note_sent(self) -> None:
        if self._call:
            self._call.sent_at = time.monotonic()
            self._budget.update(self._call)

    def note_reply(self, status: int, fields: Fields) -> None:
        if self._call and status >= 300:
            self.note_not_served()
        elif self._call and status >= 200:
            codings = [value for name, value in fields if name.lower() == b"content-encoding"]
            self._call.reply = ReplyReader(coding := b",".join(codings).lower())
            if coding not in (b"", b"identity"):
                self._hider = None

    def note_not_served(self) -> None:
        if self._call:
            self._call.sent_at = self._hider = None
            self.close()

    async def read(self, data: bytes) -> bytes:
        """Counts the next piece of the reply, and returns what to pass on."""
        if call := self._call:
            await self._origin.context.scheduler.in_slices(call.reply.reading(data))
            self._budget.update(call)
            if call.reply.has_usage:
                self._budget.learn(self._origin.host, self._origin.port)
        return self._hider.feed(data) if self._hider else data

    def end(self) -> bytes:
        """Notes that the reply is whole, and returns what was held back of it."""
        if self._call:
            self._call.is_whole = True
            self.close()
        return self._hider.flush() if self._hider else b""

    def close(self) -> None:
        if call := self._call:
            self._call = None
            self._budget.settle(call)

    async def _endpoint_of(self, head: Head, request: Request) -> Endpoint | None:
        origin, protocol = self._origin, "WebSocket" * request.websocket
        if any(
            each.lower().startswith(b"application/grpc") for each in head.values(b"content-type")
        ):
            protocol = "gRPC"
        kind = self._budget.kind_of(origin.host, origin.port)
        try:
            finding = endpoints.finding(request.path, kind, protocol=protocol)
            return await origin.context.scheduler.in_slices(finding)
        except ValueError as error:
            return Endpoint(Api.OPENAI, str(error))

    async def _admit_under_budget(self, endpoint: Endpoint, head: Head, body: RequestBody) -> None:
        self._client = b"".join(head.values(b"user-agent"))[:_KEPT_NAME]
        if endpoint.problem:
            self._refuse_uncountable(endpoint, endpoint.problem)
        # The body is read even if the budget is spent, since some clients miss an early reply.
        data = await body.read()
        asked = await self._origin.context.scheduler.in_slices(requests.reading(data))
        _ask_for_no_compression(head)
        is_compressed = any(
            each.lower() != b"identity" for each in head.values(b"content-encoding")
        )
        if not (endpoint.is_certain or asked.may_name_model or is_compressed):
            self._call = ModelCall()
            return
        if self._budget.is_spent:
            self._refuse_spent(endpoint)
        if is_compressed:
            self._refuse_uncountable(endpoint, "its body is compressed")
        if endpoint.api is Api.GEMINI and requests.reshapes_reply(head):
            self._refuse_uncountable(endpoint, "it asks for part of the reply, or another format")
        if asked.problem:
            self._refuse_uncountable(endpoint, asked.problem)
        size = (
            math.ceil(len(data) / BYTES_PER_TOKEN)
            + self._budget.largest_call * asked.has_stored_input
        )
        if endpoint.api is Api.CHAT and requests.ask_for_usage(data, asked):
            _set_length(head, len(data))
            self._hider = UsageChunkHider()
        call = ModelCall(max(size, 1), asked.most_output(endpoint.api), is_limited=True)
        must_wait = not self._budget.has_room
        if not await self._budget.admit(call):
            self._refuse_spent(endpoint)
        self._call = call
        if must_wait and body.is_abandoned():
            raise ClientLeftError

    def _refuse_spent(self, endpoint: Endpoint) -> NoReturn:
        assert self._budget.terms
        limit, used = self._budget.terms.tokens, self._budget.used
        reason = f"the sandbox's budget of {limit} tokens is spent; it has used {used}"
        self._refuse(endpoint, SPENT, reason, Cause.BUDGET)

    def _refuse_uncountable(self, endpoint: Endpoint, problem: str) -> NoReturn:
        reason = f"a sandbox with a budget cannot make this request: {problem}"
        self._refuse(endpoint, UNCOUNTABLE, reason, Cause.BAD_REQUEST)

    def _refuse(self, endpoint: Endpoint, code: str, reason: str, cause: Cause) -> NoReturn:
        self._origin.record(Verdict.denial(self._origin.host, self._origin.port, reason, cause))
        raise BudgetError(endpoint.api, code, reason, self._client)


def _ask_for_no_compression(head: Head) -> None:
    name = b"accept-encoding" if head.version == "2" else b"Accept-Encoding"
    kept = [pair for pair in head.fields if pair[0].lower() != b"accept-encoding"]
    head.fields = [*kept, (name, b"identity")]


def _set_length(head: Head, length: int) -> None:
    head.length = None if head.length is None else length
    head.fields = [
        (name, b"%d" % length if name.lower() == b"content-length" else value)
        for name, value in head.fields
    ]
