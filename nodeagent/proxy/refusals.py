"""The replies that the proxy makes itself."""

import json
from http import HTTPStatus

from nodeagent.model.status import Verdict
from nodeagent.proxy.parsers import http1


class RefusalError(Exception):
    """Its verdict, if it has one, has been recorded by the time that it is raised."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.line = "".join(char if " " <= char <= "~" else "?" for char in reason).encode()

    @classmethod
    def denied(cls, verdict: Verdict) -> "RefusalError":
        # Never 401 or 407, which harnesses answer with retries.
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
        """Clients hide the body of a refused CONNECT, so the head carries the reason too."""
        phrase = b"%s: %s" % (self.status.phrase.encode(), self.line)
        fields = [*self.fields(), (b"Connection", b"close")]
        return http1.reply_head(self.status, phrase, fields) + self.body()


class GatewayError(RefusalError):
    """What was allowed has failed."""

    def __init__(self, reason: str) -> None:
        super().__init__(HTTPStatus.BAD_GATEWAY, reason)
