"""A gateway as it is deployed: over TCP with the least grant, for agents that have policies."""

import e2b
import pytest

from nodeagent.model.status import State
from tests.conftest import CONFIG
from tests.gateway.e2b.sdks import options
from tests.gateway.e2b.test_lifecycle import PAUSED, RUNNING, minutes_left
from tests.governance.test_identity import TlsNode
from tests.rigs.gateways import Gateway


def test_with_the_least_grant_and_stored_policies_and_through_restarts(root, site):
    """The steps share one node and gateway of their own, since those take long to start."""
    secret = {"file": str(root.file(root.directory() / "secret", "made-up-value"))}
    secret |= {"hosts": [f"api.test:{site.port}"], "allow_plaintext": True, "agents": ["ours"]}
    specs = {"ours": site.spec(credentials=[{"env": "OF_KEY", "secret": "api"}]), "ruled": {}}
    templates = {"greedy": {"credentials": [{"env": "OF_TEMPLATE", "secret": "api"}]}}
    callers = [{"identity": "gateway.test", "permissions": ["launch"], "agents": [*specs]}]
    with TlsNode(root, **CONFIG | {"secrets": {"api": secret}, "callers": callers}) as node:
        tls = node.authority.for_client("gateway.test")
        flags = ["--address", node.tcp, "--tls-server-name", tls.server_name]
        flags += ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca]
        with Gateway(node, specs, templates, flags=flags) as gateway:
            a_policy_says_what_the_keys_spec_does_not(node, gateway, site)
            a_sandbox_with_the_keys_credentials_lives_through_restarts(node, gateway, site)


def a_policy_says_what_the_keys_spec_does_not(node, gateway, site):
    def reaches_the_site():
        return box.commands.run(f"curl -fso /dev/null {site.url()}; echo $?").stdout == "0\n"

    given = options(gateway, "ruled")
    policy = {"egress": [site.rule("api.test")], "awake_timeout": "2m", "timeout": "3m"}
    node.client.set_agent("ruled", policy | {"hibernate": False})
    box = e2b.Sandbox.create(**given)
    assert (minutes_left(box), reaches_the_site()) == (2, True)
    box.update_network({"allow_internet_access": False})
    box.set_timeout(60)
    assert (minutes_left(box.connect()), reaches_the_site()) == (2, False)
    older = {"X-API-Key": given["api_key"], "User-Agent": "e2b-python-sdk/2.31.0"}
    path = f"/sandboxes/{box.sandbox_id}/connect"
    assert gateway.request("POST", path, headers=older, json={"timeout": 300}).status_code == 200
    for text, call in [
        ("agent's awake_timeout of 2m", lambda: box.connect(timeout=121)),
        ("over the agent's 2m", lambda: e2b.Sandbox.create(timeout=121, **given)),
        ("cannot pause", lambda: e2b.Sandbox.create(lifecycle={"on_timeout": "pause"}, **given)),
        ("cannot pause", box.pause),
    ]:
        with pytest.raises(e2b.SandboxException, match=f"403: .*{text}"):
            call()
    assert [each.sandbox_id for each in e2b.Sandbox.list(**given).next_items()] == [box.sandbox_id]
    assert box.kill()


def a_sandbox_with_the_keys_credentials_lives_through_restarts(node, gateway, site):
    box = e2b.Sandbox.create("greedy", timeout=600, metadata={"k": "v"}, **options(gateway))
    call = f'curl -fs -H "Authorization: $OF_KEY" {site.url()}; env'
    said = box.commands.run(call).stdout
    assert site.requests[-1]["headers"]["Authorization"] == "made-up-value"
    assert ("OF_TEMPLATE" in said, "made-up-value" in said) == (False, False)

    cat = box.commands.run("tee notes", background=True, stdin=True, timeout=0)
    gateway.crash()
    with pytest.raises(Exception, match=r"(?i)error|closed|connection"):
        cat.wait()
    assert [each.pid for each in box.commands.list()] == [cat.pid]
    again = box.commands.connect(cat.pid)
    again.send_stdin("after")
    again.close_stdin()
    assert again.wait().stdout == "after"

    drained = e2b.Sandbox.create(**options(gateway))
    node.restart()
    assert node.client.sandbox(box.sandbox_id).info().state is State.HIBERNATED
    info = box.get_info()
    assert (info.state, info.metadata, minutes_left(box)) == (RUNNING, {"k": "v"}, 10)
    assert (box.files.read("notes"), minutes_left(box)) == ("after", 10)
    assert (drained.pause(), drained.get_info().state) == (True, PAUSED)
    assert box._envd_access_token not in gateway.log
    assert (box.pause(), box.connect().files.read("notes"), box.kill()) == (True, "after", True)
