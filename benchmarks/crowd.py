"""What many sandboxes, and many rules, cost."""

import time

from benchmarks.launch import true_on
from benchmarks.measuring import Row, interleaved
from benchmarks.nodes import NO_POOL, served
from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.decode import decode
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Spec
from nodeagent.policy.egress import EgressPolicy, Request

ALIVE, TARGET_MB = 500, 1.5
FEW, MANY, VERDICTS = 10, 10_000, 1000


def crowd(directory, rounds):
    with served(directory, **NO_POOL) as crowded:
        before = _proportional_size(crowded)
        for _ in range(ALIVE):
            # A lookup, since the proxy holds nothing for a sandbox that has never used it.
            crowded.client.launch().exec(["getent", "hosts", "api.test"])
        each = (_proportional_size(crowded) - before) / ALIVE / 1e6
        with served(directory, **NO_POOL) as empty:
            contenders = {"crowded": true_on(crowded), "empty": true_on(empty)}
            times = interleaved(contenders, rounds // 2, pause=0.06)
    yield Row(f"PSS for each of {ALIVE} idle sandboxes", [each], "the target", [TARGET_MB], 1, "MB")
    yield Row(f"launch with {ALIVE} alive", times["crowded"], "with none", times["empty"], 1.5)


def _proportional_size(node):
    time.sleep(1)
    return sum(process.memory_full_info().pss for process in node.family)


def rules(directory, rounds):
    times = interleaved({size: _judging(size) for size in (FEW, MANY)}, rounds // 4)
    work = f"a verdict with {MANY:,} rules"
    yield Row(work, times[MANY], f"with {FEW}", times[FEW], 2, "µs")


def _judging(size):
    """By the proxy's own function. Half match the last rule, and half match none."""
    listed = [
        {"allow": f"{'*.' * (n % 2)}host{n}.example.com", "methods": ["GET"], "paths": ["/a/**"]}
        for n in range(size)
    ]
    layer = EgressLayer("request", decode(Spec, {"egress": listed}).egress)
    policy, request = EgressPolicy([layer], NetworkFacts()), Request(("GET",), "/a/b")

    def judge():
        for n in range(VERDICTS // 2):  # More names than the policy remembers.
            assert policy.judge_request(f"a{n}.host{size - 1}.example.com", 443, request).allowed
            assert not policy.judge_request(f"other{n}.example.com", 443, request).allowed

    return judge
