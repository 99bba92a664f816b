"""Times `true` from launch to exit through the Python client, beside bare bubblewrap and runc.

The three take turns, in a shuffled order, so that a busy moment slows them alike.
"""

import argparse
import contextlib
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nodeagent import Client, NodeagentError

WARM_UP = 10
LINKS = [name for name in ("bin", "lib", "lib64") if os.path.exists(f"/usr/{name}")]


def bare_bubblewrap():
    links = [word for name in LINKS for word in ("--symlink", f"usr/{name}", f"/{name}")]
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/usr", "/usr", *links]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "/usr/bin/true"]
    return lambda: subprocess.run(command, check=True)


def runc(directory):
    """runc's own default container, on the same /usr, with the same kinds of cap."""
    bundle = directory / "bundle"
    (bundle / "rootfs/usr").mkdir(parents=True)
    for name in LINKS:
        (bundle / "rootfs" / name).symlink_to(f"usr/{name}")
    subprocess.run(["runc", "spec"], cwd=bundle, check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["/usr/bin/true"]}
    config["mounts"].append({"destination": "/usr", "source": "/usr", "options": ["rbind", "ro"]})
    config["linux"]["cgroupsPath"] = f"bench-{os.getpid()}"  # Relative, so beneath our own.
    config["linux"]["resources"] |= {
        "memory": {"limit": 2 << 30},
        "pids": {"limit": 1024},
        "cpu": {"quota": 100_000, "period": 100_000},
    }
    (bundle / "config.json").write_text(json.dumps(config))
    command = ["runc", "--root", directory / "runc", "run", "--bundle", bundle, "bench"]
    return lambda: subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def nodeagent(directory):
    config = directory / "config.yaml"
    config.write_text("listen: [unix:api.sock]\nstate_dir: state\n")
    with Client(config=config) as node:

        def launch():
            if (result := node.run(["true"])).exit_code or result.isolation.not_enforced:
                raise NodeagentError(f"not a full launch: {result}")

        yield launch


def measure(contenders, rounds):
    times = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(WARM_UP + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            time.sleep(0.02)  # The kernel tears namespaces down in the background.
            began = time.perf_counter()
            contenders[name]()
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: samples[WARM_UP:] for name, samples in times.items()}


def summarise(times):
    baseline = statistics.median(times["runc run"])
    rows = {}
    for name, samples in times.items():
        cuts = statistics.quantiles(samples, n=100, method="inclusive")
        figures = {"median_ms": cuts[49], "p25_ms": cuts[24], "p75_ms": cuts[74]}
        figures |= {"p99_ms": cuts[98], "times_runc": cuts[49] / baseline}
        rows[name] = {key: round(value, 2) for key, value in figures.items()}
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, nodeagent(Path(name)) as launch:
        peers = {"bare bwrap": bare_bubblewrap(), "runc run": runc(Path(name))}
        rows = summarise(measure({"nodeagent": launch, **peers}, options.rounds))
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{options.rounds} rounds, {os.cpu_count()} cores, Linux {platform.release()}")
        print(f"{'':12}", *(f"{heading:>10}" for heading in rows["nodeagent"]))
        for name, row in rows.items():
            print(f"{name:12}", *(f"{figure:10.2f}" for figure in row.values()))
    if rows["nodeagent"]["times_runc"] > 1:
        sys.exit("nodeagent was slower than runc")


if __name__ == "__main__":
    main()
