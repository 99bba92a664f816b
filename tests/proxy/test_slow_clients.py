"""A client that stops within a message is refused. One that is slow to begin the next is served."""

import pytest

from nodeagent.proxy.transport.connection import STALL_SECONDS
from tests.proxy.conftest import allowing
from tests.rigs.nodes import first_output

STALL = """
import socket, ssl
from concurrent.futures import ThreadPoolExecutor
silent = socket.create_connection(("api.test", 443))
def stall(case):
    port, start = case
    peer = socket.create_connection(("127.0.0.1" if port == 61080 else "api.test", port))
    peer.sendall(start)
    try:
        return peer.makefile("rb").read()[:12]
    except ConnectionResetError:
        return b""
print(*ThreadPoolExecutor(9).map(stall, [
    (61080, b"GET http://api.test/ HTTP/1.1\\r\\nHo"), (80, b"GET / HTTP/1.1\\r\\nHo"),
    (443, b"\\x16\\x03\\x01\\x02\\x00\\x01"), (443, b"\\x16\\x03\\x01\\x00\\x04\\x01\\0\\0\\0"),
    (53, b"\\0\\x20half"), (53, b"\\0\\2no"),
]))
ssl.create_default_context().wrap_socket(silent, server_hostname="api.test")
"""


def test_stalled_and_malformed_greetings_are_refused_and_harm_no_neighbour(site, https, http):
    staller = site.client.launch(["python3", "-c", STALL], allowing())
    assert site.out("curl -sSf https://api.test", allowing(inspect=True))
    answers = first_output(staller)
    assert (answers.count(b"HTTP/1.1 400"), answers.count(b"\\x15\\x03")) == (2, 2)
    ended = staller.wait()
    assert ended.usage.egress_denied == 5
    assert ended.outcome.exit_code == 0, "the refusals came no sooner than a silent client's end"
    assert (len(https.requests), http.connections) == (1, 0)


PAUSE = """
import contextlib, socket, ssl, sys, time
from concurrent.futures import ThreadPoolExecutor

def is_served(slow_step):
    def before(step):
        if step == slow_step and sys.argv[1] == "for good":
            while peer.recv(65536):
                pass
            raise EOFError
        time.sleep(float(sys.argv[1]) if step == slow_step else 0)

    def once_heard(operation):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                return operation()
            peer.sendall(outgoing.read())
            incoming.write(data) if (data := peer.recv(65536)) else incoming.write_eof()

    context, incoming, outgoing = ssl.create_default_context(), ssl.MemoryBIO(), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2" if slow_step == "preface" else "http/1.1"])
    tls = context.wrap_bio(incoming, outgoing, server_hostname="api.test")
    peer = socket.create_connection(("127.0.0.1", 61080))
    with contextlib.suppress(EOFError, OSError):
        before("connect")
        peer.sendall(b"CONNECT api.test:443 HTTP/1.1\\r\\n\\r\\n")
        peer.recv(99)
        before("hello")
        once_heard(tls.do_handshake)
        before("finished")
        peer.sendall(outgoing.read())
        before("request")
        before("preface")
        if slow_step == "preface":
            settings, ping = b"\\0\\0\\0\\4" + bytes(5), b"\\0\\0\\x08\\6" + bytes(5) + b"200 OK!!"
            tls.write(b"PRI * HTTP/2.0\\r\\n\\r\\nSM\\r\\n\\r\\n" + settings + ping)
        else:
            tls.write(b"GET / HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n")
        return any(b"200 OK" in data for data in iter(lambda: once_heard(tls.read), b""))

steps = sys.argv[2:]
print(*(step for step, served in zip(steps, ThreadPoolExecutor(9).map(is_served, steps)) if served))
"""
STEPS = ["connect", "hello", "finished", "request", "preface", "none"]


def test_a_client_may_be_slow_to_take_each_step(site, https):
    """As one is that loads its trusted roots under a CPU cap."""
    served = site.python(PAUSE, allowing(inspect=True), STALL_SECONDS + 3, *STEPS)
    assert served.split() == STEPS


@pytest.mark.soak
def test_a_client_that_never_takes_its_next_step_is_dropped(site, https):
    result = site.client.run(["python3", "-c", PAUSE, "for good", *STEPS], allowing(inspect=True))
    assert result.stdout == b"none\n", result
    assert [each.reason for each in result.egress if not each.allowed] == [
        "the client's TLS handshake took more than 60 s"
    ]


LATE_HELLO = """
import socket, ssl, urllib.request
peer = socket.create_connection(("127.0.0.1", 61080))
peer.sendall(b"CONNECT api.test:443 HTTP/1.1\\r\\n\\r\\n")
peer.recv(99)
urllib.request.urlopen("https://api.test")  # The origin takes its connections in order.
peer = ssl.create_default_context().wrap_socket(peer, server_hostname="api.test")
peer.sendall(b"GET / HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n")
print(peer.recv(12).decode())
"""


def test_an_origin_that_tired_of_waiting_is_dialled_again(site, https, either_way):
    takes_it = iter([False, True, True])
    https.verify_request = lambda *_: next(takes_it)
    assert site.python(LATE_HELLO, either_way) == "HTTP/1.1 200"
