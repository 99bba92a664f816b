"""A gateway with two keys, whose harnesses run each prompt as Python."""

import openai
import pytest

from tests.rigs.gateways import Gateway
from tests.sessions.conftest import SPEC


def sdk(gateway, agent, **options):
    options = {"max_retries": 0, **options}
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.keys[agent], **options)


def bearer(gateway, agent):
    return {"authorization": f"Bearer {gateway.keys[agent]}"}


@pytest.fixture(scope="session")
def gateway(root_node):
    with Gateway(root_node, {"ours": SPEC, "theirs": SPEC}) as made:
        yield made
