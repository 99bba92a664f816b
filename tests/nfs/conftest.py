import contextlib

import pytest

from nodeagent.model.errors import SessionBusyError
from tests.rigs.nfs import NfsNode, Server


@pytest.fixture(scope="session", params=["root_squash", "no_root_squash"])
def server(request, root):
    with Server(root, squashes_root=request.param == "root_squash") as made:
        yield made


@pytest.fixture(scope="session")
def stored(server):
    """The volume on the server's own disk."""
    return server.disk / "volume"


def _node(server, name, lease):
    config = {"allow_root": True, "volume": {"shared": True, "lease": lease}}
    with NfsNode(server.machine(), name, config) as node:
        yield node


@pytest.fixture(scope="session")
def one(server):
    """Its leases have the default term, so a test can wait for them to run out."""
    yield from _node(server, "one", "15s")


@pytest.fixture(scope="session")
def two(server):
    """Its leases outlast any outage that a test makes."""
    yield from _node(server, "two", "1h")


@pytest.fixture(autouse=True)
def _left_empty(one, two):
    yield
    for node in (one, two):
        for info in node.client.sandboxes():
            node.client.sandbox(info.id).stop(0)


def out(node, script, spec=None, **names):
    """The words that a script prints. It must succeed."""
    result = node.client.run(["sh", "-ec", script], spec, **names)
    assert (result.reason, result.exit_code) == ("exited", 0), result
    return result.stdout.decode().split()


def harness(script):
    """A spec whose harness `sh` runs that script, in which `say WORD` makes an item."""
    say = """say() { echo '{"type": "message", "content": "'"$1"'"}'; }"""
    return {"harnesses": {"sh": {"command": ["sh", "-ec", f"{say}; {script}"]}}}


def turn(node, agent, script, **options):
    return node.client.session(agent, "s").turn("go", "sh", harness(script), **options)


def turn_if_free(node, agent, script):
    with contextlib.suppress(SessionBusyError):
        return turn(node, agent, script)
