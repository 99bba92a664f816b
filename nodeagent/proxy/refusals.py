"""The replies that the proxy makes itself."""

import json
from http import HTTPStatus

from nodeagent.model.status import Verdict


class RefusalError(Exception):
    """Ends a connection with a reply that says why."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason

    @classmethod
    def denied(cls, verdict: Verdict) -> "RefusalError":
        # Never 401 or 407, which harnesses answer with retries.
        return cls(HTTPStatus.FORBIDDEN, verdict.reason)

    def reply(self) -> bytes:
        """Clients hide the body of a refused CONNECT, so the head carries the reason too."""
        line = "".join(char if " " <= char <= "~" else "?" for char in self.reason)
        error = {"type": "nodeagent_proxy", "message": f"nodeagent: {self.reason}"}
        body = json.dumps({"error": error}) + "\n"
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}: {line}\r\n"
            f"X-Nodeagent-Reason: {line}\r\n"
            "Content-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n"
            f"Connection: close\r\n\r\n{body}"
        ).encode()
