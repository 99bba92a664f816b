"""One sandbox's listeners, and the connections that they accept."""

import asyncio
import functools
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio, descriptors
from nodeagent.model.listeners import CAPTURE_PORT
from nodeagent.proxy.context import Perimeter
from nodeagent.proxy.dns import resolver
from nodeagent.proxy.inbound.destination import serve_captured, serve_proxy_client
from nodeagent.proxy.transport.connection import Connection, tune

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""More wait in the listener's backlog, which is the sandbox's own memory."""

_CLIENTS_SHARE = 0.45
"""Of the descriptors. The rest are for their origins, and for new sandboxes."""
_RETRY_SECONDS = 0.05

Handler = Callable[[Connection, Perimeter], Awaitable[None]]


class Tenant:
    def __init__(self, doors: list[socket.socket], perimeter: Perimeter) -> None:
        self.perimeter = perimeter
        self._doors = doors
        self._connections: set[asyncio.Task[None]] = set()
        self._resting: dict[socket.socket, Handler] = {}
        """Doors at which nothing is accepted for now."""
        for door in doors:
            self._open(door)

    async def close(self) -> None:
        doors, self._doors = self._doors, []
        self._resting.clear()
        for door in doors:
            self.perimeter.turnstile.forget(door.fileno())
            door.close()
        await aio.cancel(*self._connections)
        if doors:
            self.perimeter.turnstile.close()

    def _open(self, door: socket.socket) -> None:
        door.setblocking(False)
        if door.type == socket.SOCK_DGRAM:
            answer = functools.partial(resolver.answer_datagram, door, self.perimeter)
            self.perimeter.turnstile.watch(door.fileno(), answer)
        elif door.family == socket.AF_UNIX:
            self._listen(door, serve_proxy_client)
        else:
            is_capture = door.getsockname()[1] == CAPTURE_PORT
            self._listen(door, serve_captured if is_capture else serve_proxy_client)

    def _listen(self, door: socket.socket, handler: Handler) -> None:
        accept = functools.partial(self._accept, door, handler)
        self.perimeter.turnstile.watch(door.fileno(), accept)

    def _accept(self, door: socket.socket, handler: Handler) -> None:
        if len(self._connections) < MAX_CONNECTIONS:
            if client := _accepted(door):
                self._serve(Connection(client, self.perimeter.turnstile), handler)
                return
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._wake_doors)
        self.perimeter.turnstile.pause(door.fileno())
        self._resting[door] = handler

    def _wake_doors(self) -> None:
        while self._resting:
            self._listen(*self._resting.popitem())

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
            self._wake_doors()

        task = asyncio.create_task(serve())
        self._connections.add(task)
        task.add_done_callback(release)


def _accepted(door: socket.socket) -> socket.socket | None:
    if descriptors.free() < (1 - _CLIENTS_SHARE) * descriptors.limit():
        return None
    try:
        client, peer = door.accept()
    except OSError:  # The client has already gone.
        return None
    client.setblocking(False)
    if isinstance(peer, tuple):
        tune(client)
    return client


def _place_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return " > ".join(f"{frame.f_code.co_qualname}:{line}" for frame, line in frames)
