"""The ASGI application, which sends each request to its dialect and logs it."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nodeagent.gateway import e2b, responses
from nodeagent.gateway.context import REQUEST_RECORD, Gateway, RequestRecord

_log = logging.getLogger(__name__)

_LOGGED_PATH = 200


def application(gateway: Gateway) -> ASGIApp:
    openai, sandboxes = responses.application(gateway), e2b.application(gateway)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_beneath_v1 = scope["type"] == "http" and f"{scope['path']}/".startswith("/v1/")
        # A server in a sandbox may have a /v1 of its own.
        await (openai if is_beneath_v1 and not e2b.target_of(scope) else sandboxes)(
            scope, receive, send
        )

    return _recorded(dispatch)


def _recorded(inner: ASGIApp) -> ASGIApp:
    """The log has no header, query or body, since any of those may hold a key or a token."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[REQUEST_RECORD] = RequestRecord()
        began, status = time.monotonic(), "-"
        method = scope.get("method", "WEBSOCKET")[:16]
        path = scope["raw_path"][:_LOGGED_PATH].decode("ascii")  # h11 lets no control through.

        async def noting(message: Message) -> None:
            nonlocal status
            status = (
                "101" if message["type"] == "websocket.accept" else message.get("status", status)
            )
            await send(message)

        try:
            with record.releases:
                await inner(scope, receive, noting)
        finally:
            who, seconds = record.agent or "-", time.monotonic() - began
            _log.info(
                "%s %s %s %s %s %.3fs", scope["client"][0], who, method, path, status, seconds
            )

    return serve
