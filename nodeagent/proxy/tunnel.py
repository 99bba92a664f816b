"""Carries bytes both ways between two connections."""

import asyncio
import contextlib
import fcntl
import functools
import os
from collections.abc import Callable

from nodeagent.linux import aio
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.ledger import Ledger
from nodeagent.proxy.masking import Masker

_CHUNK = 256 * 1024
_HOLD_SECONDS = 0.5
"""A WebSocket message may really end as a secret begins, and nothing may follow to show that."""

Count = Callable[[int], None]


async def tunnel(
    client: Connection, origin: Connection, ledger: Ledger, masker: Masker | None = None
) -> None:
    """Until both directions have ended. A half-close is passed on, and so is a failure.

    With no masker both must be plain sockets, and the bytes never leave the kernel.
    """
    if masker:
        up = _copy(client, origin, ledger.count_sent, Masker(()))
        down = _copy(origin, client, ledger.count_received, masker)
    else:
        up = _splice(client, origin, ledger.count_sent)
        down = _splice(origin, client, ledger.count_received)
    directions = [asyncio.create_task(up), asyncio.create_task(down)]
    try:
        await asyncio.gather(*directions)
    except OSError:
        client.abort()
        origin.abort()
    finally:
        await aio.cancel(*directions)


async def _copy(source: Connection, sink: Connection, count: Count, masker: Masker) -> None:
    while True:
        try:
            async with asyncio.timeout(_HOLD_SECONDS if masker.is_holding else None) as patience:
                data = await source.receive()
        except TimeoutError:
            if not patience.expired():
                raise
            await sink.send(masker.flush())
            continue
        count(len(data))
        await sink.send(masker.feed(data) if data else masker.flush())
        if not data:
            return await sink.end_sending(cleanly=source.ended_cleanly)


async def _splice(source: Connection, sink: Connection, count: Count) -> None:
    early, source.unread = source.unread, b""
    count(len(early))
    await sink.send(early)
    while True:
        await aio.readable(source.socket.fileno())
        try:
            size, unsent = _splice_once(source.socket.fileno(), sink.socket.fileno())
        except BlockingIOError:
            continue
        if not size:
            return await sink.end_sending()
        count(size)
        await sink.send(unsent)


@functools.cache
def _shared_pipe() -> tuple[int, int]:
    """One for every tunnel. It is always left empty before the event loop runs anything else."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _CHUNK)
    return ends


def _splice_once(source: int, sink: int) -> tuple[int, bytes]:
    """How much was read, and whatever of it the sink had no room for."""
    pipe_out, pipe_in = _shared_pipe()
    size = left = os.splice(source, pipe_in, _CHUNK, flags=os.SPLICE_F_NONBLOCK)
    try:
        with contextlib.suppress(BlockingIOError):
            while left:
                left -= os.splice(pipe_out, sink, left, flags=os.SPLICE_F_NONBLOCK)
    finally:
        unsent = os.read(pipe_out, left) if left else b""
    return size, unsent
