"""The proxy process: gives up its privileges, then does as the supervisor says."""

import asyncio
import concurrent.futures
import contextlib
import encodings.idna  # noqa: F401 (loaded now: after the drop, the library may be unreadable)
import functools
import gc
import logging
import os
import signal
import socket
import sys

import idna.uts46data  # noqa: F401
import uvloop

from nodeagent.ipc import proxy as messages
from nodeagent.linux import aio, channel, privileges, syscalls
from nodeagent.model.hosts import as_address, split_port
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.context import Perimeter
from nodeagent.proxy.credentials.cache import Supply
from nodeagent.proxy.credentials.injection import Vault
from nodeagent.proxy.dialer import Dialer
from nodeagent.proxy.dns.names import AddressBook
from nodeagent.proxy.inbound.listeners import Tenant
from nodeagent.proxy.tls.certificates import Issuer
from nodeagent.proxy.traffic import Ledger
from nodeagent.proxy.transport.scheduler import Turnstile

_REPORT_DELAY, _REPORT_PAUSE = 0.02, 0.1
_RESOLVER_THREADS = 1024
"""Each is made when it is needed. A sandbox whose names get no answer holds eight."""


def main() -> None:
    """Takes the channel as standard input and, under root, the uid to become as its argument."""
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    # systemd signals a whole unit, and sandboxes need egress until the supervisor ends them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # No search list, which would turn an allowed name into another: see resolv.conf(5).
    os.environ["LOCALDOMAIN"] = "."
    logging.basicConfig(format="nodeagent: %(message)s")
    syscalls.keep_freed_memory()
    gc.freeze()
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
        receiver = channel.Receiver[messages.ToProxy](messages.ToProxy)
        self._supervisor = aio.Channel(supervisor, receiver)
        self._config = messages.Configure(messages.NetworkFacts(), None, b"")
        self._tenants: dict[str, Tenant] = {}
        self._unreported: set[str] = set()
        self._news = asyncio.Event()
        self._secrets = Supply(self._supervisor.send)

    async def serve(self) -> None:
        aio.spawn(self._report_news())
        while True:
            message, fds = await self._supervisor.receive()
            match message:
                case messages.Configure():
                    self._config = message
                case messages.Admit():
                    self._admit(message, fds)
                case messages.Replace() if tenant := self._tenants.get(message.sandbox):
                    policy = EgressPolicy(message.layers, self._config.network)
                    tenant.perimeter.vault.replace(message.credentials)
                    await tenant.perimeter.replace_policy(policy)
                case messages.Cut():
                    await asyncio.gather(*(each.close() for each in self._tenants.values()))
                    await self._supervisor.send(messages.Traffic("", message.serial))
                case messages.Report():
                    await self._answer(message)
                case messages.SecretValue():
                    self._secrets.take(message, fds)

    def _admit(self, admit: messages.Admit, fds: list[int]) -> None:
        def on_news() -> None:
            self._unreported.add(admit.sandbox)
            self._news.set()

        hosts = (split_port(rule.allow)[0] for rule in admit.layers[-1].rules if rule.allow)
        turnstile = Turnstile()
        perimeter = Perimeter(
            EgressPolicy(admit.layers, self._config.network),
            Ledger(on_news),
            Dialer(self._config.upstream, self._config.roots, turnstile),
            Issuer(admit.authority),
            Vault(admit.credentials, functools.partial(self._secrets.fetch, admit.sandbox)),
            AddressBook(host for host in hosts if "*" not in host and not as_address(host)),
            turnstile,
        )
        self._tenants[admit.sandbox] = Tenant([socket.socket(fileno=fd) for fd in fds], perimeter)

    async def _answer(self, request: messages.Report) -> None:
        traffic = messages.Traffic(request.sandbox, request.serial)
        if tenant := self._tenants.get(request.sandbox):
            if request.dismiss:
                await tenant.perimeter.turnstile.drain()
                del self._tenants[request.sandbox]
                await tenant.close()
            traffic = tenant.perimeter.ledger.take(request.sandbox, request.serial)
        await self._supervisor.send(traffic)

    async def _report_news(self) -> None:
        """In batches, so that a flood of requests is not a flood of messages."""
        while await self._news.wait():
            await asyncio.sleep(_REPORT_DELAY)
            self._news.clear()
            batch, self._unreported = self._unreported, set()
            for sandbox in batch:
                if tenant := self._tenants.get(sandbox):
                    with contextlib.suppress(ConnectionError):  # `serve` is about to end.
                        await self._supervisor.send(tenant.perimeter.ledger.take(sandbox))
            await asyncio.sleep(_REPORT_PAUSE)
