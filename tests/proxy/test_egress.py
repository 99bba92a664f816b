"""Real clients in real sandboxes, against servers that the test starts."""

import contextlib
import hashlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.status import Verdict
from tests.conftest import CONFIG
from tests.rigs.nodes import Node, eventually
from tests.rigs.origins import RawOrigin, WebOrigin

CURL = "curl -sS --max-time 60"
TALK = """
import socket, sys
peer = socket.socket(socket.AF_UNIX)
peer.connect("/run/nodeagent/proxy.sock")
peer.sendall(sys.stdin.buffer.read())
if "half-close" in sys.argv:
    peer.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(peer.makefile("rb").read())
"""


def talk(node, spec, text, *options):
    """Sends bytes to the proxy's Unix socket, and reads until it closes."""
    return node.client.run(["python3", "-c", TALK, *options], spec, stdin=text.encode("latin-1"))


@pytest.mark.parametrize("flag", ["", "--proxytunnel"], ids=["plain", "CONNECT"])
def test_an_allowed_host_is_reached_and_another_is_not(any_node, origin, flag):
    script = f"{CURL} {flag} {origin.url()}; echo; {CURL} -i {flag} {origin.url('other.test')}"
    result = any_node.sh(script, origin.spec())
    reached, refused = result.stdout.decode().split("\n", 1)
    reason = f"no rule allows other.test:{origin.port}"
    assert json.loads(reached)["headers"]["Host"] == f"api.test:{origin.port}"
    assert refused.startswith(f"HTTP/1.1 403 Forbidden: {reason}\r\nX-Nodeagent-Reason: {reason}")
    assert origin.connections == 1
    assert [(each.verdict, each.host, each.port) for each in result.egress] == [
        ("allow", "api.test", origin.port),
        ("deny", "other.test", origin.port),
    ]
    assert result.usage.egress_sent_bytes > 0
    assert result.usage.egress_received_bytes > len(reached)


def test_with_no_rule_everything_is_denied(node, origin):
    for spec in (None, {"egress": []}):
        error = json.loads(node.out(f"{CURL} {origin.url()}", spec))["error"]
        assert error["message"] == f"nodeagent: no rule allows api.test:{origin.port}"
    assert origin.connections == 0


def test_a_wildcard_covers_any_depth_but_not_its_own_domain(node, origin):
    hosts = ["a.wild.test", "DEEP.a.wild.test.", "wild.test"]
    script = "; ".join(f"{CURL} -o /dev/null -w '%{{http_code}} ' {origin.url(h)}" for h in hosts)
    assert node.out(script, origin.spec("*.wild.test")) == "200 200 403"


def test_an_origin_on_ipv6(node):
    with WebOrigin("::1") as origin:
        node.out(f"{CURL} -f {origin.url('six.test')}", origin.spec("six.test"))
        assert origin.connections == 1


def test_one_sandboxs_rules_do_not_serve_another(node, origin):
    fetch = ["curl", "-sf", origin.url()]
    with node.client.launch(spec=origin.spec()) as allowed, node.client.launch() as denied:
        assert allowed.exec(fetch).exit_code == 0
        assert [verdict.verdict for verdict in denied.exec(fetch).egress] == ["deny"]
    assert origin.connections == 1


def test_there_is_no_way_out_but_the_proxy(any_node, origin):
    program = """
import socket, sys
print(*(name for _, name in socket.if_nameindex()))
for family, address in ((socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))), (1, "\\0host-only")):
    print(socket.socket(family).connect_ex(address) == 0)
"""
    with socket.create_server("\0host-only", family=socket.AF_UNIX):
        outside = subprocess.check_output([sys.executable, "-c", program, str(origin.port)])
        inside = any_node.python(program, origin.spec(), origin.port)
    assert outside.split()[-2:] == [b"True", b"True"]  # Other tests may have added links here.
    assert inside.split() == ["lo", "False", "False"]


def test_with_socket_only_nothing_listens_inside_and_the_socket_works(any_node, origin):
    listeners = "tail -qn +2 /proc/net/{tcp,tcp6,udp,udp6} | wc -l; env | grep -ci '^http.*proxy'"
    spec = origin.spec(socket_only=True)
    assert any_node.sh(listeners, spec).stdout.split() == [b"0", b"0"]
    assert b"0" not in any_node.sh(listeners).stdout.split()
    request = f"GET {origin.url()} HTTP/1.0\r\n\r\n"
    assert talk(any_node, spec, request).stdout.startswith(b"HTTP/1.1 200")
    assert talk(any_node, {"socket_only": True}, request).stdout.startswith(b"HTTP/1.1 403")


def test_loopback_needs_a_pinned_name_and_the_supervisor_is_never_reached(node, origin):
    metrics = f"api.test:{node.metrics_port}"
    targets = [f"127.0.0.1:{origin.port}", f"localhost:{origin.port}", metrics]
    script = "; ".join(f"{CURL} --noproxy '' http://{target}/metrics" for target in targets)
    result = node.sh(script, {"egress": [{"allow": target} for target in targets]})
    assert [verdict.verdict for verdict in result.egress] == ["deny"]
    assert "the supervisor's own listener" in result.egress[0].reason
    assert origin.connections == 0


def test_the_nodes_rules_bound_the_requests(root, origin):
    with Node(root, CONFIG | origin.spec("other.test")) as node:
        urls = [origin.url(host) for host in ("api.test", "other.test")]
        result = node.client.run(["curl", *urls], origin.spec("*.test"))
    assert result.egress[0].reason == f"no node rule allows api.test:{origin.port}"
    assert result.egress[1].allowed
    assert origin.connections == 1


def test_every_request_on_a_connection_is_judged(node, origin):
    def get(host, header=None):
        return f"GET {origin.url(host)} HTTP/1.1\r\nHost: {header or host}\r\n\r\n"

    for last in (get("other.test"), get("api.test", "other.test")):
        result = talk(node, origin.spec(), get("api.test") * 2 + last)
        assert result.stdout.count(b"HTTP/1.1 200") == 2
        assert result.stdout.count(b"HTTP/1.1 403") == 1
        assert [verdict.count for verdict in result.egress] == [2, 1]
    assert (origin.connections, len(origin.requests)) == (2, 4)


@pytest.mark.parametrize(
    "text",
    [
        "\x16\x03\x01\x02\x00",
        "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "GET {url} HTTP/1.1\r\n\r\n",
        "GET {url} HTTP/1.1\r\nHost: api.test\r\nHost: other.test\r\n\r\n",
        "GET http://api.test:{port}@other.test/ HTTP/1.1\r\nHost: api.test\r\n\r\n",
        "CONNECT api.test HTTP/1.1\r\n\r\n",
        "CONNECT 0xc0.0.2.1:{port} HTTP/1.1\r\n\r\n",
        "PUT {url} HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n",
        "PUT {url} HTTP/1.1\r\nHost: api.test\r\nContent-Length: 1\r\n"
        "Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        pytest.param("GET {url} HTTP/1.1\r\nHost: api.test\r\nX: " + "x" * 200_000, id="endless"),
    ],
)
def test_a_malformed_request_is_refused_and_reaches_no_one(node, origin, text):
    result = talk(node, origin.spec(), text.format(url=origin.url(), port=origin.port))
    assert result.stdout.startswith(b"HTTP/1.1 400")
    assert [verdict.verdict for verdict in result.egress] == ["deny"]
    assert origin.connections == 0


@pytest.mark.parametrize("flags", ["", "-H 'Transfer-Encoding: chunked'", "--proxytunnel"])
def test_a_large_upload_arrives_whole(node, origin, flags):
    script = f"head -c 30M /dev/urandom >f; sha256sum <f; {CURL} {flags} -T f {origin.url()}"
    digest = node.out(script, origin.spec()).split()[0]
    assert origin.requests[0]["sha256"] == digest


def test_head_and_proxy_headers(node, origin):
    node.out(f"{CURL} -I -U a:b -H 'X-Kept: 1' {origin.url()} {origin.url()}", origin.spec())
    assert (origin.connections, len(origin.requests)) == (1, 2)
    assert set(origin.requests[0]["headers"]) == {"Host", "User-Agent", "Accept", "X-Kept"}


def test_a_tunnel_carries_early_bytes_a_greeting_and_a_half_close(node):
    def digest_server(connection):
        connection.sendall(b"hello ")
        connection.sendall(
            hashlib.file_digest(connection.makefile("rb"), "md5").hexdigest().encode()
        )

    with RawOrigin(digest_server) as origin:
        text = f"CONNECT api.test:{origin.port} HTTP/1.1\r\n\r\nearly"
        reply = talk(node, origin.spec(), text, "half-close").stdout
    assert reply.endswith(b"\r\n\r\nhello " + hashlib.md5(b"early").hexdigest().encode())


@pytest.mark.parametrize(
    ("reply", "status", "output"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nuntil the end", 0, b"until the end"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", 0, b"ok"),
        (b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", 0, b"ok"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", 1, b""),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n", 1, b""),
        (b"nonsense\r\n\r\n", 1, b""),
        (b"", 1, b""),
    ],
)
def test_a_reply_passes_and_a_broken_one_is_seen_as_broken(node, reply, status, output):
    def answer(connection):
        connection.recv(4096)
        connection.sendall(reply)

    with RawOrigin(answer) as origin:
        result = node.sh(f"{CURL} -f {origin.url()} -o f && cat f || exit 1", origin.spec())
    assert (result.exit_code, result.stdout, origin.connections) == (status, output, 1)


def test_an_origin_that_is_down_gives_502(node):
    with WebOrigin() as origin:
        pass
    assert "502 Bad Gateway: cannot connect" in node.out(f"{CURL} -i {origin.url()}", origin.spec())


def test_a_denial_appears_while_the_command_runs(node):
    with contextlib.closing(node.client.stream(["sh", "-c", "curl -s a.test; sleep 1000"])) as run:
        verdict = next(event for event in run if isinstance(event, Verdict))
        assert [info.state for info in node.client.sandboxes()] == ["running"]
    assert (verdict.verdict, verdict.host) == ("deny", "a.test")


def test_a_flood_of_denials_is_counted_and_hides_no_allow(node, origin):
    script = f"{CURL} 'http://[1-1100].flood.test/' >/dev/null; {CURL} {origin.url()}"
    result = node.sh(script, origin.spec())
    assert (result.usage.egress_denied, len(result.egress)) == (1100, 1001)
    assert result.egress[-1].allowed


def test_connections_are_capped_for_each_sandbox(node, origin):
    program = """
import socket, sys
peers = [socket.create_connection(("127.0.0.1", 61080)) for _ in range(300)]
for peer in peers:
    peer.sendall(b"CONNECT api.test:%s HTTP/1.1\\r\\n\\r\\n" % sys.argv[1].encode())
input()
for peer in peers[:100]:
    peer.close()
print({peer.recv(12) for peer in peers[100:]})
"""
    release = threading.Event()

    def stdin():
        release.wait()
        yield b"\n"

    with ThreadPoolExecutor() as pool:
        command = ["python3", "-c", program, str(origin.port)]
        hog = pool.submit(node.client.run, command, origin.spec(), stdin=stdin())
        eventually(lambda: origin.connections >= 256)
        node.out(f"{CURL} -f {origin.url()}", origin.spec())
        connections = origin.connections
        release.set()
    assert connections == 257
    assert hog.result().stdout == b"{b'HTTP/1.1 200'}\n"


HTTP2_CLIENTS = r"""
import socket, sys
def connect():
    peer = socket.create_connection(("api.test", int(sys.argv[1])))
    peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    try:
        return peer.recv(99) and peer
    except ConnectionResetError:
        return None
peers = [connect() for _ in range(33)]
peers[0].shutdown(socket.SHUT_WR)
peers[0].makefile("rb").read()
print(sum(map(bool, peers)), bool(connect()))
"""


def test_http2_connections_are_capped_and_a_closed_one_makes_room(node, origin):
    result = node.client.run(["python3", "-c", HTTP2_CLIENTS, str(origin.port)], origin.spec())
    assert result.stdout == b"32 True\n", result.stderr
    assert [each.reason for each in result.egress if not each.allowed] == [
        "the sandbox has its limit of 32 HTTP/2 connections"
    ]


def test_a_killed_proxy_is_replaced_with_the_same_rules(root, origin):
    with Node(root, CONFIG) as node, node.client.launch(spec=origin.spec()) as sandbox:
        first = node.proxy
        first.kill()
        eventually(lambda: node.proxy not in (None, first))
        assert sandbox.exec(["curl", "-sf", origin.url()]).exit_code == 0
        assert sandbox.exec(["curl", "-sf", origin.url("other.test")]).exit_code == 22
    assert origin.connections == 1
