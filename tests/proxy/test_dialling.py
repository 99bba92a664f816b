"""How the proxy reaches an origin: which addresses it tries, and what it does with the socket."""

import asyncio
import contextlib
import os
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nodeagent.ipc.proxy import Configure, NetworkFacts
from nodeagent.model.upstream import Upstream
from nodeagent.proxy import dialer
from nodeagent.proxy.transport import outgoing
from nodeagent.proxy.transport.outgoing import OutgoingSockets, interleaved
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from tests.proxy.conftest import ADDRESS, SPARE_PORT
from tests.proxy.test_deadlines import GET, OK, ask, full_listener
from tests.rigs.network import fresh_network
from tests.rigs.nodes import PATIENCE, eventually
from tests.rigs.origins import WebOrigin, read_head

DEAD = tuple(ADDRESS.replace("127.1.", f"127.{n}.", 1) for n in range(10, 18))
_KEEPALIVE_TIMER, _CONNECTING = 2, 2


def sockets_to(address, port):
    """Returns the state, the kind of timer and its seconds, for each socket with that peer."""
    peer = "{:08X}:{:04X}".format(*struct.unpack("=I", socket.inet_aton(address)), port)
    rows = (line.split() for line in Path("/proc/thread-self/net/tcp").read_text().splitlines())
    found = [(row[3], *row[5].split(":")) for row in rows if row[2] == peer]
    ticks = os.sysconf("SC_CLK_TCK")
    return [(int(state, 16), int(kind, 16), int(left, 16) / ticks) for state, kind, left in found]


@pytest.mark.parametrize("via_upstream", [False, True], ids=["origin", "upstream proxy"])
def test_a_silent_connection_is_probed_within_a_minute(start, via_upstream):
    def timers():
        return [left for _, kind, left in sockets_to(ADDRESS, port) if kind == _KEEPALIVE_TIMER]

    port = SPARE_PORT if via_upstream else 80
    with socket.create_server((ADDRESS, port)) as listener:
        listener.settimeout(PATIENCE)
        start(upstream=Upstream(ADDRESS, port) if via_upstream else None).connect().sendall(GET)
        with listener.accept()[0] as peer:
            read_head(peer)
            assert max(eventually(timers)) <= 60
            with socket.create_connection((ADDRESS, port)) as control:
                control.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                assert max(timers()) > 60


def test_a_ninth_address_is_reached_after_eight_that_refuse(start):
    with WebOrigin(ADDRESS, 80):
        assert ask(start(pinned={"api.test": (*DEAD, ADDRESS)}).connect()).startswith(OK)
        assert b"502 Bad Gateway: cannot connect" in ask(start(pinned={"api.test": DEAD}).connect())


def test_a_ninth_address_is_reached_while_eight_are_silent_and_they_are_then_dropped(start):
    def attempts():
        return sum(each[0] == _CONNECTING for address in DEAD for each in sockets_to(address, 80))

    with contextlib.ExitStack() as stack, WebOrigin(ADDRESS, 80):
        for address in DEAD:
            stack.enter_context(full_listener((address, 80)))
        proxy = start("attempt_delay", pinned={"api.test": (*DEAD, ADDRESS)})
        assert ask(proxy.connect()).startswith(OK)
        eventually(lambda: attempts() == 0)
        start("attempt_delay", pinned={"api.test": DEAD}).connect().sendall(GET)
        eventually(lambda: attempts() == len(DEAD))


def test_the_families_take_turns():
    assert interleaved(["::1", "::2", "::3", "127.0.0.1", "127.0.0.2"]) == [
        *("::1", "127.0.0.1", "::2", "127.0.0.2", "::3")
    ]
    assert interleaved(["127.0.0.2", "127.0.0.1", "::1"]) == ["127.0.0.2", "::1", "127.0.0.1"]


async def settle():
    for _ in range(50):
        await asyncio.sleep(0)


def run_with_scheduler(test):
    async def run():
        with contextlib.closing(FairScheduler(Neighbourhood())) as scheduler:
            async with asyncio.timeout(PATIENCE):
                await test(scheduler)

    asyncio.run(run())


def test_a_sandbox_has_only_so_many_attempts_that_overlap(monkeypatch):
    async def test(scheduler):
        started, sockets = [], OutgoingSockets(scheduler)

        async def hang(host):
            started.append(host)
            await asyncio.Event().wait()

        races = [asyncio.create_task(sockets.race(hang, [*"abcdef"], 0)) for _ in range(2)]
        await settle()
        assert len(started) == len(races) + 3
        for race in races:
            race.cancel()

    monkeypatch.setattr(outgoing, "MAX_EXTRA_ATTEMPTS", 3)
    run_with_scheduler(test)


def test_past_a_burst_new_sockets_for_one_peer_wait(monkeypatch):
    """The sockets are never connected."""

    async def test(scheduler):
        async def made(sockets, address):
            tasks = [asyncio.create_task(sockets.create(address, 443)) for _ in range(9)]
            await settle()
            return len([task.result().close() for task in tasks if not task.cancel()])

        busy = OutgoingSockets(scheduler)
        assert await made(busy, "192.0.2.1") == 4
        assert await made(busy, "127.0.0.1") == 9
        assert await made(OutgoingSockets(scheduler), "192.0.2.1") == 4

    monkeypatch.setattr(outgoing, "CONNECT_BURST", 4)
    monkeypatch.setattr(outgoing, "CONNECT_RATE", 1e-6)
    with fresh_network():
        run_with_scheduler(test)


def test_only_a_sandboxs_first_sockets_have_buffers_that_may_grow():
    async def test(scheduler):
        async def buffer():
            made.append(stack.enter_context(await sockets.create("127.0.0.1", 443)))
            return made[-1].getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)

        sockets, made = OutgoingSockets(scheduler), []
        with contextlib.ExitStack() as stack:
            (unset,) = {await buffer() for _ in range(outgoing.MAX_GROWING_BUFFERS)}
            assert await buffer() != unset
            made[0].close()
            assert await buffer() == unset

    run_with_scheduler(test)


def test_sandboxes_whose_lookups_hang_leave_threads_for_the_others(monkeypatch):
    asked, released = [], threading.Event()

    def getaddrinfo(host, *_, **__):
        asked.append(host)
        assert host == "quiet.test" or released.wait(PATIENCE)
        return [(0, 0, 0, "", ("192.0.2.1", 0))]

    async def test(scheduler):
        first, second, quiet = (
            dialer.Dialer(Configure(NetworkFacts(), None, b""), scheduler) for _ in range(3)
        )
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(16))
        hung = [
            asyncio.create_task(each.look_up(name))
            for each, name in ((first, "first.test"), (second, "second.test"))
            for _ in range(20)
        ]
        await settle()
        assert await quiet.look_up("quiet.test")
        assert len(dialer._all_lookups) == 12
        assert len(first._lookups) <= 8
        released.set()
        assert all(await asyncio.gather(*hung))

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(dialer, "RESOLVER_THREADS", 16)
    run_with_scheduler(test)
    assert len(asked) == 41
