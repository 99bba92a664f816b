"""What a client sends first may be malformed, or may come late. See also test_deadlines.py."""

from tests.proxy.conftest import allowing

MALFORMED = r"""
import socket
for port, start in ((443, b"\x16\x03\x01\x00\x04\x01\0\0\0"), (53, b"\0\2no")):
    peer = socket.create_connection(("api.test", port))
    peer.sendall(start)
    print(peer.makefile("rb").read()[:2])
"""
STALLED = r"""
import socket, urllib.request
held = []
for port, start in ((80, b"GET / HTTP/1.1\r\nHo"), (443, b"\x16\x03\x01\x02\x00\x01"), (53, b"\0")):
    held.append(socket.create_connection(("api.test", port)))
    held[-1].sendall(start)
print(urllib.request.urlopen("https://api.test").status)
"""


def test_a_malformed_greeting_is_refused(site, https):
    result = site.client.run(["python3", "-c", MALFORMED], allowing())
    assert result.stdout.split() == [rb"b'\x15\x03'", b"b''"], result.stderr
    assert [each.reason for each in result.egress] == [
        "a malformed ClientHello: a field runs past its end",
        "not a DNS query",
    ]
    assert site.out("curl -sSf https://api.test", allowing())
    assert len(https.requests) == 1


def test_stalled_greetings_hold_up_no_other_connection(site, https, http):
    assert site.python(STALLED, allowing(inspect=True)) == "200"
    assert (len(https.requests), http.connections) == (1, 0)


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
