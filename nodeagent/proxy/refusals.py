"""These errors become the HTTP replies that the proxy makes itself."""

import json
from http import HTTPStatus

from nodeagent.model.status import Verdict
from nodeagent.proxy.parsers import http1


class RefusalError(Exception):
    """The proxy will not pass a request on. Any verdict is recorded before this is raised."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.line = "".join(char if " " <= char <= "~" else "?" for char in reason).encode()

    @classmethod
    def denied(cls, verdict: Verdict) -> "RefusalError":
        # The status is never 401 or 407, which harnesses answer with retries.
        return cls(HTTPStatus.FORBIDDEN, verdict.reason)

    def body(self) -> bytes:
        error = {"type": "nodeagent_proxy", "message": f"nodeagent: {self.reason}"}
        return json.dumps({"error": error}).encode() + b"\n"

    def fields(self) -> http1.Fields:
        return [
            (b"X-Nodeagent-Reason", self.line),
            (b"Content-Type", b"application/json"),
            (b"Content-Length", b"%d" % len(self.body())),
        ]

    def reply(self) -> bytes:
        """Returns the HTTP/1 reply. The head has the reason, as clients hide a CONNECT's body."""
        phrase = b"%s: %s" % (self.status.phrase.encode(), self.line)
        fields = [*self.fields(), (b"Connection", b"close")]
        return http1.reply_head(self.status, phrase, fields) + self.body()


class GatewayError(RefusalError):
    """The rules allowed the request, but the proxy could not carry it out."""

    def __init__(self, reason: str) -> None:
        super().__init__(HTTPStatus.BAD_GATEWAY, reason)
