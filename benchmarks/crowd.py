"""What many sandboxes, and many rules, cost."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.launch import true_on
from benchmarks.measuring import Row, checked, interleaved
from benchmarks.nodes import NO_POOL, served
from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.decode import decode
from nodeagent.model.errors import NodeFullError
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Spec
from nodeagent.policy.egress import EgressPolicy, Request

ALIVE, TARGET_MB = 500, 1.5
OPEN_FILES, TARGET_ALIVE, AT_A_TIME = 20_000, 3500, 4
LOOK_UP = ["getent", "hosts", "api.test"]
LOOK_UP_AND_WAIT = ["sh", "-c", f"{' '.join(LOOK_UP)} && exec sleep infinity"]
FEW, MANY, VERDICTS = 10, 10_000, 1000


def crowd(directory, rounds):
    with served(directory, **NO_POOL) as crowded:
        before = _proportional_size(crowded)
        for _ in range(ALIVE):
            # A lookup, since the proxy holds nothing for a sandbox that has never used it.
            crowded.client.launch().exec(LOOK_UP)
        each = (_proportional_size(crowded) - before) / ALIVE / 1e6
        with served(directory, **NO_POOL) as empty:
            contenders = {"crowded": true_on(crowded), "empty": true_on(empty)}
            times = interleaved(contenders, rounds // 2, pause=0.06)
    yield Row(f"PSS for each of {ALIVE} idle sandboxes", [each], "the target", [TARGET_MB], 1, "MB")
    yield Row(f"launch with {ALIVE} alive", times["crowded"], "with none", times["empty"], 1.5)


def _proportional_size(node):
    time.sleep(1)
    return sum(process.memory_full_info().pss for process in node.family)


def capacity(directory, rounds):
    # In a process of its own, since a hard limit cannot be raised again.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        alive = process.submit(_fill, directory, OPEN_FILES).result()
    work = f"a limit of {OPEN_FILES:,} open files over the {alive:,} live sandboxes that fit"
    yield Row(work, [OPEN_FILES / alive], "the target", [OPEN_FILES / TARGET_ALIVE], 1, "files")


def _fill(directory, limit):
    """Counts the sandboxes that fit, each of which has used the network and runs a command."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    with served(directory, ceilings={"sandboxes": limit}, **NO_POOL) as node:
        with ThreadPoolExecutor(AT_A_TIME) as threads:
            batches = threads.map(_until_refused, [node.client] * AT_A_TIME)
            sandboxes = [each for batch in batches for each in batch]
            time.sleep(1)  # A launch takes more descriptors than the sandbox then keeps.
            sandboxes += _until_refused(node.client)
            # Each is alive, and still reaches the proxy.
            for result in threads.map(lambda each: each.exec(LOOK_UP), sandboxes):
                checked(result)
        assert sandboxes[0].stop().outcome.reason == "stopped"
        assert node.client.halt("a benchmark") == len(sandboxes) - 1
    return len(sandboxes)


def _until_refused(client):
    sandboxes = []
    try:
        while True:
            sandboxes.append(client.launch(LOOK_UP_AND_WAIT, {"egress": [{"allow": "api.test"}]}))
    except NodeFullError as error:
        if "open files" not in str(error):
            raise
    return sandboxes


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
