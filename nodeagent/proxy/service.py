"""The proxy process: gives up its privileges, then does as the supervisor says."""

import asyncio
import concurrent.futures
import contextlib
import encodings.idna  # noqa: F401 (loaded now: after the drop, the library may be unreadable)
import os
import signal
import socket
import sys

import idna.uts46data  # noqa: F401
import uvloop

from nodeagent.linux import aio, channel, privileges
from nodeagent.model import proxy_messages as messages
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.tenant import Tenant

_REPORT_DELAY = 0.02
_RESOLVER_THREADS = 64


def main() -> None:
    """Takes the channel as standard input and, under root, the uid to become as its argument."""
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    # systemd signals a whole unit, and sandboxes need egress until the supervisor ends them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # No search list, which would turn an allowed name into another: see resolv.conf(5).
    os.environ["LOCALDOMAIN"] = "."
    loop = uvloop.new_event_loop()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(_RESOLVER_THREADS))
    if len(sys.argv) > 1:
        privileges.empty_bounding_set()
        privileges.become(int(sys.argv[1]))
    privileges.drop_capabilities()
    privileges.hide_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        loop.run_until_complete(Service(supervisor).serve())
    os._exit(0)


class Service:
    def __init__(self, supervisor: socket.socket) -> None:
        receiver = channel.Receiver[messages.Request](messages.Request)
        self._supervisor = aio.Channel(supervisor, receiver)
        self._tenants: dict[str, Tenant] = {}
        self._unreported: set[str] = set()
        self._news = asyncio.Event()

    async def serve(self) -> None:
        aio.spawn(self._report_news())
        while True:
            request, fds = await self._supervisor.receive()
            if isinstance(request, messages.Admit):
                self._admit(request, fds)
            else:
                await self._answer(request)

    def _admit(self, request: messages.Admit, fds: list[int]) -> None:
        def on_news() -> None:
            self._unreported.add(request.sandbox)
            self._news.set()

        doors = [socket.socket(fileno=fd) for fd in fds]
        policy = EgressPolicy(request.layers, request.network)
        self._tenants[request.sandbox] = Tenant(doors, policy, on_news)

    async def _answer(self, request: messages.Report) -> None:
        traffic = messages.Traffic(request.sandbox, request.serial)
        if tenant := self._tenants.get(request.sandbox):
            if request.dismiss:
                del self._tenants[request.sandbox]
                await tenant.close()
            traffic = tenant.ledger.take(request.sandbox, request.serial)
        await self._supervisor.send(traffic)

    async def _report_news(self) -> None:
        """In batches, so that a flood of requests is not a flood of messages."""
        while await self._news.wait():
            await asyncio.sleep(_REPORT_DELAY)
            self._news.clear()
            batch, self._unreported = self._unreported, set()
            for sandbox in batch:
                if tenant := self._tenants.get(sandbox):
                    await self._supervisor.send(tenant.ledger.take(sandbox))
