"""Checks a request for a port, and hands it to its protocol."""

import contextlib
import hmac

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import access
from nodeagent.gateway.e2b.ports import headers
from nodeagent.gateway.e2b.ports.connection import PortConnection
from nodeagent.gateway.e2b.ports.http import forward_http
from nodeagent.gateway.e2b.ports.request import PortRequest
from nodeagent.gateway.e2b.ports.websocket import forward_websocket


async def forward(
    gateway: Gateway, sandbox_id: str, port: int, scope: Scope, receive: Receive, send: Send
) -> None:
    incoming, keys, limits = HTTPConnection(scope), gateway.keys, gateway.limits
    owned = await access.by_token(gateway, incoming, sandbox_id, access.TRAFFIC)
    tokens = [owned.key.token(purpose, sandbox_id).encode() for purpose in access.TOKEN_HEADERS]

    def is_secret(text: str) -> bool:
        is_token = any(hmac.compare_digest(each, text.encode()) for each in tokens)
        return is_token or bool(keys.find(text))

    has_own_host = incoming.headers.get("host", "").lower().startswith(f"{port}-{sandbox_id}.")
    passed = headers.for_the_sandbox(scope["headers"], is_secret, has_own_host=has_own_host)
    async with contextlib.aclosing(PortConnection(owned.sandbox, port, limits.stall)) as connection:
        request = PortRequest(scope, receive, send, connection, limits, passed, has_own_host)
        await (forward_http if scope["type"] == "http" else forward_websocket)(request)
