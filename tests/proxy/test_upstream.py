"""Through the site's own proxy, which here is the test's."""

import base64
import contextlib
import os
import socket
import threading
from urllib.parse import urlsplit

import pytest

from nodeagent.model.errors import RefusedError
from tests.proxy.conftest import ADDRESS, SECRET, allowing
from tests.rigs.nodes import Node
from tests.rigs.origins import read_head

LOGIN = base64.b64encode(b"corp:p@ss word").decode()
IN_URL = "corp:p%40ss%20word@"


class SiteProxy:
    """Wants a login, notes what it is asked for, and knows every name as the origins' address."""

    def __init__(self, listener):
        self.asked = []
        self.listener = listener
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self.listener.accept(), daemon=True
                ).start()

    def _serve(self, client, _):
        with client, contextlib.suppress(OSError):
            head = read_head(client).decode()
            method, target, _ = head.split(" ", 2)
            self.asked.append(f"{method} {target}")
            if f"Proxy-Authorization: Basic {LOGIN}\r\n" not in head:
                client.sendall(b"HTTP/1.1 407 Who?\r\nContent-Length: 0\r\n\r\n")
            elif method != "CONNECT":  # As an error page might, it quotes the request.
                client.sendall(f"HTTP/1.1 200 OK\r\n\r\n{head}".encode())
            else:
                with socket.create_connection((ADDRESS, urlsplit(f"//{target}").port)) as origin:
                    client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
                    threading.Thread(target=_copy, args=(origin, client), daemon=True).start()
                    _copy(client, origin)


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@pytest.fixture
def chained(root, site_config):
    with contextlib.ExitStack() as stack:

        def start(login=IN_URL, unix=False, **network):
            path = f"/run/site-proxy-{os.urandom(4).hex()}"
            family, address = (socket.AF_UNIX, path) if unix else (socket.AF_INET, ("127.0.0.1", 0))
            listener = stack.enter_context(socket.create_server(address, family=family))
            url = (
                f"unix:{login}{path}"
                if unix
                else f"http://{login}127.0.0.1:{listener.getsockname()[1]}"
            )
            if unix:
                os.chmod(path, 0o666)
            network = site_config["network"] | {"upstream": url} | network
            return stack.enter_context(Node(root, site_config | {"network": network})), SiteProxy(
                listener
            )

        yield start


@pytest.mark.parametrize("unix", [False, True], ids=["TCP", "Unix"])
def test_traffic_is_chained_to_the_address_that_was_checked(chained, https, http, unix):
    node, proxy = chained(unix=unix, direct=["other.test"])
    spec = allowing(secret="vendor") | {"egress": [{"allow": "*.test"}]}
    script = """
        curl -fH "Authorization: $TOKEN" https://api.test && curl -f http://api.test &&
        curl -f --noproxy '*' https://a.wild.test && curl -f https://other.test && env
    """
    output = node.out(script, spec)
    assert proxy.asked == [f"CONNECT {ADDRESS}:{port}" for port in (443, 80, 443)]
    assert https.requests[0]["headers"]["Authorization"] == SECRET
    seen = output + repr([https.requests, http.requests, node.client.plan(spec=spec)]) + node.log
    assert LOGIN not in seen
    assert "p%40ss" not in seen
    with pytest.raises(RefusedError, match="would expose"):
        node.sh("true", {"mounts": [{"path": node.config}]})


def test_where_the_node_cannot_resolve_the_upstream_does(chained, https):
    node, proxy = chained(upstream_resolves=True, hosts={})
    result = node.sh(
        "curl -f https://api.test >&2; curl api.test/a?b; curl no.test >&2", allowing()
    )
    assert proxy.asked == ["CONNECT api.test:443", "GET http://api.test/a?b"]
    assert [each.reason.endswith("address unchecked") for each in result.egress] == [
        True,
        True,
        False,
    ]
    (verdict,) = node.client.check("api.test", allowing())
    assert (verdict.address_unchecked, verdict.reason.endswith("address unchecked")) == (True, True)
    assert f"Proxy-Authorization: Basic {'*' * len(LOGIN)}" in result.stdout.decode()
    assert len(https.requests) == 1


def test_a_refused_login_is_a_502_that_says_so(chained, https):
    node, _ = chained(login="corp:wrong@", upstream_resolves=True, hosts={})
    output = node.out("curl -i https://api.test; curl -i http://api.test", allowing())
    assert output.count("502 Bad Gateway: the upstream proxy answered 407") == 2
    assert https.connections == 0


def test_an_upstream_that_is_down_is_not_bypassed(chained, https):
    node, _ = chained(upstream="http://127.0.0.1:1")
    assert (
        "cannot reach the upstream proxy"
        in node.sh("curl -i https://api.test", allowing()).stdout.decode()
    )
    assert https.connections == 0


def test_a_host_header_cannot_choose_the_port(chained):
    node, proxy = chained(upstream_resolves=True, hosts={})
    node.out("curl -H 'Host: api.test' api.test:8443/x", {"egress": [{"allow": "api.test:8443"}]})
    assert proxy.asked == ["GET http://api.test:8443/x"]
