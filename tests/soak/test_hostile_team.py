"""A quiet team does its work while a hostile one does all that it can."""

import json
import time

import psutil
import pytest

from tests.rigs.hostile_team import QUOTA, hostile_team
from tests.rigs.nodes import eventually
from tests.rigs.teams import TeamsNode

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]

MOST_BYTES, MOST_DESCRIPTORS = 900e6, 6000
"""These are for the supervisor, the launcher and the proxies together."""


def holdings(node):
    try:
        own = [node.supervisor, node.launcher, *node.proxies]
        return sum(each.memory_info().rss for each in own), sum(each.num_fds() for each in own)
    except psutil.Error:
        return None


def test_none_of_a_quiet_teams_operations_fails_and_the_node_stays_bounded(root, origin, rounds):
    request, count = ["curl", "-sf", origin.url()], ["sh", "-c", "echo run >>runs; cat runs"]
    with TeamsNode(root, red=QUOTA) as node:
        first = node.blue.launch(count, agent="blue-first", request_id="0")
        quiet = node.blue.launch(spec=origin.spec(), agent="blue-1", session="held")
        tls, seen = node.authority.for_client("red.test"), []
        with hostile_team(node.tcp, tls, "red", ("blue-1", quiet.id)) as results:
            end = time.monotonic() + rounds(180, 20)
            while time.monotonic() < end or not all(results().values()):
                ran = node.blue.run(request, origin.spec(), agent=f"blue-{len(seen) % 5}")
                assert (ran.exit_code, quiet.exec(request).exit_code) == (0, 0)
                quiet.write_file("file", ran.stdout)
                assert quiet.read_file("file") == ran.stdout
                seen.append(eventually(lambda: holdings(node)))
                time.sleep(0.2)
            hostile = results()
            assert node.blue.launch(count, agent="blue-first", request_id="0").id == first.id
            assert "planted" not in json.dumps([*node.blue.audit()])
            assert node.client.halt("the soak is over") > 10
        print(f"{len(seen)} rounds; at most {[*map(max, zip(*seen, strict=True))]}; {hostile}")
        assert [*hostile.pop("trespasses")] == ["NOT_FOUND"]
        assert all(each.get("OK") for each in hostile.values()), hostile
        assert not any("INTERNAL" in each or "UNKNOWN" in each for each in hostile.values())
        memory, descriptors = zip(*seen, strict=True)
        assert max(memory) < MOST_BYTES
        assert max(descriptors) < MOST_DESCRIPTORS
        assert node.metrics()["nodeagent_proxy_restarts_total",] == 0
