import os
import random
import re
import secrets
import signal
import socket

import hypothesis
import pytest

from tests.policy import properties
from tests.rigs.accounts import ORDINARY_UID, account
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import POOL, Node
from tests.rigs.origins import WebOrigin

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ["GRPC_VERBOSITY"] = "NONE"
# A shell starts a background job with SIGINT ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
hypothesis.configuration.set_hypothesis_home_dir(".cache/hypothesis")
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

collect_ignore = ["plugins"]
"""They need packages that .venv lacks, so they run only when they are named."""

NAMES = ["api.test", "other.test", "a.wild.test", "deep.a.wild.test", "wild.test"]
CONFIG = {"network": {"hosts": dict.fromkeys(NAMES, "127.0.0.1") | {"six.test": "::1"}}}


def pytest_addoption(parser):
    parser.addoption("--short", action="store_true", help="a few rounds of each soak, as in CI")
    parser.addoption("--seed", type=int, default=1, help="for the soak's choices and moments")
    parser.addoption("--long", action="store_true", help="many examples of each slow property")


def pytest_configure(config):
    properties.is_long = config.getoption("--long")


@pytest.fixture
def dice(request):
    return random.Random(request.config.getoption("--seed"))


@pytest.fixture
def rounds(request):
    """Chooses between a soak's full length and its short one."""
    return lambda full, short: short if request.config.getoption("--short") else full


@pytest.fixture(scope="session")
def root():
    others = [name for _, name in socket.if_nameindex() if not re.fullmatch(r"lo|veth\d+", name)]
    if os.geteuid() != 0 or others:
        cannot_run("this needs root and a network namespace of its own; use ./dev test")
    with account(0) as made:
        yield made


@pytest.fixture(scope="session")
def user(root):
    """An ordinary user who has been given a cgroup."""
    with account(ORDINARY_UID, delegated=True) as made:
        yield made


@pytest.fixture(scope="session")
def user_without_cgroup(root):
    with account(ORDINARY_UID) as made:
        yield made


@pytest.fixture(params=["root", "user"])
def anyone(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def root_node(root):
    with Node(root, CONFIG | POOL | {"allow_root": True}) as node:
        yield node


@pytest.fixture(scope="session")
def user_node(user):
    with Node(user, CONFIG | POOL | {"allow_root": True}) as node:
        yield node


@pytest.fixture
def node(root_node):
    yield root_node
    root_node.stop_sandboxes()


@pytest.fixture(params=["root_node", "user_node"])
def any_node(request):
    """The test runs twice: on root's node, and on an ordinary user's."""
    yield (node := request.getfixturevalue(request.param))
    node.stop_sandboxes()


@pytest.fixture
def agent():
    return f"agent-{secrets.token_hex(4)}"


@pytest.fixture
def origin(root):
    with WebOrigin() as server:
        yield server
