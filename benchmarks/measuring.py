"""Taking turns, and what is reported."""

import random
import statistics
import time
from dataclasses import dataclass

WARM_UP = 5
_CUTS = {"median": 50, "p25": 25, "p75": 75, "p99": 99}


@dataclass
class Row:
    work: str
    ours: list[float]
    peer: str
    theirs: list[float]
    target: float | None
    """The most that our median may be, as a multiple of theirs."""
    unit: str = "ms"

    @property
    def ratio(self):
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def is_missed(self):
        return self.target is not None and self.ratio > self.target

    def as_json(self):
        return {
            "work": self.work,
            "unit": self.unit,
            "nodeagent": summary(self.ours),
            "peer": {"name": self.peer, **summary(self.theirs)},
            "ratio": round(self.ratio, 3),
            "target": self.target and round(self.target, 3),
        }


def summary(samples):
    cuts = statistics.quantiles(samples * 2, n=100, method="inclusive")  # It needs two.
    return {name: round(cuts[n - 1], 4) for name, n in _CUTS.items()} | {"samples": len(samples)}


def milliseconds(work):
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def cpu_seconds(process):
    """Of all its threads, to the nanosecond. The id is what clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~process.pid << 3 | 2)


def interleaved(contenders, rounds, measure=milliseconds, pause=0.02, warm_up=WARM_UP):
    """They take turns, in a shuffled order, so that a busy moment slows them alike."""
    samples, shuffler = {name: [] for name in contenders}, random.Random(0)
    for _ in range(warm_up + max(rounds, 1)):
        for name in shuffler.sample(list(contenders), len(contenders)):
            time.sleep(pause)  # For what the one before does in the background.
            samples[name].append(measure(contenders[name]))
    return {name: taken[warm_up:] for name, taken in samples.items()}


def checked(result):
    """So that a launch which failed, or had no caps, cannot pass for a fast one."""
    if result.exit_code or (result.isolation and result.isolation.not_enforced):
        raise RuntimeError(f"not a full launch: {result}")
    return result
