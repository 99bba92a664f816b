"""Carries bytes both ways between two sockets, inside the kernel."""

import asyncio
import contextlib
import fcntl
import functools
import os
from collections.abc import Callable

from nodeagent.linux import aio
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.ledger import Ledger

_CHUNK = 256 * 1024


@functools.cache
def _shared_pipe() -> tuple[int, int]:
    """One for every tunnel. It is always left empty before the event loop runs anything else."""
    ends = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _CHUNK)
    return ends


async def tunnel(client: Connection, origin: Connection, ledger: Ledger) -> None:
    """Until both directions have ended. A half-close is passed on, and so is a failure."""
    directions = [
        asyncio.create_task(_carry(client, origin, ledger.count_sent)),
        asyncio.create_task(_carry(origin, client, ledger.count_received)),
    ]
    try:
        await asyncio.gather(*directions)
    except OSError:
        client.reset_on_close()
        origin.reset_on_close()
    finally:
        await aio.cancel(*directions)


async def _carry(source: Connection, sink: Connection, count: Callable[[int], None]) -> None:
    while True:
        await aio.readable(source.socket.fileno())
        try:
            size, unsent = _splice(source.socket.fileno(), sink.socket.fileno())
        except BlockingIOError:
            continue
        if not size:
            return sink.end_sending()
        count(size)
        await sink.send(unsent)


def _splice(source: int, sink: int) -> tuple[int, bytes]:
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
