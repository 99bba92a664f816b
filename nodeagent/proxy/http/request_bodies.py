"""This module reads a request's whole body, in each version of HTTP."""

import asyncio
from collections.abc import Callable

from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.http.http1_connection import Http1Connection
from nodeagent.proxy.http.http2_endpoint import Part
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.parsers.http1 import End, Head
from nodeagent.proxy.transport.bodies import MAX_BODY, BodyTooLargeError, RequestBody

_FIELD_OVERHEAD = 200
"""A field takes about this many bytes of memory besides its text."""


class Http1Body(RequestBody):
    """This body waits in the client's socket until the sandbox has room for it."""

    def __init__(self, context: SandboxContext, client: Http1Connection, head: Head) -> None:
        super().__init__(context.bodies)
        self._context = context
        self._client = client
        self._head = head

    async def _collect(self) -> bytearray:
        head, data = self._head, bytearray()
        if (most := MAX_BODY if head.chunked else head.length or 0) > MAX_BODY:
            raise BodyTooLargeError
        await self._allowance.wait_for(most)
        self._held = most
        if _take_expectation(head) and head.version == "1.1":
            await self._client.connection.send(http1.reply_head(100, b"Continue", []))
        async with asyncio.timeout(self._context.deadlines.whole_body):
            while not isinstance(event := await self._client.next_event(), End):
                assert isinstance(event, bytes)
                if len(data) + len(event) > most:
                    raise BodyTooLargeError
                data += event
        self._allowance.give_back(most - len(data))
        self._held, self.trailers = len(data), event.trailers
        return data


class Http2Body(RequestBody):
    """This body is taken in as it comes, or it would use up the window that others share.

    The relay reads no frame while it opens a stream, until `on_wanted` says that it has to. That
    call is told whether the client waits for a `100 Continue`.
    """

    def __init__(
        self, context: SandboxContext, head: Head, on_wanted: Callable[[bool], None], *, ended: bool
    ) -> None:
        super().__init__(context.bodies)
        self._context = context
        self._head = head
        self._on_wanted = on_wanted
        self._so_far = bytearray()
        self._error: Exception | None = None
        self._is_over = asyncio.Event()
        if ended:
            self._is_over.set()

    def add(self, part: Part) -> None:
        part.on_sent()
        if self._is_over.is_set():
            return
        try:
            if len(self._so_far) + len(part.data) > MAX_BODY:
                raise BodyTooLargeError
            self._hold(len(part.data) + _size_of(part.trailers))
            self._so_far += part.data
            self.trailers = part.trailers
        except Exception as error:
            self._error = error
        if part.ends or self._error:
            self._is_over.set()

    async def _collect(self) -> bytearray:
        # A few bytes of HPACK can stand for a large head, which is kept meanwhile.
        self._hold(_size_of(self._head.fields) + len(self._head.target))
        self._on_wanted(_take_expectation(self._head))
        async with asyncio.timeout(self._context.deadlines.whole_body):
            await self._is_over.wait()
        data, self._so_far = self._so_far, bytearray()
        if self._error:
            raise self._error
        return data

    def _hold(self, size: int) -> None:
        self._allowance.take(size)
        self._held += size


def _size_of(fields: http1.Fields) -> int:
    return sum(len(name) + len(value) + _FIELD_OVERHEAD for name, value in fields)


def _take_expectation(head: Head) -> bool:
    """Removes `Expect: 100-continue`, and returns whether it was there."""
    before, expects = head.fields, (b"expect", b"100-continue")
    head.fields = [pair for pair in before if (pair[0].lower(), pair[1].lower()) != expects]
    return len(head.fields) < len(before)
