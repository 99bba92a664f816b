"""This module runs a client's HTTP/2 connection, and judges and forwards each of its requests."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import h2.events
import h2.exceptions
from h2.errors import ErrorCodes

from nodeagent.linux import aio
from nodeagent.model.status import Verdict
from nodeagent.proxy.context import MAX_HTTP2_CONNECTIONS
from nodeagent.proxy.http.http2_endpoint import Http2Endpoint
from nodeagent.proxy.http.http2_messages import AFTER_THE_HEAD, discard, part_of, refuse, request_of
from nodeagent.proxy.http.http2_streams import JoinedStreams
from nodeagent.proxy.http.inspection import Inspection
from nodeagent.proxy.http.request_bodies import Http2Body
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import MAX_FIELDS, MAX_HEAD, Head
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.transport.connection import Connection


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
        self._streams = JoinedStreams(self._client, origin.context.deadlines.drain, self._pump)
        self._connecting = asyncio.Lock()
        self._opening: dict[int, tuple[asyncio.Task[None], Http2Body]] = {}
        """These of the client's streams have not been forwarded yet."""
        self._tasks: list[asyncio.Task[None]] = []
        self._finished = asyncio.Event()
        self._fault: BaseException | None = None

    async def run(self) -> None:
        self._start(self._read_client(), vital=True)
        self._start(self._client.write_forever(), vital=True)
        self._pump()
        try:
            await self._finished.wait()
            await aio.cancel(self._tasks[0])  # A request that crosses our GOAWAY is no fault.
            await aio.cancel(*(task for task, _ in self._opening.values()))
            await self._streams.drain()
            with contextlib.suppress(h2.exceptions.ProtocolError):
                self._client.h2.close_connection()
            sent = self._origin.context.scheduler.spawn(self._client.all_sent())
            self._tasks.append(sent)
            await asyncio.wait([sent, self._tasks[1]], return_when=asyncio.FIRST_COMPLETED)
        finally:
            try:
                await aio.cancel(*(task for task, _ in self._opening.values()), *self._tasks)
            finally:
                self._streams.close()
        if self._fault:
            raise self._fault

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
                if server := self._streams.server:
                    await server.room()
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
                if not (deadline.expired() and (self._streams or self._opening)):
                    raise

    async def _from_client(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.RequestReceived):
            await self._open(event)
            return
        if not isinstance(event, AFTER_THE_HEAD):
            return
        part = part_of(event, self._client)
        if event.stream_id in self._streams:
            if isinstance(event, h2.events.StreamReset):
                self._streams.on_client_reset(event.stream_id, event.error_code)
            elif part:
                self._streams.from_client(event.stream_id, part)
        elif not (opening := self._opening.get(event.stream_id)):
            discard(part)
        elif part:
            opening[1].add(part)
        else:
            await aio.cancel(opening[0])

    async def _open(self, event: h2.events.RequestReceived) -> None:
        """Judges and forwards a request. No frame is read meanwhile, unless it steps aside."""
        client_id, may_go_on = event.stream_id, asyncio.Event()
        pseudo, request = request_of(event)

        def go_on(expects_continue: bool) -> None:
            if expects_continue:
                self._client.h2.send_headers(client_id, [(b":status", b"100")])
            may_go_on.set()

        def on_done(task: asyncio.Task[None]) -> None:
            del self._opening[client_id]
            if client_id not in self._streams:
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
                if self._streams.origin_is_leaving or not (server := self._streams.server):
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
            self._streams.join(client_id, origin_id, request, inspection)
        except RefusalError as refusal:
            refuse(self._client, client_id, request, refusal)
        except h2.exceptions.TooManyStreamsError:
            self._client.reset(client_id, ErrorCodes.REFUSED_STREAM)  # A client may retry this.
        except TimeoutError:  # Its body did not come.
            self._client.reset(client_id, ErrorCodes.CANCEL)

    async def _connect(self) -> None:
        async with self._connecting:
            if not self._streams.server:
                connection, count = await self._origin.connect(), self._origin.traffic.count_sent
                server = Http2Endpoint(connection, count, self._pump, is_origin=True)
                self._streams.server = server
                self._start(self._read_origin(server), vital=False)
                self._start(self._write_origin(server), vital=False)

    async def _write_origin(self, server: Http2Endpoint) -> None:
        with contextlib.suppress(OSError):  # The reader sees it too, after what is left to read.
            await server.write_forever()

    async def _read_origin(self, server: Http2Endpoint) -> None:
        with contextlib.suppress(OSError, EOFError, h2.exceptions.ProtocolError):
            while True:
                for event in await server.receive():
                    await self._streams.meter(event)
                    self._streams.from_origin(event, server)
                self._pump()
                await self._client.room()
        self._streams.on_origin_gone()
        self._pump()

    def _pump(self) -> None:
        self._streams.pump()
        if self._streams.origin_is_leaving and not (self._streams or self._opening):
            self._finished.set()
