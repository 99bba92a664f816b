"""This module follows each HTTP/2 request from when it is forwarded until its reply is over."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import h2.events
from h2.errors import ErrorCodes

from nodeagent.proxy.http.http2_endpoint import Http2Endpoint, Part
from nodeagent.proxy.http.http2_messages import (
    AFTER_THE_HEAD,
    discard,
    part_of,
    plain_fields,
    refuse,
)
from nodeagent.proxy.http.inspection import Inspection
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.proxy.refusals import GatewayError, RefusalError

_REPLY_HEADS = (h2.events.ResponseReceived, h2.events.InformationalResponseReceived)
_REPLY_EVENTS = AFTER_THE_HEAD + _REPLY_HEADS
_KEPT_TYPE = 64


@dataclass
class _StreamPair:
    """A pair joins one of the client's streams to the stream that carries it to the origin."""

    client_id: int
    origin_id: int
    request: Head
    inspection: Inspection
    replying: bool = False
    reset_code: int | None = None
    """The client's stream is reset with this code once the reply has been passed on."""
    drain_ends: asyncio.TimerHandle | None = None
    """The client has left, and until then the reply is read only for its usage."""


class JoinedStreams:
    """This holds the streams of one client that are joined to streams at the origin.

    It only queues frames. It calls `on_progress` when it has some that no event caused.
    """

    def __init__(
        self, client: Http2Endpoint, drain_seconds: float, on_progress: Callable[[], None]
    ) -> None:
        self.server: Http2Endpoint | None = None
        self.origin_is_leaving = False
        self._client = client
        self._drain_seconds = drain_seconds
        self._on_progress = on_progress
        self._by_client_id: dict[int, _StreamPair] = {}
        self._by_origin_id: dict[int, _StreamPair] = {}
        self._all_drained = asyncio.Event()

    def __len__(self) -> int:
        return len(self._by_client_id)

    def __contains__(self, client_id: int) -> bool:
        return client_id in self._by_client_id

    def join(self, client_id: int, origin_id: int, request: Head, inspection: Inspection) -> None:
        """Takes over a request whose head has been sent, and closes its inspection in the end."""
        # Only what a refusal needs is kept. A few bytes of HPACK can stand for a large head.
        kinds = b"".join(request.values(b"content-type"))[:_KEPT_TYPE]
        request.fields, request.target = [(b"content-type", kinds)], b""
        streams = _StreamPair(client_id, origin_id, request, inspection)
        self._by_client_id[client_id] = self._by_origin_id[origin_id] = streams

    def from_client(self, client_id: int, part: Part) -> None:
        assert self.server
        self.server.queue(self._by_client_id[client_id].origin_id, part)

    def on_client_reset(self, client_id: int, code: int) -> None:
        self._abandon(self._by_client_id[client_id], code)

    def on_origin_gone(self) -> None:
        self.origin_is_leaving = True
        for pair in list(self._by_origin_id.values()):
            self._fail(pair, GatewayError("the origin hung up"))

    def pump(self) -> None:
        """Sends what each end has room for, and closes the streams that are done."""
        self._client.pump()
        for pair in list(self._by_client_id.values()):
            if pair.reset_code is not None and not self._client.is_waiting(pair.client_id):
                # Neither has any effect on a stream that both ends have closed.
                self._client.reset(pair.client_id, pair.reset_code)
                if self.server:
                    self.server.reset(pair.origin_id, ErrorCodes.CANCEL)
                self._forget(pair)
        if self.server:
            self.server.pump()
        self._client.pump()  # Each may have given the other's window back.

    async def drain(self) -> None:
        """Reads on, for a while, the replies whose usage is yet to come."""
        if any(pair.inspection.meter.must_drain for pair in self._by_origin_id.values()):
            self._all_drained.clear()
            for pair in list(self._by_client_id.values()):
                self._abandon(pair, ErrorCodes.CANCEL)
            self._on_progress()
            await self._all_drained.wait()

    def close(self) -> None:
        for pair in list(self._by_client_id.values()):
            self._forget(pair)

    async def meter(self, event: h2.events.Event) -> None:
        """Counts the tokens in an event of the origin's. It may change the event's data."""
        if not (
            isinstance(event, _REPLY_EVENTS) and (pair := self._by_origin_id.get(event.stream_id))
        ):
            return
        if not (meter := pair.inspection.meter).is_counting:
            return
        if isinstance(event, h2.events.ResponseReceived):
            fields = plain_fields(event.headers)
            status = dict(fields).get(b":status", b"")
            meter.note_reply(int(status) if status.isdigit() and len(status) == 3 else 200, fields)
        elif isinstance(event, h2.events.DataReceived):
            event.data = await meter.read(event.data)

    def from_origin(self, event: h2.events.Event, server: Http2Endpoint) -> None:
        if not isinstance(event, _REPLY_EVENTS):
            if isinstance(event, h2.events.ConnectionTerminated):
                self._on_goaway(event.last_stream_id or 0)
            return
        pair = self._by_origin_id.get(event.stream_id)
        part = part_of(event, server)
        if not pair:
            discard(part)
        elif isinstance(event, h2.events.StreamReset):
            server.drop(pair.origin_id)
            self._finish(pair, event.error_code)
        elif part:
            masker = pair.inspection.masker
            if part.ends:
                part.data += pair.inspection.meter.end()
            part.data = masker.feed(part.data) + (masker.flush() if part.ends else b"")
            part.trailers = masker.fields(part.trailers)
            if pair.drain_ends:
                discard(part)
            else:
                self._client.queue(pair.client_id, part)
            if part.ends:
                self._finish(pair, ErrorCodes.NO_ERROR)
        elif isinstance(event, _REPLY_HEADS):
            self._pass_head(pair, event, server)

    def _abandon(self, pair: _StreamPair, code: int) -> None:
        """Ends a stream that the client has left, at once unless it must be drained."""

        def give_up() -> None:
            assert self.server
            self.server.reset(pair.origin_id, code)
            self._forget(pair)
            if pair.drain_ends:
                self._on_progress()

        self._client.drop(pair.client_id)
        if pair.drain_ends:
            return
        if pair.inspection.meter.must_drain and pair.reset_code is None:
            pair.drain_ends = asyncio.get_running_loop().call_later(self._drain_seconds, give_up)
        else:
            give_up()

    def _on_goaway(self, last_stream_id: int) -> None:
        """Refuses the streams that the origin will not serve, and lets the others finish."""
        self.origin_is_leaving = True
        for pair in list(self._by_origin_id.values()):
            if pair.origin_id > last_stream_id:
                self._finish(pair, ErrorCodes.REFUSED_STREAM)

    def _pass_head(
        self,
        pair: _StreamPair,
        event: h2.events.ResponseReceived | h2.events.InformationalResponseReceived,
        server: Http2Endpoint,
    ) -> None:
        is_final = ends = False
        if isinstance(event, h2.events.ResponseReceived):
            is_final, ends = True, event.stream_ended is not None
        fields = plain_fields(event.headers)
        try:
            fields = pair.inspection.pass_reply(fields, has_body=is_final and not ends)
        except GatewayError as refusal:
            server.reset(pair.origin_id, ErrorCodes.CANCEL)
            self._fail(pair, refusal)
            return
        with self._client.unless_closed():
            self._client.h2.send_headers(pair.client_id, fields, end_stream=ends)
        pair.replying = is_final
        if ends:
            self._finish(pair, ErrorCodes.NO_ERROR)

    def _fail(self, pair: _StreamPair, refusal: RefusalError) -> None:
        if not (pair.replying or pair.drain_ends):
            refuse(self._client, pair.client_id, pair.request, refusal)
        self._finish(pair, ErrorCodes.INTERNAL_ERROR if pair.replying else ErrorCodes.NO_ERROR)

    def _finish(self, pair: _StreamPair, code: int) -> None:
        """Notes that the origin will send no more on this stream."""
        self._by_origin_id.pop(pair.origin_id, None)
        pair.reset_code = code
        if code == ErrorCodes.REFUSED_STREAM and not pair.replying:
            pair.inspection.meter.note_not_served()
        pair.inspection.meter.close()

    def _forget(self, pair: _StreamPair) -> None:
        self._by_origin_id.pop(pair.origin_id, None)
        del self._by_client_id[pair.client_id]
        pair.inspection.close()
        if pair.drain_ends:
            pair.drain_ends.cancel()
        if not self._by_client_id:
            self._all_drained.set()
