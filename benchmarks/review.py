"""How soon a sandbox starts on a large directory of the host, and how soon a lost guard is back."""

import operator
import time

from benchmarks.measuring import Row, checked, interleaved, milliseconds
from benchmarks.nodes import NO_POOL, served

FILES = 100_000
_WATCH_WINDOW = """
import os, sys, time
for _ in sys.stdin:
    print(flush=True)
    while not os.access("guarded", os.W_OK):
        pass
    last = first = time.monotonic()
    while os.access("guarded", os.W_OK) and (now := time.monotonic()) - last < 0.03:
        last = now
    while os.access("guarded", os.W_OK):
        pass
    print(1000 * (last - first), flush=True)
"""
"""It spins, and tells for how long it ran while the file was writable. A freeze is a gap."""


def review(directory, rounds):
    (large := directory / "large").mkdir()
    (empty := directory / "empty").mkdir()
    for number in range(FILES):
        (folder := large / f"{number // 100}").mkdir(exist_ok=True)
        (folder / f"{number}").write_bytes(b"x" * 100)
    mounts = [{"path": str(each), "writable": True} for each in (large, empty)]
    with served(directory, mounts=mounts, **NO_POOL) as node:

        def start(workspace, **spec):
            """It is timed until its first command has ended, and only then stopped."""
            made = []

            def launch_and_exec():
                made.append(node.client.launch(spec={"workspace": str(workspace), **spec}))
                test = "-s" if workspace == large else "-n"
                checked(made[0].exec(["test", test, f"{(FILES - 1) // 100}/{FILES - 1}"]))

            taken = milliseconds(launch_and_exec)
            made[0].stop(0)
            return taken

        cases = {
            "large": lambda: start(large, review=True),
            "empty": lambda: start(empty, review=True),
            "plain": lambda: start(large),
        }
        times = interleaved(cases, rounds // 2, operator.call, pause=0.1)
        yield Row(
            "start with review on 100,000 files", times["large"], "on none", times["empty"], 1.25
        )
        yield Row("the same", times["large"], "without review", times["plain"], None)
        cases = {"glob": lambda: start(large, hide=["**/.env"]), "plain": cases["plain"]}
        times = interleaved(cases, rounds // 10, operator.call, pause=0.1)
        yield Row(
            "start with a `**` glob on them", times["glob"], "with none", times["plain"], None
        )
        yield _window(node.client, empty, rounds // 4)


def _window(client, workspace, rounds):
    (guarded := workspace / "guarded").touch()
    windows = []
    with client.launch(spec={"workspace": str(workspace), "protect": ["guarded"]}) as sandbox:
        spinner = sandbox.spawn(["python3", "-c", _WATCH_WINDOW])
        lines = _lines(spinner.output())
        for _ in range(max(rounds, 1)):
            spinner.write(b"\n")
            next(lines)
            (new := workspace / "new").touch()
            new.replace(guarded)
            windows.append(float(next(lines)))
            time.sleep(0.05)
        execs = [milliseconds(lambda: checked(sandbox.exec(["true"]))) for _ in windows]
    return Row("a replaced guard's window", windows, "an exec", execs, None)


def _lines(pieces):
    unread = b""
    for piece in pieces:
        *lines, unread = (unread + piece.data).split(b"\n")
        yield from lines
