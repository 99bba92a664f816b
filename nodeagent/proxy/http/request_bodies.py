"""This module reads a request's whole body, in each version of HTTP."""

import asyncio
from collections.abc import Callable

from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.http.http1_connection import Http1Connection
from nodeagent.proxy.http.http2_endpoint import Part
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.parsers.http1 import End, Head
from nodeagent.proxy.transport.bodies import MAX_BODY, BodyTooLargeError, NoRoomError, RequestBody

_FIELD_OVERHEAD = 200
"""A field takes about this many bytes of memory besides its text."""


class Http1Body(RequestBody):
    """This body waits in the client's socket until the sandbox has room for it."""

    def __init__(self, context: SandboxContext, client: Http1Connection, head: Head) -> None:
        super().__init__(context.bodies, is_empty=not (head.chunked or head.length))
        self._context = context
        self._client = client
        self._head = head

    def step_aside(self) -> None:
        pass  # The connection carries no other request.

    def is_abandoned(self) -> bool:
        connection = self._client.connection
        return not (connection.is_quiet() or connection.unread)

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
    """This keeps what comes on a stream that has not been forwarded yet.

    The relay reads no frame while it opens a stream, until `go_on` says that it may. That call is
    told whether to send a `100 Continue`. A body that is being read is taken in as it comes, or it
    would use up the window that others share. Until then, the window bounds it.
    """

    def __init__(
        self, context: SandboxContext, head: Head, go_on: Callable[[bool], None], *, ended: bool
    ) -> None:
        super().__init__(context.bodies, is_empty=ended)
        self._context = context
        self._head = head
        self._go_on = go_on
        self._so_far = bytearray()
        self._last = Part(ends=ended)
        """This stands for all parts so far, without their data."""
        self._is_aside = self._is_wanted = False
        self._error: Exception | None = None
        self._is_over = asyncio.Event()

    def step_aside(self) -> None:
        if not self._is_aside:
            self._is_aside = True
            # A few bytes of HPACK can stand for a large head, which is kept meanwhile.
            self._hold(_size_of(self._head.fields) + len(self._head.target))
            self._go_on(False)

    def is_abandoned(self) -> bool:
        return False  # A reset cancels the task instead.

    def add(self, part: Part) -> None:
        data, part.data, part.window = part.data, b"", part.window + self._last.window
        if not part.trailers:
            self._last.acknowledge = part.acknowledge
        part.acknowledge, self._last = self._last.acknowledge, part
        if not self._error:
            self._so_far += data
        if self._is_wanted:
            self._take_in(len(data))

    def take_part(self) -> Part | None:
        """Returns what has come so far, for the relay to send on after the head."""
        part, self._last = self._last, Part()
        part.data, self._so_far, self.data = bytes(self.data or self._so_far), bytearray(), None
        if self._is_wanted:
            part.acknowledge = lambda _: self.release()
        return None if self.is_empty or not (part.data or part.ends or part.window) else part

    def release(self) -> None:
        super().release()
        self._acknowledge()

    async def _collect(self) -> bytearray:
        self.step_aside()
        self._go_on(_take_expectation(self._head))
        self._is_wanted = True
        self._take_in(len(self._so_far))
        async with asyncio.timeout(self._context.deadlines.whole_body):
            await self._is_over.wait()
        data, self._so_far = self._so_far, bytearray()
        if self._error:
            raise self._error
        return data

    def _take_in(self, size: int) -> None:
        self._acknowledge()
        try:
            if len(self._so_far) > MAX_BODY:
                raise BodyTooLargeError
            self._hold(size + _size_of(self._last.trailers))
        except (BodyTooLargeError, NoRoomError) as error:
            self._error = error
        if self._last.ends or self._error:
            self._is_over.set()

    def _acknowledge(self) -> None:
        if self._last.window:
            self._last.on_sent()
            self._last.window = 0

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
