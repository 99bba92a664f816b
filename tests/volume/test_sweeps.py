"""Nodes take turns at sweeps. Each `SharedSweep` here stands for another node."""

import os
import time

import pytest

from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.sweeps import SharedSweep


@pytest.fixture
def later(monkeypatch):
    """Stops both clocks, and returns a function that moves them on by some seconds."""
    now = [time.time()]
    for clock in ("time", "monotonic"):
        monkeypatch.setattr(time, clock, lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def begins(volume, name="expiry"):
    return SharedSweep(Layout(volume), name).begin()


@pytest.mark.parametrize(("took", "rest"), [(2, 200), (500, 3600)])
def test_all_nodes_rest_a_hundred_times_as_long_as_one_took_or_an_hour(tmp_path, later, took, rest):
    first = SharedSweep(Layout(tmp_path), "expiry")
    assert first.begin()
    later(took)
    assert not begins(tmp_path)
    assert begins(tmp_path, "another")
    first.end()
    later(rest - 1)
    assert not begins(tmp_path)
    later(2)
    assert begins(tmp_path)


def test_a_node_that_dies_in_its_sweep_stops_the_others_for_ten_minutes(tmp_path, later):
    assert begins(tmp_path)
    later(599)
    assert not begins(tmp_path)
    later(2)
    assert begins(tmp_path)


def test_neither_a_wrong_clock_nor_a_failed_write_stops_sweeps(tmp_path):
    assert begins(tmp_path)
    os.utime(tmp_path / "sweeps/expiry", (time.time() + 86400,) * 2)
    assert begins(tmp_path)
    (other := tmp_path / "other").mkdir()
    (other / "sweeps").touch()
    assert [begins(other), begins(other)] == [True, True]
