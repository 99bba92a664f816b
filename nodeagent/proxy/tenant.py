"""One sandbox, as the proxy sees it."""

import asyncio
import socket
from collections.abc import Callable

from nodeagent.linux import aio
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.gateway import Gateway
from nodeagent.proxy.ledger import Ledger

MAX_CONNECTIONS = 256
"""More wait in the listener's backlog, which is the sandbox's own memory."""


class Tenant:
    def __init__(
        self, doors: list[socket.socket], policy: EgressPolicy, on_news: Callable[[], None]
    ) -> None:
        self.ledger = Ledger(on_news)
        self._dialer = Dialer(policy, self.ledger)
        self._doors = doors
        self._connections: set[asyncio.Task[None]] = set()
        self._vacancy = asyncio.Event()
        self._acceptors = [asyncio.create_task(self._accept(door)) for door in doors]

    async def close(self) -> None:
        await aio.cancel(*self._acceptors, *self._connections)
        for door in self._doors:
            door.close()

    async def _accept(self, door: socket.socket) -> None:
        door.setblocking(False)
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
                self._serve(client)

    def _serve(self, client: Connection) -> None:
        def release(task: asyncio.Task[None]) -> None:
            client.close()
            self._connections.remove(task)
            self._vacancy.set()

        task = asyncio.create_task(Gateway(client, self._dialer, self.ledger).serve())
        self._connections.add(task)
        task.add_done_callback(release)
