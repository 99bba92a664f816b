"""This module passes one HTTP/1 request to an origin and its reply back, streaming both."""

import asyncio
from collections.abc import Callable, Coroutine

from nodeagent.linux import aio
from nodeagent.proxy.dialer import upstream_refusal
from nodeagent.proxy.http.http1_connection import Http1Connection
from nodeagent.proxy.http.inspection import Inspection
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.parsers.http1 import End, Head, ProtocolError
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.connection import CHUNK
from nodeagent.proxy.tunnel import masked_tunnel

_SHORT_BODY = 16 * 1024
"""A socket takes this much at once, whether or not its peer reads."""


class Exchange:
    """An exchange relays one allowed request and its reply.

    After `run`, `keep_client` and `keep_origin` say which connections can take another request.
    """

    def __init__(
        self, client: Http1Connection, origin: Origin, request: Head, inspection: Inspection
    ) -> None:
        assert origin.connection
        self._client = client
        self._origin = origin
        self._server = client.replies_from(origin.connection)
        self._request = request
        self._inspection = inspection
        self._traffic = origin.traffic
        self._meter = inspection.meter
        self._drain_ends: asyncio.Timeout | None = None
        self._client_has_left = False
        self._request_sent = False
        self._replying = False
        self.keep_client = False
        self.keep_origin = False

    async def run(self) -> None:
        self._meter.note_sent()
        if not self._meter.must_drain:
            return await self._run()
        async with asyncio.timeout(None) as self._drain_ends:
            return await self._run()

    def _begin_to_drain(self) -> bool:
        """Notes that the client has left, and returns whether the reply is still to be read."""
        if self._drain_ends and not self._client_has_left and self._meter.must_drain:
            self._client_has_left = True
            seconds = self._origin.context.deadlines.drain
            self._drain_ends.reschedule(asyncio.get_running_loop().time() + seconds)
        return self._client_has_left

    async def _run(self) -> None:
        request = self._request
        is_short = not request.chunked and (request.length or 0) <= _SHORT_BODY
        is_here = self._inspection.body.data is not None or self._client.parser.has_whole_message
        try:
            if not (is_short and is_here):
                switched = await self._send_reply_during(self._send_request_and_watch)
            elif await self._send_request() and await self._has_whole_reply():
                switched = await self._send_reply()
            else:
                switched = await self._send_reply_during(self._watch_client)
        except (OSError, EOFError, ProtocolError):
            if not self._replying:
                raise
            self._client.connection.abort()
            return
        if switched:
            client, server = self._client.leave_http(), self._server.leave_http()
            hold = self._origin.context.deadlines.hold_back
            await masked_tunnel(client, server, self._traffic, self._inspection.masker, hold)

    async def _has_whole_reply(self) -> bool:
        """Whether the first read gave the whole reply. Most do, and then need no costly tasks."""
        server = self._server.connection
        has_spoken = await server.is_readable_before(self._client.connection)
        if has_spoken and server.read_ready() and server.unread:
            await self._server.read_more()
        return self._server.parser.has_whole_message

    async def _send_reply_during(self, other: Callable[[], Coroutine[None, None, None]]) -> bool:
        """Relays the reply while `other` runs, since an origin may answer a request early."""
        spawn = self._origin.context.scheduler.spawn
        upload, download = spawn(other()), spawn(self._send_reply())
        try:
            await asyncio.wait([upload, download], return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            return await download
        finally:
            await aio.cancel(upload, download)

    async def _send_request_and_watch(self) -> None:
        await self._send_request()
        await self._watch_client()

    async def _send_request(self) -> bool:
        """Returns whether the origin took the whole request."""
        request = self._request
        target, fields = request.target, request.fields + _upgrade_fields(request)
        if self._origin.is_upstream:
            # The URL is not built from `Host`, which may leave the port out.
            authority = str(self._origin).removesuffix(":80")
            target = b"http://%s%s" % (authority.encode(), target)
            fields += self._origin.context.dialer.login_fields
        data, ended = http1.request_head(request.method, target, fields), False
        if self._inspection.body.data is not None:
            return await self._send_held_body(data)
        while not ended:
            # A head and a short body go out together, as they came.
            if (event := self._client.parser.next_event()) is None:
                if not await self._to_origin(data):
                    return False
                data, event = b"", await self._client.next_event()
            assert not isinstance(event, Head)
            data += http1.body_bytes(event, chunked=request.chunked)
            ended = isinstance(event, End)
        self._request_sent = await self._to_origin(data)
        return self._request_sent

    async def _send_held_body(self, data: bytes) -> bool:
        """`data` is the head, which goes out with the first piece."""
        body, chunked = self._inspection.body, self._request.chunked
        assert body.data is not None
        for start in range(0, len(body.data), CHUNK):
            if start:
                if not await self._to_origin(data):
                    return False
                data = b""
                await self._origin.context.scheduler.enter()
            data += http1.body_bytes(bytes(body.data[start : start + CHUNK]), chunked=chunked)
        data += http1.body_bytes(End(body.trailers), chunked=chunked)
        body.release()
        self._request_sent = await self._to_origin(data)
        return self._request_sent

    async def _watch_client(self) -> None:
        if not self._request.upgrade and self._client.parser.is_between_messages:
            try:
                await self._client.read_more()
            except EOFError:  # Pass the half-close on, or a slow origin would never see it.
                if not self._begin_to_drain():
                    await self._server.connection.end_sending()
            except OSError:
                if not self._begin_to_drain():
                    raise

    async def _send_reply(self) -> bool:
        """Returns whether the connection has switched to another protocol."""
        reply = await self._final_head()
        self._meter.note_reply(reply.status, reply.fields)
        switched = reply.status == 101
        has_body = not (self._request.method == b"HEAD" or switched or reply.status in (204, 304))
        until_close = has_body and not reply.chunked and reply.length is None
        chunked = reply.chunked and self._request.version == "1.1"
        keep = self._request.keep_alive and self._request.version == "1.1"
        keep = keep and not until_close and not self._request.upgrade
        fields = reply.end_to_end_fields()
        if reply.chunked and not chunked:
            fields = [pair for pair in fields if pair[0].lower() != b"transfer-encoding"]
        if switched:
            fields += _upgrade_fields(reply)
        elif not keep:
            fields.append((b"Connection", b"close"))
        head = self._masked_head(reply, fields, has_body=has_body and reply.length != 0)
        self._replying = True
        if has_body:
            await self._send_body(head, chunked=chunked, until_close=until_close)
        else:
            self._meter.end()
            await self._to_client(head)
        self.keep_client = keep and self._request_sent and not self._client_has_left
        self.keep_origin = self.keep_client and reply.keep_alive
        return switched

    async def _final_head(self) -> Head:
        while True:
            try:
                reply = await self._server.next_head()
                if reply.status == 101 and not (reply.upgrade and self._request.upgrade):
                    raise ProtocolError("it switched protocols unasked")
            except (OSError, EOFError, ProtocolError) as error:
                cause = str(error) or "it hung up"
                raise GatewayError(f"the origin gave no valid reply: {cause}") from None
            if reply.status == 407 and self._origin.is_upstream:
                self._meter.note_not_served()
                raise upstream_refusal(reply.status, f"a request for {self._origin}")
            if reply.status >= 200 or reply.status == 101:
                return reply
            if self._request.version == "1.1":
                fields = reply.end_to_end_fields()
                await self._to_client(self._masked_head(reply, fields, has_body=False))

    def _masked_head(self, reply: Head, fields: http1.Fields, *, has_body: bool) -> bytes:
        fields = self._inspection.pass_reply(fields, has_body=has_body)
        return http1.reply_head(reply.status, self._inspection.masker.whole(reply.phrase), fields)

    async def _send_body(self, data: bytes, *, chunked: bool, until_close: bool) -> None:
        """`data` is the head, which goes out with whatever of the body is already here."""
        masker = self._inspection.masker
        try:
            while True:
                if (event := self._server.parser.next_event()) is None:
                    await self._to_client(data)
                    data = b""
                    event = await self._server.next_event()
                if not isinstance(event, bytes):
                    break
                piece = await self._meter.read(event) if self._meter.is_counting else event
                data += http1.body_bytes(masker.feed(piece), chunked=chunked)
        except EOFError:
            if not until_close:
                raise
        if rest := self._meter.end():
            data += http1.body_bytes(masker.feed(rest), chunked=chunked)
        if rest := masker.flush():
            data += http1.body_bytes(rest, chunked=chunked)
        if chunked and isinstance(event, End):
            data += http1.body_bytes(End(masker.fields(event.trailers)), chunked=True)
        await self._to_client(data)
        if until_close:
            await self._client.connection.end_sending(cleanly=self._server.connection.ended_cleanly)

    async def _to_origin(self, data: bytes) -> bool:
        """Returns False if the origin takes no more. Its reply, if there is one, says why."""
        try:
            await self._server.connection.send(data)
        except OSError:
            return False
        self._traffic.count_sent(len(data))
        return True

    async def _to_client(self, data: bytes) -> None:
        try:
            await self._client.connection.send(data)
        except OSError:
            if not self._begin_to_drain():
                raise
        self._traffic.count_received(len(data))


def _upgrade_fields(head: Head) -> http1.Fields:
    return [(b"Connection", b"Upgrade"), (b"Upgrade", head.upgrade)] if head.upgrade else []
