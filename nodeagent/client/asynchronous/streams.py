"""Feeds a caller's input to a running command, and reads the command's events."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING

from nodeagent.client import calls, results
from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.connection import AsyncConnection
from nodeagent.client.asynchronous.stubs import Request, Response
from nodeagent.client.calls import CommandRequest
from nodeagent.client.placement import Route
from nodeagent.client.results import Collector, CommandResponse, Result, StreamEvent
from nodeagent.model.errors import UnavailableError

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import TwoWay

_CUT_SHORT = "the node closed the stream before the command had ended"


def run_command(
    connection: AsyncConnection,
    route: Route,
    method: TwoWay[CommandRequest, Response],
    first: CommandRequest,
    stdin: transport.Input,
) -> AsyncGenerator[Response]:
    """Returns the responses of a call that starts a command and sends it `stdin`."""
    if calls.is_empty(stdin):
        first.start.no_input = True
        return connection.exchange(route, method, first, None)
    kind = type(first)
    return with_input(
        lambda rest: connection.exchange(route, method, first, rest),
        stdin,
        lambda item: calls.command_input(kind, item),
        last=kind(end_of_input=True),
    )


async def with_input(
    begin: Callable[[AsyncIterator[Request]], AsyncGenerator[Response]],
    given: transport.Input,
    encode: Callable[[object], Iterable[Request]],
    last: Request | None = None,
) -> AsyncGenerator[Response]:
    """Yields the responses of a call that is sent a caller's input.

    If reading the input raises, gRPC cancels the call, so the other side never sees the input end.
    gRPC also swallows that error, which is why it is kept here and raised again.
    """
    input_error: Exception | None = None

    async def requests() -> AsyncIterator[Request]:
        nonlocal input_error
        try:
            async for item in transport.input_items(given):
                for request in encode(item):
                    yield request
        except Exception as error:
            input_error = error
            raise
        if last is not None:
            yield last

    try:
        async with contextlib.aclosing(begin(requests())) as responses:
            async for response in responses:
                yield response
    except transport.CALL_ERRORS:
        if input_error:
            raise input_error from None
        raise


async def events(
    responses: AsyncGenerator[CommandResponse], *, must_end: bool = True
) -> AsyncGenerator[StreamEvent]:
    """Yields a command's events. A stream that merely stops does not pass for a success."""
    async with contextlib.aclosing(responses):
        async for response in responses:
            if event := results.event_from(response):
                yield event
            if response.HasField("ended"):  # Reading on could meet the failure of a late write.
                return
    if must_end:
        raise UnavailableError(_CUT_SHORT)


async def collect(responses: AsyncGenerator[CommandResponse], collector: Collector) -> Result:
    """Reads a command's events to their end. It skips the first, which a result does not need."""
    async with contextlib.aclosing(responses):
        async for response in responses:
            kind = response.WhichOneof("event")
            if kind != "started" and (event := results.event_from(response)):
                collector.add(event)
            if kind == "ended":
                return collector.result()
    raise UnavailableError(_CUT_SHORT)
