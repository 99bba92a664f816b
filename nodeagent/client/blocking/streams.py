# Generated from ../asynchronous/streams.py by `./dev generate`. Edit that file.
"""Feeds a caller's input to a running command, and reads the command's events."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING

from nodeagent.client import calls, results
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.connection import Connection
from nodeagent.client.blocking.stubs import Request, Response
from nodeagent.client.calls import CommandRequest
from nodeagent.client.placement import Route
from nodeagent.client.results import Collector, CommandResponse, Result, StreamEvent
from nodeagent.model.errors import UnavailableError

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import TwoWay

_CUT_SHORT = "the node closed the stream before the command had ended"


def run_command(
    connection: Connection,
    route: Route,
    method: TwoWay[CommandRequest, Response],
    first: CommandRequest,
    stdin: transport.Input,
) -> Generator[Response]:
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


def with_input(
    begin: Callable[[Iterator[Request]], Generator[Response]],
    given: transport.Input,
    encode: Callable[[object], Iterable[Request]],
    last: Request | None = None,
) -> Generator[Response]:
    """Yields the responses of a call that is sent a caller's input.

    If reading the input raises, gRPC cancels the call, so the other side never sees the input end.
    gRPC also swallows that error, which is why it is kept here and raised again.
    """
    input_error: Exception | None = None

    def requests() -> Iterator[Request]:
        nonlocal input_error
        try:
            for item in transport.input_items(given):
                yield from encode(item)
        except Exception as error:
            input_error = error
            raise
        if last is not None:
            yield last

    try:
        with contextlib.closing(begin(requests())) as responses:
            yield from responses
    except transport.CALL_ERRORS:
        if input_error:
            raise input_error from None
        raise


def events(
    responses: Generator[CommandResponse], *, must_end: bool = True
) -> Generator[StreamEvent]:
    """Yields a command's events. A stream that merely stops does not pass for a success."""
    with contextlib.closing(responses):
        for response in responses:
            if event := results.event_from(response):
                yield event
            if response.HasField("ended"):  # Reading on could meet the failure of a late write.
                return
    if must_end:
        raise UnavailableError(_CUT_SHORT)


def collect(responses: Generator[CommandResponse], collector: Collector) -> Result:
    """Reads a command's events to their end. It skips the first, which a result does not need."""
    with contextlib.closing(responses):
        for response in responses:
            kind = response.WhichOneof("event")
            if kind != "started" and (event := results.event_from(response)):
                collector.add(event)
            if kind == "ended":
                return collector.result()
    raise UnavailableError(_CUT_SHORT)
