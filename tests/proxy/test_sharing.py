"""What one sandbox makes the proxy do is bounded, and holds up no other.

The tests look at the order of events, at counts and at CPU time, and never at the clock.
"""

import asyncio
import contextlib
import functools
import itertools
import select
import socket
import time
from pathlib import Path

import h2.exceptions
import hpack
import msgspec
import pytest
from hyperframe.frame import ContinuationFrame, HeadersFrame, SettingsFrame

from benchmarks.rules import SHAPES
from nodeagent.ipc.proxy import EncodedLayer, ReplaceRules
from nodeagent.ipc.secrets import SecretValue
from nodeagent.model.listeners import PROXY_PORT
from nodeagent.model.plan import EgressLayer
from nodeagent.policy import layers
from nodeagent.policy.steps import finish
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.http.http2_endpoint import Http2Endpoint
from nodeagent.proxy.inbound.listeners import ASSURED_CONNECTIONS, MAX_GROWING_CLIENTS
from nodeagent.proxy.parsers import http1
from nodeagent.proxy.service.layers import LayerStore
from nodeagent.proxy.transport import scheduler as scheduling
from nodeagent.proxy.transport.connection import Connection
from nodeagent.proxy.transport.scheduler import FairScheduler
from tests.policy.test_cost import rules_of
from tests.proxy.conftest import ADDRESS, SPARE_PORT
from tests.proxy.test_deadlines import (
    CREDENTIALS,
    GET,
    HTTP2_START,
    NAMED_PORT,
    OK,
    ask,
    read_to_end,
    tunnel,
)
from tests.proxy.test_dialling import run_with_scheduler, settle
from tests.rigs.nodes import eventually

ALLOW = {"allow": "api.test"}


@functools.cache
def large(size=20_000):
    """Returns layers that are slow to compile, and that allow api.test."""
    return layers.encoded([EgressLayer("request", rules_of([*SHAPES["ports"](size), ALLOW]))])


def small(*rules):
    return (EgressLayer("request", rules_of(rules)),)


def has_answer(peer):
    return bool(select.select([peer], [], [], 0)[0])


def test_a_neighbour_and_the_supervisor_are_served_while_rules_are_compiled(start, http):
    proxy = start()
    assert ask(proxy.connect()).startswith(OK)
    proxy.add("busy", large())
    (waiting := proxy.connect(sandbox="busy")).sendall(GET)
    proxy.wait_for(proxy.ask("busy"))
    assert ask(proxy.connect()).startswith(OK)
    assert not has_answer(waiting)
    assert ask(waiting, b"").startswith(OK)


def test_a_change_is_confirmed_once_it_holds_and_delays_no_other_answer(start, http):
    proxy = start()
    proxy.add("busy", small(ALLOW))
    kept = proxy.connect(sandbox="busy")
    assert ask(kept).startswith(OK)
    denying = (*small({"allow": "other.test"}), msgspec.structs.replace(large()[0], name="agent"))
    proxy.send(ReplaceRules("busy", denying, {}))
    changed, other = proxy.ask("busy"), proxy.ask("test")
    proxy.wait_for(changed)
    assert proxy.answered == [other, changed]
    read_to_end(kept)
    assert b" 403 " in ask(proxy.connect(sandbox="busy"))


def test_a_halt_does_not_wait_for_rules_to_be_compiled(start, http):
    def cpu_until(done):
        proxy = start()
        assert ask(proxy.connect()).startswith(OK)
        before = sum(proxy.process.cpu_times()[:2])
        proxy.add("busy", large())
        done(proxy)
        return sum(proxy.process.cpu_times()[:2]) - before

    halted = cpu_until(lambda proxy: proxy.wait_for(proxy.ask()))
    assert halted < cpu_until(lambda proxy: ask(proxy.connect(sandbox="busy"))) / 3


@pytest.mark.parametrize("is_overdue", [True, False])
def test_a_sandbox_whose_new_rules_are_overdue_is_cut_off_until_they_hold(start, http, is_overdue):
    proxy = start(*["new_rules"] * is_overdue)
    kept = proxy.connect()
    assert ask(kept, GET.replace(b"GET", b"HEAD")).startswith(OK)
    proxy.send(ReplaceRules("test", large(), {}))
    proxy.wait_for(proxy.ask("test"))
    assert has_answer(kept) == is_overdue
    assert any("took over the limit" in reason for reason in proxy.denials) == is_overdue
    assert ask(proxy.connect()).startswith(OK)


def test_of_two_changes_the_later_holds_even_if_it_is_ready_first(start, http):
    proxy = start()
    assert ask(proxy.connect()).startswith(OK)
    proxy.send(ReplaceRules("test", large(), {}))
    proxy.send(ReplaceRules("test", small(), {}))
    proxy.add("same", large())
    assert ask(proxy.connect(sandbox="same")).startswith(OK)
    assert b" 403 " in ask(proxy.connect())


def test_a_neighbour_is_served_while_a_request_is_judged(start, http):
    globs = [f"/**/{n}/**/{'a' * 900}b" for n in range(250)]
    path = "".join(f"/{n}" for n in range(250)) + "/" + "a" * 7000
    proxy = start()
    proxy.add("busy", small({"deny": "api.test", "paths": globs}, ALLOW))
    assert ask(proxy.connect(sandbox="busy")).startswith(OK)
    slow = [proxy.connect(sandbox="busy") for _ in range(3)]
    for peer in slow:
        peer.sendall(GET.replace(b"test/ ", b"test%s " % path.encode()))
    for _ in range(3):
        assert ask(proxy.connect()).startswith(OK)
    assert not all(map(has_answer, slow))
    assert all(ask(peer, b"").startswith(OK) for peer in slow)


def test_a_layer_is_compiled_once_for_all_the_sandboxes_that_have_it():
    def steps(name, size):
        return sum(1 for _ in store.compiling(EncodedLayer(name, large(size)[0].rules)))

    store = LayerStore()
    assert steps("agent", 300) > 300 > 5 > steps("agent", 300)
    assert steps("request", 200) == steps("request", 200) > 200  # No sandbox has it any more.
    layer = EncodedLayer("request", large(200)[0].rules)
    abandoned, second, third = (store.compiling(layer) for _ in range(3))
    for waiting in (abandoned, second, third):
        assert len([*itertools.islice(waiting, 50)]) == 50
    abandoned.close()
    assert finish(second) is finish(third)


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.mark.parametrize(
    ("seconds", "has_neighbour", "is_paused"),
    [(0.07, True, True), (0.07, False, False), (0.01, True, False)],
)
def test_a_sandbox_that_takes_long_steps_is_paused(monkeypatch, seconds, has_neighbour, is_paused):
    async def test(busy):
        async def step():
            burn(seconds)

        with contextlib.ExitStack() as stack:
            if has_neighbour:
                quiet = stack.enter_context(contextlib.closing(FairScheduler(busy.neighbourhood)))
            await busy.spawn(step())
            ours, theirs = map(stack.enter_context, socket.socketpair())
            theirs.send(b"x")
            waits = [*map(asyncio.create_task, (busy.enter(), busy.readable(ours.fileno())))]
            await settle()
            assert [each.done() for each in waits] == [not is_paused] * 2
            if has_neighbour:
                await quiet.enter()
            if is_paused:
                busy._unpause()
            await asyncio.gather(*waits)

    monkeypatch.setattr(scheduling, "_PAUSE_FACTOR", 1e6)
    run_with_scheduler(test)


def test_a_sandbox_with_much_sliced_work_has_one_place_in_the_queue(monkeypatch):
    async def test(crowded):
        order = []

        def work(name):
            yield
            order.append(name)

        with contextlib.closing(FairScheduler(crowded.neighbourhood)) as quiet:
            crowd = (crowded.in_slices(work("crowd")) for _ in range(20))
            await asyncio.gather(*crowd, quiet.in_slices(work("quiet")))
        assert order.index("quiet") <= 1

    monkeypatch.setattr(scheduling, "_SLICE_SECONDS", 0)
    run_with_scheduler(test)


def test_a_sandbox_gets_its_first_connections_when_others_hold_all_they_may(start, http):
    proxy = start(before=["prlimit", "--nofile=200"])
    proxy.add("greedy", small(ALLOW))
    held = [proxy.connect(sandbox="greedy") for _ in range(100)]
    for peer in held:
        peer.sendall(GET)
    eventually(lambda: sum(map(has_answer, held)) == 60)
    for _ in range(ASSURED_CONNECTIONS):
        assert ask(proxy.connect()).startswith(OK)
    assert sum(map(has_answer, held)) == 60
    for peer in held:
        assert ask(peer, b"").startswith(OK)
        peer.close()


def test_a_sandbox_has_one_request_for_a_secret_at_a_time():
    async def test(_):
        asked, answered = [], asyncio.Event()

        async def fetch(name, _):
            asked.append(name)
            await answered.wait()
            return SecretValue(0, b"value")

        credentials = SandboxCredentials({}, fetch)
        values = asyncio.gather(*(credentials.value(f"s{n}") for n in range(50)))
        await settle()
        assert len(asked) == 1
        answered.set()
        assert [each.value for each in await values] == [b"value"] * 50

    run_with_scheduler(test)


HEAD = [(":method", "GET"), (":scheme", "https"), (":authority", "a.test"), (":path", "/")]
BLOCK = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*each) for each in HEAD])


def http2_server(scheduler):
    with socket.socket() as unused:
        server = Http2Endpoint(Connection(unused, scheduler), print, print, is_origin=False).h2
    server.receive_data(HTTP2_START)
    return server


def header_frames(stream, block):
    pieces = [block[start : start + 16384] for start in range(0, len(block), 16384)]
    frames = [HeadersFrame(stream, pieces[0], flags=["END_STREAM"])]
    frames += [ContinuationFrame(stream, piece) for piece in pieces[1:]]
    frames[-1].flags.add("END_HEADERS")
    return b"".join(frame.serialize() for frame in frames)


def test_an_http2_peer_cannot_make_the_connections_state_grow():
    async def test(scheduler):
        server = http2_server(scheduler)
        for n in range(100):
            table = {SettingsFrame.HEADER_TABLE_SIZE: n if n % 2 == 0 else 2**30}
            unknown = {SettingsFrame.INITIAL_WINDOW_SIZE: 1000 + n, 100 + n: 1}
            server.receive_data(SettingsFrame(0, table | unknown).serialize())
        assert server.remote_settings.initial_window_size == 1099
        assert len(server.remote_settings) < 10
        assert server.encoder.table_size_changes == [0, 4096]
        for stream in range(1, 2 * 1100, 2):
            server.receive_data(header_frames(stream, BLOCK))
            server.reset_stream(stream)
        assert len(server._closed_streams) == 1000

    run_with_scheduler(test)


def test_a_header_block_that_is_slow_to_decode_is_refused_unread():
    async def test(scheduler):
        assert http2_server(scheduler).receive_data(header_frames(1, b"\x20\x3f\x01" + BLOCK))
        for block in (b"\x20\x3f\x01\x20" + BLOCK, BLOCK + b"\xff" * http1.MAX_HEAD):
            with pytest.raises(h2.exceptions.DenialOfServiceError):
                http2_server(scheduler).receive_data(header_frames(1, block))

    run_with_scheduler(test)


def test_a_large_header_is_passed_on_without_the_slow_huffman_code():
    async def test(scheduler):
        (server := http2_server(scheduler)).receive_data(header_frames(1, BLOCK))
        server.send_headers(1, [(b":status", b"200"), (b"large", b"z" * 10_000)])
        assert b"z" * 10_000 in server.data_to_send()

    run_with_scheduler(test)


CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n" + b"1\r\nx\r\n" * 20_000 + b"0\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "total"),
    [
        (b"POST / HTTP/1.1\r\n" + CHUNKED, 20_002),
        (OK + CHUNKED, 20_002),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 5000, 10_000),
    ],
    ids=["request", "reply", "interim replies"],
)
def test_tiny_pieces_of_http_are_parsed_a_few_at_a_time_and_none_is_lost(data, total):
    parser, counts = http1.Parser(requests=data.startswith(b"POST")), []
    while data:
        data = parser.feed_one_message(data)
        counts.append(len([*iter(parser.next_event, None)]))
    assert max(counts) < 3000
    assert sum(counts) == total


def test_placeholders_cannot_make_a_head_grow_without_bound(start, http):
    proxy = start(credentials=CREDENTIALS)
    few, many = (b"Authorization: %s\r\n\r\n" % (b"placeholder" * n) for n in (50, 5500))
    assert ask(proxy.connect(), GET[:-2] + few).startswith(OK)
    assert b"over the limit of 131072 bytes" in ask(proxy.connect(), GET[:-2] + many)
    assert len(http.requests) == 1


def test_the_kernel_holds_little_for_further_clients_that_do_not_read(start):
    def flood(sender):
        """Sends until nothing more is taken."""
        sender.settimeout(0.3)
        with contextlib.suppress(TimeoutError):
            for _ in range(1000):
                sender.sendall(bytes(65536))

    with socket.create_server((ADDRESS, SPARE_PORT)) as listener:
        proxy = start(rules=NAMED_PORT)
        for _ in range(MAX_GROWING_CLIENTS):
            proxy.connect()
        tunnel(proxy, SPARE_PORT)
        with listener.accept()[0] as origin:
            flood(origin)
            with proxy.network():
                assert 0 < most_unsent(PROXY_PORT) < 1_000_000
        with socket.create_connection((ADDRESS, SPARE_PORT)), listener.accept()[0] as control:
            flood(control)
            assert most_unsent(SPARE_PORT) > 1_000_000


def most_unsent(local_port):
    tables = Path("/proc/thread-self/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines())
    return max(int(row[4][:8], 16) for row in rows if row[1].endswith(f":{local_port:04X}"))
