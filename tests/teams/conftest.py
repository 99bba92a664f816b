import pytest

from tests.rigs.teams import TeamsNode


@pytest.fixture(scope="package")
def shared_site(root):
    secret = root.file(root.directory() / "key", "the-red-key")
    secrets = {"key": {"file": str(secret), "hosts": ["api.test"], "agents": ["red-*"]}}
    with TeamsNode(root, secrets=secrets) as node:
        yield node


@pytest.fixture
def site(shared_site):
    """A node with two teams and no quotas, which several tests share."""
    yield shared_site
    shared_site.stop_sandboxes()
