"""Work and responses that stop when their client leaves."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")


async def unless_client_leaves(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Returns what the work does, or cancels it and raises `ClientDisconnect`.

    It discards whatever has not been read of the request's body.
    """

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _end(working, watching)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def with_heartbeat(
    pieces: AsyncGenerator[bytes], heartbeat: bytes, seconds: float
) -> AsyncGenerator[bytes]:
    """Fills each long silence, so that proxies keep the stream and a lost client is noticed."""
    async with contextlib.aclosing(pieces):
        while True:
            waiting = asyncio.ensure_future(anext(pieces, None))
            try:
                while not (await asyncio.wait([waiting], timeout=seconds))[0]:
                    yield heartbeat
            finally:
                await _end(waiting)
            if (piece := waiting.result()) is None:
                return
            yield piece


async def _end(*tasks: asyncio.Future[Any]) -> None:
    """Cancels any that still run, and lets their clean-up finish."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Stream(Response):
    """This response sends what a generator yields, and closes the generator however that ends.

    The head waits for the first piece, so an error before that is still answered with its status.
    Starlette's own streaming response does neither.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes],
        media_type: str | None = None,
        headers: Mapping[str, str] | None = None,
        status_code: int = 200,
    ) -> None:
        self._pieces = pieces
        self.status_code = status_code
        self.media_type = media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_all() -> None:
            piece = await anext(self._pieces, None)
            head = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **head})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(self._pieces, None)

        async with contextlib.aclosing(self._pieces):
            await unless_client_leaves(receive, send_all())
        await send({"type": "http.response.body"})
