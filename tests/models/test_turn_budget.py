"""A turn ends at its budget, whatever its harness makes of the refusal."""

import json

import pytest

from tests.rigs.models import INPUT_TOKENS, OUTPUT_TOKENS, ModelServer
from tests.rigs.nodes import Node
from tests.sessions.conftest import valid

EACH = INPUT_TOKENS + OUTPUT_TOKENS
BODY = json.dumps({"model": "m", "input": [{"role": "user", "content": "say hi"}]})


@pytest.fixture(scope="module")
def site(root):
    with Node(root, {"network": {"hosts": {"llm.test": "127.0.0.1"}}}) as node:
        yield node


@pytest.fixture
def model():
    with ModelServer("127.0.0.1", 0, None, "key") as server:
        server.ask = (
            f"curl -s -H 'x-api-key: key' -d '{BODY}' {server.url('llm.test', '/v1/responses')}"
        )
        yield server


def spec_for(model, script, requests):
    harnesses = {"one": {"command": ["sh", "-c", script]}}
    return model.spec("llm.test", harnesses=harnesses, budget={"tokens": requests * EACH})


@pytest.mark.parametrize(("requests", "status"), [(2, "completed"), (1, "incomplete")])
def test_a_harness_that_hides_the_refusal_has_not_completed(site, model, agent, requests, status):
    spec = spec_for(model, f"{model.ask} >/dev/null; {model.ask} >/dev/null", requests)
    response = valid(site.client.session(agent, "s").turn("go", "one", spec))
    assert (response["status"], response["usage"]["total_tokens"]) == (status, requests * EACH)


def test_a_loop_and_curl_beside_it_share_the_budget(site, model, agent):
    loop = "until [ -e go ]; do sleep 0.01; done; "
    loop += f"for n in $(seq 999); do {model.ask}; done; sleep 999"
    session = site.client.session(agent, "s")
    box = site.client.sandbox(session.start("go", "one", spec_for(model, loop, 5)).sandbox)
    box.shell(f"{model.ask}; {model.ask}; touch go")
    response = valid(session.wait())
    assert response["incomplete_details"] == {"reason": "budget"}
    assert response["usage"]["total_tokens"] == model.tokens == 5 * EACH
