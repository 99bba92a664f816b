"""From a name to a connected socket: judge the name, look it up, judge each address, dial."""

import asyncio
import errno
import functools
import os
import socket
import time
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any

from nodeagent.linux import aio
from nodeagent.linux.interfaces import own_addresses
from nodeagent.model.hosts import IPAddress, join_port
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.connection import Connection
from nodeagent.proxy.ledger import Ledger
from nodeagent.proxy.refusals import RefusalError

_MAX_LOOKUPS = 8
"""At once for one sandbox, since each holds a thread that all sandboxes share."""
_LOOKUP_SECONDS = 15
_MAX_ADDRESSES = 8
_CONNECT_SECONDS = 20
_CONNECT_SECONDS_WITH_MORE_TO_TRY = 3


@functools.lru_cache(maxsize=1)
def _own_addresses_at(_second: int) -> frozenset[IPAddress]:
    return own_addresses()


class Dialer:
    def __init__(self, policy: EgressPolicy, ledger: Ledger) -> None:
        self._policy = policy
        self._ledger = ledger
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

    async def dial(self, host: str, port: int) -> tuple[Connection, Verdict]:
        """Records one verdict, however it ends."""
        verdict = self._policy.judge_name(host, port)
        try:
            if not verdict.allowed:
                raise RefusalError.denied(verdict)
            addresses = self._policy.known_addresses(host) or await self._look_up(host)
            own = _own_addresses_at(int(time.monotonic()))
            verdicts = [self._policy.judge_address(verdict, address, own) for address in addresses]
            allowed = [each for each in verdicts if each.allowed][:_MAX_ADDRESSES]
            if not allowed:
                verdict = verdicts[0]
                raise RefusalError.denied(verdict)
            connection, verdict = await _connect_to_any(allowed)
            return connection, verdict
        finally:
            self._ledger.record(verdict)

    async def _look_up(self, host: str) -> list[IPAddress]:
        lookup = functools.partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                await self._lookups.acquire()
                answer = asyncio.get_running_loop().run_in_executor(None, lookup)
                answer.add_done_callback(self._lookup_ended)
                found = await asyncio.shield(answer)
        except OSError as error:
            problem = f"cannot look up {host}: {error.strerror or 'timed out'}"
            raise RefusalError(HTTPStatus.BAD_GATEWAY, problem) from None
        return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))

    def _lookup_ended(self, answer: asyncio.Future[Any]) -> None:
        answer.exception()  # Marks it as seen, in case the client has left.
        self._lookups.release()


async def _connect_to_any(allowed: list[Verdict]) -> tuple[Connection, Verdict]:
    for verdict in allowed:
        last = verdict is allowed[-1]
        patience = _CONNECT_SECONDS if last else _CONNECT_SECONDS_WITH_MORE_TO_TRY
        try:
            async with asyncio.timeout(patience):
                return await _connect(verdict.address, verdict.port), verdict
        except OSError as error:
            cause = error.strerror or "timed out"
    problem = f"cannot connect to {join_port(verdict.host, verdict.port)}: {cause}"
    raise RefusalError(HTTPStatus.BAD_GATEWAY, problem)


async def _connect(address: str, port: int) -> Connection:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        connection = Connection(sock)
        if (failure := sock.connect_ex((address, port))) == errno.EINPROGRESS:
            await aio.writable(sock.fileno())
            failure = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if failure:
            raise OSError(failure, os.strerror(failure))
    except BaseException:
        sock.close()
        raise
    return connection
