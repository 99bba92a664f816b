"""Rules on real connections."""

import json

import pytest

from nodeagent.model.errors import InvalidInputError, SandboxStateError
from tests.proxy.conftest import ADDRESS, SPARE_PORT, allowing
from tests.rigs.nodes import Node, eventually, first_output
from tests.rigs.origins import RawOrigin, WebOrigin
from tests.rigs.pki import Pki

CURL = "curl -sS --max-time 60"
STATUS = f"{CURL} --path-as-is -o /dev/null -w '%{{http_code}} '"
READ_ONLY = allowing(methods=["GET"], paths=["/repos/**"])


@pytest.mark.parametrize("route", ["", "--noproxy '*'"], ids=["proxy", "capture"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_read_only_access_to_part_of_an_api(site, http, https, route, scheme):
    attempts = {
        "/repos/a?next=/admin": 200,
        "/repos/a -X DELETE": 403,
        "/repos/a -H 'X-HTTP-Method-Override: DELETE'": 403,
        "/repos/a -H 'X-Original-URL: /admin'": 403,
        "/admin?/repos/": 403,
        "/repos/../admin": 403,
        "/repos/%2e%2e/admin": 403,
    }
    script = "; ".join(f"{STATUS} {route} {scheme}://api.test{each}" for each in attempts)
    assert [*map(int, site.out(script, READ_ONLY).split())] == [*attempts.values()]
    assert [each["path"] for each in http.requests + https.requests] == ["/repos/a?next=/admin"]


def test_a_refusal_inside_tls_is_a_403_with_json_and_reuse_is_no_way_round(site, https):
    result = site.sh(f"{CURL} -w '\\n' https://api.test/{{repos/a,repos/b,admin}}", READ_ONLY)
    refusal = json.loads(result.stdout.splitlines()[2])
    assert refusal["error"]["message"] == "nodeagent: no rule allows GET /admin on api.test:443"
    assert [(each.verdict, each.count, each.path) for each in result.egress] == [
        ("allow", 2, ""),
        ("deny", 1, "/admin"),
    ]
    assert (https.connections, len(https.requests)) == (1, 2)


@pytest.mark.parametrize("route", ["", "-proxy 127.0.0.1:61080"], ids=["capture", "CONNECT"])
@pytest.mark.parametrize("port", [443, SPARE_PORT])
def test_another_name_in_sni_is_refused(site, pki, either_way, route, port):
    def hello(name):
        command = f"openssl s_client {route} -connect api.test:{port} -servername {name} </dev/null"
        return site.sh(command, either_way)

    with WebOrigin(ADDRESS, port, pki.server_context()):
        allowed, refused = hello("API.test."), hello("other.test")
    assert (allowed.exit_code, b"access denied" in refused.stderr) == (0, True)
    assert [each.reason for each in refused.egress] == [
        f"the TLS server name names other.test, not api.test:{port}"
    ]


@pytest.mark.parametrize(
    "way", ["--proxytunnel http://", "--noproxy '*' http://", "http://", "https://"]
)
def test_another_name_in_a_host_that_the_proxy_can_see_is_refused(site, http, https, way):
    script = "; ".join(
        f"{STATUS} -H 'Host: {name}' {way}api.test" for name in ("API.test.", "other.test")
    )
    assert site.out(script, allowing(inspect=way == "https://")) == "200 403"
    assert len(http.requests + https.requests) == 1


def test_an_international_name_is_one_name_everywhere(site, https):
    spec = {"egress": [{"allow": "BÜCHER.test", "inspect": True}]}
    script = f"{STATUS} https://bücher.test; {STATUS} --noproxy '*' https://xn--bcher-kva.test"
    assert site.out(script, spec) == "200 200"


def test_an_h2c_upgrade_is_declined_and_its_body_kept(site, http):
    seen = json.loads(site.out(f"{CURL} --http2 --noproxy '*' -d abc api.test", allowing()))
    assert seen["sha256"].startswith("ba7816bf")
    assert not {"Upgrade", "HTTP2-Settings", "Connection"} & seen["headers"].keys()


def test_a_websocket_passes_methods_and_paths_only_if_its_rule_says_so(site, https):
    upgrade = f"{STATUS} -H 'Connection: Upgrade' -H 'Upgrade: websocket' https://api.test/repos/a"
    refused = site.sh(upgrade, READ_ONLY)
    assert (refused.stdout, refused.egress[0].cause, https.requests) == (b"403 ", "websocket", [])
    assert site.out(upgrade, allowing(paths=["/repos/**"], websocket=True)) == "200"
    assert https.requests[0]["headers"]["Upgrade"] == "websocket"


def test_the_origins_certificate_is_always_verified(site, root, https):
    def fetch(url):
        return site.out(f"{CURL} -ik {url}", {"egress": [{"allow": url[8:], "inspect": True}]})

    stranger = Pki(root.directory(), ["api.test"]).server_context()
    with WebOrigin(ADDRESS, SPARE_PORT, stranger) as untrusted:
        for url in (f"https://api.test:{SPARE_PORT}", "https://unnamed.test"):
            assert "502 Bad Gateway: certificate verification failed" in fetch(url)
    assert untrusted.requests == https.requests == []
    assert "HTTP/1.1 200 OK" in fetch("https://api.test")


HALF_A_HANDSHAKE = """
import contextlib, socket, ssl, struct, sys, urllib.request
incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
trusts_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls = trusts_nobody.wrap_bio(incoming, outgoing, server_hostname="api.test")
with socket.create_connection(("api.test", 443)) as peer:
    with contextlib.suppress(ssl.SSLCertVerificationError):
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                tls.do_handshake()
            peer.sendall(outgoing.read())
            incoming.write(peer.recv(65536))
    if sys.argv[1] == "objects":
        peer.sendall(outgoing.read())
    if sys.argv[2] == "resets":
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
print(urllib.request.urlopen("https://api.test").status)
"""


@pytest.mark.parametrize("leaving", ["closes", "resets"])
@pytest.mark.parametrize(("manner", "denials"), [("objects", 1), ("is silent", 0)])
def test_a_client_that_only_leaves_its_handshake_was_not_denied(
    site, https, manner, denials, leaving
):
    command = ["python3", "-c", HALF_A_HANDSHAKE, manner, leaving]
    result = site.client.run(command, allowing(inspect=True))
    assert result.stdout == b"200\n", result.stderr
    reasons = [each.reason for each in result.egress if not each.allowed]
    assert ["does it trust $SSL_CERT_FILE?" in reason for reason in reasons] == [True] * denials


HOLD = """
import socket, sys
peer = socket.create_connection((sys.argv[1], 8443))
peer.sendall(b"\\0")
print(peer.recv(1), flush=True)
try:
    print(peer.recv(1))
except ConnectionResetError:
    print("reset")
"""


@pytest.mark.parametrize("change", [[], [{"allow": f"api.test:{SPARE_PORT}", "inspect": True}]])
def test_new_rules_close_what_they_no_longer_allow_and_nothing_else(site, https, change):
    peers = []

    def hold(peer):
        peers.append(peer)
        peer.sendall(peer.recv(1))
        peer.recv(1)

    kept = [{"allow": f"other.test:{SPARE_PORT}"}]
    spec = {"egress": [{"allow": f"api.test:{SPARE_PORT}"}, *kept]}
    with RawOrigin(hold, ADDRESS, SPARE_PORT), site.client.launch(spec=spec) as sandbox:
        doomed, spared = (
            sandbox.stream(["python3", "-c", HOLD, h]) for h in ("api.test", "other.test")
        )
        for events in (doomed, spared):
            next(event for event in events if hasattr(event, "data"))
        sandbox.set_egress([*change, *kept, {"allow": "a.wild.test", "methods": ["GET"]}])
        assert b"reset" in b"".join(getattr(event, "data", b"") for event in doomed)
        peers[1].sendall(b"!")
        assert b"!" in b"".join(getattr(event, "data", b"") for event in spared)
        assert sandbox.exec(["curl", "-f", "https://a.wild.test"]).exit_code == 0
        assert "closed by a change of rules" in sandbox.info().egress[2].reason


def test_a_request_under_way_is_judged_again(site, https):
    def endless(call):
        call.wfile.write(b"HTTP/1.1 200 OK\r\n\r\nfirst")
        call.rfile.read(1)

    https.routes["/repos"] = endless
    sandbox = site.client.launch(["curl", "-sN", "https://api.test/repos/a"], READ_ONLY)
    first_output(sandbox)
    sandbox.set_egress([{"allow": "api.test", "paths": ["/repos/a"]}])
    assert sandbox.info().usage.egress_denied == 0
    sandbox.set_egress([{"allow": "api.test", "paths": ["/repos/b"]}])
    assert sandbox.wait().outcome.exit_code == 56
    with pytest.raises(SandboxStateError):
        sandbox.set_egress([])


def test_new_rules_and_the_ca_survive_the_proxy_and_bad_ones_change_nothing(
    root, site_config, https
):
    with Node(root, site_config) as node, node.client.launch(spec=allowing()) as sandbox:
        rules = root.file(root.directory() / "rules", {"egress": READ_ONLY["egress"]})
        assert node.cli("policy", "set", sandbox.id, "-f", rules).returncode == 0
        with pytest.raises(InvalidInputError, match="restricts nothing"):
            sandbox.set_egress([*READ_ONLY["egress"], {"allow": "*.test"}])
        address = sandbox.exec(["getent", "ahostsv4", "api.test"]).stdout.split()[0].decode()
        first = node.proxy
        first.kill()
        eventually(lambda: node.proxy not in (None, first))
        kept = f"{STATUS} --noproxy '*' --resolve api.test:443:{address} https://api.test"
        assert sandbox.exec(["sh", "-c", f"{kept}/repos; {kept}/admin"]).stdout == b"200 403 "


def test_suggested_rules_allow_what_was_refused_when_pasted(site, https, http):
    script = f"""
        {STATUS} -X PUT https://api.test/repos/a; {STATUS} --noproxy '*' https://other.test
        {STATUS} http://a.wild.test; {STATUS} https://unnamed.test
    """
    rules = [{"allow": "api.test", "methods": ["GET"]}, {"deny": "unnamed.test"}]
    refused = site.sh(script + "true", {"egress": rules})
    suggested = site.cli("policy", "suggest", refused.id)
    assert "no rule is suggested for unnamed.test:443" in suggested.stderr
    pasted = site.account.file(site.workspace() / "spec.yaml", suggested.stdout)
    assert json.loads(site.cli("policy", "suggest", "--json", refused.id).stdout) == [
        {"allow": "api.test", "methods": ["PUT"], "paths": ["/repos/a"]},
        {"allow": "other.test"},
        {"allow": "a.wild.test"},
    ]
    assert (refused.stdout, site.sh(script, pasted).stdout) == (
        b"403 000 403 000 ",
        b"200 200 200 000 ",
    )


def test_policy_check_judges_a_request_as_the_proxy_does(site):
    def check(url, **options):
        return site.client.check(url, READ_ONLY, **options)[0].verdict

    assert check("https://api.test/repos/a?b") == check("api.test") == "allow"
    assert check("https://api.test/repos/a", method="put") == check("https://api.test") == "deny"
    assert check("https://api.test/repos/%2E./b") == check("wss://api.test/repos/a") == "deny"
