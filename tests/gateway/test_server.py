"""What both dialects share: keys, TLS, and the bounds on bodies, requests and connections."""

import asyncio
import contextlib
import json
import re
import secrets
import shutil
import socket
import ssl
import time

import httpx
import openai
import pytest
from starlette.responses import Response

from nodeagent.gateway.answering import answering_errors
from nodeagent.gateway.bodies import decode_json
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.streams import with_heartbeat
from tests.gateway.conftest import bearer, head, rest_of, sdk
from tests.governance.test_identity import TlsNode
from tests.rigs.gateways import Gateway
from tests.rigs.nodes import eventually
from tests.rigs.pki import Pki
from tests.sessions.conftest import SPEC, first_item

TIGHT = {"body": "64Ki", "requests": 2, "connections": 20, "stall": "500ms"}
FLOOD = "[say('x' * 500_000) for _ in range(12)]; time.sleep(600)"
TCP_REPAIR = 19
"""A socket in this mode closes without telling its peer, as if its machine had lost power."""


@pytest.fixture(scope="module")
def tight(user_node):
    """It also shows that a gateway needs no privilege."""
    with Gateway(user_node, {"ours": SPEC, "theirs": SPEC}, limits=TIGHT) as gateway:
        yield gateway


def status_for(gateway, key):
    return gateway.request(
        "GET", "/v1/models", headers={"authorization": f"Bearer {key}"}
    ).status_code


def test_a_missing_or_wrong_key_is_refused_on_every_route_and_not_logged(gateway):
    key = gateway.keys["ours"]
    wrong = ["", "Bearer", f"Basic {key}", f"Bearer {key[:-1]}", f"Bearer {key}0", "Bearer \xe9"]
    for method, path in (("POST", "responses"), ("GET", f"models?key={key}"), ("PUT", "other")):
        for each in wrong:
            headers = {"authorization": each.encode("latin-1")}
            answer = gateway.request(method, f"/v1/{path}", headers=headers)
            assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
    assert status_for(gateway, key) == 200
    eventually(lambda: "ours GET /v1/models 200" in gateway.log)
    assert key[:-1] not in gateway.log


def test_an_unknown_route_says_so_and_a_web_page_may_call(gateway):
    with pytest.raises(openai.NotFoundError, match="/v1/responses") as caught:
        sdk(gateway, "ours").chat.completions.create(model="one", messages=[])
    assert caught.value.code == "unsupported_route"
    asking = {"origin": "https://chat.example.com", "access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization"
    allowed = gateway.request("OPTIONS", "/v1/responses", headers=asking).headers
    assert allowed["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-credentials" not in allowed
    refused = gateway.request("GET", "/v1/models", headers={"origin": asking["origin"]})
    assert refused.headers["access-control-expose-headers"] == "x-should-retry"


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"\xff",
        b'{"model": "\\ud800"}',
        b'{"input":' + b"[" * 50_000,
        b'{"model": "\xff"}',
    ],
    ids=range(6),
)
def test_a_malformed_body_is_refused(gateway, body):
    answer = gateway.request("POST", "/v1/responses", content=body, headers=bearer(gateway, "ours"))
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")


def test_bad_framing_after_an_answer_ends_the_connection_and_is_not_logged(gateway):
    start = head(gateway, "Transfer-Encoding: chunked", asking="POST /v1/other")
    connection = gateway.connect(start)
    assert connection.recv(12) == b"HTTP/1.1 404"
    connection.sendall(b"private words\r\n")
    rest_of(connection)
    assert "Traceback" not in gateway.log
    assert b" 400 " in rest_of(gateway.connect(start + b"private words\r\n"))


@pytest.mark.parametrize("value", [[], {}, 0, "", '"', "\\"])
def test_the_values_of_a_body_are_bounded_but_what_its_text_holds_is_not(value):
    text = ["\\", '",[{' * 200_000, *[value] * 40_000]
    assert decode_json(json.dumps(text).encode(), list) == text
    with pytest.raises(HttpError, match="150,000 JSON values"):
        decode_json(json.dumps([value] * 150_001).encode(), list)


def test_a_request_that_the_gateways_end_cuts_short_is_answered_in_its_dialect():
    sent = []

    async def cut_short(*_):
        raise asyncio.CancelledError

    async def send(message):
        sent.append(message)

    application = answering_errors(cut_short, lambda _, error: Response(error.code, error.status))
    asyncio.run(application({"type": "http"}, None, send))
    assert (sent[0]["status"], sent[1]["body"]) == (503, b"unavailable")
    assert (b"x-should-retry", b"false") in sent[0]["headers"]


def test_a_heartbeat_fills_a_silence_and_loses_no_piece():
    heard = []

    async def pieces():
        while len(heard) < 2:
            await asyncio.sleep(0)
        yield b"late"

    async def listen():
        async for piece in with_heartbeat(pieces(), b"beat", 0.01):
            heard.append(piece)

    asyncio.run(listen())
    assert (heard[:2], heard[-1]) == ([b"beat"] * 2, b"late")


def test_a_body_is_bounded_whether_or_not_it_tells_its_size(tight):
    def status(padding, *, chunked):
        body = json.dumps({"model": "one", "input": "say('hi') #" + "x" * padding}).encode()
        content = iter([body[:100], body[100:]]) if chunked else body
        answer = tight.request(
            "POST", "/v1/responses", content=content, headers=bearer(tight, "ours")
        )
        return answer.status_code

    assert [status(66_000, chunked=False), status(66_000, chunked=True)] == [413, 413]
    assert status(65_000, chunked=True) == 200
    assert b" 413 " in rest_of(tight.connect(head(tight, f"Content-Length: {2**40}")))


def test_an_input_that_is_too_large_for_the_node_is_refused_as_such(gateway):
    body = json.dumps({"model": "one", "input": "x" * (4 * 2**20 - 100)})
    answer = gateway.request("POST", "/v1/responses", content=body, headers=bearer(gateway, "ours"))
    assert (answer.status_code, "too large" in answer.json()["error"]["message"]) == (400, True)


def test_a_client_that_stalls_before_or_in_its_request_is_dropped(tight):
    in_body = tight.connect(head(tight, "Content-Length: 100") + b"{")
    silent, in_head = tight.connect(), tight.connect(b"POST /v1/responses HTTP/1.1\r\nHo")
    assert b" 408 " in rest_of(in_body)
    assert (rest_of(silent), rest_of(in_head)) == (b"", b"")
    assert b" 400 " in rest_of(tight.connect(b"GET /" + b"a" * 70_000))


@pytest.mark.parametrize("where", ["head", "body"])
def test_a_byte_now_and_then_does_not_keep_a_request_open(tight, where):
    start = head(tight, "Content-Length: 1000") if where == "body" else b"GET /"
    with tight.connect(start) as connection, pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(900):
            connection.sendall(b"a")
            time.sleep(0.05)


def test_a_client_that_stops_reading_loses_its_turn_and_one_that_reads_does_not(tight):
    body = json.dumps({"model": "one", "input": FLOOD, "stream": True, "conversation": "flood"})
    node = tight.node.client
    with tight.connect(head(tight, f"Content-Length: {len(body)}") + body.encode()) as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert node.session("ours", "flood").wait()["incomplete_details"] == {"reason": "cancelled"}
    quiet = sdk(tight, "ours").responses.create(model="one", input="time.sleep(1.2); say('done')")
    assert quiet.output_text == "done"


@pytest.mark.parametrize("how", ["pipelined", "half_closed", "silently"])
def test_a_client_that_vanishes_in_an_unusual_way_loses_its_turn(tight, how):
    name = secrets.token_hex(4)
    prompt = "time.sleep(0.2); say('begun'); time.sleep(600)"
    body = json.dumps({"model": "one", "input": prompt, "conversation": name})
    node, session = tight.node.client, tight.node.client.session("ours", name)
    with tight.connect(head(tight, f"Content-Length: {len(body)}") + body.encode()) as connection:
        eventually(lambda: any(each.turns for each in node.sessions() if each.session == name))
        first_item(session)
        if how == "pipelined":
            connection.sendall(head(tight, asking="GET /v1/models"))
        elif how == "half_closed":
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
        else:
            connection.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
    eventually(lambda: session.history().turns[0].response["status"] == "incomplete")


def test_pipelined_requests_are_answered_in_order(gateway):
    last = head(gateway, "Connection: close", asking="GET /v1/models/absent")
    answers = rest_of(gateway.connect(head(gateway, asking="GET /v1/models") + last))
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200", b"404"]


def test_over_tls_a_large_response_is_open_until_it_is_read_and_arrives_whole(node, agent):
    pki = Pki(node.account.directory(), ["localhost"])
    files = {"cert": str(pki.certificate), "key": str(pki.key)}
    with Gateway(node, {agent: SPEC}, tls=files, limits={"requests": 1}) as gateway:
        large = json.dumps({"model": "one", "input": "[say('x' * 500_000) for _ in range(12)]"})
        start = head(gateway, f"Content-Length: {len(large)}", "Connection: close", agent=agent)
        context = ssl.create_default_context(cafile=pki.ca)
        slow = context.wrap_socket(gateway.connect(), server_hostname="localhost")
        slow.sendall(start + large.encode())
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert status_for(gateway, gateway.keys[agent]) == 429
        assert len(json.loads(rest_of(slow).partition(b"\r\n\r\n")[2])["output"]) == 12
        assert status_for(gateway, gateway.keys[agent]) == 200


def test_over_tls_a_silent_client_is_dropped_and_a_websocket_ends_cleanly(node):
    pki = Pki(node.account.directory(), ["localhost"])
    files = {"cert": str(pki.certificate), "key": str(pki.key)}
    context = ssl.create_default_context(cafile=pki.ca)
    with Gateway(node, {"ours": SPEC}, tls=files, limits={"stall": "500ms"}) as gateway:
        upgrade = "Connection: upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13"
        upgrade += (f"Sec-WebSocket-Key: {'A' * 22}==",)
        for sent in (head(gateway, *upgrade, asking="GET /v1/models"), b""):
            connection = context.wrap_socket(gateway.connect(), server_hostname="localhost")
            connection.sendall(sent)
            assert rest_of(connection)[:10] == (b"HTTP/1.1 4" if sent else b"")
        assert "Traceback" not in gateway.log


def test_a_key_has_only_so_many_open_streams_and_gets_them_back(tight):
    client = sdk(tight, "theirs")
    started = client.responses.create(model="one", input="time.sleep(600)", background=True)
    with client.responses.retrieve(started.id, stream=True):
        with client.responses.retrieve(started.id, stream=True):
            with pytest.raises(openai.RateLimitError, match="2 open requests"):
                client.models.list()
            assert status_for(tight, tight.keys["ours"]) == 200
        eventually(lambda: status_for(tight, tight.keys["theirs"]) == 200)
        assert client.responses.cancel(started.id).status == "cancelled"


def test_idle_connections_make_way_and_keys_follow_their_files(node):
    with Gateway(node, {"a": SPEC, "b": SPEC}, limits={"connections": 5, "stall": "1h"}) as gateway:
        client = sdk(gateway, "b")
        busy = client.responses.create(model="one", input="until('go'); say('hi')", stream=True)
        idle = [gateway.connect() for _ in range(10)]
        assert [rest_of(each) for each in idle[:6]] == [b""] * 6
        assert status_for(gateway, gateway.keys["a"]) == 200
        node.client.workspace("b").write("go", "")
        assert [*busy][-1].response.output_text == "hi"
        for each in idle:
            each.close()

        (gateway.directory / "a.key").write_text(new := "rotated-0123456789abcdef")
        (gateway.directory / "b.key").unlink()
        eventually(lambda: status_for(gateway, new) == 200)
        eventually(lambda: status_for(gateway, gateway.keys["b"]) == 401)
        assert [status_for(gateway, key) for key in (gateway.keys["a"], "x")] == [401, 401]
        assert "keys[1].file: cannot read" in gateway.log


def test_over_tls_with_a_rotated_certificate_and_the_least_grant(root):
    first, second = (Pki(root.directory(), ["localhost"]) for _ in range(2))
    callers = [{"identity": "gateway.test", "permissions": ["launch"], "agents": ["a"]}]
    with TlsNode(root, callers=callers) as node:
        tls = node.authority.for_client("gateway.test")
        flags = ["--address", node.tcp, "--tls-server-name", tls.server_name]
        flags += ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca]
        files = {"cert": str(first.certificate), "key": str(first.key)}
        with (
            Gateway(node, {"a": SPEC, "b": SPEC}, flags=flags, tls=files) as gateway,
            contextlib.ExitStack() as clients,
        ):
            gateway.url = f"https://localhost:{gateway.port}"

            def trusting(pki, agent="a"):
                context = ssl.create_default_context(cafile=pki.ca)
                http = clients.enter_context(openai.DefaultHttpxClient(verify=context))
                return sdk(gateway, agent, http_client=http)

            response = trusting(first).responses.create(model="one", input="say('hi')")
            assert trusting(first).responses.retrieve(response.id).output_text == "hi"
            with pytest.raises(openai.PermissionDeniedError):
                trusting(first, "b").responses.create(model="one", input="say('hi')")
            with pytest.raises(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{gateway.port}/v1/models", trust_env=False)
            shutil.copy(second.key, first.key)
            assert trusting(first).models.list().data  # The files are no pair now.
            shutil.copy(second.certificate, first.certificate)
            assert trusting(second).models.list().data
            with pytest.raises(openai.APIConnectionError):
                trusting(first).models.list()
