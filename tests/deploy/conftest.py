from pathlib import Path

import pytest

from tests.rigs.cluster.daemons import Daemons

DAEMONSET = Path("daemonset").absolute()


def pytest_configure(config):
    config.addinivalue_line("markers", "manifests: in `./dev test manifests`")
    config.addinivalue_line("markers", "cluster: in `./dev test cluster`, inside the guest")


@pytest.fixture(scope="module")
def daemons(root):
    with Daemons(root.directory()) as made:
        yield made
