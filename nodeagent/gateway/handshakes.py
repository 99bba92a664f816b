"""Bounds the TLS handshakes that are under way, each of which holds a buffer of 256Ki.

A server of asyncio's that does TLS itself tells nobody of a connection until that has succeeded.
"""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any

NewProtocol = Callable[..., asyncio.Protocol]


def over_tls(new_protocol: NewProtocol, context: ssl.SSLContext, most: int) -> NewProtocol:
    """Puts a handshake before the protocol. With over `most` at once, the oldest is dropped."""
    under_way: dict[asyncio.Task[None], None] = {}

    class Handshake(asyncio.Protocol):
        """This has a connection until its handshake is over."""

        def __init__(self, **keywords: Any) -> None:
            self._keywords = keywords
            self._early = b""

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            def end(task: asyncio.Task[None]) -> None:
                under_way.pop(task, None)
                if task.cancelled():
                    transport.abort()

            under_way[task := asyncio.create_task(self._secure(transport))] = None
            task.add_done_callback(end)
            if len(under_way) > most:
                del under_way[oldest := next(iter(under_way))]
                oldest.cancel()

        def data_received(self, data: bytes) -> None:
            self._early += data  # A request can come with the end of the handshake.

        async def _secure(self, plain: asyncio.Transport) -> None:
            loop = asyncio.get_running_loop()
            try:
                transport = await loop.start_tls(plain, self, context, server_side=True)
            except OSError:
                return
            if transport and not transport.is_closing():
                transport.set_protocol(protocol := new_protocol(**self._keywords))
                protocol.connection_made(transport)
                if self._early:
                    protocol.data_received(self._early)

    return Handshake
