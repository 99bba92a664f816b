"""The proxy on a network with a resolver and private addresses, all inside one namespace."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.conftest import CONFIG
from tests.rigs.network import Resolver, fresh_network, ip, serve_address
from tests.rigs.nodes import Node
from tests.rigs.origins import WebOrigin

ADDRESSES = {
    "open.test": ["10.20.0.5"],
    "closed.test": ["10.30.0.5"],
    "own.test": ["10.20.0.1"],
    "rebound.test": ["127.0.0.1"],
    "mixed.test": ["127.0.0.1", "10.30.0.5", "10.20.0.5"],
    "secret.denied.test": ["10.20.0.5"],
    "absent.test.corp.test": ["10.20.0.5"],
}


@pytest.fixture(scope="module")
def site(root):
    with fresh_network():
        serve_address("10.20.0.5")
        serve_address("10.30.0.5")
        ip("address add 10.20.0.1/32 dev lo")
        resolver = Resolver(ADDRESSES, root.directory())
        origin = WebOrigin("0.0.0.0")
        node = Node(root, {"network": {"private": ["10.20.0.0/16"]}}, before=resolver.before)
    with origin, node:
        yield node, origin, resolver


@pytest.mark.parametrize(
    ("host", "verdict", "address", "words"),
    [
        ("open.test", "allow", "10.20.0.5", "rule egress[0]"),
        ("mixed.test", "allow", "10.20.0.5", "rule egress[0]"),
        ("10.20.0.5", "allow", "10.20.0.5", "rule egress[0]"),
        ("closed.test", "deny", "10.30.0.5", "add its range to network.private"),
        ("own.test", "deny", "10.20.0.1", "this node's own address"),
        ("rebound.test", "deny", "127.0.0.1", "pinned in network.hosts"),
    ],
)
def test_each_address_of_an_allowed_name_is_judged(site, host, verdict, address, words):
    node, origin, _ = site
    before = origin.connections
    (given,) = node.client.run(["curl", origin.url(host)], origin.spec(host)).egress
    assert (given.verdict, given.address, words in given.reason) == (verdict, address, True)
    assert origin.connections - before == given.allowed


def test_a_denied_name_is_never_looked_up(site):
    node, origin, resolver = site
    resolver.asked.clear()
    urls = [origin.url(host) for host in ("secret.denied.test", "open.test")]
    result = node.client.run(["curl", *urls], origin.spec("open.test"))
    assert [(each.host, each.allowed) for each in result.egress] == [
        ("secret.denied.test", False),
        ("open.test", True),
    ]
    node.client.check(origin.url("closed.test"), origin.spec("closed.test"))
    assert set(resolver.asked) == {"open.test"}


def test_no_query_from_inside_reaches_the_nodes_resolver(site):
    node, origin, resolver = site
    resolver.asked.clear()
    result = node.sh("getent hosts data.open.test secret.denied.test", origin.spec("*.open.test"))
    assert b"data.open.test" in result.stdout
    assert [each.host for each in result.egress] == ["secret.denied.test"]
    assert resolver.asked == []


def test_the_search_list_cannot_turn_an_allowed_name_into_another(site):
    node, origin, resolver = site
    reply = node.out(f"curl -si {origin.url('absent.test')}", origin.spec("absent.test"))
    assert reply.startswith("HTTP/1.1 502 Bad Gateway: cannot look up absent.test")
    assert "absent.test" in resolver.asked
    assert "absent.test.corp.test" not in resolver.asked


@pytest.mark.soak
@pytest.mark.parametrize("ipv6", [True, False], ids=["with IPv6", "without"])
def test_a_request_as_the_first_act_succeeds_under_load(root, ipv6):
    with fresh_network():
        Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text(str(int(not ipv6)))
        origin, node = WebOrigin(), Node(root, CONFIG)
    with origin, node, subprocess.Popen(["timeout", "100", "sha256sum", "/dev/zero"]) as load:
        with ThreadPoolExecutor(8) as pool:
            fetch = ["curl", "-sf", origin.url()]
            results = list(pool.map(lambda _: node.client.run(fetch, origin.spec()), range(100)))
        load.terminate()
    assert [result.exit_code for result in results] == [0] * 100
