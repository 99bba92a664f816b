"""Budgets on a real node, with real clients in sandboxes and a model server that keeps a count."""

import contextlib
import gzip
import hashlib
import json
import re
import shlex
import socket
import ssl
import subprocess
import threading

import pytest

from nodeagent.ipc.proxy import BudgetTerms, Configure, Deadlines, NetworkFacts, ReplaceRules
from nodeagent.model.errors import RefusedError
from nodeagent.model.listeners import PROXY_PORT
from nodeagent.model.status import Cause
from nodeagent.proxy.tokens.budget import MAX_AT_ONCE
from nodeagent.proxy.transport.bodies import MAX_BODY
from tests.policy.test_egress import layer
from tests.proxy.standalone import StandaloneProxy
from tests.rigs.models import ModelServer
from tests.rigs.nodes import PATIENCE, Node, eventually, free_port
from tests.rigs.origins import RawOrigin, WebOrigin, read_head
from tests.rigs.pki import Pki

NAMES = ["llm.test", "shop.test"]
KEY, EACH = "made-up", 110
CURL = f"curl -sS -m {PATIENCE} -H 'x-api-key: {KEY}'"
USER = {"role": "user", "content": "say hi"}
APIS = {
    "/v1/responses": {"model": "m", "input": [USER]},
    "/v1/chat/completions": {"model": "m", "messages": [USER], "stream": True},
    "/v1/messages": {"model": "m", "messages": [USER]},
    "/v1beta/models/m:streamGenerateContent": {"contents": [USER | {"parts": []}]},
    "/v1beta/models/m:generateContent": {"contents": [USER | {"parts": []}]},
}
SLOW = {"model": "m", "input": [USER | {"content": "spell one two"}]}
HTTP2_FRONT = """
const [key, cert] = process.argv.slice(3).map(file => require("fs").readFileSync(file));
require("http2").createSecureServer({key, cert, ALPNProtocols: ["h2"]}, (request, reply) => {
  const headers = Object.entries(request.headers).filter(([name]) => name[0] != ":");
  const to = {host: "127.0.0.1", port: process.argv[2], path: request.url, method: request.method};
  request.pipe(require("http").request({...to, headers: Object.fromEntries(headers)}, answer => {
    reply.writeHead(answer.statusCode);
    answer.pipe(reply);
  }));
}).listen(process.argv[1], "127.0.0.1", () => console.log("ready"));
"""


@pytest.fixture(scope="module")
def pki(root):
    return Pki(root.directory(), NAMES)


@pytest.fixture(scope="module")
def site(root, pki):
    network = {"hosts": dict.fromkeys(NAMES, "127.0.0.1"), "ca_files": [str(pki.ca)]}
    with Node(root, {"network": network}) as node:
        yield node
        assert "in the proxy at" not in node.log


@pytest.fixture
def model(request, pki):
    """Its `base` is where a sandbox finds it: over TLS, unless the test asks for another way."""
    way = getattr(request, "param", "tls")
    with ModelServer("127.0.0.1", 0, pki.server_context() if way == "tls" else None, KEY) as server:
        port = free_port() if way == "http2" else server.port
        server.place = f"llm.test:{port}"
        server.base = f"{'http' if way == 'plain' else 'https'}://{server.place}"
        if way != "http2":
            yield server
            return
        front = ["node", "-e", HTTP2_FRONT, str(port), str(server.port), pki.key, pki.certificate]
        with subprocess.Popen(front, stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                yield server
            finally:
                process.kill()


each_way = pytest.mark.parametrize("model", ["tls", "plain", "http2"], indirect=True)
both_versions = pytest.mark.parametrize("model", ["tls", "http2"], indirect=True)


def spec_for(model, tokens, **more):
    budget = {"budget": {"tokens": tokens}} if tokens else {}
    return {"egress": [{"allow": model.place}], **budget, **more}


def asking(model, path="/v1/responses", body=None, flags=""):
    return f"{CURL} {flags} -d '{json.dumps(body or APIS[path])}' {model.base}{path}"


def sh(box, script):
    return box.exec(["bash", "-c", script]).stdout.decode()


def status(box, command):
    return int(sh(box, f"{command} -o /dev/null -w '%{{http_code}}'"))


def used(box):
    return box.info().used_tokens


@each_way
def test_every_api_is_counted_and_then_refused_in_its_own_shape(site, model):
    with site.client.launch(spec=spec_for(model, 5 * EACH)) as box:
        failing = {"input": [USER | {"content": "fail"}]}
        assert status(box, asking(model, body=failing)) == 400
        assert [status(box, asking(model, path)) for path in APIS] == [200] * 5
        replies = [
            sh(box, asking(model, path, flags="-i --suppress-connect-headers")) for path in APIS
        ]
        info = box.info()
    assert info.used_tokens == info.budget_tokens == model.tokens == 5 * EACH
    usage = info.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (500, 50, 200)
    assert [each.split()[1] for each in replies] == ["400", "400", "402", "400", "400"]
    assert all("x-should-retry: false" in each.lower() for each in replies)
    openai, _, anthropic, gemini, _ = (json.loads(each.splitlines()[-1]) for each in replies)
    message = "nodeagent: the sandbox's budget of 550 tokens is spent; it has used 550"
    assert {each["error"]["message"] for each in (openai, anthropic, gemini)} == {message}
    assert (openai["error"]["code"], anthropic["type"]) == ("budget_exceeded", "error")
    assert gemini["error"]["status"] == "FAILED_PRECONDITION"
    assert [(v.cause, v.count) for v in info.egress if not v.allowed] == [(Cause.BUDGET, 5)]


LOOP = f"""
import json, sys, urllib.error, urllib.request
body = json.dumps({APIS["/v1/messages"]}).encode()
request = urllib.request.Request(sys.argv[1], body, {{"x-api-key": "{KEY}"}})
try:
    for _ in range(100):
        urllib.request.urlopen(request).read()
except urllib.error.HTTPError as error:
    print("the program stopped at", error.code)
"""


def test_a_looping_program_and_curl_beside_it_stop_at_one_budget(site, model):
    once = asking(model, flags="-f -o /dev/null")
    curl = f"for _ in {{1..100}}; do {once} || {{ echo curl stopped; break; }}; done"
    script = f'python3 -c "$0" {model.base}/v1/messages & {curl}; wait'
    flags = ["--max-tokens", "2000", "--allow", model.place, "--label", f"port={model.port}"]
    result = site.cli("run", *flags, "--", "bash", "-c", script, LOOP)
    assert sorted(result.stdout.splitlines()) == ["curl stopped", "the program stopped at 402"]
    assert "budget of 2000 tokens is spent" in result.stderr
    (info,) = site.client.sandboxes(all=True, labels={"port": str(model.port)})
    assert info.usage.input_tokens + info.usage.output_tokens == info.used_tokens == model.tokens
    assert 2000 <= model.tokens < 2000 + 2 * EACH


def test_with_no_budget_an_inspected_host_is_counted_and_nothing_changes(site, model):
    packed = gzip.compress(b'{"usage": {"prompt_tokens": 7, "total_tokens": 7}}')
    zipped = {"Content-Encoding": "gzip", "Connection": "close"}
    model.routes = {
        "/v1/embeddings": lambda r: [*r.body()] and r.reply(packed, zipped)
    } | model.routes
    with site.client.launch(spec={"egress": [{"allow": model.place, "inspect": True}]}) as box:
        reply = sh(box, asking(model, "/v1/chat/completions", flags="-H 'Accept-Encoding: br'"))
        assert [line[:5] for line in reply.splitlines() if "usage" in line] == ["data:"]
        assert "usage" in sh(box, asking(model, "/v1/embeddings", {"a": 1}, "--compressed"))
        assert status(box, asking(model, "/v1/batches", {"a": 1})) == 404
        assert (used(box), box.info().budget_tokens) == (EACH + 7, None)
    assert model.asked == [APIS["/v1/chat/completions"]]
    assert model.headers[0]["Accept-Encoding"] == "br"


@both_versions
def test_a_chat_stream_is_asked_for_usage_which_its_client_is_not_given(site, model):
    with site.client.launch(spec=spec_for(model, 1000)) as box:
        reply = sh(box, asking(model, "/v1/chat/completions", flags="--compressed"))
        assert used(box) == EACH
    assert model.asked[0]["stream_options"] == {"include_usage": True}
    assert model.headers[0]["Accept-Encoding"] == "identity"
    *chunks, last = (line[6:] for line in reply.splitlines() if line.startswith("data: "))
    assert (last, [len(json.loads(each)["choices"]) for each in chunks]) == ("[DONE]", [1, 1])


@both_versions
def test_a_large_body_arrives_whole_in_any_framing(site, model):
    def digest(request):
        sent = hashlib.sha256(b"".join(request.body())).hexdigest()
        request.reply(json.dumps({"sha256": sent, "usage": {"prompt_tokens": 1}}).encode())

    model.routes = {"/v1/embeddings": digest}
    post = f"{CURL} {model.base}/v1/embeddings -X POST --expect100-timeout {PATIENCE}"
    with site.client.launch(spec=spec_for(model, 1000)) as box:
        box.files.write("body", body := json.dumps({"input": "é" * 500_000}).encode())
        for framing in ("--data-binary @body", "-T - <body", "-T body -H 'Expect: 100-continue'"):
            assert hashlib.sha256(body).hexdigest() in sh(box, f"{post} {framing}")
        assert status(box, f"head -c {MAX_BODY + 1} /dev/zero | {post} --data-binary @-") == 413
        assert used(box) == 3


def test_what_cannot_be_counted_is_refused_and_reaches_no_server(site, model):
    socket_flags = "-H 'Connection: Upgrade' -H 'Upgrade: websocket'"
    attempts = {
        asking(model, "/v1/batches", {"a": 1}): "cannot count the tokens of this endpoint",
        asking(model, body=APIS["/v1/responses"] | {"background": True}): "with `background`",
        asking(model, flags="-H 'Content-Encoding: gzip'"): "its body is compressed",
        asking(model, flags="-H 'Content-Type: application/grpc'"): "over gRPC",
        asking(model, "/m:generateContent", {"a": 1}, "-H 'X-Goog-FieldMask: a'"): "part of the",
        asking(model, "/llm/responses", {"a": 1}, "-H 'Content-Encoding: br'"): "is compressed",
        f"echo '{{}}' | iconv -t utf-16 | {CURL} -T - {model.base}/llm/responses": "in UTF-8",
        asking(model, "/x", {"a": 1}, "-H 'X-Original-URL: /v1/responses'"): "another path",
        f"{CURL} {socket_flags} {model.base}/v1/realtime": "over WebSocket",
        f"{CURL} -H 'X-HTTP-Method-Override: POST' {model.base}/v1/batches": "cannot count",
        f"{CURL} '{model.base}/v1/batches?%24httpMethod=POST'": "cannot count",
    }
    model.routes["/"] = lambda request: model.requests.append(request.path) or request.reply(b"")
    with site.client.launch(spec=spec_for(model, 1000)) as box:
        for command, problem in attempts.items():
            assert problem in sh(box, command)
        assert status(box, f"{CURL} {model.base}/v1/batches") == 200
        assert {v.cause for v in box.info().egress if not v.allowed} == {Cause.BAD_REQUEST}
    assert (model.requests, model.asked) == (["/v1/batches"], [])


def test_ordinary_traffic_goes_on_once_the_budget_is_spent(site, model, pki):
    with (
        WebOrigin(tls=pki.server_context()) as shop,
        RawOrigin(lambda peer: peer.sendall(b"SSH-2.0-it\r\n")) as ssh,
    ):
        rules = [{"allow": model.place}, shop.rule("shop.test"), ssh.rule("shop.test")]
        with site.client.launch(spec=spec_for(model, 1, egress=rules)) as box:
            assert [status(box, asking(model)) for _ in "12"] == [200, 400]
            post = f"{CURL} {shop.url('shop.test', '')}"
            for path in ("/batches", "/room/messages", "/repo.git/git-receive-pack"):
                assert status(box, f"{post}{path} -d '{{}}'") == 200
            assert status(box, f"{post}/ws -H 'Connection: Upgrade' -H 'Upgrade: websocket'") == 200
            assert status(box, f"""{post}/room/messages -d '{{"model": "m"}}'""") == 402
            assert sh(box, f"head -n 1 </dev/tcp/shop.test/{ssh.port}") == "SSH-2.0-it\r\n"


@pytest.mark.parametrize("model", ["plain"], indirect=True)
def test_a_pause_in_the_first_line_does_not_open_a_tunnel(site, model):
    body = json.dumps(APIS["/v1/responses"])
    rest = (
        f"/v1/responses HTTP/1.0\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    script = f"exec 3<>/dev/tcp/llm.test/{model.port}; printf 'POST ' >&3; sleep 0.7; "
    with site.client.launch(spec=spec_for(model, 1000)) as box:
        assert "response.completed" in sh(box, f"{script}printf %s '{rest}' >&3; cat <&3")
        assert used(box) == model.tokens == EACH


SEND_AND_END = """
import socket, sys
peer = socket.create_connection(("llm.test", int(sys.argv[1])))
peer.sendall(bytes.fromhex(sys.argv[2]))
peer.shutdown(socket.SHUT_WR)
sys.stdout.buffer.write(peer.recv(100))
"""


def test_a_named_port_tunnels_other_protocols_but_no_disguised_request(site):
    def talk(peer):
        if data := peer.recv(100):
            peer.sendall(b"served " + data)

    with (
        RawOrigin(talk) as origin,
        site.client.launch(spec=origin.spec("llm.test", budget={"tokens": 1})) as box,
    ):

        def send(data):
            return box.exec(["python3", "-c", SEND_AND_END, str(origin.port), data.hex()]).stdout

        assert send(b"POST /v1/responses\r\n\r\n").startswith(b"HTTP/1.1 400")
        assert b"served" not in send(b"\x80\x40\x01\x03\x03")
        assert send(b"ping") == b"served ping"


@both_versions
def test_requests_at_once_are_bounded_and_the_rest_wait_their_turn(site, model):
    many = (
        f"-Z --parallel-max 12 -w '%{{http_code}} ' -o '/tmp/#1' {model.base}/v1/responses?[1-12]"
    )
    with site.client.launch(spec=spec_for(model, 1000)) as box:
        immediate = "--parallel-immediate" * bool(model.tls)  # HTTP/2 shares one connection.
        process = box.spawn(["bash", "-c", f"{CURL} {immediate} -d '{json.dumps(SLOW)}' {many}"])
        eventually(lambda: len(model.asked) >= MAX_AT_ONCE)
        assert status(box, f"{CURL} {model.base}/v1/models") == 404
        assert len(model.asked) == MAX_AT_ONCE
        model.next_word.release(12)
        statuses = process.wait().stdout.split()
        assert used(box) == model.tokens == statuses.count(b"200") * EACH
    assert len(statuses) == 12
    assert 1000 <= model.tokens < 1000 + MAX_AT_ONCE * EACH


@contextlib.contextmanager
def proxy_with_a_budget(pki, model, drain):
    """The budget is 1 token, so a second request's refusal tells what the first has cost."""
    roots, rules = ssl.PEM_cert_to_DER_cert(pki.ca.read_text()), [{"allow": model.place}]
    network = NetworkFacts(pinned={"llm.test": ("127.0.0.1",)})
    configure = Configure(network, None, roots, Deadlines(drain=drain))
    with contextlib.closing(StandaloneProxy(configure, rules, {}, b"")) as proxy:
        proxy.send(ReplaceRules("test", (layer(rules),), {}, BudgetTerms(1)))
        proxy.wait_for(proxy.ask("test"))
        with proxy.network():
            yield


@both_versions
@pytest.mark.parametrize("usage_comes", [True, False])
def test_a_client_that_hangs_up_pays_all_the_same(pki, model, usage_comes):
    flags = f"-N -k --noproxy '' -x 127.0.0.1:{PROXY_PORT}"
    with proxy_with_a_budget(pki, model, drain=PATIENCE if usage_comes else 0.01):
        slow = shlex.split(asking(model, body=SLOW, flags=flags))
        with subprocess.Popen(slow, stdout=subprocess.PIPE) as curl:
            assert any(b"one" in line for line in curl.stdout)
            curl.kill()
        if usage_comes:
            model.next_word.release()
        refusal = subprocess.check_output(shlex.split(asking(model, flags=flags)), text=True)
    model.next_word.release()
    cost = int(re.search(r"it has used (\d+)", refusal)[1])
    assert cost == EACH if usage_comes else cost > len(json.dumps(SLOW)) / 4


RESETTING = """
const [base, body, key] = process.argv.slice(1), session = require("http2").connect(base);
const ask = () => session.request({":method": "POST", ":path": "/v1/responses", "x-api-key": key});
const first = ask().end(body).once("data", () => {
  first.close(8);
  ask().end(body).on("end", () => session.close()).pipe(process.stdout);
});
"""


@pytest.mark.parametrize("model", ["http2"], indirect=True)
def test_an_http2_stream_that_is_reset_is_paid_for_and_its_connection_goes_on(site, model):
    command = ["node", "-e", RESETTING, model.base, json.dumps(SLOW), KEY]
    assert b"is spent; it has used" in site.client.run(command, spec_for(model, 1)).stdout
    assert len(model.asked) == 1
    model.next_word.release()


def test_an_origin_that_cuts_its_reply_off_is_paid_an_estimate(site):
    def talk(peer):
        read_head(peer)
        peer.recv(100)
        peer.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n{"text": "' + b"x" * 4000)
        peer.shutdown(socket.SHUT_WR)

    with (
        RawOrigin(talk) as origin,
        site.client.launch(spec=origin.spec("llm.test", budget={"tokens": 9999})) as box,
    ):
        sh(box, f"""{CURL} -d '{{"max_tokens": 1000}}' {origin.url("llm.test", "/v1/messages")}""")
        usage = box.info().usage
    assert (usage.input_tokens, usage.output_tokens) == (5, 1000)


def test_a_proxy_that_is_killed_loses_no_count(site, model):
    proxy, killed = site.proxy, threading.Event()

    def kill_at_once(request):
        proxy.kill()  # Its report of the reply before is not due for another 20 ms.
        killed.set()

    model.routes = {"/kill": kill_at_once} | model.routes
    with site.client.launch(spec=spec_for(model, 3 * EACH)) as box:
        sh(box, f"{asking(model)} --next {model.base}/kill")
        assert killed.is_set()
        assert status(box, asking(model)) == 200
        assert used(box) == model.tokens == 2 * EACH
        slow = box.spawn(["bash", "-c", asking(model, body=SLOW)])
        eventually(lambda: len(model.asked) == 3)
        site.proxy.kill()
        slow.wait()
        eventually(lambda: used(box) > 2 * EACH)
        assert [status(box, asking(model)) for _ in "12"][-1] == 400
    model.next_word.release()


def test_a_budget_survives_hibernation_and_a_snapshot_has_its_own(site, model):
    box = site.client.launch(spec=spec_for(model, 2 * EACH, hibernate=True))
    assert status(box, asking(model)) == 200
    assert box.hibernate().used_tokens == EACH
    assert [status(box, asking(model)) for _ in "12"] == [200, 400]
    assert (used(box), box.info().usage.input_tokens) == (2 * EACH, 100)
    box.snapshot(name := f"spent-{model.port}")
    box.hibernate()
    assert status(box, asking(model)) == 400
    box.stop(0)
    with site.client.launch(spec=spec_for(model, 2 * EACH, snapshot=name)) as fork:
        assert (status(fork, asking(model)), used(fork)) == (200, EACH)


def test_a_request_under_way_at_hibernation_is_paid_for(site, model):
    box = site.client.launch(spec=spec_for(model, 5, hibernate=True))
    box.spawn(["bash", "-c", asking(model, body=SLOW)])
    eventually(lambda: model.asked)
    box.hibernate()
    assert status(box, asking(model)) == 400
    box.stop(0)
    model.next_word.release()


def test_a_policy_sets_and_lowers_the_budget_of_a_live_sandbox(site, model, agent):
    site.client.set_agent(agent, spec_for(model, None))
    with site.client.launch(agent=agent) as box:
        assert (status(box, asking(model)), used(box)) == (200, 0)
        tunnel = box.spawn(["bash", "-c", asking(model, body=SLOW)])
        eventually(lambda: len(model.asked) == 2)
        site.client.set_agent(agent, spec_for(model, 1000))
        assert tunnel.wait().exit_code
        assert (status(box, asking(model)), used(box)) == (200, EACH)
        site.client.set_agent(agent, spec_for(model, EACH))
        assert (status(box, asking(model)), box.info().budget_tokens) == (400, EACH)
    model.next_word.release()
    with pytest.raises(RefusedError, match="over the agent's 110"):
        site.client.plan(spec={"budget": {"tokens": 111}}, agent=agent)


def test_inspect_false_exempts_a_host_only_where_that_dodges_nothing(site, model, agent):
    unread = {"egress": [{"allow": model.place, "inspect": False}]}
    harness = {"harnesses": {"codex": {"model": "m", "base_url": f"{model.base}/v1"}}}
    site.client.set_agent(agent, spec_for(model, 1000))
    for spec, whose, is_counted in [
        (spec_for(model, 1000, **unread), "", False),
        (spec_for(model, 1000, **unread, **harness), "", True),
        (unread, agent, True),
    ]:
        plan = site.client.plan(spec=spec, agent=whose)
        assert (model.place in plan.inspected) == is_counted
        assert ("in spite of" if is_counted else "does not count") in plan.warnings[-1]
        with site.client.launch(spec=spec, agent=whose) as box:
            assert (status(box, asking(model)), used(box)) == (200, EACH * is_counted)
