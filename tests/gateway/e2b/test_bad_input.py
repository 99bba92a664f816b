"""Requests that are malformed or too large, and clients that stall or vanish."""

import gzip
import json
import os
from types import SimpleNamespace

import e2b
import psutil
import pytest

from nodeagent.model.status import State
from tests.conftest import CONFIG
from tests.gateway.e2b.sdks import envelope, envelopes, head, options, token_headers
from tests.rigs.gateways import Gateway
from tests.rigs.nodes import Node, eventually

MI = 1024 * 1024
RAW = {"Content-Type": "application/octet-stream"}
FORM = {"Content-Type": "multipart/form-data; boundary=B"}
UNARY, STREAMING = ({"Content-Type": f"application/{each}"} for each in ("json", "connect+json"))
START = "/process.Process/Start"


def part(name, content, field="file"):
    disposition = f'Content-Disposition: form-data; name="{field}"; filename="{name}"'
    return f"--B\r\n{disposition}\r\n\r\n".encode() + content


def command(line, **more):
    return envelope({"process": {"cmd": "sh", "args": ["-c", line]}, **more})


def home_of(box):
    return box.commands.run("grep -r '' . ; true").stdout.split()


def test_a_bad_request_for_a_sandbox_starts_nothing(gateway, node):
    def create(body, path="/v2/sandboxes"):
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        key = {"X-API-Key": gateway.keys["ours"]}
        return gateway.request("POST", path, content=content, headers=key)

    for body, status, text in [
        (b"{", 400, "not JSON"),
        (b"[]", 400, "object"),
        (b'{"metadata": {"a": "\xff"}}', 400, "not JSON"),
        (b'{"mcp": ' + b"[" * 100_000, 400, "not JSON"),
        (b" " * (MI + 1), 413, "1Mi"),
        (iter([b" " * MI, b"{}"]), 413, "1Mi"),
        ({"gpu": 1}, 400, "gpu"),
        ({"timeout": -1}, 400, "timeout"),
        ({"timeout": 10**30}, 400, "timeout"),
        ({"timeout": "5"}, 400, "timeout"),
        ({"cpuCount": 60_000}, 403, "limits.cpus"),
        ({"templateID": "../x"}, 404, "'../x' was not found"),
        ({"envVars": {"A=B": "1"}}, 400, "envVars"),
        ({"envVars": {"A": "\0"}}, 400, "envVars.A"),
        ({"metadata": {"a": 1}}, 400, "metadata"),
        ({"metadata": {"note": "two\nlines"}}, 400, "metadata.note"),
        ({"network": {"allowOut": ["10.0.0.0/8"]}}, 400, "network.allowOut"),
    ]:
        reply = create(body)
        assert (reply.status_code, reply.json()["code"]) == (status, status), body
        assert text in reply.json()["message"]
    assert create({}, "/v2/sandboxes?team=1").status_code == 400
    assert node.client.sandboxes() == []
    assert create({"templateID": "base", "secure": True}, "/sandboxes").status_code == 201
    assert node.client.sandboxes()[0].limits.awake_timeout_seconds == 15
    for query in (
        "limit=0",
        "state=gone",
        "nextToken=x",
        "metadata=x",
        "order=asc&order=asc",
        "a=1",
    ):
        key = {"X-API-Key": gateway.keys["ours"]}
        assert gateway.request("GET", f"/v2/sandboxes?{query}", headers=key).status_code == 400


def test_a_bad_call_has_connects_shape_and_runs_nothing(gateway, box):
    def call(path, body, headers):
        return gateway.request("POST", path, content=body, headers=token_headers(box) | headers)

    good = command("echo 1 >ran")
    for body, headers, code in [
        (b"", {}, "invalid_argument"),
        (good[:-1], {}, "invalid_argument"),
        (good * 2, {}, "invalid_argument"),
        (b"\1" + good[1:], {}, "invalid_argument"),
        (b"\0\xff\xff\xff\xff", {}, "invalid_argument"),
        (envelope(b"{"), {}, "invalid_argument"),
        (envelope({"process": {"cmd": ""}}), {}, "invalid_argument"),
        (command("echo 1 >ran \0"), {}, "invalid_argument"),
        (command("echo 1 >ran", tag="a"), {}, "invalid_argument"),
        (command("echo 1 >ran", nice=1), {}, "invalid_argument"),
        (good, {"Connect-Timeout-Ms": "-1"}, "invalid_argument"),
        (good, {"Authorization": "Basic !"}, "invalid_argument"),
        (good, {"Connect-Content-Encoding": "gzip"}, "unimplemented"),
    ]:
        (end,) = envelopes(call(START, body, STREAMING | headers).content)
        assert end["error"]["code"] == code, body
    assert call(START, good, {"Content-Type": "application/connect+proto"}).status_code == 415
    assert call(START, b" " * (MI + 1), STREAMING).status_code == 413
    for path, body in [
        ("/filesystem.Filesystem/Stat", b'{"path": "a\\u0000"}'),
        ("/filesystem.Filesystem/Move", b'{"source": "a"}'),
        ("/process.Process/SendInput", b'{"process": {"pid": 1}, "input": {"stdin": "!"}}'),
        ("/process.Process/SendSignal", b'{"process": {"pid": 1}, "signal": 19}'),
        ("/process.Process/List", b"nothing"),
    ]:
        reply = call(path, body, UNARY)
        assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument"), path
    assert home_of(box) == []
    assert [*envelopes(call(START, good, STREAMING).content)][-1] == {}
    assert home_of(box) == ["./ran:1"]


def test_a_bad_upload_leaves_the_old_file(gateway, box):
    def upload(content, headers, query="path=f"):
        headers = token_headers(box) | headers
        return gateway.request("POST", f"/files?{query}", content=content, headers=headers)

    box.files.write("f", "old")
    large, zipped = os.urandom(300_000), RAW | {"Content-Encoding": "gzip"}
    for content, headers, status in [
        (iter([large] * 28), RAW, 413),
        (gzip.compress(bytes(8 * MI + 1)), zipped, 413),
        (gzip.compress(large)[:-4], zipped, 400),
        (gzip.compress(large) + b"rest", zipped, 400),
        (b"", zipped, 400),
        (part("f", large), FORM, 400),
        (part("f", b"small"), FORM, 400),
        (part("f", b"1\r\n--B--\r\n", field="other"), FORM, 400),
        (b"--B--\r\n", FORM, 400),
        (b"no form", FORM, 400),
        (b"1", {"Content-Type": "multipart/form-data"}, 400),
        (b"1", {"Content-Type": "text/plain"}, 415),
        (b"1", RAW | {"Content-Encoding": "br"}, 415),
        (b"1", RAW | {"X-Metadata-A": "b"}, 400),
    ]:
        reply = upload(content, headers)
        assert (reply.status_code, reply.json()["code"]) == (status, status), headers
    assert (
        upload(b"1", RAW, "").status_code == upload(b"1", RAW, "path=f&mode=1").status_code == 400
    )
    box.commands.run("head -c 12M /dev/zero >/tmp/fill")
    with pytest.raises(e2b.NotEnoughSpaceException):
        box.files.write("f", bytes(6 * MI))
    assert home_of(box) == ["./f:old"]
    assert upload(part("a", b"1\r\n") + part("b", large), FORM, "").status_code == 400
    assert upload(gzip.compress(b"ne") + gzip.compress(b"w"), zipped).status_code == 200
    assert sorted(home_of(box)) == ["./a:1", "./f:new"]


def test_a_list_is_bounded(gateway):
    box, deep = e2b.Sandbox.create(**options(gateway, "theirs")), "/".join(["d" * 250] * 15)
    box.commands.run(f"mkdir -p {deep}; cd {deep}; seq 5000 | xargs touch")
    assert len(box.files.list(".", depth=15)) == 15
    with pytest.raises(e2b.InvalidArgumentException, match="list less at once"):
        box.files.list(".", depth=16)


def begun(gateway, box, line, headers, body, length=None):
    headers = token_headers(box) | headers | {"Content-Length": length or len(body)}
    return gateway.connect(head(line, headers) + body)


def logged(gateway, text):
    """Requests are logged once they have ended."""
    return gateway.log.count(f" ours {text} ")


def test_a_client_that_vanishes_during_create_leaves_no_sandbox(gateway, node):
    before = logged(gateway, "POST /sandboxes")
    key = {"X-API-Key": gateway.keys["ours"], "Content-Length": 2}
    node.supervisor.suspend()  # So the launch cannot be over before the client has gone.
    try:
        for body in (b"{", b"{}"):
            with gateway.connect(head("POST /sandboxes", key) + body):
                assert gateway.request("GET", "/sandboxes").status_code == 401
        assert gateway.request("GET", "/sandboxes").status_code == 401
    finally:
        node.supervisor.resume()
    eventually(lambda: logged(gateway, "POST /sandboxes") == before + 2)
    assert node.client.sandboxes() == []
    assert node.client.sandboxes(all=True)[-1].outcome.reason == "stopped"


@pytest.fixture(scope="module")
def strict(root):
    """A gateway with little patience, and a node that keeps little output."""
    with (
        Node(root, CONFIG | {"retention": {"output": "1Mi"}}) as node,
        Gateway(node, {"ours": {}}, limits={"stall": "1s"}) as gateway,
    ):
        yield gateway


@pytest.mark.parametrize("how", ["stall", "vanish"])
def test_clients_that_stall_or_vanish_leave_only_what_e2b_would(strict, how):
    """That is the old file, and each command until its timeout."""
    made = strict.request(
        "POST", "/v2/sandboxes", headers={"X-API-Key": strict.keys["ours"]}
    ).json()
    box = SimpleNamespace(sandbox_id=made["sandboxID"], _envd_access_token=made["envdAccessToken"])
    with strict.node.client.sandbox(box.sandbox_id) as sandbox:
        sandbox.shell("echo old >f; head -c 64M /dev/zero >/tmp/large")
        deaf = {"process": {"pid": int(sandbox.spawn(["sleep", "999"]).id, 16)}}
        calls = [
            *[("POST /files?path=f", RAW, bytes(200_000), MI)] * 12,
            ("POST /files", FORM, part("f", bytes(200_000)), MI),
            ("GET /files?path=/tmp/large", {}, b"", None),
            (f"POST {START}", STREAMING, command("echo 1 >ran")[:-1], 999),
            (f"POST {START}", STREAMING, command("timeout 99 yes"), None),
            ("POST /process.Process/StreamInput", STREAMING, envelope({"start": deaf}), 999),
        ]
        before = strict.log.count(" ours ")
        connections = [begun(strict, box, *each) for each in calls]
        eventually(lambda: len(sandbox.processes()) == 2)
        headers = token_headers(box) | RAW
        reply = strict.request("POST", "/files?path=/tmp/g", content=bytes(MI), headers=headers)
        assert reply.status_code == 200
        if how == "vanish":
            for each in connections:
                each.close()
        eventually(lambda: strict.log.count(" ours ") == before + len(calls) + 1)
        if how == "stall":
            assert connections[0].recv(12) == b"HTTP/1.1 408"
        for each in connections:
            each.close()
        eventually(lambda: len(strict.node.inits(box.sandbox_id)) == 1)  # No file call goes on.
        assert [each.outcome for each in sandbox.processes()] == [None, None]
        assert sandbox.shell("grep -r '' .").stdout == b"./f:old\n"
        assert sandbox.stop(0).state is State.ENDED


def test_output_that_is_lost_is_an_error_and_not_a_gap(strict):
    box = e2b.Sandbox.create(**options(strict))
    with strict.node.client.sandbox(box.sandbox_id) as sandbox:
        flood = box.commands.run("read; head -c 64M /dev/zero", background=True, stdin=True)
        process = sandbox.process(f"{flood.pid:08x}")
        psutil.Process(strict.process.pid).suspend()
        try:
            process.close_stdin()
            eventually(lambda: process.info().outcome)
        finally:
            psutil.Process(strict.process.pid).resume()
        with pytest.raises(e2b.SandboxException, match="bytes of output were lost"):
            flood.wait()
