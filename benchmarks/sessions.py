"""What a long session costs, beside a short one."""

from benchmarks.measuring import Row, interleaved, milliseconds
from benchmarks.nodes import served

SHORT, LONG = 10, 10_000
SPEC = {"harnesses": {"echo": {"command": ["echo", "An answer of one line."]}}}


def sessions(directory, rounds):
    with served(directory, state_dir=str(directory / "state")) as node:
        made = {size: _grown(node.client, directory, size) for size in (SHORT, LONG)}
        reads = {size: lambda s=session: s.history(SHORT) for size, (session, _) in made.items()}
        reading = interleaved(reads, rounds // 2)
        starting = interleaved(
            {size: size for size in made}, rounds // 2, lambda n: _start(*made[n], n)
        )
    for work, times in (("last page of history", reading), ("starting a turn", starting)):
        yield Row(f"{work} at 10,000 turns", times[LONG], "at 10 turns", times[SHORT], 2)


def _grown(node, directory, size):
    """Copies of a real turn, and then one more, by which the harness has seen them all."""
    session = node.session("bench", f"{size}")
    session.turn("A prompt.", "echo", SPEC)
    turns = directory / f"state/agents/bench/sessions/{size}/turns"
    first = (turns / "00000001.jsonl").read_text()
    for number in range(2, size):
        copy = first.replace("resp_1_", f"resp_{number}_").replace('"seen":1', f'"seen":{number}')
        (turns / f"{number:08d}.jsonl").write_text(copy.replace('"turn":"1"', f'"turn":"{number}"'))
    assert session.turn("A prompt.", "echo", SPEC)["metadata"]["turn"] == f"{size}"
    return session, turns


def _start(session, turns, size):
    taken = milliseconds(lambda: session.start("A prompt.", "echo", SPEC))
    assert session.wait()["status"] == "completed"
    (turns / f"{size + 1:08d}.jsonl").unlink()
    return taken
