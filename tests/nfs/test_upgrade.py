"""A rolling upgrade from the released code, and back, with each node on a machine of its own."""

import pytest

from tests.rigs.released import Host
from tests.soak.test_rolling_upgrade import upgrade_and_roll_back


@pytest.fixture(autouse=True)
def _left_empty():
    """This has nodes and a volume of its own, so `one` and `two` need not start."""


@pytest.mark.timeout(3600)
def test_nothing_is_lost_in_an_upgrade_or_a_roll_back(root, server):
    server.make_volume("upgraded")
    machines = [server.machine() for _ in range(3)]
    upgrade_and_roll_back(root, [Host(each.mount("upgraded"), each.before) for each in machines])
