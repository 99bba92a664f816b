"""Each of the proxy's deadlines fires, and a control shows that nothing else ended the wait.

So that no test races a clock, a deadline is either SHORT or out of reach. A test in which one
fires never takes the step that is waited for. Its control takes that step after a pause.
"""

import contextlib
import socket
import ssl
import time

import dnslib
import pytest
from msgspec.structs import asdict

from nodeagent.ipc.proxy import Configure, Deadlines, NetworkFacts
from nodeagent.model.listeners import RESOLVER
from nodeagent.model.plan import PlannedCredential
from nodeagent.model.upstream import Upstream
from tests.proxy.conftest import ADDRESS, SECRET, SHORT, SPARE_PORT
from tests.proxy.standalone import StandaloneProxy
from tests.rigs.network import Resolver, fresh_network, serve_address
from tests.rigs.nodes import PATIENCE, eventually
from tests.rigs.origins import RawOrigin, WebOrigin, read_head

NAMED_PORT = [{"allow": f"api.test:{SPARE_PORT}"}]
CREDENTIALS = {
    "placeholder": PlannedCredential(
        "TOKEN", "vendor", "", ("api.test:80",), ("authorization",), (), True, True
    )
}

GET = b"GET http://api.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
HTTP2_START = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4" + bytes(5)
PING, PONG = (b"\0\0\x08\6%c\0\0\0\0pingpong" % flags for flags in (0, 1))
GOAWAY = b"\0\0\x08\7" + bytes(13)


def test_the_defaults_are_those_in_the_docs():
    assert asdict(Configure(NetworkFacts(), None, b"").deadlines) == {
        "first_byte": 60,
        "client_handshake": 60,
        "first_request": 60,
        "stall": 10,
        "idle": 120,
        "sniff": 0.5,
        "linger": 1,
        "lookup": 15,
        "connect": 20,
        "next_address": 3,
        "attempt_delay": 0.25,
        "new_rules": 5,
        "origin_handshake": 20,
        "drain": 2,
        "whole_body": 120,
        "hold_back": 0.5,
        "cached_secret": 0.1,
    }


def pause():
    time.sleep(4 * SHORT)


def read_to_end(peer):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := peer.recv(65536):
            received += data
    return received


def read_through(peer, ending):
    received = b""
    while not received.endswith(ending):
        byte = peer.recv(1)
        assert byte, received
        received += byte
    return received


def ask(peer, request=GET):
    """Sends a request, and returns the head of the reply."""
    peer.sendall(request)
    return read_head(peer)


def tunnel(proxy, port=443):
    peer = proxy.connect()
    assert ask(peer, b"CONNECT api.test:%d HTTP/1.1\r\n\r\n" % port).startswith(b"HTTP/1.1 200")
    return peer


def secured(proxy, peer, protocol="http/1.1"):
    return proxy.tls_context(protocol).wrap_socket(peer, server_hostname="api.test")


class Handshake:
    """A TLS client that the test takes through its handshake step by step."""

    def __init__(self, proxy):
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = proxy.tls_context().wrap_bio(self._incoming, self._outgoing, False, "api.test")
        with contextlib.suppress(ssl.SSLWantReadError):
            self._tls.do_handshake()
        self.hello = self._outgoing.read()

    def finish_and_ask(self, peer):
        self._drive(peer, self._tls.do_handshake)
        self._tls.write(GET)
        return self._drive(peer, self._tls.read)

    def _drive(self, peer, operation):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return operation()
            peer.sendall(self._outgoing.read())
            data = peer.recv(65536)
            assert data
            self._incoming.write(data)


# A client that is slow to begin. `stall` is short in the controls, since it must not apply yet.


def test_a_client_that_sends_no_first_byte_is_dropped(start, https):
    assert read_to_end(tunnel(start("first_byte"))) == b""
    assert https.requests == []

    peer = tunnel(proxy := start("stall"))
    pause()
    with secured(proxy, peer) as client:
        assert ask(client).startswith(OK)


def test_a_client_that_does_not_finish_its_handshake_is_dropped(start, https):
    peer = tunnel(proxy := start("client_handshake"))
    peer.sendall(Handshake(proxy).hello)
    assert read_to_end(peer).startswith(b"\x16\x03")
    assert eventually(lambda: proxy.denials) == ["the client's TLS handshake took more than 0.05 s"]

    peer = tunnel(proxy := start("stall"))
    peer.sendall((handshake := Handshake(proxy)).hello)
    pause()
    assert handshake.finish_and_ask(peer).startswith(OK)


@pytest.mark.parametrize(
    "protocol", [None, "http/1.1", "h2"], ids=["proxy port", "HTTP/1", "HTTP/2"]
)
def test_a_client_that_sends_no_first_request_is_dropped(start, http, https, protocol):
    def connect(proxy):
        if not protocol:
            return proxy.connect()
        return secured(proxy, proxy.connect_directly("api.test", 443), protocol)

    with connect(start("first_request")) as peer:
        assert read_to_end(peer).endswith(GOAWAY) == (protocol == "h2")

    with connect(start()) as peer:
        pause()
        if protocol == "h2":
            peer.sendall(HTTP2_START + PING)
            assert GOAWAY not in read_through(peer, PONG)
        else:
            assert ask(peer).startswith(OK)


def test_the_deadline_for_a_head_does_not_run_before_the_head_begins(start, https):
    proxy = start("stall")
    with secured(proxy, tunnel(proxy)) as client:
        pause()
        assert ask(client).startswith(OK)


# A client that stops inside a message.


@pytest.mark.parametrize(
    "connect",
    [StandaloneProxy.connect, lambda proxy: tunnel(proxy, 80)],
    ids=["proxy port", "tunnel"],
)
def test_a_client_that_stalls_in_a_head_is_refused(start, http, connect):
    proxy = start("stall")
    assert ask(connect(proxy), GET[:-9]).startswith(b"HTTP/1.1 400")
    assert eventually(lambda: proxy.denials) == [
        "not a valid request: its head took more than 0.05 s"
    ]
    assert http.connections == 0

    peer = connect(start())
    peer.sendall(GET[:-9])
    pause()
    assert ask(peer, GET[-9:]).startswith(OK)


def test_a_client_that_stalls_before_its_protocol_shows_is_refused(start, http):
    proxy = start("stall", "sniff")  # The refusal, too, waits to learn the protocol.
    peer = tunnel(proxy, 80)
    peer.sendall(GET[:2])
    assert read_to_end(peer) == b""
    assert "only HTTP may pass" in eventually(lambda: proxy.denials)[0]

    peer = tunnel(start("sniff"), 80)
    peer.sendall(GET[:2])
    pause()
    assert ask(peer, GET[2:]).startswith(OK)


@pytest.mark.parametrize("size", [1, 50])
def test_a_client_that_stalls_in_its_hello_is_refused(start, https, size):
    peer = tunnel(proxy := start("stall", "sniff"))
    peer.sendall(Handshake(proxy).hello[:size])
    assert read_to_end(peer)[:2] == (b"\x15\x03" if size > 1 else b"")
    assert eventually(lambda: proxy.denials) == ["a malformed ClientHello: it was not finished"]

    peer, handshake = tunnel(proxy := start("sniff")), Handshake(proxy)
    peer.sendall(handshake.hello[:size])
    pause()
    peer.sendall(handshake.hello[size:])
    assert handshake.finish_and_ask(peer).startswith(OK)


def test_a_client_that_stalls_in_a_dns_query_is_dropped(start):
    query = dnslib.DNSRecord.question("api.test").pack()
    framed = len(query).to_bytes(2) + query
    peer = start("stall").connect((RESOLVER, 53))
    peer.sendall(framed[:6])
    assert read_to_end(peer) == b""

    peer = start().connect((RESOLVER, 53))
    peer.sendall(framed[:6])
    pause()
    peer.sendall(framed[6:])
    assert dnslib.DNSRecord.parse(peer.recv(512)[2:]).rr


# A client that is between requests, or has had its last reply.


def test_an_idle_http1_connection_is_closed(start, http):
    peer = start("idle").connect()
    assert ask(peer).startswith(OK)
    assert read_to_end(peer).endswith(b"}")

    peer = start("stall").connect()
    assert ask(peer).startswith(OK)
    pause()
    assert OK in ask(peer)


def test_an_idle_http2_connection_is_closed(start):
    peer = tunnel(start("idle"), 80)
    peer.sendall(HTTP2_START)
    assert read_to_end(peer).endswith(GOAWAY)

    peer = tunnel(start("stall"), 80)
    peer.sendall(HTTP2_START)
    pause()
    peer.sendall(PING)
    assert GOAWAY not in read_through(peer, PONG)


def test_no_deadline_cuts_a_reply_that_is_under_way(start):
    def events(peer):
        read_head(peer)
        pause()
        peer.sendall(OK + b"Content-Type: text/event-stream\r\n\r\ndata: one\n\n")
        pause()
        peer.sendall(b"data: two\n\n")

    racing = {"first_request", "connect"}  # These run before the request has reached the origin.
    with RawOrigin(events, ADDRESS, 80):
        peer = start(*asdict(Deadlines()).keys() - racing).connect()
        assert ask(peer).startswith(OK)
        assert read_to_end(peer) == b"data: one\n\ndata: two\n\n"


def test_a_refused_client_that_does_not_close_is_closed(start):
    def refused(proxy):
        peer = proxy.connect()
        assert ask(peer).startswith(b"HTTP/1.1 403")
        assert b"no rule allows" in read_to_end(peer)
        return peer

    def is_closed(peer):
        try:
            peer.sendall(b"more")
        except ConnectionError:
            return True
        return False

    peer = refused(start("linger", rules=[]))
    eventually(lambda: is_closed(peer))

    peer = refused(start(rules=[]))
    for _ in range(2):  # Only the second write would see a reset.
        pause()
        assert not is_closed(peer)


# First bytes that do not yet show a protocol.


def test_on_a_named_port_bytes_that_never_become_a_request_are_tunnelled(start):
    with RawOrigin(lambda peer: peer.sendall(peer.recv(100)), ADDRESS, SPARE_PORT):
        peer = tunnel(start("sniff", rules=NAMED_PORT), SPARE_PORT)
        peer.sendall(b"GE")
        assert read_to_end(peer) == b"GE"

        peer = tunnel(start(rules=NAMED_PORT), SPARE_PORT)
        peer.sendall(b"GE")
        pause()
        assert ask(peer, b"T / HTTP/1.1\r\nHost: other.test\r\n\r\n").startswith(b"HTTP/1.1 403")


def test_a_denied_client_that_stays_silent_is_reset(start):
    with pytest.raises(ConnectionResetError):
        start("sniff").connect_directly("api.test", 81).recv(1)

    peer = start().connect_directly("api.test", 81)
    pause()
    assert ask(peer).startswith(b"HTTP/1.1 403")


# A resolver, an origin or an upstream proxy that does not answer.


def test_a_lookup_that_gets_no_answer_fails(root, start):
    with fresh_network():
        serve_address("10.20.0.5")
        resolver = Resolver({"api.test": ["10.20.0.5"]}, root.directory())
        network = {"pinned": {}, "private": ("10.20.0.0/16",), "before": resolver.before}
        origin, hasty, patient = (
            WebOrigin("0.0.0.0", 80),
            start("lookup", **network),
            start(**network),
        )
    with origin:
        assert ask(patient.connect()).startswith(OK)
        resolver.asked.clear()
        resolver.ignores = "api.test"
        assert b"502 Bad Gateway: cannot look up api.test: timed out" in ask(hasty.connect())
        eventually(lambda: "api.test" in resolver.asked)
        assert origin.connections == 1


@contextlib.contextmanager
def full_listener(address, family=socket.AF_INET):
    """Yields a listener that takes no connection until the one in its backlog is accepted."""
    with (
        socket.create_server(address, family=family, backlog=0) as listener,
        socket.socket(family) as filler,
    ):
        listener.settimeout(PATIENCE)
        filler.connect(address)
        yield listener


def make_room_and_serve(listener, client):
    """Sends a request while the listener is full, and returns the head of the late reply."""
    client.sendall(GET)
    pause()
    listener.accept()[0].close()
    with listener.accept()[0] as peer:
        assert read_head(peer).startswith(b"GET ")
        peer.sendall(OK + b"\r\n")
    return read_head(client)


def test_a_connection_that_is_not_accepted_fails(start):
    with full_listener((ADDRESS, 80)) as listener:
        assert b"cannot connect to %s:80: timed out" % ADDRESS.encode() in ask(
            start("connect").connect()
        )
        assert make_room_and_serve(listener, start("next_address").connect()).startswith(OK)


def test_an_address_that_does_not_answer_gives_way_to_the_next(start):
    second = ADDRESS.replace("127.1.", "127.2.", 1)
    pinned = {"api.test": (ADDRESS, second)}
    with full_listener((ADDRESS, 80)) as listener, WebOrigin(second, 80) as spare:
        assert ask(start("next_address", pinned=pinned).connect()).startswith(OK)
        assert make_room_and_serve(listener, start(pinned=pinned).connect()).startswith(OK)
        assert spare.connections == 1


def test_an_upstream_proxy_that_does_not_accept_fails(root, start):
    path = str(root.directory() / "upstream")
    chained = {"upstream": Upstream(path, None), "upstream_resolves": True, "pinned": {}}
    with full_listener(path, socket.AF_UNIX) as listener:
        reply = ask(start("connect", **chained).connect())
        assert b"cannot reach the upstream proxy: timed out" in reply
        assert make_room_and_serve(listener, start(**chained).connect()).startswith(OK)


def test_an_upstream_proxy_that_does_not_answer_fails(start):
    def slow(peer):
        read_head(peer)
        pause()
        peer.sendall(OK + b"\r\n")
        read_head(peer)
        peer.sendall(OK + b"\r\n")

    with RawOrigin(read_to_end) as silent:
        reply = ask(start("connect", upstream=Upstream("127.0.0.1", silent.port)).connect())
        assert b"cannot connect to %s:80: timed out" % ADDRESS.encode() in reply
    with RawOrigin(slow) as upstream:
        assert ask(start(upstream=Upstream("127.0.0.1", upstream.port)).connect()).startswith(OK)


def test_an_origin_that_does_not_finish_its_handshake_fails(start, pki):
    def slow(peer):
        pause()
        with pki.server_context().wrap_socket(peer, server_side=True) as server:
            read_head(server)
            server.sendall(OK + b"Content-Length: 0\r\n\r\n")

    request, hung_up = GET.replace(b"http:", b"https:"), []
    with RawOrigin(lambda peer: hung_up.append(read_to_end(peer)), ADDRESS, 443):
        reply = ask(start("origin_handshake").connect(), request)
        assert b"502 Bad Gateway: TLS with api.test failed: timed out" in reply
        assert eventually(lambda: hung_up)[0].startswith(b"\x16\x03")
    with RawOrigin(slow, ADDRESS, 443):
        assert ask(start().connect(), request).startswith(OK)


# Secrets.

WITH_LOGIN = GET[:-2] + b"Authorization: placeholder\r\n\r\n"


def test_websocket_bytes_that_only_begin_as_a_secret_are_released(start):
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"

    def echo(peer):
        read_head(peer)
        peer.sendall(b"HTTP/1.1 101 OK\r\n" + upgrade)
        while data := peer.recv(100):
            peer.sendall(data)

    def half_sent(proxy):
        peer = proxy.connect()
        assert ask(peer, WITH_LOGIN[:-2] + upgrade).startswith(b"HTTP/1.1 101")
        peer.sendall(b"<" + SECRET[:3].encode())
        assert peer.recv(1) == b"<"
        return peer

    with RawOrigin(echo, ADDRESS, 80):
        assert half_sent(start("hold_back", credentials=CREDENTIALS)).recv(9) == SECRET[:3].encode()

        peer = half_sent(start(credentials=CREDENTIALS))
        pause()
        peer.sendall(SECRET[3:].encode() + b">")
        assert read_through(peer, b">") == b"*" * len(SECRET) + b">"


def test_a_cached_secret_expires(start, http):
    def fetches_after_a_request(proxy):
        with proxy.connect() as peer:
            assert ask(peer, WITH_LOGIN).startswith(OK)
        assert http.requests.pop()["headers"]["Authorization"] == SECRET
        return proxy.secret_requests

    hasty = start("cached_secret", credentials=CREDENTIALS)
    eventually(lambda: fetches_after_a_request(hasty) == 2)

    patient = start(credentials=CREDENTIALS)
    assert fetches_after_a_request(patient) == 1
    pause()
    assert fetches_after_a_request(patient) == 1
