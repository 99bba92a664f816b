"""Every spelling of a sandbox's own address reaches the sandbox, and never the node."""

import json
import os
import subprocess

import pytest

from tests.proxy.conftest import PYTHON, TOOLS
from tests.rigs.needs import need_program
from tests.rigs.nodes import free_port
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
session = httpx.Client()
in_python["httpx"] = lambda url: session.get(url, follow_redirects="127.9.8.7" in url)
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


def test_the_proxy_never_takes_it_for_the_nodes_and_says_what_to_do(either):
    with WebOrigin("::") as origin:
        hosts = ["localhost", "app.localhost", "sandbox", "127.0.0.1", "0.0.0.0", "[::1]"]
        spec = {"egress": [origin.rule(host) for host in [*hosts, "api.test"]]}
        for tunnel in ("", "--proxytunnel"):
            urls = " ".join(origin.url(host) for host in hosts)
            heads = either.sh(f"curl -sgI --noproxy '' {tunnel} {urls}", spec).stdout.decode()
            reasons = [line for line in heads.splitlines() if line.startswith("HTTP/")]
            assert len(reasons) == len(hosts)
            assert all("the sandbox itself" in each for each in reasons)
            assert all("connect without the proxy" in each for each in reasons)
        assert origin.connections == 0
        either.out(f"curl -sf {origin.url()}", spec)
        assert origin.connections == 1


def test_policy_check_says_that_it_is_the_sandbox_itself(either):
    for host in [*ADDRESSES, *NAMES, "0", "2130706433", "0x7f.1", "198.18.0.1"]:
        for spec in ({}, {"egress": [{"allow": "localhost:80"}, {"allow": "127.0.0.1"}]}):
            (verdict,) = either.client.check(f"http://{host}/", spec)
            assert (verdict.allowed, "is the sandbox itself" in verdict.reason) == (False, True)
    shown = either.cli("policy", "check", "--allow", "localhost:80", "http://localhost/").stdout
    assert shown.startswith("deny localhost:80: localhost is the sandbox itself")
    for host in ("notlocalhost", "localhost.example.com", "sandbox.example.com"):
        assert either.client.check(f"http://{host}/", {"egress": [{"allow": host}]})[0].allowed
