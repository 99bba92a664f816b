"""Forks, snapshots, wakes and small file calls, all with a warm cache."""

import functools
import operator
import os
import time

from benchmarks import peers
from benchmarks.launch import true_on
from benchmarks.measuring import Row, checked, interleaved, milliseconds
from benchmarks.nodes import NO_POOL, served

FILES, FILE_SIZE = 50_000, 20_000
SMALL, LARGE = 4096, 50_000_000
_LAUNCH = "a launch with no pool"
_FILL = """
import os, sys
for number in range(int(sys.argv[1])):
    os.makedirs(directory := f"tree/{number // 100}", exist_ok=True)
    with open(f"{directory}/{number}", "wb") as file:
        file.write(os.urandom(int(sys.argv[2])))
"""


def snapshots(directory, rounds):
    with served(directory, **NO_POOL) as node:
        _make_base(node.client, "large", FILES)
        _make_base(node.client, "tiny", 1)
        yield _forks(node, rounds)
        yield from _changes(node.client, rounds // 4)
        yield from _wakes(node.client, rounds // 2)


def files(directory, rounds):
    content = os.urandom(SMALL)
    with served(directory, **NO_POOL) as node, node.client.launch() as sandbox:
        sandbox.files.write("kept", content)
        calls = {
            "read": lambda: sandbox.files.read("kept"),
            "write": lambda: sandbox.files.write("written", content),
            "stat": lambda: sandbox.files.stat("kept"),
        }
        times = interleaved(calls | {"bwrap": peers.bare_bubblewrap()}, rounds)

        def first_read():
            checked(sandbox.exec(["true"]))  # This ends the process that has served file calls.
            time.sleep(0.02)
            return milliseconds(calls["read"])

        bare = functools.partial(milliseconds, peers.bare_bubblewrap())
        first = interleaved({"read": first_read, "bwrap": bare}, rounds, operator.call)
    for name in calls:
        yield Row(f"{name} of a small file", times[name], "bare bwrap", times["bwrap"], 0.5)
    yield Row("the first read after a command", first["read"], "bare bwrap", first["bwrap"], 0.5)


def _make_base(client, name, count):
    """Its files cannot be compressed. The fork that counts them also fills the cache."""
    with client.launch(spec={"limits": {"disk": "2Gi", "memory": "3Gi"}}) as sandbox:
        checked(sandbox.exec(["python3", "-c", _FILL, f"{count}", f"{FILE_SIZE}"]))
        sandbox.snapshot(name)
    sizes = client.run(["find", "tree", "-type", "f", "-printf", r"%s\n"], {"snapshot": name})
    if [*map(int, sizes.stdout.split())] != [FILE_SIZE] * count:
        raise RuntimeError(f"a fork of the snapshot {name} lacks some of its files")


def _forks(node, rounds):
    contenders = {"fork": true_on(node, {"snapshot": "large"}), "launch": true_on(node)}
    times = interleaved(contenders, rounds, pause=0.06)
    return Row("fork from 50,000 files and 1 GB", times["fork"], _LAUNCH, times["launch"], 1.25)


def _changes(client, rounds):
    """The large change is the control, which shows that the cost does follow something."""

    def snapshot_of(base, size):
        with client.launch(spec={"snapshot": base}) as fork:
            checked(fork.shell(f"head -c {size} /dev/urandom >tree/0/0"))
            taken = milliseconds(lambda: fork.snapshot("change"))
        checked(client.run(["true"], {"snapshot": "change"}))  # It waits for the unpacking.
        client.delete_snapshot("change")
        return taken

    cases = {"small": ("large", SMALL), "tiny": ("tiny", SMALL), "large": ("large", LARGE)}
    # The pause outlasts the collection that follows each removal.
    times = interleaved(cases, rounds, lambda case: snapshot_of(*case), pause=0.4, warm_up=2)
    yield Row("snapshot of 4 kB changed in 1 GB", times["small"], "in 20 kB", times["tiny"], 1.25)
    yield Row("snapshot of 50 MB changed in 1 GB", times["large"], "of 4 kB", times["small"], None)


def _wakes(client, rounds):
    """Each side is timed until its first command has ended, and only then put away."""

    def waker(spec):
        sandbox = client.launch(spec=spec | {"hibernate": True})
        sandbox.files.write("kept", os.urandom(SMALL))
        sandbox.hibernate()

        def wake():
            taken = milliseconds(lambda: checked(sandbox.exec(["test", "-s", "kept"])))
            sandbox.hibernate()
            return taken

        return wake

    def launch():
        made = []

        def launch_and_exec():
            made.append(client.launch())
            checked(made[0].exec(["test", "-d", "."]))

        taken = milliseconds(launch_and_exec)
        made[0].stop(0)
        return taken

    wakes = {
        "wake and exec": waker({}),
        "the same, of a fork from 1 GB": waker({"snapshot": "large"}),
    }
    times = interleaved(wakes | {"launch": launch}, rounds, operator.call, pause=0.06)
    for name in wakes:
        yield Row(name, times[name], f"{_LAUNCH}, and exec", times["launch"], 2)
