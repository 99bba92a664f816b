"""`true` on gVisor, as a launch and as an exec."""

from benchmarks import peers
from benchmarks.launch import true_on
from benchmarks.measuring import Row, checked, interleaved
from benchmarks.nodes import NO_POOL, served

UNTRUSTED = {"tier": "untrusted"}


def gvisor(directory, rounds):
    with served(directory) as warm, served(directory, **NO_POOL) as cold:
        contenders = {"warm pool": true_on(warm, UNTRUSTED), "no pool": true_on(cold, UNTRUSTED)}
        contenders["whole"] = lambda: cold.client.sandbox(true_on(cold, UNTRUSTED)().id).wait()
        network = "sandbox" if contenders["no pool"]().isolation.network_stack == "own" else "host"
        runsc = {"runsc": peers.runsc(directory, network)}
        times = interleaved(contenders | runsc, rounds // 8, pause=0.45, warm_up=2)
    for name, target in (("warm pool", 1.25), ("no pool", 1.1)):
        yield Row(f"launch on gVisor, {name}", times[name], "runsc run", times["runsc"], target)
    work = "the same on gVisor, until nothing is left"
    yield Row(work, times["whole"], "runsc run", times["runsc"], None)

    with (
        served(directory, **NO_POOL) as node,
        node.client.launch(spec=UNTRUSTED) as sandbox,
        peers.runsc_exec(directory / "exec", network) as runsc_exec,
    ):
        contenders = {"ours": lambda: checked(sandbox.exec(["true"])), "runsc": runsc_exec}
        times = interleaved(contenders, rounds, pause=0.06)
    yield Row("exec on gVisor", times["ours"], "runsc exec", times["runsc"], 0.6)
