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
