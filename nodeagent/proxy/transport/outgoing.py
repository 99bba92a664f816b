"""This module makes a sandbox's outgoing sockets, and races the attempts to connect."""

import asyncio
import collections
import errno
import itertools
import os
import select
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from nodeagent.linux import descriptors
from nodeagent.proxy.transport.buckets import TokenBucket
from nodeagent.proxy.transport.connection import Connection, cap_buffers, is_ready, tune
from nodeagent.proxy.transport.deadlines import NEVER
from nodeagent.proxy.transport.scheduler import FairScheduler

_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 8}
"""The kernel's own first probe comes after two hours, and a NAT forgets within minutes."""
MAX_GROWING_BUFFERS, _FIXED_BUFFER = 32, 256 * 1024
"""A sandbox's further sockets have fixed buffers, which slows a download from far away."""
CONNECT_BURST, CONNECT_RATE = 4096, 100
"""A closed connection keeps its local port for a minute, and Linux has 28,232 for each peer."""
_BUCKETS = 64
_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
MAX_EXTRA_ATTEMPTS = 64
"""A sandbox has at most this many attempts to connect that overlap an earlier one."""
_SPARE_DESCRIPTORS = 0.2

Attempt = Callable[[str], Coroutine[Any, Any, Connection]]


def interleaved(addresses: Sequence[str]) -> list[str]:
    """Has the address families take turns, and keeps the order within each (RFC 8305, 4)."""
    families = collections.defaultdict(list)
    for address in addresses:
        families[":" in address].append(address)
    return [each for pair in itertools.zip_longest(*families.values()) for each in pair if each]


class OutgoingSockets:
    """This bounds the local ports, socket memory and attempts that one sandbox can take."""

    def __init__(self, scheduler: FairScheduler) -> None:
        self._scheduler = scheduler
        self._growing: list[socket.socket] = []
        self._buckets: dict[int, TokenBucket] = {}
        self._extra_attempts = 0

    async def connect(self, address: str, port: int, seconds: float) -> Connection:
        deadline = self._scheduler.after(seconds)
        sock = await self.create(address, port, deadline)
        try:
            if (failure := sock.connect_ex((address, port))) == errno.EINPROGRESS:
                if not is_ready(sock, select.POLLOUT):  # On this host it is made at once.
                    await self._scheduler.connected(sock.fileno(), deadline)
                failure = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if failure:
                raise OSError(failure, os.strerror(failure))
        except BaseException:
            sock.close()
            raise
        return Connection(sock, self._scheduler)

    async def create(self, address: str, port: int, deadline: float = NEVER) -> socket.socket:
        """Returns a non-blocking socket that may now be connected to that address."""
        if not (address.startswith("127.") or address == "::1"):  # There, ports are reused at once.
            await self._wait_for_port(address, port, deadline)
        tune(sock := socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, _STREAM))
        if len(self._growing) == MAX_GROWING_BUFFERS:
            self._growing = [each for each in self._growing if each.fileno() >= 0]
        if len(self._growing) < MAX_GROWING_BUFFERS:
            self._growing.append(sock)
        else:
            cap_buffers(sock, _FIXED_BUFFER)
        for option, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        return sock

    async def _wait_for_port(self, address: str, port: int, deadline: float) -> None:
        # Peers share a fixed number of buckets, so that no choice of peers makes the table grow.
        if (key := hash((address, port)) % _BUCKETS) not in self._buckets:
            self._buckets[key] = TokenBucket(CONNECT_BURST, CONNECT_RATE)
        if seconds := self._buckets[key].reserve(now := self._scheduler.after(0)):
            await asyncio.sleep(min(seconds, deadline - now))
            if now + seconds > deadline:
                raise TimeoutError

    async def race(
        self, attempt: Attempt, hosts: list[str], delay: float
    ) -> tuple[Connection, str]:
        """Returns the first connection with its host, or raises the last attempt's error.

        An attempt starts `delay` after the one before it, or as soon as one fails (RFC 8305, 5).
        """
        waiting = collections.deque(hosts)
        running: dict[asyncio.Task[Connection], str] = {}
        try:
            while waiting or running:
                if waiting and (not running or self._may_overlap()):
                    task = self._scheduler.spawn(attempt(waiting[0]))
                    if running:
                        self._extra_attempts += 1
                        task.add_done_callback(self._extra_attempt_ended)
                    running[task] = waiting.popleft()
                done, _ = await asyncio.wait(
                    running, timeout=delay if waiting else None, return_when=asyncio.FIRST_COMPLETED
                )
                for each in done:
                    host = running.pop(each)
                    if not each.exception():
                        return each.result(), host
            return task.result(), host
        finally:
            for each in running:
                each.cancel()
                each.add_done_callback(_close_if_connected)

    def _may_overlap(self) -> bool:
        has_spare = descriptors.free() > _SPARE_DESCRIPTORS * descriptors.limit()
        return has_spare and self._extra_attempts < MAX_EXTRA_ATTEMPTS

    def _extra_attempt_ended(self, _: object) -> None:
        self._extra_attempts -= 1


def _close_if_connected(attempt: asyncio.Task[Connection]) -> None:
    if not attempt.cancelled() and not attempt.exception():
        attempt.result().close()
