"""`nodeagent run -- true`, with the start of the command itself."""

import subprocess

from benchmarks import peers
from benchmarks.measuring import Row, interleaved
from benchmarks.nodes import NODEAGENT, served


def cli(directory, rounds):
    def command(*options):
        return lambda: subprocess.run([NODEAGENT, *options, "run", "--", "true"], check=True)

    (config := directory / "private.yaml").write_text("{listen: ['unix:none'], state_dir: state}")
    with served(directory) as node:
        contenders = {
            "running": command("--address", node.address),
            "private": command("--config", config),
            "srt": peers.srt(directory),
        }
        times = interleaved(contenders, rounds // 8, pause=0.06, warm_up=2)
    yield Row("`nodeagent run`, running node", times["running"], "srt", times["srt"], 0.6)
    yield Row("`nodeagent run`, private node", times["private"], "srt", times["srt"], 0.75)
