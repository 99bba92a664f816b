"""This module accepts a sandbox's connections, and runs a task for each."""

import asyncio
import functools
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio, descriptors
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.inbound import queries
from nodeagent.proxy.inbound.destination import serve_proxy_client, serve_tcp
from nodeagent.proxy.transport.connection import Connection, cap_buffers, tune

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""Further connections wait in the listener's backlog, which is the sandbox's own memory."""

ASSURED_CONNECTIONS = 8
"""A sandbox with fewer than this may use descriptors that busier ones have to leave."""

MAX_GROWING_CLIENTS, _FIXED_BUFFER = 4, 64 * 1024
"""A sandbox's further connections have fixed buffers. They are local, so small ones will do."""

# Each client may need a second descriptor for its origin, and new sandboxes need some too.
_CLIENTS_SHARE, _ASSURED_SHARE, _LEFT_FREE = 0.3, 0.4, 0.15
_RETRY_SECONDS = 0.05
_MAX_LOGGED = 10

Handler = Callable[[Connection, SandboxContext], Awaitable[None]]


class SandboxListeners:
    """This owns one sandbox's listening sockets, and the connections accepted from them."""

    def __init__(self, listeners: list[socket.socket], context: SandboxContext) -> None:
        self.context = context
        self._listeners = listeners
        self._connections: set[asyncio.Task[None]] = set()
        self._paused: dict[socket.socket, Handler] = {}
        """These listeners accept nothing until there is room again."""
        self.is_open = False
        self._logged = 0

    def open(self) -> None:
        """Begins to serve. Until then, clients wait in the listeners' backlogs."""
        if not self.is_open:
            self.is_open = True
            for listener in self._listeners:
                self._open(listener)

    async def suspend(self) -> None:
        """Closes every connection, and serves no other until `open` is called again."""
        self.is_open = False
        self._paused.clear()
        for listener in self._listeners:
            self.context.scheduler.forget(listener.fileno())
        await aio.cancel(*self._connections)

    async def close(self) -> None:
        listeners, self._listeners = self._listeners, []
        self._paused.clear()
        for listener in listeners:
            self.context.scheduler.forget(listener.fileno())
            listener.close()
        await aio.cancel(*self._connections)
        if listeners:
            self.context.scheduler.close()

    def _open(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        if listener.type == socket.SOCK_DGRAM:
            scheduler, answer = self.context.scheduler, queries.answer_datagram
            step = functools.partial(scheduler.charged, answer, listener, self.context)
            scheduler.watch(listener.fileno(), step)
        elif listener.family == socket.AF_UNIX:
            self._listen(listener, serve_proxy_client)
        else:
            self._listen(listener, serve_tcp)

    def _listen(self, listener: socket.socket, handler: Handler) -> None:
        accept = functools.partial(self._accept, listener, handler)
        self.context.scheduler.watch(listener.fileno(), accept)

    def _accept(self, listener: socket.socket, handler: Handler) -> None:
        if len(self._connections) < MAX_CONNECTIONS:
            may_grow = len(self._connections) < MAX_GROWING_CLIENTS
            if self._has_descriptors() and (client := _accepted(listener, may_grow=may_grow)):
                self._serve(Connection(client, self.context.scheduler), handler)
                return
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._resume_listeners)
        self.context.scheduler.pause(listener.fileno())
        self._paused[listener] = handler

    def _has_descriptors(self) -> bool:
        share = _ASSURED_SHARE if len(self._connections) < ASSURED_CONNECTIONS else _CLIENTS_SHARE
        clients, limit = self.context.scheduler.neighbourhood.connections, descriptors.limit()
        return clients < share * limit and descriptors.free() >= _LEFT_FREE * limit

    def _resume_listeners(self) -> None:
        while self._paused:
            self._listen(*self._paused.popitem())

    def _serve(self, client: Connection, handler: Handler) -> None:
        async def serve() -> None:
            await handler(client, self.context)

        def release(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, OSError | EOFError) and self._logged < _MAX_LOGGED:
                self._logged += 1
                # Its text could hold a secret, or words that the sandbox chose.
                _log.error("%s in the proxy at %s", type(error).__name__, _stack_of(error))
            if task.cancelled() or (error and not isinstance(error, EOFError | TimeoutError)):
                client.abort()
            client.close()
            self._connections.remove(task)
            scheduler.neighbourhood.connections -= 1
            self._resume_listeners()

        scheduler = self.context.scheduler
        task = scheduler.spawn(serve())
        scheduler.neighbourhood.connections += 1
        self._connections.add(task)
        task.add_done_callback(release)


def _accepted(listener: socket.socket, *, may_grow: bool) -> socket.socket | None:
    try:
        client, peer = listener.accept()
    except OSError:  # The client has already gone.
        return None
    client.setblocking(False)
    if isinstance(peer, tuple):
        tune(client)
        if not may_grow:
            cap_buffers(client, _FIXED_BUFFER)
    return client


def _stack_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return " > ".join(f"{frame.f_code.co_qualname}:{line}" for frame, line in frames)
