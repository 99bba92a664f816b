"""Keys, tokens, signed URLs and Host names, and what none of them may reach."""

import asyncio
import hashlib
from types import SimpleNamespace

import e2b
import httpx
import pytest
from starlette.requests import Request

from nodeagent.gateway.e2b import access, labels, routing
from nodeagent.gateway.e2b.signatures import Signatures
from nodeagent.gateway.errors import as_http_error
from nodeagent.gateway.keys import Key
from nodeagent.model.errors import IncompleteError, UnreachableError
from nodeagent.model.spec import Spec
from tests.gateway.e2b.conftest import DOMAIN
from tests.gateway.e2b.sdks import options, token_headers

NO_SUCH = "0123456789ab"


@pytest.fixture
def http(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=100) as client:
        yield client


def forged(gateway, agent, sandbox_id):
    """The headers that a key's holder can compute for any id."""
    key = Key(agent, Spec(), hashlib.sha256(gateway.keys[agent].encode()).digest())
    return {"E2b-Sandbox-Id": sandbox_id, "X-Access-Token": key.token(access.ENVD, sandbox_id)}


def answers(http, routes, sandbox_id, headers):
    """Each route's status and body, with the id taken out."""
    found = []
    for method, path in map(str.split, routes):
        body = {"timeout": 1} if path.endswith("timeout") else {}
        reply = http.request(method, path.format(id=sandbox_id), headers=headers, json=body)
        found.append((reply.status_code, reply.text.replace(sandbox_id, "ID")))
    return found


def test_every_route_needs_its_key_or_its_token(gateway, box, http):
    own, key = token_headers(box), gateway.keys["ours"]
    token, other = own["X-Access-Token"], forged(gateway, "ours", NO_SUCH)["X-Access-Token"]
    for headers in ({}, {"X-API-Key": key[:-1]}, {"X-API-Key": token}, {"X-Access-Token": token}):
        replies = answers(http, routing.API_ROUTES, box.sandbox_id, headers)
        assert {status for status, _ in replies} == {401}
    named = {"E2b-Sandbox-Id": box.sandbox_id}
    wrong = [named | {"X-Access-Token": each} for each in (key, other, box.traffic_access_token)]
    logins = [named | {"X-API-Key": key}, named | {"Authorization": "Basic cm9vdDo="}]
    for headers in ({}, {"X-Access-Token": token}, *wrong, *logins):
        replies = answers(http, routing.ENVD_ROUTES, box.sandbox_id, headers)
        assert {status for status, _ in replies} == {401}
    with pytest.raises(e2b.AuthenticationException):
        e2b.Sandbox.create(**options(gateway) | {"api_key": "e2b_00"})
    assert forged(gateway, "ours", box.sandbox_id) == own
    assert http.get("/health", headers=own).status_code == 204
    assert token not in gateway.log


def test_anothers_sandbox_looks_like_one_that_does_not_exist(gateway, box, node, http):
    """Besides another key's, those are the agent's other sandboxes and one with copied labels."""
    of_agent = node.client.launch(agent="theirs", spec={"ephemeral": True})
    copied = node.client.launch(spec={"labels": labels.of_agent("theirs")})
    key = {"X-API-Key": gateway.keys["theirs"]}
    about_one = [each for each in routing.API_ROUTES if "{id}" in each]

    def seen(sandbox_id):
        token = forged(gateway, "theirs", sandbox_id)
        by_key = answers(http, about_one, sandbox_id, key)
        return by_key + answers(http, routing.ENVD_ROUTES, sandbox_id, token)

    nothing = seen(NO_SUCH)
    assert {status for status, _ in nothing} == {404, 502}
    assert seen(box.sandbox_id) == seen(of_agent.id) == seen(copied.id) == nothing
    assert http.get("/v2/sandboxes", headers=key).json() == []
    assert http.get("/sandboxes", headers=key).json() == []
    assert (box.is_running(), len(node.client.sandboxes())) == (True, 3)
    box.pause()
    assert seen(box.sandbox_id) == nothing
    assert box.get_info().state is e2b.SandboxState.PAUSED


def test_a_turn_is_not_the_keys_sandbox_even_with_its_labels():
    def is_own(session):
        info = SimpleNamespace(agent="ours", labels=labels.of_agent("ours"), session=session)
        return access.is_own(info, Key("ours", Spec(), b""))

    assert (is_own(""), is_own("chat")) == (True, False)


def test_metadata_cannot_write_or_filter_by_the_gateways_labels(gateway, box):
    given = options(gateway, "theirs")
    for name, value in labels.of_agent("ours").items():
        with pytest.raises(e2b.SandboxException, match=f"400: metadata.{name}: .* gateway's own"):
            e2b.Sandbox.create(metadata={name: value}, **given)
        with pytest.raises(e2b.SandboxException, match="gateway's own"):
            e2b.Sandbox.list(e2b.SandboxQuery(metadata={name: value}), **given).next_items()
    assert box.get_info().metadata == {}


def test_an_error_does_not_tell_the_nodes_addresses():
    silent = IncompleteError({"node-2.test:7443": "it timed out"}, [])
    for error in (silent, UnreachableError("cannot reach node-2.test:7443")):
        told = as_http_error(error)
        assert (told.status, "node-2" in str(error), "node-2" in str(told)) == (503, True, False)


def test_signed_urls_that_share_a_failed_list_are_not_called_wrong():
    async def sandboxes(labels):
        raise UnreachableError("cannot reach node-2.test:7443")

    async def at_once():
        node, keys = SimpleNamespace(sandboxes=sandboxes), SimpleNamespace(current=list)
        signatures = Signatures(SimpleNamespace(node=node, keys=keys))
        request = Request({"type": "http", "method": "GET", "query_string": b"signature=v1_a"})
        checks = [signatures.check(request, "") for _ in range(3)]
        return await asyncio.gather(*checks, return_exceptions=True)

    assert [each.status for each in asyncio.run(at_once())] == [503] * 3


def test_a_host_name_routes_as_the_headers_do(gateway, box, http):
    host = {"Host": f"{box.get_host(49983).upper()}:443"}
    token = {"X-Access-Token": box._envd_access_token}
    assert box.get_host(49983) == f"49983-{box.sandbox_id}.{DOMAIN}"
    box.files.write("a", "1")
    assert http.get("/files?path=a", headers=host | token).text == "1"
    assert http.get("/files?path=a", headers=host).status_code == 401
    key = {"X-API-Key": gateway.keys["ours"], "Authorization": f"Bearer {gateway.keys['ours']}"}
    for path in ("/v2/sandboxes", "/v1/models"):
        assert http.get(path, headers=key | {"Host": f"api.{DOMAIN}"}).status_code == 200
        assert http.get(path, headers=key | host).status_code == 404


def test_a_signed_url_gives_one_operation_on_one_path(gateway, box, http):
    other = e2b.Sandbox.create(**options(gateway))
    other.files.write("a é", "the other's")
    upload, download = box.upload_url("a é"), box.download_url("a é", use_signature_expiration=600)
    assert http.post(upload, files={"file": ("../x", b"<script>")}).json()[0]["name"] == "a é"
    reply = http.get(download)
    assert (reply.text, reply.headers["content-disposition"][:10]) == ("<script>", "attachment")
    assert http.get(download, headers={"Host": box.get_host(49983)}).text == "<script>"
    assert http.get(other.download_url("a é")).text == "the other's"
    for refused in (
        http.get(upload),
        http.post(download, files={"file": b"x"}),
        http.get(download.replace("path=a", "path=b")),
        http.get(download + "0"),
        http.get(download.partition("&signature_expiration")[0]),
        http.get(download, headers={"Host": other.get_host(49983)}),
        http.get(box.download_url("a é", use_signature_expiration=-1)),
        http.post("/process.Process/List?" + upload.partition("?")[2], json={}),
    ):
        assert refused.status_code == 401
    assert http.post(upload, files=[("file", b"1"), ("file", b"2")]).status_code == 400
    box.kill()
    assert http.get(download).status_code == 401
    assert "v1_" not in gateway.log
