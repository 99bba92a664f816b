"""This module accepts a sandbox's connections, and runs a task for each."""

import asyncio
import functools
import logging
import socket
import traceback
from collections.abc import Awaitable, Callable

from nodeagent.linux import aio, descriptors
from nodeagent.model.listeners import CAPTURE_PORT
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.inbound import queries
from nodeagent.proxy.inbound.destination import serve_captured, serve_proxy_client
from nodeagent.proxy.transport.connection import Connection, tune

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
"""Further connections wait in the listener's backlog, which is the sandbox's own memory."""

_CLIENTS_SHARE = 0.45
"""Clients may take this share of the descriptors. The rest are for origins and new sandboxes."""
_RETRY_SECONDS = 0.05

Handler = Callable[[Connection, SandboxContext], Awaitable[None]]


class SandboxListeners:
    """This owns one sandbox's listening sockets, and the connections accepted from them."""

    def __init__(self, listeners: list[socket.socket], context: SandboxContext) -> None:
        self.context = context
        self._listeners = listeners
        self._connections: set[asyncio.Task[None]] = set()
        self._paused: dict[socket.socket, Handler] = {}
        """These listeners accept nothing until there is room again."""
        for listener in listeners:
            self._open(listener)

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
            answer = functools.partial(queries.answer_datagram, listener, self.context)
            self.context.scheduler.watch(listener.fileno(), answer)
        elif listener.family == socket.AF_UNIX:
            self._listen(listener, serve_proxy_client)
        else:
            is_capture = listener.getsockname()[1] == CAPTURE_PORT
            self._listen(listener, serve_captured if is_capture else serve_proxy_client)

    def _listen(self, listener: socket.socket, handler: Handler) -> None:
        accept = functools.partial(self._accept, listener, handler)
        self.context.scheduler.watch(listener.fileno(), accept)

    def _accept(self, listener: socket.socket, handler: Handler) -> None:
        if len(self._connections) < MAX_CONNECTIONS:
            if client := _accepted(listener):
                self._serve(Connection(client, self.context.scheduler), handler)
                return
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._resume_listeners)
        self.context.scheduler.pause(listener.fileno())
        self._paused[listener] = handler

    def _resume_listeners(self) -> None:
        while self._paused:
            self._listen(*self._paused.popitem())

    def _serve(self, client: Connection, handler: Handler) -> None:
        async def serve() -> None:
            await handler(client, self.context)

        def release(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, OSError | EOFError):
                # Its text could hold a secret, or words that the sandbox chose.
                _log.error("%s in the proxy at %s", type(error).__name__, _stack_of(error))
            if task.cancelled() or (error and not isinstance(error, EOFError | TimeoutError)):
                client.abort()
            client.close()
            self._connections.remove(task)
            self._resume_listeners()

        task = asyncio.create_task(serve())
        self._connections.add(task)
        task.add_done_callback(release)


def _accepted(listener: socket.socket) -> socket.socket | None:
    if descriptors.free() < (1 - _CLIENTS_SHARE) * descriptors.limit():
        return None
    try:
        client, peer = listener.accept()
    except OSError:  # The client has already gone.
        return None
    client.setblocking(False)
    if isinstance(peer, tuple):
        tune(client)
    return client


def _stack_of(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return " > ".join(f"{frame.f_code.co_qualname}:{line}" for frame, line in frames)
