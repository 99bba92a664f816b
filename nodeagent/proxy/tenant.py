"""One sandbox's listeners, and the connections that they accept."""

import asyncio
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio
from nodeagent.model.doors import CAPTURE_PORT
from nodeagent.proxy import resolver
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.doors import serve_captured, serve_proxy_client
from nodeagent.proxy.perimeter import Perimeter

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""More wait in the listener's backlog, which is the sandbox's own memory."""

Handler = Callable[[Connection, Perimeter], Awaitable[None]]


class Tenant:
    def __init__(self, doors: list[socket.socket], perimeter: Perimeter) -> None:
        self.perimeter = perimeter
        self._doors = doors
        self._connections: set[asyncio.Task[None]] = set()
        self._vacancy = asyncio.Event()
        self._listeners = [asyncio.create_task(self._listen(door)) for door in doors]

    async def close(self) -> None:
        await aio.cancel(*self._listeners, *self._connections)
        for door in self._doors:
            door.close()

    async def _listen(self, door: socket.socket) -> None:
        door.setblocking(False)
        if door.type == socket.SOCK_DGRAM:
            await resolver.serve_datagrams(door, self.perimeter)
        elif door.family != socket.AF_UNIX and door.getsockname()[1] == CAPTURE_PORT:
            await self._accept(door, serve_captured)
        else:
            await self._accept(door, serve_proxy_client)

    async def _accept(self, door: socket.socket, handler: Handler) -> None:
        while True:
            await aio.readable(door.fileno())
            if len(self._connections) >= MAX_CONNECTIONS:
                self._vacancy.clear()
                await self._vacancy.wait()
                continue
            try:
                client = Connection(door.accept()[0])
            except OSError:  # Out of descriptors, or the client has already gone.
                await asyncio.sleep(0.05)
            else:
                self._serve(client, handler)

    def _serve(self, client: Connection, handler: Handler) -> None:
        async def serve() -> None:
            await handler(client, self.perimeter)

        def release(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, OSError | EOFError):
                # Its text could hold a secret, or words that the sandbox chose.
                _log.error("%s in the proxy at %s", type(error).__name__, _place_of(error))
            if task.cancelled() or (error and not isinstance(error, EOFError | TimeoutError)):
                client.abort()
            client.close()
            self._connections.remove(task)
            self._vacancy.set()

        task = asyncio.create_task(serve())
        self._connections.add(task)
        task.add_done_callback(release)


def _place_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return " > ".join(f"{frame.f_code.co_qualname}:{line}" for frame, line in frames)
