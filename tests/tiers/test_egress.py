"""The way out is the same on every backend and network stack."""

import json

import pytest

from tests.proxy.conftest import SECRET, allowing
from tests.proxy.test_capture import DIRECT, INSIDE_V4
from tests.rigs.nodes import first_output


def test_each_listener_leads_to_an_allowed_host_and_to_no_other(any_stack, https):
    curls = ["curl -sS", f"{DIRECT} -4", f"{DIRECT} -6"]
    script = "".join(
        f"{curl} -f https://{host}/ >/dev/null && echo {host};"
        for curl in curls
        for host in ("api.test", "other.test")
    )
    result = any_stack.sh(script, allowing())
    assert (result.stdout.split(), https.connections) == ([b"api.test"] * 3, 3)
    assert {(each.verdict, each.host) for each in result.egress} == {
        ("allow", "api.test"),
        ("deny", "other.test"),
    }


@pytest.mark.parametrize("socket_only", [False, True])
def test_the_unix_socket_is_a_listener_too(any_stack, https, socket_only):
    program = """
import os, socket
for host in ("api.test", "other.test"):
    proxy = socket.socket(socket.AF_UNIX)
    proxy.connect(os.environ["NODEAGENT_PROXY_SOCKET"])
    proxy.sendall(f"CONNECT {host}:443 HTTP/1.1\\r\\n\\r\\n".encode())
    print(proxy.recv(99).split()[1].decode())
"""
    spec = allowing() | {"socket_only": socket_only}
    assert any_stack.python(program, spec).split() == ["200", "403"]


def test_a_secret_is_put_in_and_requests_are_judged(any_stack, https):
    get = 'curl -sS -H "Authorization: Bearer $TOKEN" https://api.test/a'
    spec = allowing(secret="vendor", methods=["GET"])
    replies = any_stack.out(f"{get} && echo && {get} -X PUT", spec)
    echoed, refusal = map(json.loads, replies.splitlines())
    assert [each["headers"]["Authorization"] for each in https.requests] == [f"Bearer {SECRET}"]
    assert (SECRET in str(echoed), "error" in refusal) == (False, True)


def test_nothing_gets_round_the_proxy(any_stack, https, origin):
    script = f"""
        {DIRECT} --resolve api.test:443:{INSIDE_V4} https://api.test/ || echo address
        {DIRECT} 127.0.0.1:{origin.port} || echo loopback
        getent hosts other.test || echo name
        {DIRECT} -o /dev/null https://api.test/ && echo control
    """
    assert any_stack.out(script, allowing()).split() == ["address", "loopback", "name", "control"]
    assert (https.connections, origin.connections) == (1, 0)


def test_new_rules_close_what_they_no_longer_allow(any_stack, https):
    program = """
import socket, ssl
peer = socket.create_connection(("api.test", 443))
peer = ssl.create_default_context().wrap_socket(peer, server_hostname="api.test")
print("open", flush=True)
peer.recv(1)
"""
    sandbox = any_stack.client.launch(["python3", "-c", program], allowing())
    assert first_output(sandbox).startswith(b"open")
    sandbox.set_egress([])
    assert sandbox.wait().outcome.reason == "exited"


def test_tokens_are_counted_and_a_budget_is_kept(any_stack, https):
    usage = b'{"usage": {"input_tokens": 7, "output_tokens": 3}}'
    https.routes["/v1/responses"] = lambda request: [*request.body()] and request.reply(usage)
    ask = "curl -sS -d '{}' https://api.test/v1/responses; "
    replies = any_stack.out(ask * 3, allowing() | {"budget": {"tokens": 15}})
    assert replies.count("input_tokens") == 2
    assert "budget of 15 tokens is spent; it has used 20" in replies
