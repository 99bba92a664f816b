"""Every spelling of a sandbox's own address reaches the sandbox, and never the node."""

import asyncio
import json
import os
import re
import subprocess
from collections import Counter
from types import SimpleNamespace

import pytest

from nodeagent.ipc.proxy import ConnectRequest
from nodeagent.model.listeners import PROXY_PORT
from nodeagent.model.plan import PROXY_SOCKET
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.egress.own_connector import MAX_WAITING, OwnConnector
from tests.proxy.conftest import PYTHON, TOOLS
from tests.rigs.needs import need_program
from tests.rigs.nodes import SLOWNESS, Node, first_output, free_port
from tests.rigs.origins import WebOrigin

ADDRESSES = [
    *("127.0.0.1", "0.0.0.0", "[::1]", "[::]", "127.0.0.2", "127.1", "127.9.8.7"),
    *("[::ffff:127.0.0.1]", "[0:0:0:0:0:0:0:1]", "localhost", "LOCALHOST"),
]
NAMES = ["localhost.", "app.localhost", "a.b.localhost.", "sandbox", "sandbox.", "ip6-localhost"]
"""Whether these resolve outside depends on the machine."""

PROGRAM = r"""
import http.server, json, socket, subprocess, sys, threading, urllib.request
import httpx, requests

class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        reached[self.path.split("/")[1]] = self.connection.getsockname()[0]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
    def log_message(self, *_):
        pass

port, hosts, reached = int(sys.argv[1]), sys.argv[2:], {}
threading.Thread(target=Server(("::", port), Handler).serve_forever, daemon=True).start()
def urls(client):
    return [f"http://{host}:{port}/{client}-{n}/" for n, host in enumerate(hosts)]

in_python = {"urllib": urllib.request.urlopen, "requests": requests.get}
in_python["httpx"] = httpx.Client().get
for client, get in in_python.items():
    for url in urls(client):
        try:
            get(url)
        except Exception as error:
            print(url, error, file=sys.stderr)
fetch = "Promise.allSettled(process.argv.slice(1).map(url => fetch(url)))"
subprocess.run(["curl", "-sSg", *urls("curl")])
subprocess.run(["wget", "-qO-", "--tries=1", *urls("wget")])
subprocess.run(["node", "-e", fetch, *urls("node")])
for url in urls("git")[:7]:  # It is slow to start, and reads the rest as curl does.
    subprocess.run(["git", "ls-remote", url])
named = ((*key.split("-"), address) for key, address in reached.items())
print(json.dumps({f"{client} {hosts[int(n)]}": address for client, n, address in named}))
"""
CLIENTS = ("urllib", "requests", "httpx", "curl", "wget", "node", "git")


@pytest.fixture(scope="module")
def outside(root):
    """The address at which each client arrives for each spelling, with no sandbox."""
    need_program("wget")
    command = [PYTHON, "-c", PROGRAM, str(free_port()), *ADDRESSES]
    env = {"PATH": os.defpath}
    return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)


def test_each_client_reaches_each_spelling_as_it_does_outside(either, outside):
    assert {f"{client} {host}" for client in CLIENTS for host in ADDRESSES[:7]} <= {*outside}
    result = either.client.run([PYTHON, "-c", PROGRAM, "8000", *ADDRESSES, *NAMES], TOOLS)
    inside = json.loads(result.stdout)
    expected = {*outside, *(f"{client} {name}" for client in CLIENTS[:-1] for name in NAMES)}
    assert (expected - {*inside}, result.egress) == (set(), []), result.stderr.decode()
    by_address = [key for key in outside if "localhost" not in key.lower()]
    assert {key: inside[key] for key in by_address} == {key: outside[key] for key in by_address}


ECHO = r"""
import http.server, socket, socketserver, ssl, sys, threading

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_GET(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        words = [self.connection.getsockname()[0], self.headers["X-Token"] or ""]
        body = " ".join(words).strip().encode() + body + b"\n"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    do_POST = do_GET

def serve(address, port, tls=None):
    class Server(socketserver.ThreadingTCPServer):  # HTTPServer would look its address up.
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        request_queue_size = 512
    server = Server((address, port), Handler)
    server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
    threading.Thread(target=server.serve_forever).start()

for address in ("127.0.0.1", "127.9.8.7", "::1"):
    serve(address, 8000)
serve("::1", 8006)
if sys.argv[1:]:
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*sys.argv[1:])
    serve("::1", 8443, tls)
print(flush=True)
"""
VIA_PROXY = "curl -sg --noproxy ''"


def serving(node, spec=None, *key_pair):
    sandbox = node.client.launch(["python3", "-S", "-c", ECHO, *key_pair], spec or {})
    first_output(sandbox)
    return sandbox


def out(sandbox, script):
    return sandbox.exec(["sh", "-c", script]).stdout.decode()


def test_the_proxy_connects_back_to_the_address_that_was_asked_for(either, root):
    need_program("busybox")
    keys = root.directory()
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=own -addext subjectAltName=IP:::1"
    subprocess.run([*make.split(), "-keyout", "key", "-out", "cert"], cwd=keys, check=True)
    (keys / "key").chmod(0o644)
    spec = {"mounts": [{"path": str(keys)}], "egress": [{"allow": "api.test"}]}
    spec["credentials"] = [{"env": "TOKEN", "secret": "plain"}]
    sandbox = serving(either, spec, f"{keys}/cert", f"{keys}/key")
    reached = {"localhost:8000": "127.0.0.1", "localhost:8006": "::1", "[::]:8000": "::1"}
    reached |= {"127.9.8.7:8000": "127.9.8.7", "0.0.0.0:8000": "127.0.0.1"}
    urls = " ".join(f"http://{place}/" for place in reached)
    for client in (
        VIA_PROXY,
        f"{VIA_PROXY} -p",
        f"{VIA_PROXY} -H Host:a.test",
        "busybox wget -qO-",
    ):
        assert out(sandbox, f"set -f; {client} {urls}").split() == [*reached.values()], client
    post = f"""if 1:
        import ssl, urllib.request
        tls, body = ssl.create_default_context(cafile="{keys}/cert"), b"x" * 3_000_000
        for url in ("http://[::1]:8000", "https://[::1]:8443"):
            print(urllib.request.urlopen(url, body, context=tls).read() == b"::1%s\\n" % body)"""
    posted = sandbox.exec(["python3", "-S", "-c", post])
    assert posted.stdout.split() == [b"True"] * 2, posted.stderr.decode()[-300:]
    echoed = out(sandbox, f'{VIA_PROXY} -H "X-Token: $TOKEN" http://localhost:8000; echo $TOKEN')
    _, received, placeholder = echoed.split()
    assert received == placeholder
    info = sandbox.info()
    assert (info.egress, info.usage.egress_sent_bytes) == ([], 0)


def test_it_is_never_the_node_another_sandbox_or_the_proxy_itself(either):
    other = serving(either)
    assert out(other, f"{VIA_PROXY} http://localhost:8000") == "127.0.0.1\n"
    with WebOrigin("::") as origin:
        hosts = ["localhost", "app.localhost", "sandbox", "127.0.0.1", "0.0.0.0", "[::1]"]
        spec = {"egress": [origin.rule(host) for host in [*hosts, "api.test"]]}
        nothing, loop = "nothing in the sandbox listens", "the proxy's own"
        reasons = {origin.url(host): nothing for host in [*hosts, "198.18.0.1"]}
        reasons |= {"http://localhost:8000": nothing, f"http://198.18.0.1:{PROXY_PORT}": loop}
        reasons |= {f"http://localhost:{PROXY_PORT}": loop}
        for tunnel in ("", "--proxytunnel"):
            result = either.sh(f"set -f; {VIA_PROXY} -I {tunnel} {' '.join(reasons)}", spec)
            lines = [line for line in result.stdout.decode().splitlines() if line[:5] == "HTTP/"]
            for line, reason in zip(lines, reasons.values(), strict=True):
                assert line.startswith("HTTP/1.1 502")
                assert reason in line
            assert result.egress == []
        assert origin.connections == 0
        either.out(f"curl -sf {origin.url()}", spec)
        assert origin.connections == 1


def test_with_only_the_socket_gvisor_says_that_it_cannot(either):
    sandbox = serving(either, {"socket_only": True})
    ask = f"curl -s --unix-socket {PROXY_SOCKET} --request-target http://localhost:8000/ http://x"
    expected = "cannot forward a port" if either.backend == "gvisor" else "127.0.0.1"
    assert expected in out(sandbox, ask)


@pytest.mark.cgroups
def test_a_flood_outlasts_a_pause_and_ends_with_its_sandbox(either):
    sandbox = serving(either)
    flood = "curl -sf --noproxy '' -Z --fail-early --parallel-immediate -N -H Connection:close"
    # Under emulation, the last of 50 connections would wait past the proxy's deadline.
    flood += f" --parallel-max {50 // SLOWNESS} 'http://localhost:8000/[1-{100 // SLOWNESS}]'"
    events = sandbox.stream(["sh", "-c", flood])
    next(events), next(events)
    sandbox.pause()
    sandbox.unpause()
    assert [*events][-1].exit_code == 0
    events = sandbox.stream(["sh", "-c", flood])
    next(events), next(events)
    sandbox.stop(0)
    assert out(serving(either), f"{VIA_PROXY} http://localhost:8000") == "127.0.0.1\n"
    assert not re.search("Traceback|in the proxy at|the proxy ended", either.log)


def test_the_supervisor_checks_bounds_and_charges_what_the_proxy_asks():
    accounts, failures = [], []

    async def hang(port, addresses):
        accounts.append(fair_share.current_account())
        await asyncio.Event().wait()

    async def send(result, fds):
        failures.append(result.failure)

    async def ask():
        with fair_share.charged_to("red"):
            connector = OwnConnector(hang)
        places = [("api.test", 80), ("::1", 65536), *[("::1", 80)] * (MAX_WAITING + 1)]
        for place in places:
            connector.serve(ConnectRequest("id", 1, *place), SimpleNamespace(send=send), 0.01)
        while len(failures) < len(places):
            await asyncio.sleep(0.01)

    asyncio.run(ask())
    assert accounts == ["red"] * MAX_WAITING
    assert Counter(failures) == {
        "that is not one of the sandbox's own addresses": 2,
        f"it is at its limit of {MAX_WAITING} connections that wait": 1,
        "no connection was accepted within 0.01 s": MAX_WAITING,
    }


def test_policy_check_says_that_it_is_the_sandbox_itself(either):
    for host in [*ADDRESSES, *NAMES, "0", "2130706433", "0x7f.1", "198.18.0.1"]:
        for spec in ({}, {"egress": [{"allow": "localhost:80"}, {"allow": "127.0.0.1"}]}):
            (verdict,) = either.client.check(f"http://{host}/", spec)
            assert (verdict.allowed, "is the sandbox itself" in verdict.reason) == (False, True)
    shown = either.cli("policy", "check", "--allow", "localhost:80", "http://localhost/").stdout
    assert shown.startswith("deny localhost:80: localhost is the sandbox itself")
    for host in ("notlocalhost", "localhost.example.com", "sandbox.example.com"):
        assert either.client.check(f"http://{host}/", {"egress": [{"allow": host}]})[0].allowed


def test_a_name_that_the_operator_pins_keeps_its_meaning(root):
    names = ("localhost", "app.localhost", "sandbox")
    config = {"network": {"hosts": dict.fromkeys(names, "127.0.0.1")}}
    with Node(root, config) as node, WebOrigin() as origin:
        places = [f"{name}:{origin.port}" for name in names]
        node.out(f"{VIA_PROXY} -f {' '.join(places)}", {"egress": [{"allow": p} for p in places]})
        assert len(origin.requests) == len(names)
