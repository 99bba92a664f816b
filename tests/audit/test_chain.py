"""What `audit verify` finds."""

import json
from collections import deque
from datetime import UTC, datetime, timedelta

import pytest

from nodeagent.supervisor.audit import upkeep, verifying
from nodeagent.supervisor.audit.chain import Chain, seal, timestamp

ROWS = 9


def verify(directory):
    return [*verifying.verify(directory)][-1]


@pytest.fixture
def trail(tmp_path):
    """Two chains, the first a month old, each of three files of three rows."""
    for age in (30, 0):
        chain = Chain(tmp_path, "")
        for n in range(ROWS):
            when = timestamp(datetime.now(UTC) - timedelta(age))
            row = {"time": when, "event": "e", "sandbox": "", "agent": "", "n": n}
            assert [*chain.write(deque([row]), rotate_at=10**6 if n % 3 else 0)]
        chain.close()
    found = verify(tmp_path)
    assert (found.rows, found.chains, found.problems) == (2 * ROWS, 2, ())
    return sorted(tmp_path.glob("*.jsonl"))


def resealed(line):
    row = json.loads(line) | {"n": -1}
    del row["hash"]
    return [seal(row)[0]]


EDITS = {
    "changed": lambda line: [line.replace(b'"n":', b'"n":1')],
    "changed with its hash": resealed,
    "removed": lambda line: [],
    "doubled": lambda line: [line, line],
    "not a row": lambda line: [b"\xff\n", line],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_any_one_row_is_found(trail, tmp_path, edit):
    for path in trail:
        lines = path.read_bytes().splitlines(keepends=True)
        for n, line in enumerate(lines):
            path.write_bytes(b"".join([*lines[:n], *edit(line), *lines[n + 1 :]]))
            assert verify(tmp_path).problems, (path, n)
        path.write_bytes(b"".join(lines))


def test_rows_or_files_that_trade_places_are_found(trail, tmp_path):
    first, second, third = (whole := trail[1].read_bytes()).splitlines(keepends=True)
    trail[1].write_bytes(first + third + second)
    assert verify(tmp_path).problems
    trail[1].write_bytes(trail[2].read_bytes())
    trail[2].write_bytes(whole)
    assert verify(tmp_path).problems


def test_a_missing_file_or_chain_is_found(trail, tmp_path):
    oldest_chain = sorted(tmp_path.glob(trail[0].name.partition(".")[0] + "*"))
    for paths in (*([each] for each in trail), oldest_chain):
        kept = {path: path.read_bytes() for path in paths}
        for path in paths:
            path.unlink()
        assert verify(tmp_path).problems, paths
        for path, content in kept.items():
            path.write_bytes(content)


def test_a_line_torn_by_a_crash_is_no_fault(trail, tmp_path):
    trail[-1].write_bytes(trail[-1].read_bytes() + b'{"time":')
    assert verify(tmp_path).problems == ()


def test_retention_removes_only_what_is_old_and_leaves_the_rest_verifiable(trail, tmp_path):
    for keep in (timedelta(40).total_seconds(), 1e12):  # The second reaches back past the year 1.
        list(upkeep.prune(tmp_path, keep))
    assert verify(tmp_path).rows == 2 * ROWS
    list(upkeep.prune(tmp_path, timedelta(7).total_seconds()))
    assert (sorted(tmp_path.glob("*.jsonl")), verify(tmp_path).problems) == (trail[3:], ())
    trail[3].unlink()
    assert verify(tmp_path).problems


def test_rows_with_no_head_are_found_but_a_chain_that_has_just_begun_is_no_fault(trail, tmp_path):
    assert [*Chain(tmp_path, "").write(deque([{"time": "t"}]), 0)]
    assert verify(tmp_path).problems == ()
    for suffix in (".head", ".closed"):
        (tmp_path / (trail[-1].name.partition(".")[0] + suffix)).unlink()
    assert "head is missing" in verify(tmp_path).problems[0]
