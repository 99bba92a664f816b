"""What both dialects share: keys, TLS, and the bounds on bodies, requests and connections."""

import contextlib
import json
import shutil
import ssl
import time

import httpx
import openai
import pytest

from tests.gateway.conftest import bearer, sdk
from tests.governance.test_identity import TlsNode
from tests.rigs.gateways import Gateway
from tests.rigs.nodes import eventually
from tests.rigs.pki import Pki
from tests.sessions.conftest import SPEC

TIGHT = {"body": "64Ki", "requests": 2, "connections": 20, "stall": "500ms"}
FLOOD = "[say('x' * 500_000) for _ in range(12)]; time.sleep(600)"


@pytest.fixture(scope="module")
def tight(user_node):
    """It also shows that a gateway needs no privilege."""
    with Gateway(user_node, {"ours": SPEC, "theirs": SPEC}, limits=TIGHT) as gateway:
        yield gateway


def head(gateway, *headers):
    key = bearer(gateway, "ours")["authorization"]
    lines = ["POST /v1/responses HTTP/1.1", "Host: a", f"Authorization: {key}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def rest_of(connection):
    """All that comes until the gateway closes it."""
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(65536):
            received += piece
    return received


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
        with Gateway(node, {"a": SPEC, "b": SPEC}, flags=flags, tls=files) as gateway:
            gateway.url = f"https://localhost:{gateway.port}"

            def trusting(pki, agent="a"):
                context = ssl.create_default_context(cafile=pki.ca)
                return sdk(gateway, agent, http_client=openai.DefaultHttpxClient(verify=context))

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
