"""The stock OpenAI SDK holds a conversation with the real Codex."""

import json

import pytest

from tests.gateway.conftest import sdk
from tests.rigs.gateways import Gateway
from tests.sessions.real import site_in

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(300)]


def test_a_conversation_with_codex_outlives_the_gateway_and_the_supervisor(root):
    with (
        site_in(root) as site,
        Gateway(site, {"a": site.spec}) as gateway,
        sdk(gateway, "a") as client,
    ):
        first = client.responses.create(model="codex", input="run echo plum | tee fruit")
        assert (first.status, first.usage.output_tokens) == ("completed", 20)

        gateway.kill()
        site.crash()
        gateway.start()

        assert client.responses.retrieve(first.id) == first
        options = {"previous_response_id": first.id, "instructions": "Mention medlars."}
        with client.responses.stream(model="codex", input="run cat fruit", **options) as stream:
            second = stream.get_final_response()
        assert "plum" in second.output_text
        # Codex resumed from its own state, and the model was sent the first turn again.
        asked = json.dumps(site.server.asked[-1])
        assert second.nodeagent["handed_over"] == "0"
        assert "echo plum | tee fruit" in asked
        assert "Mention medlars." in asked
