"""SIGKILL for the supervisor, the launcher or the proxy, at any moment."""

import contextlib
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import NodeagentError
from tests.conftest import CONFIG
from tests.rigs.holdings import cgroup_trees, is_dead
from tests.rigs.nodes import POOL, Node, eventually
from tests.rigs.origins import WebOrigin

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

# $0 is the port that it may reach, and $1 the one that it may not.
PRYING = """
    for _ in {1..999}; do for place in {api.test,other.test,127.0.0.1,198.18.0.1}/$1 api.test/$0; do
        (printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; read -t 1 -u 3) 3<>/dev/tcp/$place
    done; sleep 0.01; done 2>/dev/null
"""


class Callers:
    """They keep a node busy, and note what it has acknowledged."""

    def __init__(self, node):
        self.node = node
        self.ended = {}
        self.version = 0
        self.is_over = False

    def until_lost(self, work):
        with contextlib.suppress(NodeagentError):
            while not self.is_over:
                work()

    def run(self):
        result = self.node.client.run(["true"])
        self.ended[result.id] = result.reason

    def govern(self):
        spec = {"timeout": 10**6 - self.version - 1}
        self.version = self.node.client.set_agent("governed", spec, reason="a soak").version
        time.sleep(0.02)


def test_no_kill_leaves_a_sandbox_or_a_way_out_or_loses_a_record(root, origin, dice, rounds):
    victims = itertools.cycle(["supervisor", "launcher", "proxy"])
    # The threads outermost: their callers end when the node does.
    with ThreadPoolExecutor() as pool, Node(root, CONFIG | POOL) as node, WebOrigin() as forbidden:
        callers, launched = Callers(node), []
        prying = ["bash", "-c", PRYING, f"{origin.port}", f"{forbidden.port}"]
        for victim in itertools.islice(victims, rounds(200, 15)):
            launched.append(pryer := node.client.launch(prying, origin.spec()))
            callers.is_over, trees = False, cgroup_trees(node)
            calls = [
                pool.submit(callers.until_lost, each) for each in (callers.run, callers.govern)
            ]
            time.sleep(dice.uniform(0, 0.3))
            family, doomed = node.supervisor.children(recursive=True), getattr(node, victim)
            doomed.kill()
            if victim == "proxy":
                eventually(lambda: is_dead(doomed))  # noqa: B023
                served = len(origin.requests)
                eventually(lambda: len(origin.requests) > served + 1)  # noqa: B023
                assert not any(call.done() for call in calls)
                assert pryer.stop(0).outcome.reason == "stopped"
            callers.is_over = True
            for call in calls:
                call.result()
            if victim != "proxy":
                node.process.wait()
                eventually(lambda: all(map(is_dead, family)))  # noqa: B023
                node.crash()
                assert not any(map(_holds_a_process, trees))
                assert node.client.sandboxes() == []
            assert node.out("echo clean") == "clean"
            assert not callers.version or node.client.agent("governed").version >= callers.version
        node.crash()
        eventually(lambda: not any(tree.exists() for tree in trees))
        rows, verification = node.rows("launch", "teardown"), node.client.verify_audit()
    assert (forbidden.connections, origin.connections > 0) == (0, True)
    assert verification.problems == ()
    counts = Counter(row["sandbox"] for row in rows)
    assert {*counts.values()} == {2}
    assert {each.id for each in launched} <= counts.keys()
    reasons = {row["sandbox"]: row["reason"] for row in rows if "reason" in row}
    assert callers.ended.items() <= reasons.items()


def _holds_a_process(tree):
    with contextlib.suppress(OSError):
        return any(file.read_text() for file in tree.rglob("cgroup.procs"))
