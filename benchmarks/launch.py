"""`true`, from launch to exit."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from benchmarks.measuring import Row, checked, interleaved
from benchmarks.nodes import NO_POOL, served

BURST, AT_A_TIME = 500, 16


def true_on(node, *spec, **options):
    return lambda: checked(node.client.run(["true"], *spec, **options))


def launch(directory, rounds):
    with served(directory) as warm, served(directory, **NO_POOL) as cold:
        sandbox = cold.client.launch()
        contenders = {
            "warm": true_on(warm),
            "cold": true_on(cold),
            "whole": lambda: cold.client.sandbox(true_on(cold)().id).wait(),
            "persistent": true_on(cold, agent="bench"),
            "exec": lambda: checked(sandbox.exec(["true"])),
            "bwrap": peers.bare_bubblewrap(),
            "runc": peers.runc(directory),
        }
        times = interleaved(contenders, rounds, pause=0.06)
    yield Row("launch, warm pool", times["warm"], "bare bwrap", times["bwrap"], 0.9)
    yield Row("launch, no pool", times["cold"], "runc run", times["runc"], 0.55)
    yield Row("the same, until nothing is left", times["whole"], "runc run", times["runc"], None)
    yield Row("launch, persistent workspace", times["persistent"], "runc run", times["runc"], 0.75)
    yield Row("exec in a live sandbox", times["exec"], "bare bwrap", times["bwrap"], 0.75)


def burst(directory, rounds):
    def many(work):
        with ThreadPoolExecutor(AT_A_TIME) as threads:
            for each in [threads.submit(work) for _ in range(BURST)]:
                each.result()

    with served(directory) as node:
        contenders = {"ours": true_on(node), "runc": peers.runc(directory)}
        bursts = {name: lambda work=work: many(work) for name, work in contenders.items()}
        times = interleaved(bursts, rounds // 60, pause=2, warm_up=0)
    ours, theirs = ([each / 1000 for each in times[name]] for name in contenders)
    yield Row(f"{BURST} launches, {AT_A_TIME} at a time", ours, "runc run", theirs, 0.67, "s")
