"""What the proxy shares or remembers, to save CPU time, changes no outcome."""

import asyncio
import contextlib
import socket
import time
from ipaddress import ip_address

import pytest
import uvloop
from msgspec.structs import replace

from nodeagent.ipc.proxy import NetworkFacts, Tokens
from nodeagent.model.status import Decision, Verdict
from nodeagent.policy.egress import EgressPolicy
from nodeagent.proxy.traffic import TrafficCounter
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler, Neighbourhood
from tests.policy.test_egress import layer
from tests.proxy.conftest import ADDRESS
from tests.proxy.test_deadlines import GET, OK, ask
from tests.proxy.test_dialling import run_with_scheduler
from tests.rigs.origins import RawOrigin, read_head


def test_each_wait_has_its_own_deadline_though_they_share_a_timer():
    async def test(scheduler):
        def wait(seconds):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            waiting = scheduler.readable(ours.fileno(), deadline=scheduler.after(seconds))
            return asyncio.create_task(waiting), theirs

        with contextlib.ExitStack() as stack:
            (long, peer), (second, _), (first, _), (left, _) = map(wait, (3600, 0.06, 0.03, 0.01))
            await asyncio.sleep(0)
            left.cancel()
            for each in (first, second):
                with pytest.raises(TimeoutError):
                    await each
            assert not long.done()
            peer.send(b"x")
            await long

    run_with_scheduler(test)


@pytest.mark.parametrize("unasked", [b"", b"HTTP/1.1 410 Gone\r\nContent-Length: 0\r\n\r\n", b"HT"])
@pytest.mark.parametrize(("method", "length"), [(b"GET", 0), (b"HEAD", 5)])
def test_nothing_of_one_reply_is_left_for_the_next(start, method, length, unasked):
    def talk(peer):
        while head := read_head(peer):
            if b"/second" in head:
                peer.sendall(b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n")
            else:
                peer.sendall(OK + b"Content-Length: %d\r\n\r\n%s" % (length, unasked))

    with RawOrigin(talk, ADDRESS, 80), start().connect() as client:
        assert ask(client, GET.replace(b"GET", method)).startswith(OK)
        assert ask(client, GET.replace(b"test/ ", b"test/second ")).startswith(b"HTTP/1.1 202")


def test_an_address_is_judged_anew_once_the_node_has_it():
    """Nothing is dialled."""
    policy = EgressPolicy([layer([{"allow": "a.test"}])], NetworkFacts(private=("192.0.2.0/24",)))
    named, address = policy.judge_name("a.test", 443), ip_address("192.0.2.1")
    for own in (frozenset(), frozenset([address]), frozenset()):
        assert policy.recall_address(named, address, own).allowed == (not own)


def test_only_bytes_and_repeated_allows_wait_to_be_reported():
    def calls_after(count):
        traffic.take("test")
        calls.clear()
        count()
        return calls

    calls = []
    traffic = TrafficCounter(lambda: calls.append("change"), lambda: calls.append("news"))
    allow = Verdict(Decision.ALLOW, "a.test", 443, "a rule")
    assert calls_after(lambda: traffic.record(allow)) == ["change", "news"]
    for _ in range(2):
        assert calls_after(lambda: traffic.record(allow)) == ["change"]
        assert calls_after(lambda: traffic.for_host("a.test").count_sent(1)) == ["change"]
        assert calls_after(lambda: traffic.for_host("a.test").count_received(1)) == ["change"]
        assert calls_after(lambda: traffic.count_tokens(Tokens(1))) == ["change", "news"]
        for verdict in (Verdict.denial("a.test", 1, "no"), replace(allow, credentials=("key",))):
            assert calls_after(lambda: traffic.record(verdict)) == ["change", "news"]  # noqa: B023


def test_a_deadline_ends_the_reading_of_a_peer_that_always_has_more():
    async def flood(connection, peer, deadline):
        for _ in range(2000):
            peer.send(b"more")
            time.sleep(0.001)  # The loop is busy, so the timer fires with bytes waiting.
            await connection.receive(deadline)

    async def test():
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with contextlib.closing(FairScheduler(Neighbourhood())) as scheduler, ours, theirs:
            connection = Connection(ours, scheduler)
            with pytest.raises(TimeoutError):
                await flood(connection, theirs, scheduler.after(0.02))
            assert await connection.receive(scheduler.after(3600)) == b"more"

    uvloop.run(test())  # The proxy's own loop, which reads sockets before it runs a late timer.
