"""What idle sessions cost, in CPU time over all of the node's processes."""

import time

from benchmarks.measuring import Row, cpu_seconds
from benchmarks.nodes import served

SESSIONS, TARGET_CORES = 500, 0.02
SETTLING_SECONDS, SAMPLE_SECONDS = 8, 60
"""A sample spans all that a node does now and then, such as rebuilding its warm pool."""


def idle(directory, rounds):
    for agents in (1, SESSIONS):
        with served(directory) as node:
            for n in range(SESSIONS):
                sandbox = node.client.launch(agent=f"a{n % agents}", session=f"s{n}")
                assert sandbox.exec(["sh", "-c", "echo a >file; echo a >~/file"]).exit_code == 0
            node.client.usage()  # It stores what the launches used, which is no cost of idling.
            time.sleep(SETTLING_SECONDS)
            cores = [_cores(node) for _ in range(max(rounds // 200, 1))]
            assert len(node.client.sandboxes()) == SESSIONS
        work = f"CPU for {SESSIONS} idle sessions of {agents} agent{'s' * (agents > 1)}"
        yield Row(work, cores, "the target", [TARGET_CORES], 1, "cores")


def _cores(node):
    before, began = _cpu_by_process(node), time.monotonic()
    time.sleep(SAMPLE_SECONDS)
    after = _cpu_by_process(node)
    used = sum(seconds - before.get(process, 0) for process, seconds in after.items())
    return used / (time.monotonic() - began)


def _cpu_by_process(node):
    """With its children that have ended, so that tools such as `du` count."""
    return {each: cpu_seconds(each) + sum(each.cpu_times()[2:4]) for each in node.family}
