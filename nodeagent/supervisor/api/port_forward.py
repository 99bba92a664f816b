"""Carries a PortForward call's bytes, unread, to and from a socket in a sandbox."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from nodeagent.linux import aio
from nodeagent.model.errors import InvalidInputError, SandboxStateError
from nodeagent.supervisor.api.callers import Context
from nodeagent.v1 import sandbox_pb2 as pb

_CHUNK = 64 * 1024


async def relay(
    inside: socket.socket,
    first: bytes,
    requests: AsyncIterator[pb.PortForwardRequest],
    context: Context,
) -> None:
    """Copies both ways until both have ended. `first` is the data of the first request."""
    loop = asyncio.get_running_loop()
    if inside.family != socket.AF_UNIX:  # As it is on gVisor's own network stack.
        inside.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def inward() -> None:
        with contextlib.suppress(OSError):  # The other direction reports it, after the last data.
            await loop.sock_sendall(inside, first)
            async for request in requests:
                if request.HasField("target"):
                    raise InvalidInputError("must be in the first request alone", field="target")
                await loop.sock_sendall(inside, request.data)
            inside.shutdown(socket.SHUT_WR)

    async def outward() -> None:
        await context.write(pb.PortForwardResponse())
        while data := await loop.sock_recv(inside, _CHUNK):
            await context.write(pb.PortForwardResponse(data=data))
        await context.write(pb.PortForwardResponse(half_closed=True))

    directions = [asyncio.create_task(inward()), asyncio.create_task(outward())]
    try:
        await asyncio.gather(*directions)
    except OSError as error:
        raise SandboxStateError(f"the connection broke: {error.strerror}") from None
    finally:
        await aio.cancel(*directions)
