"""Passes one HTTP request to an origin and its reply back, streaming both."""

import asyncio
import contextlib
from http import HTTPStatus

from nodeagent.linux import aio
from nodeagent.proxy import http1
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.http1 import End, Head, ProtocolError
from nodeagent.proxy.ledger import Ledger
from nodeagent.proxy.refusals import RefusalError
from nodeagent.proxy.tunnel import tunnel


class Peer:
    """A connection, read as HTTP."""

    def __init__(self, connection: Connection, *, requests: bool) -> None:
        self.connection = connection
        self.parser = http1.Parser(requests=requests)

    async def next_event(self) -> http1.Event:
        while (event := self.parser.next_event()) is None:
            if not (data := await self.connection.receive()):
                raise EOFError
            self.parser.feed(data)
        return event

    async def next_head(self) -> Head:
        """Passes over the end of a message that had no body."""
        while not isinstance(event := await self.next_event(), Head):
            pass
        return event


class Exchange:
    def __init__(self, client: Peer, origin: Connection, request: Head, ledger: Ledger) -> None:
        self._client = client
        self._origin = Peer(origin, requests=False)
        self._request = request
        self._ledger = ledger
        self._request_sent = False
        self._replying = False
        self.keep_client = False
        self.keep_origin = False

    async def run(self, target: bytes, authority: bytes) -> None:
        """Both ways at once, since an origin may answer before it has read the whole request."""
        upload = asyncio.create_task(self._send_request(target, authority))
        download = asyncio.create_task(self._send_reply())
        try:
            await asyncio.wait([upload, download], return_when=asyncio.FIRST_COMPLETED)
            if upload.done():
                upload.result()
            await download
        except (OSError, EOFError, ProtocolError):
            if not self._replying:
                raise
            self._client.connection.reset_on_close()
            raise ConnectionResetError from None
        finally:
            await aio.cancel(upload, download)

    async def _send_request(self, target: bytes, authority: bytes) -> None:
        request = self._request
        fields = [pair for pair in request.end_to_end_fields() if pair[0].lower() != b"host"]
        fields = [(b"Host", authority), *fields, *_upgrade_fields(request)]
        data, ended = http1.request_head(request.method, target, fields), False
        while True:
            try:
                await self._to_origin(data)
            except OSError:
                return  # Its reply, if there is one, says why.
            if ended:
                self._request_sent = True
                return
            event = await self._client.next_event()
            assert not isinstance(event, Head)
            data, ended = http1.body_bytes(event, chunked=request.chunked), isinstance(event, End)

    async def _send_reply(self) -> None:
        reply = await self._final_head()
        self._replying = True
        if reply.status == HTTPStatus.SWITCHING_PROTOCOLS:
            await self._switch(reply)
            return
        bodiless = self._request.method == b"HEAD" or reply.status in (204, 304)
        until_close = not bodiless and not reply.chunked and reply.length is None
        chunked = reply.chunked and self._request.version == "1.1"
        fields = reply.end_to_end_fields()
        if not chunked:
            fields = [pair for pair in fields if pair[0].lower() != b"transfer-encoding"]
        keep_client = self._request.keep_alive and self._request.version == "1.1"
        if until_close or self._request.upgrade or not keep_client:
            keep_client = False
            fields.append((b"Connection", b"close"))
        await self._to_client(http1.reply_head(reply.status, reply.phrase, fields))
        if not bodiless:
            with contextlib.suppress(*([EOFError] if until_close else [])):
                await self._send_body(chunked)
        self.keep_client = keep_client and self._request_sent
        self.keep_origin = self.keep_client and reply.keep_alive

    async def _final_head(self) -> Head:
        while True:
            try:
                reply = await self._origin.next_head()
                if reply.status == 101 and not (reply.upgrade and self._request.upgrade):
                    raise ProtocolError("it switched protocols unasked")
            except (OSError, EOFError, ProtocolError) as error:
                problem = f"the origin gave no valid reply: {str(error) or 'it hung up'}"
                raise RefusalError(HTTPStatus.BAD_GATEWAY, problem) from None
            if reply.status >= 200 or reply.status == 101:
                return reply
            if self._request.version == "1.1":
                fields = reply.end_to_end_fields()
                await self._to_client(http1.reply_head(reply.status, reply.phrase, fields))

    async def _send_body(self, chunked: bool) -> None:
        while not isinstance(event := await self._origin.next_event(), Head):
            await self._to_client(http1.body_bytes(event, chunked=chunked))
            if isinstance(event, End):
                return

    async def _switch(self, reply: Head) -> None:
        fields = reply.end_to_end_fields() + _upgrade_fields(reply)
        head = http1.reply_head(reply.status, reply.phrase, fields)
        await self._to_client(head + self._origin.parser.after_upgrade)
        await self._to_origin(self._client.parser.after_upgrade)
        await tunnel(self._client.connection, self._origin.connection, self._ledger)

    async def _to_origin(self, data: bytes) -> None:
        await self._origin.connection.send(data)
        self._ledger.count_sent(len(data))

    async def _to_client(self, data: bytes) -> None:
        await self._client.connection.send(data)
        self._ledger.count_received(len(data))


def _upgrade_fields(head: Head) -> http1.Fields:
    if not head.upgrade:
        return []
    return [(b"Connection", b"Upgrade"), *((b"Upgrade", name) for name in head.values(b"upgrade"))]
