"""`true` on gVisor."""

from benchmarks import peers
from benchmarks.launch import true_on
from benchmarks.measuring import Row, interleaved
from benchmarks.nodes import NO_POOL, served

UNTRUSTED = {"tier": "untrusted"}


def gvisor(directory, rounds):
    with served(directory) as warm, served(directory, **NO_POOL) as cold:
        contenders = {"warm pool": true_on(warm, UNTRUSTED), "no pool": true_on(cold, UNTRUSTED)}
        network = "sandbox" if contenders["no pool"]().isolation.network_stack == "own" else "host"
        runsc = {"runsc": peers.runsc(directory, network)}
        times = interleaved(contenders | runsc, rounds // 8, pause=0.45, warm_up=2)
    for name in contenders:
        yield Row(f"launch on gVisor, {name}", times[name], "runsc run", times["runsc"], 1.25)
