"""A gateway for E2B's SDK, with the keys `ours` and `theirs`. The node is the shared one."""

import e2b
import pytest

from tests.gateway.e2b.sdks import Sdk, methods_of, options
from tests.rigs.gateways import Gateway
from tests.rigs.origins import WebOrigin

DOMAIN = "sandboxes.test"
LIMITS = {"body": "1Mi", "upload": "8Mi"}


@pytest.fixture(scope="session")
def site(root):
    with WebOrigin() as server:
        yield server


@pytest.fixture(scope="session")
def gateway_for_e2b(root_node, site):
    ours = {
        "egress": [site.rule("api.test"), site.rule("*.wild.test")],
        "limits": {"memory": "512Mi", "disk": "16Mi"},
        "env": {"OF_KEY": "key"},
        "labels": {"team": "blue"},
        "timeout": "2h",
    }
    templates = {
        "small": {"limits": {"memory": "128Mi"}, "env": {"OF_TEMPLATE": "small"}, "cwd": "/tmp"},
        "open": {"egress": [{"deny": "a.wild.test"}, site.rule("other.test")], "ephemeral": False},
        "rooted": {"image": "small", "user": "root"},
    }
    specs = {"ours": ours, "theirs": {}}
    with Gateway(root_node, specs, templates, domain=DOMAIN, limits=LIMITS) as made:
        yield made


@pytest.fixture
def gateway(gateway_for_e2b, node):
    """Each test's sandboxes are stopped after it."""
    return gateway_for_e2b


@pytest.fixture(params=["sync", "async"])
def sdk(request, gateway):
    """A test must really call each method that it claims to cover."""
    yield (made := Sdk(request.param, gateway))
    claimed = getattr(request.function, "covers", set()) & methods_of(request.param)
    assert claimed <= made.called


@pytest.fixture
def box(gateway):
    """A sandbox of the sync SDK's."""
    return e2b.Sandbox.create(**options(gateway))


def covers(*methods):
    def note(test):
        test.covers = {*methods, *getattr(test, "covers", ())}
        return test

    return note
