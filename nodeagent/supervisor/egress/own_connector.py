"""Gives the proxy connections to a sandbox's own addresses, for clients that ask it for them."""

import asyncio
import contextlib
import contextvars
import socket
from collections.abc import Awaitable, Callable, Sequence

from nodeagent.ipc.proxy import ConnectRequest, ConnectResult, FromProxy
from nodeagent.linux import aio
from nodeagent.model.errors import InvalidInputError, LimitError, NodeagentError
from nodeagent.policy.own_address import own_addresses_of

MAX_WAITING = 256
"""The proxy serves no more of a sandbox's clients than this at once."""

ConnectInside = Callable[[int, Sequence[str]], Awaitable[socket.socket]]
"""Given a port and addresses, it connects from inside one sandbox's network."""


class OwnConnector:
    """A connector serves one sandbox, and works under the account in which it was created."""

    def __init__(self, connect: ConnectInside) -> None:
        self._connect = connect
        self._account = contextvars.copy_context()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting = 0

    def serve(self, want: ConnectRequest, link: aio.Channel[FromProxy], seconds: float) -> None:
        """Has the request answered within that time."""
        task = self._account.run(aio.spawn, self._answer(want, link, seconds))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks:
            await aio.cancel(*self._tasks)

    async def _answer(
        self, want: ConnectRequest, link: aio.Channel[FromProxy], seconds: float
    ) -> None:
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            fds, failure = [], ""
            try:
                async with asyncio.timeout(seconds):
                    fds.append(held.enter_context(await self._connection(want)).fileno())
            except TimeoutError:
                failure = f"no connection was accepted within {seconds:g} s"
            except (NodeagentError, OSError) as error:
                failure = str(error)
            await link.send(ConnectResult(want.sandbox, want.serial, failure), fds)

    async def _connection(self, want: ConnectRequest) -> socket.socket:
        addresses = [str(each) for each in own_addresses_of(want.host)]
        if not addresses or not 0 < want.port < 65536:
            raise InvalidInputError("that is not one of the sandbox's own addresses")
        if self._waiting >= MAX_WAITING:
            raise LimitError(f"it is at its limit of {MAX_WAITING} connections that wait")
        self._waiting += 1
        try:
            return await self._connect(want.port, addresses)
        finally:
            self._waiting -= 1
