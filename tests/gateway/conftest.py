"""A gateway with two keys, whose harnesses run each prompt as Python."""

import contextlib

import openai
import pytest

from tests.rigs.gateways import Gateway
from tests.sessions.conftest import SPEC


def sdk(gateway, agent, **options):
    options = {"max_retries": 0, **options}
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.keys[agent], **options)


def bearer(gateway, agent):
    return {"authorization": f"Bearer {gateway.keys[agent]}"}


def head(gateway, *headers, agent="ours", asking="POST /v1/responses"):
    key = bearer(gateway, agent)["authorization"]
    lines = [f"{asking} HTTP/1.1", "Host: a", f"Authorization: {key}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def rest_of(connection):
    """All that comes until the gateway closes it."""
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(65536):
            received += piece
    return received


@pytest.fixture(scope="session")
def gateway(root_node):
    with Gateway(root_node, {"ours": SPEC, "theirs": SPEC}) as made:
        yield made
