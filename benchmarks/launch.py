"""`true`, from launch to exit, through the Python client."""

from benchmarks import peers
from benchmarks.measuring import Row, checked, interleaved, private_node


def launch(directory, rounds):
    with private_node(directory) as node:
        contenders = {
            "ours": lambda: checked(node.run(["true"])),
            "bwrap": peers.bare_bubblewrap(),
            "runc": peers.runc(directory),
        }
        times = interleaved(contenders, rounds)
    yield Row("launch", times["ours"], "runc run", times["runc"], 1)
    yield Row("launch", times["ours"], "bare bwrap", times["bwrap"], None)


def gvisor(directory, rounds):
    spec = {"tier": "untrusted"}
    with private_node(directory) as node:
        has_own_stack = node.run(["true"], spec).isolation.network_stack == "own"
        contenders = {
            "ours": lambda: checked(node.run(["true"], spec)),
            "runsc": peers.runsc(directory, "sandbox" if has_own_stack else "host"),
        }
        times = interleaved(contenders, rounds // 4)
    yield Row("launch on gVisor", times["ours"], "runsc run", times["runsc"], 1.25)
