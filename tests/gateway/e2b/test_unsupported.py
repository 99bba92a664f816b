"""Holds the manual's table of what is not supported to the code, and both to the SDK's routes."""

import re
from pathlib import Path

import e2b
import pytest

from nodeagent.gateway.e2b import routing, unsupported
from tests.gateway.e2b.sdks import envelope, envelopes, options, token_headers

FEATURES = (*unsupported.OF_API, *unsupported.OF_ENVD)


def routes_of_the_sdk():
    """Reads them from its generated clients."""
    routes, top = {"GET /health", "GET /files", "POST /files"}, Path(e2b.__file__).parent
    for file in top.glob("*/client/api/*/[a-z]*.py"):
        method, path = re.search(r'"method": "(\w+)",\s+"url": f?"(.+)"', file.read_text()).groups()
        routes.add(f"{method.upper()} {re.sub('{.*?}', '{id}', path)}")
    for file in top.glob("envd/*/*_connect.py"):
        calls = re.findall(r'name="(\w+)",\s+service_name="([\w.]+)"', file.read_text())
        routes |= {f"POST /{service}/{name}" for name, service in calls}
    return routes


def features_with(route):
    def matches(pattern):
        escaped = re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", r"\w+")
        return re.fullmatch(escaped, route)

    return [each for each in FEATURES if any(map(matches, each.routes))]


def test_the_manuals_table_is_the_codes():
    section = Path("docs/e2b.md").read_text().partition("## What is not supported")[2]
    rows = [line.split("|") for line in section.split("\n\n")[2].splitlines()[2:]]
    table = {row[1].strip(): tuple(re.findall("`(.+?)`", row[3])) for row in rows}
    assert table == {each.name: each.routes for each in FEATURES}


def test_each_route_of_the_sdk_is_served_or_answers_that_it_is_not(gateway, box):
    routes, served = routes_of_the_sdk(), {*routing.API_ROUTES, *routing.ENVD_ROUTES}
    assert len(routes) > 70
    assert {route for route in routes if not features_with(route)} == routes & served
    assert {each for route in routes for each in features_with(route)} == {*FEATURES}
    for route in routes - served:
        (feature,), (method, path) = features_with(route), route.split()
        path = path.format(id=box.sandbox_id)
        if feature in unsupported.OF_API:
            reply = gateway.request(method, path, headers={"X-API-Key": gateway.keys["ours"]})
            assert (reply.status_code, reply.json()["code"]) == (501, 501)
        else:
            headers = token_headers(box) | {"Content-Type": "application/connect+json"}
            streamed = gateway.request(method, path, headers=headers, content=envelope({}))
            reply = gateway.request(method, path, headers=token_headers(box), json={})
            assert (reply.status_code, reply.json()["code"]) == (501, "unimplemented")
            assert [*envelopes(streamed.content)] == [{"error": reply.json()}]
        assert reply.json()["message"].startswith(f"{feature.name}: not supported")


def test_the_sdk_raises_for_each_unsupported_call_and_option(gateway, box, node):
    def create(**more):
        return e2b.Sandbox.create("base", **more, **options(gateway))

    for call in (box.get_metrics, box.create_snapshot, box.fork, box.list_snapshots().next_items):
        with pytest.raises(e2b.SandboxException, match=r"501: .* not supported"):
            call()
    token = {"audience": "api.test", "token_type": "JWT-SVID"}
    for field, call in {
        "mcp": lambda: create(mcp={"fetch": {}}),
        "iam": lambda: create(iam={"tokens": {"a": token}}),
        "volumeMounts": lambda: create(volume_mounts={"/data": "data"}),
        "pausedRetentionSeconds": lambda: create(lifecycle={"paused_retention": 3600}),
        "autoPauseMemory": lambda: create(
            lifecycle={"on_timeout": {"action": "pause", "mode": "full"}}
        ),
        "rules": lambda: create(network={"rules": {"api.test": [{}]}}),
        "egressProxy": lambda: create(network={"egress_proxy": {"address": "proxy.test:1080"}}),
        "dnsServers": lambda: create(network={"dns_servers": ["127.0.0.1"]}),
        "maskRequestHost": lambda: create(network={"mask_request_host": "api.test"}),
        "httpsPorts": lambda: create(network={"https_ports": [8443]}),
        "allowPublicTraffic": lambda: create(network={"allow_public_traffic": True}),
        "exposeLocalhostPorts": lambda: create(network={"expose_localhost_ports": False}),
        "denyOut": lambda: box.update_network({"deny_out": ["127.0.0.1"]}),
        "memory": lambda: box.pause(keep_memory=True),
        "memoryMB": lambda: box.connect(on_resume={"memory_mb": 64}),
        "cpuCount": lambda: box.connect(on_resume={"cpu_count": 1}),
    }.items():
        with pytest.raises(e2b.SandboxException, match=rf"400: (network\.)?{field}: is not supp"):
            call()
    assert [each.id for each in node.client.sandboxes()] == [box.sandbox_id]
