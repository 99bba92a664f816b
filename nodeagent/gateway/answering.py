"""Answers each error of a dialect's application in that dialect's own shape."""

import asyncio
import logging
from collections.abc import Callable

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nodeagent.gateway.errors import CLIENT_LEFT, HttpError, as_http_error

_log = logging.getLogger(__name__)


def answering_errors(
    application: ASGIApp, shape: Callable[[HTTPConnection, HttpError], Response]
) -> ASGIApp:
    """If the response has begun, an error cuts it off, so that it cannot be taken for whole."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        scope["app"] = application  # Starlette's router then raises for an unknown route.
        try:
            await application(scope, receive, noting)
        except (Exception, asyncio.CancelledError) as caught:  # The request's task ends here.
            error = as_http_error(caught)
            if not has_begun:
                response = shape(HTTPConnection(scope), error)
                response.headers.update(error.headers)
                await response(scope, receive, send)
            elif error.status != CLIENT_LEFT:
                _log.warning("a response was cut off: %r", str(error))

    return answer
