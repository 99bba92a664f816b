"""What passes, passes as it was sent."""

import contextlib
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import websockets.sync.server

from tests.proxy.conftest import ADDRESS, PYTHON, SECRET, SPARE_PORT, allowing
from tests.rigs.nodes import PATIENCE, eventually, first_output
from tests.rigs.origins import RawOrigin, read_head

SPARE = f"api.test:{SPARE_PORT}"
VENDOR = allowing(secret="vendor")
INSPECTED = allowing(inspect=True)
TLS_TALK = """
import socket, ssl, sys
peer = ssl.create_default_context().wrap_socket(
    socket.create_connection(("api.test", 8443)), server_hostname="api.test"
)
peer.sendall(sys.stdin.buffer.read())
sys.stdout.buffer.write(peer.makefile("rb").read())
"""


@pytest.fixture
def raw(pki):
    return lambda talk: RawOrigin(talk, ADDRESS, SPARE_PORT, pki.server_context())


def test_a_request_and_its_reply_pass_byte_for_byte(site, raw):
    zipped = b"\x1f\x8b\x08\0 not really"
    request = (
        b"POST /a%%2fb//c?x=%%41 HTTP/1.1\r\nz-FIRST: 1\r\nhost: api.test\r\nA: 1\r\nA: 2\r\n"
        b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(zipped), zipped)
    )
    reply = (
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
        b"HTTP/1.1 299 Odd\r\nSet-Cookie: a\r\nset-cookie: b\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"2\r\nok\r\n0\r\nDigest: x\r\n\r\n"
    )
    head = b"HEAD / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n"
    headless = b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\nConnection: close\r\n\r\n"
    heard = []

    def answer(peer):
        heard.append(read_head(peer) + peer.recv(len(zipped)))
        peer.sendall(reply)
        read_head(peer)
        peer.sendall(headless)

    with raw(answer):
        result = site.client.run(["python3", "-c", TLS_TALK], VENDOR, stdin=request + head)
    assert (heard, result.stdout) == ([request], reply + headless)


def test_each_server_sent_event_arrives_at_once(site, raw):
    seen = threading.Event()

    def events(peer):
        read_head(peer)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n")
        assert seen.wait(PATIENCE)
        peer.sendall(b"data: two\n\n")

    with raw(events):
        fetch = f'curl -sSN -H "Authorization: $TOKEN" https://{SPARE}'
        sandbox = site.client.launch(["sh", "-c", fetch], VENDOR)
        assert first_output(sandbox) == b"data: one\n\n"
        seen.set()
        *outputs, ended = sandbox.attach()
    said = b"".join(each.data for each in outputs)
    assert (said, ended.outcome.exit_code) == (b"data: one\n\ndata: two\n\n", 0)


def test_a_frame_that_shares_a_write_with_the_101_is_not_lost(site, raw):
    switch = b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x02hi"

    def answer(peer):
        read_head(peer)
        peer.sendall(switch)
        peer.sendall(peer.recv(100))

    ask = b"GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    with raw(answer):
        result = site.client.run(["python3", "-c", TLS_TALK], INSPECTED, stdin=ask + b"early")
    assert result.stdout == switch + b"early"


def test_a_websocket_with_a_credential(site, pki):
    def echo(peer):
        peer.send(peer.request.headers["Authorization"])
        logins.append(peer.request.headers["Authorization"])
        for message in peer:
            peer.send(message)

    program = f"""
import os, websockets.sync.client
login = {{"Authorization": os.environ["TOKEN"]}}
with websockets.sync.client.connect("wss://{SPARE}", additional_headers=login) as peer:
    print(peer.recv())
    peer.send(message := "x" * 500_000)
    print(peer.recv() == message)
"""
    logins = []
    with websockets.sync.server.serve(
        echo, ADDRESS, SPARE_PORT, ssl=pki.server_context()
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = site.client.run([PYTHON, "-c", program], VENDOR)
    assert (result.stdout.decode().split(), logins) == (["*" * len(SECRET), "True"], [SECRET])


@pytest.mark.parametrize(
    "cut", [b"Content-Length: 9\r\n\r\ncut", b"Transfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n"]
)
def test_a_failure_upstream_is_a_failure_inside(site, raw, cut):
    with raw(lambda peer: (read_head(peer), peer.sendall(b"HTTP/1.1 200 OK\r\n" + cut))):
        assert site.sh(f"curl https://{SPARE}", INSPECTED).exit_code in (18, 56)
    assert "502" in site.sh(f"curl -f https://{SPARE}", INSPECTED).stderr.decode()


def test_a_client_that_half_closes_still_gets_its_reply_and_the_origin_sees_it(site):
    def answer_at_the_end(peer):
        while peer.recv(4096):
            pass
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate")

    program = """
import socket
peer = socket.create_connection(("api.test", 8443))
peer.sendall(b"GET / HTTP/1.1\\r\\nHost: api.test\\r\\n\\r\\n")
peer.shutdown(socket.SHUT_WR)
print(peer.makefile().read()[-4:])
"""
    with RawOrigin(answer_at_the_end, ADDRESS, SPARE_PORT):
        assert site.python(program, INSPECTED) == "late"


def test_a_reader_that_stops_stops_the_origin(site, raw):
    stalled, size = threading.Event(), 300 << 20

    def flood(peer):
        read_head(peer)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
        peer.settimeout(1)
        with contextlib.suppress(TimeoutError):
            for _ in range(size >> 20):
                peer.sendall(bytes(1 << 20))
            return
        stalled.set()

    with raw(flood):
        site.client.launch(["sh", "-c", f"curl -s https://{SPARE} | sleep 1000"], VENDOR)
        eventually(stalled.is_set)


class Service(grpc.GenericRpcHandler):
    """Echoes each message, and says in a trailer what login it was shown."""

    def __init__(self):
        self.logins = []

    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(self._echo)

    def _echo(self, requests, context):
        self.logins.append(login := dict(context.invocation_metadata()).get("authorization", ""))
        context.set_trailing_metadata([("seen", login)])
        for message in requests:
            if message == b"fail":
                context.abort(grpc.StatusCode.NOT_FOUND, "as asked")
            if message == b"leave":
                self.server.stop(PATIENCE)
                time.sleep(0.3)
            yield login.encode() if message == b"login" else message


@pytest.fixture
def rpc(pki):
    service = Service()
    service.server = server = grpc.server(ThreadPoolExecutor(16), [service])
    keys = grpc.ssl_server_credentials([(pki.key.read_bytes(), pki.certificate.read_bytes())])
    server.add_secure_port(f"{ADDRESS}:{SPARE_PORT}", keys)
    server.add_insecure_port(f"{ADDRESS}:80")
    server.start()
    yield service
    server.stop(None).wait()


CALLER = f"""
import grpc, json, os
from concurrent.futures import ThreadPoolExecutor
channel = grpc.secure_channel("{SPARE}", grpc.ssl_channel_credentials())
def call(*messages, method="/test.Echo/Say"):
    login = [("authorization", os.environ.get("TOKEN", "none"))]
    replies = channel.stream_stream(method)(iter(messages), metadata=login, timeout=60)
    try:
        return [*replies, dict(replies.trailing_metadata())["seen"].encode()]
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
"""


def calling(site, spec, program):
    result = site.client.run([PYTHON, "-c", CALLER + program], spec)
    assert result.exit_code == 0, result.stderr.decode()
    return result.stdout.decode().splitlines()


def test_grpc_streams_fails_and_multiplexes(site, rpc, either_way):
    program = """
large = [os.urandom(1_000_000) for _ in range(5)]
print(list(ThreadPoolExecutor(8).map(lambda _: call(*large)[:5] == large, range(8))) == [True] * 8)
print(all(call(b"%d" % n)[0] == b"%d" % n for n in range(300)))
print(call(b"ok", b"fail"))
"""
    assert calling(site, either_way, program) == ["True", "True", "['NOT_FOUND', 'as asked']"]


def test_grpc_with_an_injected_credential_that_is_masked_in_data_and_trailers(site, rpc):
    assert calling(site, VENDOR, 'print(call(b"login"))') == [str([b"*" * len(SECRET)] * 2)]
    assert rpc.logins == [SECRET]


def test_a_message_that_ends_as_a_secret_begins_is_not_held(site, rpc):
    program = """
import queue
(sent := queue.Queue()).put(b"success")
print(next(channel.stream_stream("/test.Echo/Say")(iter(sent.get, None), timeout=60)), flush=True)
os._exit(0)
"""
    assert calling(site, VENDOR, program) == ["b'success'"]


def test_cancelled_calls_harm_no_other_on_their_connection(site, rpc):
    program = """
def one(n):
    channel.stream_stream("/test.Echo/Say")(iter([b"x"])).cancel()
    return call(b"ok")[0]
print(set(ThreadPoolExecutor(6).map(one, range(200))))
"""
    assert calling(site, VENDOR, program) == ["{b'ok'}"]


def test_tiny_http2_frames_for_an_origin_that_takes_none_cost_little_memory(site):
    heard = bytearray()

    def never_answer(peer):
        peer.sendall(b"\0\0\6\4\0\0\0\0\0" + b"\0\4\0\0\0\0")  # SETTINGS, with no window.
        while data := peer.recv(65536):
            heard.extend(data)

    program = r"""
import socket
def frame(kind, flags, stream, body=b""):
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + body
peer = socket.create_connection(("api.test", 80))
peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(4, 1, 0))
peer.sendall(frame(1, 4, 1, b"\x83\x86\x84\x01\x08api.test") + frame(0, 0, 1, b"x") * 40_000)
peer.sendall(frame(6, 0, 0, b"pingpong"))
while b"pingpong" not in (data := peer.recv(65536)):
    assert data
print("sent", flush=True)
peer.recv(1)
"""
    with RawOrigin(never_answer, ADDRESS, 80):
        before = site.proxy.memory_info().rss
        assert (
            first_output(site.client.launch(["python3", "-c", program], allowing()))[:4] == b"sent"
        )
        assert site.proxy.memory_info().rss - before < 8 << 20
        eventually(lambda: b"\x83\x86\x84" in heard)  # The stream was opened, and not refused.


def test_each_http2_stream_is_judged(site, rpc):
    program = 'print(call(method="/test.Admin/Drop")[0]); print(call(b"after")[0])'
    spec = allowing(paths=["/test.Echo/*"])
    assert calling(site, spec, program) == ["PERMISSION_DENIED", "b'after'"]
    assert len(rpc.logins) == 1


def test_a_call_under_way_outlives_the_origins_goaway(site, rpc):
    # grpcio can hang when it retries a call by itself and then cannot connect.
    program = f"""
no_retries = [("grpc.enable_retries", 0)]
channel = grpc.secure_channel("{SPARE}", grpc.ssl_channel_credentials(), no_retries)
print(call(b"leave", b"more")[:2], call(b"late")[0])
"""
    result = site.client.run([PYTHON, "-c", CALLER + program], INSPECTED)
    assert result.stdout == b"[b'leave', b'more'] UNAVAILABLE\n"
    assert {verdict.allowed for verdict in result.egress} == {True}


def test_http2_in_plain_text_is_read_too(site, rpc):
    program = """
channel = grpc.insecure_channel("api.test:80")
print(call(b"plain")[0])
channel = grpc.insecure_channel("api.test:80", [("grpc.default_authority", "other.test")])
print(call(b"plain")[0])
"""
    assert calling(site, allowing(), program) == ["b'plain'", "PERMISSION_DENIED"]


NODE_ORIGIN = """
const [key, cert] = process.argv.slice(1, 3).map(path => require("fs").readFileSync(path));
const ALPNProtocols = ["h2"];
require("http2").createSecureServer({key, cert, ALPNProtocols}, (request, reply) => {
    let size = 0;
    request.on("data", data => size += data.length);
    request.on("end", () => reply.end(JSON.stringify({size, version: request.httpVersion})));
}).listen(8443, process.argv[3], () => console.log("up"));
"""


def test_a_client_that_offers_both_reaches_an_origin_that_speaks_only_http2(site, pki):
    command = ["node", "-e", NODE_ORIGIN, pki.key, pki.certificate, ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as origin:
        try:
            origin.stdout.readline()
            script = f"head -c 20M /dev/zero >f; curl -sS -T f https://{SPARE}"
            assert json.loads(site.out(script, INSPECTED)) == {"size": 20 << 20, "version": "2.0"}
        finally:
            origin.kill()


@pytest.mark.parametrize(
    ("alert", "protocol"), [(120, "h2"), (40, "http/1.1")], ids=["no_application_protocol", "other"]
)
def test_only_an_alert_about_the_protocol_makes_the_proxy_choose_http2(site, alert, protocol):
    def refuse(peer):
        peer.recv(65536)
        peer.sendall(b"\x15\3\3\0\2\2%c" % alert)

    with RawOrigin(refuse, ADDRESS, SPARE_PORT) as origin:
        hello = site.out(
            f"openssl s_client -alpn h2,http/1.1 -connect {SPARE} </dev/null | grep -a ALPN",
            INSPECTED,
        )
    assert (hello, origin.connections) == (f"ALPN protocol: {protocol}", 1)
