"""What forwarding needs to know of one request, whether that is HTTP or a WebSocket."""

from dataclasses import dataclass

import h11
from starlette.types import Receive, Scope, Send

from nodeagent.gateway.config import Limits
from nodeagent.gateway.e2b.ports import headers
from nodeagent.gateway.e2b.ports.connection import PortConnection
from nodeagent.gateway.e2b.ports.headers import Header
from nodeagent.gateway.errors import HttpError


@dataclass(frozen=True)
class PortRequest:
    """This is a request whose token has been accepted, with its connection into the sandbox."""

    scope: Scope
    receive: Receive
    send: Send
    connection: PortConnection
    limits: Limits
    headers: list[Header]
    """Those that the sandbox may see."""
    has_own_host: bool

    def head(self, *more: Header) -> h11.Request:
        """Returns the request's head as the sandbox gets it."""
        method, target = self.scope.get("method", "GET"), self.scope["raw_path"]
        if method == "CONNECT" or not target.startswith(b"/"):
            raise HttpError(400, "the gateway is not a forward proxy; ask for a path")
        if query := self.scope["query_string"]:
            target += b"?" + query
        scheme = b"https" if self.scope["scheme"] in ("https", "wss") else b"http"
        usual = {b"host": b"localhost:%d" % self.connection.port, b"x-forwarded-proto": scheme}
        given = {name for name, _ in self.headers}
        missing = [each for each in usual.items() if each[0] not in given]
        passed = self.headers if self.scope["type"] == "http" else _without_length(self.headers)
        return h11.Request(method=method, target=target, headers=[*missing, *passed, *more])

    def headers_of(self, response: h11.Response | h11.InformationalResponse) -> list[Header]:
        """Returns a response's headers as the client gets them."""
        passed = headers.for_the_client(response.headers, has_own_host=self.has_own_host)
        has_length = self.scope["type"] == "http" and response.status_code != 204
        return passed if has_length else _without_length(passed)


def _without_length(given: list[Header]) -> list[Header]:
    return [each for each in given if each[0] != b"content-length"]
