"""Measures nodeagent beside its peers. docs/performance.md has the method."""

import argparse
import json
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.cli import cli
from benchmarks.crowd import capacity, crowd, rules
from benchmarks.gvisor import gvisor
from benchmarks.halt import halt, mass_halt
from benchmarks.idle import idle
from benchmarks.launch import burst, launch
from benchmarks.proxy import neighbours, proxy
from benchmarks.review import review
from benchmarks.rules import plans, rule_neighbours
from benchmarks.sessions import sessions
from benchmarks.snapshots import files, snapshots
from benchmarks.teams import teams
from benchmarks.work import rollouts, work

BENCHMARKS = {
    each.__name__: each
    for group in (
        (launch, burst, cli, gvisor, work, rollouts, crowd, idle, rules, plans),
        (proxy, neighbours, rule_neighbours, teams, sessions, halt),
        (snapshots, files, review),
        (capacity, mass_halt),
    )
    for each in group
}


def line(row):
    ours, theirs = (row.as_json()[side] for side in ("nodeagent", "peer"))
    spread = f"{ours['p25']:.3g} to {ours['p75']:.3g}"
    target = "" if row.target is None else f"{row.target:.3g}{' missed' * row.is_missed}"
    figures = (
        f"{ours['median']:.3g} {row.unit}",
        spread,
        f"{ours['p99']:.3g}",
        f"{ours['samples']}",
    )
    cells = (row.work, *figures, f"{row.peer}: {theirs['median']:.3g}", f"{row.ratio:.2f}", target)
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    options = parser.parse_args()
    for name in set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {name}")
    table = sys.stderr if options.json else sys.stdout
    print(f"{os.cpu_count()} cores, Linux {platform.release()}\n", file=table)
    print("| Work | Median | Quartiles | p99 | Samples | Beside | Ratio | Target |", file=table)
    print("|---" * 8 + "|", file=table)
    rows = []
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            for row in BENCHMARKS[name](Path(directory), options.rounds):
                print(line(row), file=table, flush=True)
                rows.append(row)
    print(file=table)
    print(json.dumps([row.as_json() for row in rows]))
    if options.chart:
        options.chart.write_text(chart([row.as_json() for row in rows]))
    sys.exit(any(row.is_missed for row in rows))


if __name__ == "__main__":
    main()
