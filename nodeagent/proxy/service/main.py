"""The proxy process gives up its privileges, and then follows the supervisor's messages."""

import asyncio
import concurrent.futures
import contextlib
import encodings.idna  # noqa: F401 (loaded now: after the drop, the library may be unreadable)
import functools
import gc
import logging
import math
import os
import signal
import socket
import sys
import time

import cryptography.hazmat.backends.openssl.backend  # noqa: F401
import idna.uts46data  # noqa: F401
import uvloop

from nodeagent.ipc import ledger
from nodeagent.ipc import proxy as messages
from nodeagent.ipc.secrets import SecretValue
from nodeagent.linux import aio, channel, privileges, syscalls
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.context import SandboxContext
from nodeagent.proxy.credentials import signing
from nodeagent.proxy.credentials.cache import SecretCache
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.dialer import RESOLVER_THREADS, Dialer
from nodeagent.proxy.dns.names import AddressBook
from nodeagent.proxy.inbound.listeners import SandboxListeners
from nodeagent.proxy.own_dialer import OwnDialer
from nodeagent.proxy.service.layers import LayerStore
from nodeagent.proxy.service.sandbox import ServedSandbox
from nodeagent.proxy.tls.certificates import CertificateIssuer
from nodeagent.proxy.tokens.budget import TokenBudget
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood

_REPORT_DELAY, _REPORT_PAUSE = 0.02, 0.1
_COUNTS_DELAY, _QUIET_SECONDS = 0.5, 1
"""Mere counts wait this long. After a quiet spell they do not, or a sandbox would seem idle."""


def main() -> None:
    """Takes the channel as standard input and, under root, the uid to become as its argument."""
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    # systemd signals a whole unit, and sandboxes need egress until the supervisor ends them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # No search list, which would turn an allowed name into another: see resolv.conf(5).
    os.environ["LOCALDOMAIN"] = "."
    logging.basicConfig(format="nodeagent: %(message)s")
    try:
        config, fds = channel.Receiver[messages.Configure](messages.Configure).receive(supervisor)
    except (EOFError, ConnectionError):
        os._exit(0)
    if config.signs:
        signing.load_library()
    syscalls.keep_freed_memory()
    gc.freeze()
    loop = uvloop.new_event_loop()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(RESOLVER_THREADS))
    if len(sys.argv) > 1:
        privileges.empty_bounding_set()
        privileges.become(int(sys.argv[1]))
    privileges.drop_capabilities()
    privileges.hide_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        loop.run_until_complete(Service(supervisor, config, fds).serve())
    os._exit(0)


class Service:
    """The service holds every sandbox's listeners, and talks to the supervisor."""

    def __init__(
        self, supervisor: socket.socket, config: messages.Configure, ledger: list[int]
    ) -> None:
        receiver = channel.Receiver[messages.ReceivedByProxy](messages.ReceivedByProxy)
        self._supervisor = aio.Channel(supervisor, receiver)
        self._config = config
        self._sandboxes: dict[str, ServedSandbox] = {}
        self._ledger = ledger
        self._layers = LayerStore()
        self._neighbourhood = Neighbourhood()
        self._unreported: set[str] = set()
        self._changed, self._has_news = asyncio.Event(), asyncio.Event()
        self._secrets = SecretCache(self._supervisor.send)

    async def serve(self) -> None:
        aio.spawn(self._report_changes())
        while True:
            message, fds = await self._supervisor.receive()
            match message:
                case messages.ReceivedAddSandbox():
                    self._add_sandbox(message, fds)
                case messages.ReceivedReplaceRules() if message.sandbox in self._sandboxes:
                    self._sandboxes[message.sandbox].set_rules(message)
                case messages.CloseAll():
                    await asyncio.gather(*(each.close() for each in self._sandboxes.values()))
                    await self._supervisor.send(messages.Traffic("", message.serial))
                case messages.TrafficRequest():
                    aio.spawn(self._answer(message))
                case SecretValue():
                    self._secrets.take(message, fds, self._config.deadlines.cached_secret)
                case messages.ConnectResult() if message.sandbox in self._sandboxes:
                    self._sandboxes[message.sandbox].context.own_dialer.take(message, fds)
                case _:
                    channel.close_all(fds)

    def _add_sandbox(self, request: messages.ReceivedAddSandbox, fds: list[int]) -> None:
        name = request.sandbox  # The request holds the encoded rules, which must not be kept.
        changed_at = -math.inf

        def on_change() -> None:
            nonlocal changed_at
            before, changed_at = changed_at, time.monotonic()
            if changed_at - before > _QUIET_SECONDS:
                self._has_news.set()
            self._unreported.add(name)
            self._changed.set()

        def keep(tokens: messages.Tokens) -> None:
            for fd in self._ledger:
                ledger.write(fd, slot, tokens)

        slot, traffic = request.ledger_slot, TrafficCounter(on_change, self._has_news.set)
        scheduler = FairScheduler(self._neighbourhood)
        fetch = functools.partial(self._secrets.fetch, name)
        context = SandboxContext(
            EgressPolicy({}, self._config.network),
            traffic,
            Dialer(self._config, scheduler),
            OwnDialer(name, self._supervisor.send, scheduler),
            CertificateIssuer(request.authority),
            SandboxCredentials({}, fetch, functools.partial(self._secrets.kept, name)),
            AddressBook(),
            scheduler,
            self._config.deadlines,
            TokenBudget(traffic, request.used_tokens, keep),
        )
        listeners = SandboxListeners([socket.socket(fileno=fd) for fd in fds], context)
        self._sandboxes[name] = ServedSandbox(listeners, self._layers, self._config.network)
        self._sandboxes[name].set_rules(request)

    async def _answer(self, request: messages.TrafficRequest) -> None:
        traffic = messages.Traffic(request.sandbox, request.serial)
        if served := self._sandboxes.get(request.sandbox):
            if request.dismiss:
                await served.drain()
                await served.close()
                self._sandboxes.pop(request.sandbox, None)
            await served.wait_until_current()
            traffic = served.context.traffic.take(request.sandbox, request.serial)
        with contextlib.suppress(ConnectionError):  # `serve` is about to end.
            await self._supervisor.send(traffic)

    async def _report_changes(self) -> None:
        """Reports in batches, so that a flood of requests is not a flood of messages."""
        while await self._changed.wait():
            timer = asyncio.get_running_loop().call_later(_COUNTS_DELAY, self._has_news.set)
            await self._has_news.wait()
            timer.cancel()
            await asyncio.sleep(_REPORT_DELAY)
            self._changed.clear()
            self._has_news.clear()
            batch, self._unreported = self._unreported, set()
            for sandbox in batch:
                if served := self._sandboxes.get(sandbox):
                    with contextlib.suppress(ConnectionError):  # `serve` is about to end.
                        await self._supervisor.send(served.context.traffic.take(sandbox))
            await asyncio.sleep(_REPORT_PAUSE)
