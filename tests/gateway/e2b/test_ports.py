"""A sandbox's ports through the gateway, with servers and clients that behave and that do not."""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
import httpx
import pytest
import websockets
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from nodeagent.gateway.keys import Key
from nodeagent.model.status import State
from tests.gateway.e2b.sdks import options
from tests.rigs.gateways import Gateway
from tests.rigs.nodes import PATIENCE, eventually

TOKEN = "e2b-traffic-access-token"
MI = 1 << 20
OK = b"HTTP/1.1 200 OK\r\n"
SWITCHING = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
SWITCHED = SWITCHING + b"Sec-WebSocket-Accept: ACCEPT\r\n\r\n"
FRAME = b"\x82\x7e\x08\x00" + bytes(2048)
UPGRADE = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def script(say, then="leave", piece=b""):
    return {"x-say": say.hex(), "x-then": f"{then} {piece.hex()}".strip()}


def new_path():
    return f"/{secrets.token_hex(4)}"


class App:
    """A sandbox that runs port_servers.py, and ways to reach it."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.box = e2b.Sandbox.create(timeout=3600, **options(gateway))
        self.sandbox = gateway.node.client.sandbox(self.box.sandbox_id)
        self.token = {TOKEN: self.box.traffic_access_token}
        self.http = httpx.Client(base_url=gateway.url, trust_env=False, timeout=PATIENCE)
        self.sandbox.upload(Path(websockets.__file__).parent, "websockets")
        program = Path(__file__).with_name("port_servers.py").read_text()
        with contextlib.closing(self.sandbox.spawn(["python3", "-c", program]).output()) as output:
            assert next(output).data.startswith(b"ready")

    def close(self):
        self.http.close()
        self.sandbox.stop(0)

    def to(self, port=8000):
        return {"host": self.box.get_host(port), **self.token}

    def request(self, method="GET", path="/", headers=(), **more):
        return self.http.request(method, path, headers=self.to() | dict(headers), **more)

    def state(self):
        """It asks behind the gateway's back, so that it takes up none of the key's requests."""
        answer = b"".join(self.sandbox.connect(8000, b"GET /state HTTP/1.0\r\n\r\n"))
        return json.loads(answer.partition(b"\r\n\r\n")[2])

    def until_closed(self, path):
        eventually(lambda: path not in self.state()["open"])

    def bare(self, line, headers):
        fields = "".join(f"{name}: {value}\r\n" for name, value in (self.to() | headers).items())
        return self.gateway.connect(f"{line} HTTP/1.1\r\n{fields}\r\n".encode())

    def websocket(self, path="/", headers=(), port=8001, **more):
        return connect(
            f"ws://{self.box.get_host(port)}{path}",
            sock=socket.create_connection(("127.0.0.1", self.gateway.port)),
            additional_headers=self.token | dict(headers),
            max_size=None,
            open_timeout=PATIENCE,
            **more,
        )

    def refusal(self, **more):
        with pytest.raises(InvalidStatus) as refused, self.websocket(**more):
            pass
        return refused.value.response.status_code, bytes(refused.value.response.body).decode()


def read_until(connection, wanted):
    data = b""
    while wanted not in data:
        piece = connection.recv(65536)
        assert piece, data
        data += piece
    return data


def closing_of(websocket):
    with pytest.raises(ConnectionClosed) as closed:
        websocket.recv(PATIENCE)
    return closed.value.rcvd.code, closed.value.rcvd.reason


@pytest.fixture(scope="module")
def app(gateway_for_e2b):
    with contextlib.closing(App(gateway_for_e2b)) as made:
        yield made


def test_a_request_arrives_whole_and_without_the_gateways_secrets(app):
    body, key = os.urandom(3 * MI), app.gateway.keys["theirs"]
    ours = {"x-api-key": key, "authorization": f"Bearer {key}", "cookie": "a=1", "x-hop": "1"}
    ours |= {"x-access-token": app.box._envd_access_token, "connection": "x-hop, content-length"}
    for content in (body, iter([body[:5], body[5:]])):
        seen = app.request("PATCH", "/v1/a%2Fb?q=%20&r", ours, content=content).json()
        assert seen["line"] == "PATCH /v1/a%2Fb?q=%20&r HTTP/1.1"
        assert seen["sha256"] == hashlib.sha256(body).hexdigest()
        got = dict(seen["headers"])
        assert {*got} & {*ours, TOKEN} == {"cookie", "connection"}
        assert (got["host"], got["connection"]) == (app.box.get_host(8000), "close")
    as_login = {"authorization": f"Bearer {app.box.traffic_access_token}"}
    assert "authorization" not in dict(app.request(headers=as_login).json()["headers"])
    its_own = {"x-api-key": "a", "authorization": "Bearer b", "x-access-token": "c"}
    assert its_own.items() <= dict(app.request(headers=its_own).json()["headers"]).items()
    assert app.box.traffic_access_token not in app.gateway.log


def test_only_the_sandboxs_own_token_opens_a_port(app):
    theirs = e2b.Sandbox.create(**options(app.gateway, "theirs"))
    # Anyone who has a key can compute its token for any id.
    their_digest = hashlib.sha256(app.gateway.keys["theirs"].encode()).digest()
    forged = Key("theirs", None, their_digest).token("traffic", app.box.sandbox_id)
    wrong = ["", theirs.traffic_access_token, app.box._envd_access_token, app.gateway.keys["ours"]]
    theirs.kill()
    path, stays = new_path(), script(OK + b"\r\n", "sleep")
    for token, status in [*((each, 401) for each in wrong), (forged, 502)]:
        assert app.request(path=path, headers=stays | {TOKEN: token}).json()["code"] == status
        assert app.refusal(headers={TOKEN: token})[0] == status
    assert path not in app.state()["open"]
    assert app.request().status_code == 200


def test_a_port_with_no_server_and_a_request_for_no_path_are_refused(app):
    closed = app.request(headers=app.to(9))
    message = "the port is not open: nothing in the sandbox listens on port 9"
    assert (closed.status_code, closed.json()["message"]) == (502, message)
    assert app.refusal(port=9) == (502, closed.text)
    for line in ("CONNECT other.test:443", "CONNECT /", "GET http://other.test/"):
        with app.bare(line, {}) as client:
            assert read_until(client, b"not a forward proxy").startswith(b"HTTP/1.1 400")


def test_a_port_must_be_a_ports_number(app):
    named = {"host": "gateway", "e2b-sandbox-id": app.box.sandbox_id}
    assert app.request(headers=named | {"e2b-sandbox-port": "8000"}).status_code == 200
    for port in ("0", "73536", "+8000", "x"):
        assert app.request(headers=named | {"e2b-sandbox-port": port}).json() == {
            "code": 400,
            "message": "the sandbox's port is not a number from 1 to 65535",
        }


def test_traffic_does_not_wake_a_paused_sandbox(gateway_for_e2b):
    box = e2b.Sandbox.create(**options(gateway_for_e2b))
    with gateway_for_e2b.node.client.sandbox(box.sandbox_id) as sandbox:
        to = {"host": box.get_host(9), TOKEN: box.traffic_access_token}
        assert "listens on port 9" in gateway_for_e2b.request("GET", "/", headers=to).text
        with ThreadPoolExecutor() as pool:
            pausing = pool.submit(box.pause)
            while not pausing.done():
                assert gateway_for_e2b.request("GET", "/", headers=to).status_code == 502
        assert pausing.result()
        assert "is paused" in gateway_for_e2b.request("GET", "/", headers=to).text
        assert sandbox.info().state is State.HIBERNATED


def test_a_response_cannot_act_on_the_gateways_own_host(app):
    said = script(
        OK + b"Set-Cookie: a=1; dOMAIN =sandboxes.test; Path=/\r\nSet-Cookie: b=2\r\nX-Own: 1\r\n"
        b'Clear-Site-Data: "*"\r\nCache-Control: max-age=99\r\nX-Accel-Redirect: /secret\r\n\r\nhi'
    )
    own = app.request(headers=said)
    assert own.headers.get_list("set-cookie") == ["a=1; Path=/", "b=2"]
    assert (own.headers["cache-control"], own.headers["vary"]) == ("max-age=99", TOKEN)
    named = {"host": "gateway", "e2b-sandbox-id": app.box.sandbox_id, "e2b-sandbox-port": "8000"}
    shared = app.request(headers=said | named)
    assert shared.headers["content-security-policy"].startswith("sandbox;")
    assert (shared.headers["cache-control"], shared.headers.get("set-cookie")) == ("no-store", None)
    for each in (own, shared):
        assert (each.text, each.headers["x-own"]) == ("hi", "1")
        assert not {"clear-site-data", "x-accel-redirect"} & {*each.headers}
    seen = dict(app.request(headers=named | {"cookie": "login=1"}).json()["headers"])
    assert not {"cookie", "e2b-sandbox-id", "e2b-sandbox-port"} & {*seen}
    lookalike = named | {"host": f"8000-{app.box.sandbox_id}x.test"}
    assert "set-cookie" not in app.request(headers=said | lookalike).headers


def test_a_websockets_handshake_has_its_headers_filtered_too(app):
    more = b'Set-Cookie: a=1; Domain=test\r\nClear-Site-Data: "*"\r\nContent-Length: 2\r\n\r\n'
    with app.websocket(port=8000, headers=script(SWITCHED[:-2] + more, "listen")) as ws:
        assert ws.response.headers["set-cookie"] == "a=1"
        assert not {"clear-site-data", "content-length"} & {*ws.response.headers}


def test_each_way_to_frame_a_response_passes(app):
    chunked = b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nTrailer: 1\r\n\r\n"
    for method, say, status, body in [
        ("GET", OK + b"Content-Length: 2\r\n\r\nhi" + OK + b"\r\nsmuggled", 200, "hi"),
        ("GET", OK + b"Content-Length: 1\r\n" + chunked, 200, "hi"),
        ("GET", b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 404 No\r\n" + chunked, 404, "hi"),
        ("GET", b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", 304, ""),
        ("GET", b"HTTP/1.1 204 None\r\nContent-Length: 9\r\n\r\n", 204, ""),
        ("HEAD", OK + b"Content-Length: 9\r\n\r\n", 200, ""),
    ]:
        answer = app.request(method, path := new_path(), script(say, "listen"))
        assert (answer.status_code, answer.text) == (status, body), say
        assert status != 204 or "content-length" not in answer.headers
        app.until_closed(path)


def test_a_malformed_or_endless_head_is_a_502(app):
    for said in [
        script(b""),
        script(b"SSH-2.0-server\r\n\r\n", "listen"),
        script(OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nhi", "listen"),
        script(OK + b"Transfer-Encoding: gzip\r\n\r\n", "listen"),
        script(OK + b"X: \x1b[2J\r\n\r\n", "listen"),
        script(b"HTTP/1.1 999 Odd\r\n\r\n", "listen"),
        script(SWITCHED, "listen"),
        script(OK, "flood", b"X: y\r\n"),
        script(b"", "flood", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ]:
        answer = app.request(path=(path := new_path()), headers=said)
        assert answer.status_code == 502, said
        assert answer.json()["message"].startswith("the server ")
        app.until_closed(path)


def test_a_body_that_is_cut_short_does_not_pass_for_whole(app):
    for rest in (b"Content-Length: 9\r\n\r\nhi", b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n"):
        with pytest.raises(httpx.RemoteProtocolError):
            app.request(headers=script(OK + rest))


def test_both_bodies_stream_at_the_same_time(app):
    said = script(OK + b"\r\n", "echo") | {"transfer-encoding": "chunked"}
    with app.bare("POST /", said) as client:
        for word in (b"one", b"two"):
            client.sendall(b"3\r\n%s\r\n" % word)
            read_until(client, word)
        client.sendall(b"0\r\n\r\n")
        read_until(client, b"0\r\n\r\n")


def test_a_server_may_answer_before_it_has_the_body(app):
    said = script(b"HTTP/1.1 403 No\r\nContent-Length: 5\r\n\r\nearly")
    for _ in range(5):
        assert app.request("POST", headers=said, content=bytes(6 * MI)).text == "early"


def test_a_body_over_the_limit_is_refused(app):
    path, said = new_path(), script(b"", "listen")
    with app.bare(f"POST {path}", said | {"content-length": 9 * MI}) as client:
        assert read_until(client, b"limit of 8Mi").startswith(b"HTTP/1.1 413")
    assert app.request("POST", path, said, content=iter([bytes(MI)] * 9)).status_code == 413
    app.until_closed(path)


def test_a_client_that_vanishes_leaves_nothing_open(app):
    for method, more in [
        ("GET", script(b"", "listen")),
        ("GET", script(OK + b"\r\n", "listen")),
        ("POST", script(b"", "listen") | {"content-length": 9}),
        ("GET", script(b"", "listen") | UPGRADE),
        ("GET", script(SWITCHED, "listen") | UPGRADE),
    ]:
        path = new_path()
        with app.bare(f"{method} {path}", more) as client:
            client.sendall(b"part" * (method == "POST"))
            eventually(lambda path=path: path in app.state()["open"])
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + [0] * 7))
        app.until_closed(path)


@pytest.mark.parametrize(
    "said",
    [
        script(OK + b"\r\n", "flood", b"data"),
        script(SWITCHED, "flood", FRAME) | UPGRADE,
    ],
    ids=["http", "websocket"],
)
def test_a_client_that_does_not_read_holds_the_server_back(app, said):
    path, sent = new_path(), [None]
    with app.bare(f"GET {path}", said):
        while len({*sent[-5:]}) > 1 or not sent[-1]:
            sent.append(app.state()["flooded"].get(path))
            assert (sent[-1] or 0) < 64 * MI
            time.sleep(0.05)
    app.until_closed(path)


def test_a_websocket_carries_messages_and_each_sides_close(app):
    key = {"x-api-key": app.gateway.keys["ours"]}
    with app.websocket("/a?b", key, subprotocols=["one", "two"], origin="http://a.test") as ws:
        path, seen = json.loads(ws.recv())
        assert (path, ws.subprotocol, dict(seen)["origin"]) == ("/a?b", "two", "http://a.test")
        assert not {TOKEN, "x-api-key", "sec-websocket-extensions"} & {*dict(seen)}
        for message in ("é", "", b"", os.urandom(MI)):
            ws.send(message)
            assert ws.recv() == message
        ws.send(["x"] * 3000)
        ws.send("fragments")
        ws.send("ping")
        assert [ws.recv() for _ in range(4)] == ["x" * 3000, b"fragments", "ping", "pong"]
        ws.send("close")
        assert closing_of(ws) == (4000, "as asked")
    with app.websocket(leaves := new_path()) as ws:
        ws.close(4001, "bye")
    with app.websocket(too_long := new_path()) as ws:
        ws.recv()
        with contextlib.suppress(ConnectionClosed):
            ws.send(bytes(MI + 1))
    eventually(lambda: {"/a?b", leaves, too_long} <= app.state()["closes"].keys())
    closes = app.state()["closes"]
    assert (closes["/a?b"][0], closes[leaves], closes[too_long][0]) == (4000, [4001, "bye"], 1009)


def test_the_server_learns_whether_a_client_closed_with_no_code_or_vanished(app):
    for last_frame, code in [(b"\x88\x80\0\0\0\0", 1005), (b"", 1001)]:
        path = new_path()
        with app.bare(f"GET {path}", UPGRADE | app.to(8001)) as client:
            read_until(client, b"]]]")  # The end of the server's greeting.
            client.sendall(last_frame)
        eventually(lambda path=path: path in app.state()["closes"])
        assert app.state()["closes"][path][0] == code


def test_a_websockets_refusal_is_passed_on_and_a_bad_handshake_is_a_502(app):
    refusal = script(b"HTTP/1.1 403 No\r\nX: \x85\xff\r\nContent-Length: 6\r\n\r\nlog in")
    assert app.refusal(port=8000, headers=refusal) == (403, "log in")
    for said in [
        script(SWITCHING + b"Sec-WebSocket-Accept: wrong\r\n\r\n"),
        script(SWITCHED[:-2] + b"Sec-WebSocket-Protocol: unasked\r\n\r\n"),
        script(SWITCHED[:-2] + b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"),
        script(OK + b"\r\n", "flood", b"body"),
        script(OK + b"Content-Type: a/b\r\n" * 2 + b"\r\n"),
    ]:
        assert app.refusal(port=8000, headers=said)[0] == 502, said


def test_a_server_that_breaks_the_websocket_protocol_is_cut_off(app):
    for said, code, words in [
        (script(SWITCHED), 1011, "hung up"),
        (script(SWITCHED + b"\x83\x00"), 1011, "invalid frame"),
        (script(SWITCHED + b"\x81\x01\xff"), 1011, "not UTF-8"),
        (script(SWITCHED + b"\x82\x7f\0\0\1\0\0\0\0\0"), 1009, "over 1Mi"),
        (script(SWITCHED + b"\x02\x00", "flood", b"\x00\x7d" + bytes(125)), 1009, "over 1Mi"),
        (script(SWITCHED + b"\x88\x00"), 1000, ""),
    ]:
        with app.websocket(port=8000, headers=said) as ws:
            got, reason = closing_of(ws)
        assert (got, words in reason) == (code, True), reason


def test_a_client_cannot_pile_up_pongs(app):
    pings = (b"\x89\xfd\0\0\0\0" + bytes(125)) * 1000
    with app.bare("GET /", script(SWITCHED, "listen") | UPGRADE) as client:
        read_until(client, b"\r\n\r\n")
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(400):
                client.sendall(pings)


def test_whoever_stalls_is_cut_off_and_open_requests_are_bounded(root_node):
    limits = {"stall": "1s", "port_timeout": "1s", "requests": 8}
    with (
        Gateway(root_node, {"ours": {}}, limits=limits, domain="sandboxes.test") as gateway,
        contextlib.closing(App(gateway)) as app,
        contextlib.ExitStack() as clients,
        ThreadPoolExecutor(8) as pool,
    ):
        silent = script(b"", "listen")
        head = pool.submit(app.request, path="/head", headers=silent)
        drip = pool.submit(app.request, path="/drip", headers=script(OK + b"X: y", "listen"))
        body = pool.submit(app.request, path="/body", headers=script(OK + b"\r\nhi", "listen"))
        handshake = pool.submit(app.refusal, path="/handshake", port=8000, headers=silent)
        deaf = clients.enter_context(
            app.bare("POST /deaf", script(b"", "sleep") | {"content-length": 1 << 30})
        )
        pool.submit(lambda: [deaf.sendall(bytes(MI)) for _ in range(64)])
        stalled = [
            app.bare("POST /upload", silent | {"content-length": 9}),
            app.bare("GET /unread", script(OK + b"\r\n", "flood", b"data")),
            app.bare("GET /mute", script(SWITCHED, "flood", FRAME) | UPGRADE),
        ]
        for each in stalled:
            clients.enter_context(each)
        stalled[0].sendall(b"part")
        statuses = head.result().status_code, drip.result().status_code, handshake.result()[0]
        assert statuses == (504, 504, 504)
        assert isinstance(body.exception(), httpx.RemoteProtocolError)
        assert read_until(deaf, b"took no data").startswith(b"HTTP/1.1 504")
        assert read_until(stalled[0], b"\r\n").startswith(b"HTTP/1.1 408")
        eventually(lambda: len((now := app.state())["flooded"]) == 2 and now["open"] == ["/deaf"])
        eventually(lambda: all(f" /{each} " in gateway.log for each in ("unread", "mute")))

        # Each of those has given its place back.
        eight = [clients.enter_context(app.websocket()) for _ in range(8)]
        assert (app.request().status_code, app.refusal()[0]) == (429, 429)

        # An open connection does not keep a sandbox from pausing, and ends when it does.
        assert all(each.recv() for each in eight)
        app.sandbox.hibernate()
        assert {closing_of(each)[0] for each in eight} == {1011}
