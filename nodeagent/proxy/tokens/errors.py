"""This module words a budget's refusals, so that each API's clients show them and do not retry."""

import json
import re
from http import HTTPStatus

from nodeagent.proxy.parsers import http1
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.tokens.endpoints import Api

SPENT, UNCOUNTABLE = "budget_exceeded", "not_countable"
_LIKE_A_STATUS = re.compile(r"429|5\d\d")


class BudgetError(RefusalError):
    """A budget forbids this model request.

    All clients retry a 429 or a 5xx, and a 401 makes them log in again. So the status is 400, or
    402 for Anthropic's API, since Claude Code answers a 400 by trying again with fewer features.
    """

    def __init__(self, api: Api, code: str, reason: str, client: bytes = b"") -> None:
        is_billing = api is Api.ANTHROPIC and code == SPENT
        super().__init__(
            HTTPStatus.PAYMENT_REQUIRED if is_billing else HTTPStatus.BAD_REQUEST, reason
        )
        self._api = api
        self._code = code
        self._message = f"nodeagent: {reason}"
        # OpenCode retries if the body has digits like a status, as a budget of 5000 has.
        if b"opencode" in client.lower() and code == SPENT and _LIKE_A_STATUS.search(reason):
            self._message = "nodeagent: the sandbox's budget of tokens is spent"

    def body(self) -> bytes:
        error: dict[str, object] = {"message": self._message}
        if self._api is Api.GEMINI:
            error |= {"code": self.status.value, "status": "FAILED_PRECONDITION"}
        else:
            is_billing = self.status is HTTPStatus.PAYMENT_REQUIRED
            kind = "billing_error" if is_billing else "invalid_request_error"
            error |= {"type": kind, "code": self._code, "param": None}
        outer = {"type": "error"} if self._api is Api.ANTHROPIC else {}
        return json.dumps({**outer, "error": error}).encode() + b"\n"

    def fields(self) -> http1.Fields:
        return [*super().fields(), (b"X-Should-Retry", b"false")]
