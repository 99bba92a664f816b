"""This module gets connections into a sandbox from the supervisor, which alone can make them."""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable

from nodeagent.ipc.proxy import ConnectRequest, ConnectResult
from nodeagent.linux import channel
from nodeagent.model.hosts import join_port
from nodeagent.model.listeners import PROXY_PORT
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.buckets import TokenBucket
from nodeagent.proxy.transport.connection import Connection, cap_buffers, tune
from nodeagent.proxy.transport.scheduler import FairScheduler

BURST, RATE = 256, 20
"""Each connection takes a process of the launcher, which no sandbox's caps cover."""
_FIXED_BUFFER = 128 * 1024

_serials = itertools.count(1)


class OwnDialer:
    """This connects to one sandbox's own addresses, from inside that sandbox's network."""

    def __init__(
        self,
        sandbox: str,
        send: Callable[[ConnectRequest], Awaitable[None]],
        scheduler: FairScheduler,
    ) -> None:
        self._sandbox = sandbox
        self._send = send
        self._scheduler = scheduler
        self._bucket = TokenBucket(BURST, RATE)
        self._wanted: dict[int, asyncio.Future[socket.socket | str]] = {}

    async def connect(self, host: str, port: int) -> Connection:
        """Raises GatewayError if it cannot. The supervisor answers within `Deadlines.connect`."""
        is_loop = port == PROXY_PORT
        answer = "that port is the proxy's own" if is_loop else await self._ask(host, port)
        if isinstance(answer, str):
            place = join_port(host, port)
            raise GatewayError(f"cannot connect to {place}, which is the sandbox itself: {answer}")
        answer.setblocking(False)
        if answer.family != socket.AF_UNIX:  # With its own network stack, gVisor relays.
            tune(answer)
            cap_buffers(answer, _FIXED_BUFFER)
        return Connection(answer, self._scheduler)

    def take(self, result: ConnectResult, fds: list[int]) -> None:
        """Gives the supervisor's answer to the waiting `connect`, and takes over the descriptor."""
        answered = self._wanted.get(result.serial)
        if not answered or answered.done():
            channel.close_all(fds)
        elif fds:
            answered.set_result(socket.socket(fileno=fds[0]))
        else:
            answered.set_result(result.failure)

    async def _ask(self, host: str, port: int) -> socket.socket | str:
        serial = next(_serials)
        await asyncio.sleep(self._bucket.reserve(asyncio.get_running_loop().time()))
        answered = self._wanted[serial] = asyncio.Future[socket.socket | str]()
        try:
            await self._send(ConnectRequest(self._sandbox, serial, host, port))
            return await answered
        except asyncio.CancelledError:
            answered.cancel()
            if not answered.cancelled() and isinstance(unused := answered.result(), socket.socket):
                unused.close()
            raise
        finally:
            del self._wanted[serial]
