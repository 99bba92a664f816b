from pathlib import Path

import pytest

from tests.rigs.cluster.daemons import Daemons

DAEMONSET = Path("daemonset").absolute()


@pytest.fixture(scope="module")
def daemons(root):
    with Daemons(root.directory()) as made:
        yield made
