"""Usage, as the other node reads and purges it."""

import pytest


def test_each_node_reports_the_others_usage_and_follows_its_purge(stored, one, two, agent):
    def cpu_on(node):
        return node.client.usage(agent=agent).total.cpu_seconds

    cpu = 0
    for node, other in ((one, two), (two, one), (one, two)):
        cpu += node.sh("true", agent=agent).usage.cpu_seconds
        assert cpu_on(node) == cpu_on(other) == pytest.approx(cpu)
    cpu += one.sh("true", agent=agent).usage.cpu_seconds
    two.client.purge_agent(agent, "it has left")
    assert cpu_on(one) == cpu_on(two) == 0
    assert [*(stored / "usage").rglob(agent)] == []
    (purged,) = (each for each in two.client.usage().agents if each.purged)
    assert purged.total.cpu_seconds >= cpu * 0.999
