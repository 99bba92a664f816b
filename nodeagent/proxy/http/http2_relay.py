"""This module judges each of a client's HTTP/2 streams, and joins it to a stream at the origin."""

import asyncio
import contextlib
import functools
from collections.abc import Coroutine
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote_from_bytes

import h2.events
import h2.exceptions
from h2.errors import ErrorCodes

from nodeagent.linux import aio
from nodeagent.model.status import Verdict
from nodeagent.proxy.context import MAX_HTTP2_CONNECTIONS
from nodeagent.proxy.http.http2_endpoint import Http2Endpoint, Part
from nodeagent.proxy.http.inspection import Inspection
from nodeagent.proxy.http.request_bodies import Http2Body
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import MAX_FIELDS, MAX_HEAD, Fields, Head
from nodeagent.proxy.refusals import GatewayError, RefusalError
from nodeagent.proxy.transport.connection import Connection

_GRPC_PERMISSION_DENIED, _GRPC_UNAVAILABLE = b"7", b"14"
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


async def relay_streams(connection: Connection, origin: Origin) -> None:
    context = origin.context
    if not context.add_http2_client(connection):
        origin.deny(f"the sandbox has its limit of {MAX_HTTP2_CONNECTIONS} HTTP/2 connections")
    try:
        await _Relay(connection, origin).run()
    finally:
        context.remove_http2_client(connection)
    await connection.linger(origin.context.deadlines.linger)


class _Relay:
    """A relay moves frames between one client's HTTP/2 connection and one to the origin."""

    def __init__(self, connection: Connection, origin: Origin) -> None:
        self._origin = origin
        self._client = Http2Endpoint(
            connection, origin.traffic.count_received, self._pump, is_origin=False
        )
        self._server: Http2Endpoint | None = None
        self._connecting = asyncio.Lock()
        self._opening: dict[int, tuple[asyncio.Task[None], Http2Body]] = {}
        """These of the client's streams have not been forwarded yet."""
        self._by_client_id: dict[int, _StreamPair] = {}
        self._by_origin_id: dict[int, _StreamPair] = {}
        self._origin_is_leaving = False
        self._tasks: list[asyncio.Task[None]] = []
        self._finished = asyncio.Event()
        self._all_drained = asyncio.Event()
        self._fault: BaseException | None = None

    async def run(self) -> None:
        self._start(self._read_client(), vital=True)
        self._start(self._client.write_forever(), vital=True)
        self._pump()
        try:
            await self._finished.wait()
            await aio.cancel(self._tasks[0])  # A request that crosses our GOAWAY is no fault.
            await self._drain()
            with contextlib.suppress(h2.exceptions.ProtocolError):
                self._client.h2.close_connection()
            sent = self._origin.context.scheduler.spawn(self._client.all_sent())
            self._tasks.append(sent)
            await asyncio.wait([sent, self._tasks[1]], return_when=asyncio.FIRST_COMPLETED)
        finally:
            try:
                await aio.cancel(*(task for task, _ in self._opening.values()), *self._tasks)
            finally:
                for pair in list(self._by_client_id.values()):
                    self._forget(pair)
        if self._fault:
            raise self._fault

    async def _drain(self) -> None:
        """Reads on, for a while, the replies whose usage is yet to come."""
        await aio.cancel(*(task for task, _ in self._opening.values()))
        if any(pair.inspection.meter.must_drain for pair in self._by_origin_id.values()):
            self._all_drained.clear()
            for pair in list(self._by_client_id.values()):
                self._abandon(pair, ErrorCodes.CANCEL)
            self._pump()
            await self._all_drained.wait()

    def _abandon(self, pair: _StreamPair, code: int) -> None:
        """Ends a stream that the client has left, at once unless it must be drained."""

        def give_up() -> None:
            assert self._server
            self._server.reset(pair.origin_id, code)
            self._forget(pair)
            if pair.drain_ends:
                self._pump()

        self._client.drop(pair.client_id)
        if pair.drain_ends:
            return
        if pair.inspection.meter.must_drain and pair.reset_code is None:
            seconds = self._origin.context.deadlines.drain
            pair.drain_ends = asyncio.get_running_loop().call_later(seconds, give_up)
        else:
            give_up()

    def _start(self, work: Coroutine[Any, Any, None], *, vital: bool) -> None:
        """Runs a task. The relay finishes if it fails or, if it is `vital`, when it ends at all."""

        def on_done(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, OSError | EOFError):
                self._fault = error
            if vital or error:
                self._finished.set()

        self._tasks.append(task := self._origin.context.scheduler.spawn(work))
        task.add_done_callback(on_done)

    async def _read_client(self) -> None:
        deadlines = self._origin.context.deadlines
        try:
            timeout = deadlines.first_request
            while True:
                events, timeout = await self._next_from_client(timeout), deadlines.idle
                for event in events:
                    await self._from_client(event)
                self._pump()
                if self._server:
                    await self._server.room()
        except h2.exceptions.ProtocolError as error:
            reason = f"not valid HTTP/2: {type(error).__name__}"
            if isinstance(error, h2.exceptions.DenialOfServiceError):
                reason += f"; a head has a limit of {MAX_HEAD} bytes and two size updates"
            self._origin.record(Verdict.denial(self._origin.host, self._origin.port, reason))

    async def _next_from_client(self, timeout: float) -> list[h2.events.Event]:
        """Waits for the next frame. The timeout does not apply while a stream is open."""
        while True:
            try:
                async with asyncio.timeout(timeout) as deadline:
                    return await self._client.receive()
            except TimeoutError:
                if not (deadline.expired() and (self._by_client_id or self._opening)):
                    raise

    async def _from_client(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RequestReceived):
            await self._open(event)
            return
        if not isinstance(event, _AFTER_THE_HEAD):
            return
        pair = self._by_client_id.get(event.stream_id)
        part = _part_of(event, self._client)
        if not pair and (opening := self._opening.get(event.stream_id)):
            if part:
                opening[1].add(part)
            else:
                await aio.cancel(opening[0])
        elif not (pair and self._server):
            _discard(part)
        elif isinstance(event, h2.events.StreamReset):
            self._abandon(pair, event.error_code)
        elif part:
            self._server.queue(pair.origin_id, part)

    async def _open(self, event: h2.events.RequestReceived) -> None:
        """Judges and forwards a request. No frame is read meanwhile, unless it steps aside."""
        client_id, may_go_on = event.stream_id, asyncio.Event()
        fields = [(bytes(key), bytes(value)) for key, value in event.headers]
        pseudo = {key: value for key, value in fields if key.startswith(b":")}
        request = Head(
            [pair for pair in fields if pair[0] not in pseudo],
            pseudo.get(b":method", b""),
            pseudo.get(b":path", b""),
            version="2",
            authority=pseudo.get(b":authority", b""),
        )

        def go_on(expects_continue: bool) -> None:
            if expects_continue:
                self._client.h2.send_headers(client_id, [(b":status", b"100")])
            may_go_on.set()

        def on_done(task: asyncio.Task[None]) -> None:
            del self._opening[client_id]
            if client_id not in self._by_client_id:
                body.release()
            may_go_on.set()
            if task.cancelled():
                return
            if error := task.exception():
                self._fault = None if isinstance(error, h2.exceptions.ProtocolError) else error
                self._finished.set()
            elif not self._finished.is_set():
                self._pump()

        ends = event.stream_ended is not None
        body = Http2Body(self._origin.context, request, go_on, ended=ends)
        forwarding = self._forward(client_id, pseudo, request, body, ends=ends)
        self._opening[client_id] = (task := self._origin.context.scheduler.spawn(forwarding)), body
        task.add_done_callback(on_done)
        await may_go_on.wait()

    async def _forward(
        self,
        client_id: int,
        pseudo: dict[bytes, bytes],
        request: Head,
        body: Http2Body,
        *,
        ends: bool,
    ) -> None:
        try:
            if len(request.fields) > MAX_FIELDS:
                self._origin.deny(f"there are more than {MAX_FIELDS} header fields")
            names = [*request.values(b"host"), *filter(None, [pseudo.get(b":authority")])]
            for name in names or [b""]:
                self._origin.require_own_name(name, "the authority")
            with contextlib.ExitStack() as on_failure:
                inspection = await Inspection.begin(self._origin, request, body)
                on_failure.callback(inspection.close)
                await inspection.prepare(self._connect)
                if self._origin_is_leaving or not (server := self._server):
                    raise h2.exceptions.TooManyStreamsError
                origin_id = server.h2.get_next_available_stream_id()
                pseudo[b":path"] = request.target
                server.h2.send_headers(
                    origin_id, [*pseudo.items(), *request.fields], end_stream=ends
                )
                on_failure.pop_all()
            inspection.meter.note_sent()
            if early := body.take_part():
                server.queue(origin_id, early)
            # Only what a refusal needs is kept. A few bytes of HPACK can stand for a large head.
            kinds = b"".join(request.values(b"content-type"))[:_KEPT_TYPE]
            request.fields, request.target = [(b"content-type", kinds)], b""
            streams = _StreamPair(client_id, origin_id, request, inspection)
            self._by_client_id[client_id] = self._by_origin_id[origin_id] = streams
        except RefusalError as refusal:
            self._refuse(client_id, request, refusal)
        except h2.exceptions.TooManyStreamsError:
            self._client.reset(client_id, ErrorCodes.REFUSED_STREAM)  # A client may retry this.
        except TimeoutError:  # Its body did not come.
            self._client.reset(client_id, ErrorCodes.CANCEL)

    async def _connect(self) -> None:
        async with self._connecting:
            if not self._server:
                connection, count = await self._origin.connect(), self._origin.traffic.count_sent
                self._server = Http2Endpoint(connection, count, self._pump, is_origin=True)
                self._start(self._read_origin(self._server), vital=False)
                self._start(self._write_origin(self._server), vital=False)

    async def _write_origin(self, server: Http2Endpoint) -> None:
        with contextlib.suppress(OSError):  # The reader sees it too, after what is left to read.
            await server.write_forever()

    async def _read_origin(self, server: Http2Endpoint) -> None:
        with contextlib.suppress(OSError, EOFError, h2.exceptions.ProtocolError):
            while True:
                for event in await server.receive():
                    await self._meter(event)
                    self._from_origin(event, server)
                self._pump()
                await self._client.room()
        self._origin_is_leaving = True
        for pair in list(self._by_origin_id.values()):
            self._fail(pair, GatewayError("the origin hung up"))
        self._pump()

    async def _meter(self, event: h2.events.Event) -> None:
        if not (
            isinstance(event, _REPLY_EVENTS) and (pair := self._by_origin_id.get(event.stream_id))
        ):
            return
        if not (meter := pair.inspection.meter).is_counting:
            return
        if isinstance(event, h2.events.ResponseReceived):
            fields = [(bytes(key), bytes(value)) for key, value in event.headers]
            status = dict(fields).get(b":status", b"")
            meter.note_reply(int(status) if status.isdigit() and len(status) == 3 else 200, fields)
        elif isinstance(event, h2.events.DataReceived):
            event.data = await meter.read(event.data)

    def _from_origin(self, event: h2.events.Event, server: Http2Endpoint) -> None:
        if not isinstance(event, _REPLY_EVENTS):
            if isinstance(event, h2.events.ConnectionTerminated):
                self._on_goaway(event.last_stream_id or 0)
            return
        pair = self._by_origin_id.get(event.stream_id)
        part = _part_of(event, server)
        if not pair:
            _discard(part)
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
                _discard(part)
            else:
                self._client.queue(pair.client_id, part)
            if part.ends:
                self._finish(pair, ErrorCodes.NO_ERROR)
        elif isinstance(event, _REPLY_HEADS):
            self._pass_head(pair, event, server)

    def _on_goaway(self, last_stream_id: int) -> None:
        """Refuses the streams that the origin will not serve, and lets the others finish."""
        self._origin_is_leaving = True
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
        fields = [(bytes(key), bytes(value)) for key, value in event.headers]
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
            self._refuse(pair.client_id, pair.request, refusal)
        self._finish(pair, ErrorCodes.INTERNAL_ERROR if pair.replying else ErrorCodes.NO_ERROR)

    def _refuse(self, client_id: int, request: Head, refusal: RefusalError) -> None:
        fields = [(key.lower(), value) for key, value in refusal.fields()]
        body = b"" if request.method == b"HEAD" else refusal.body()
        if b"".join(request.values(b"content-type")).startswith(b"application/grpc"):
            denied = refusal.status < HTTPStatus.INTERNAL_SERVER_ERROR
            fields, body = _grpc_status(refusal, denied=denied), b""
        with self._client.unless_closed():
            head = [(b":status", b"%d" % refusal.status), *fields]
            self._client.h2.send_headers(client_id, head, end_stream=not body)
            if body:
                self._client.queue(client_id, Part(body, ends=True))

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

    def _pump(self) -> None:
        """Sends what each end has room for, and closes the streams that are done."""
        self._client.pump()
        for pair in list(self._by_client_id.values()):
            if pair.reset_code is not None and not self._client.is_waiting(pair.client_id):
                # Neither has any effect on a stream that both ends have closed.
                self._client.reset(pair.client_id, pair.reset_code)
                if self._server:
                    self._server.reset(pair.origin_id, ErrorCodes.CANCEL)
                self._forget(pair)
        if self._server:
            self._server.pump()
        self._client.pump()  # Each may have given the other's window back.
        if self._origin_is_leaving and not (self._by_client_id or self._opening):
            self._finished.set()


_REPLY_HEADS = (h2.events.ResponseReceived, h2.events.InformationalResponseReceived)
_AFTER_THE_HEAD = (h2.events.DataReceived, h2.events.TrailersReceived, h2.events.StreamReset)
_REPLY_EVENTS = _AFTER_THE_HEAD + _REPLY_HEADS


def _part_of(event: h2.events.Event, source: Http2Endpoint) -> Part | None:
    if isinstance(event, h2.events.TrailersReceived):
        return Part(
            trailers=[(bytes(key), bytes(value)) for key, value in event.headers], ends=True
        )
    if not isinstance(event, h2.events.DataReceived):
        return None
    return Part(
        event.data,
        ends=event.stream_ended is not None,
        window=event.flow_controlled_length,
        acknowledge=functools.partial(
            source.h2.acknowledge_received_data, stream_id=event.stream_id
        ),
    )


def _discard(part: Part | None) -> None:
    if part:
        part.on_sent()


def _grpc_status(refusal: RefusalError, *, denied: bool) -> Fields:
    """Returns a refusal as gRPC's status fields, since gRPC clients show no body."""
    return [
        (b"content-type", b"application/grpc"),
        (b"grpc-status", _GRPC_PERMISSION_DENIED if denied else _GRPC_UNAVAILABLE),
        (b"grpc-message", quote_from_bytes(b"nodeagent: " + refusal.line, " :").encode()),
    ]
