"""The programs in examples/, run as their docstrings say, and judged by what they produce."""

from pathlib import Path
from xml.etree import ElementTree as ET

import pytest

from tests.docs.test_examples import reader_of


def test_the_interpreter_keeps_its_state_and_returns_a_plot(root):
    with reader_of(Path("examples/interpreter.py")) as (reader, _):
        status, printed = reader.run("python examples/interpreter.py")
        assert status == 0, printed
        plot = ET.fromstring(reader.run("cat sales.svg")[1])
    assert printed.strip().splitlines() == [
        "[1] 4 months",
        "[2] KeyError: 'May'",
        "[3] the best month is Mar",
        "The plot is in sales.svg.",
    ]
    assert [bar.get("height") for bar in plot.iterfind("{*}rect")] == ["30", "45", "80", "65"]


@pytest.mark.timeout(300)
def test_fifty_rollouts_from_one_snapshot_each_end_in_a_diff_of_their_own(root):
    with reader_of(Path("examples/rollouts.py")) as (reader, _):
        status, printed = reader.run("python examples/rollouts.py")
        assert status == 0, printed
        assert reader.run("nodeagent snapshot ls --json")[1].strip() == "[]"
    assert printed.strip().splitlines() == [
        "50 rollouts made 50 different patches; 1 passed:",
        "diff --git a/convert.py b/convert.py",
        "--- a/convert.py",
        "+++ b/convert.py",
        "@@ -1,2 +1,2 @@",
        " def fahrenheit(celsius):",
        "-    return celsius * 9 / 5 + 0",
        "+    return celsius * 9 / 5 + 32",
    ]
