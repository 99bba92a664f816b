"""A bound on how long a sandbox stays awake at a time."""

import json
from datetime import timedelta

import pytest

from nodeagent.model import errors
from nodeagent.model.status import Reason, State
from tests.rigs.nodes import eventually, now

SLEEPER = {"hibernate": True, "awake_timeout": "1h"}


def minutes_left(info):
    return round((info.awake_deadline - now()) / timedelta(minutes=1))


def test_it_stops_counting_at_a_callers_hibernate_and_ends_the_sandbox_when_it_passes(node):
    box = node.client.launch(spec=SLEEPER | {"timeout": "2h"})
    deadline = box.info().deadline
    assert minutes_left(box.info()) == 60
    moved = box.set_timeout("10m", awake=True)
    assert (minutes_left(moved), moved.deadline) == (10, deadline)
    assert box.hibernate().awake_deadline is box.info().awake_deadline is None
    assert minutes_left(box.unpause()) == 60
    box.set_timeout("1ms", awake=True)
    end = box.wait()
    assert (end.state, end.outcome.reason) == (State.ENDED, Reason.TIMEOUT)
    assert not (node.volume / "hibernated" / box.id).exists()


def test_it_can_hibernate_the_sandbox_instead(node):
    box = node.client.launch(spec=SLEEPER | {"awake_timeout_hibernates": True})
    box.files.write("kept", "1")
    box.set_timeout("1ms", awake=True)
    asleep = box.wait()
    assert (asleep.state, asleep.awake_deadline) == (State.HIBERNATED, None)
    assert (box.files.read("kept"), minutes_left(box.info())) == (b"1", 60)
    with pytest.raises(errors.InvalidInputError, match="awake_timeout_hibernates: goes with"):
        node.client.launch(spec={"awake_timeout_hibernates": True})


def test_a_sandbox_that_cannot_be_saved_then_is_stopped(node, agent):
    node.client.set_agent(agent, {"limits": {"disk": "1Mi"}, "ephemeral": True})
    ends = []
    for _ in range(2):  # The agent's limit has room for the files of only one.
        box = node.client.launch(spec=SLEEPER | {"awake_timeout_hibernates": True}, agent=agent)
        box.shell("head -c 700K /dev/urandom >noise")
        box.set_timeout("1ms", awake=True)
        ends.append(box.wait())
    assert [each.state for each in ends] == [State.HIBERNATED, State.ENDED]
    assert "could not be saved" in ends[1].outcome.message


def test_with_explicit_wake_no_use_undoes_a_hibernation(node):
    box = node.client.launch(spec=SLEEPER | {"explicit_wake": True})
    for wake in (box.unpause, lambda: box.set_timeout("1m", awake=True)):
        box.hibernate()
        for use in (lambda: box.exec(["true"]), box.files.list, lambda: box.set_timeout("1h")):
            with pytest.raises(errors.SandboxStateError, match="unpause it first"):
                use()
        assert (box.info().state, wake().state) == (State.HIBERNATED, State.RUNNING)
        assert box.exec(["true"]).exit_code == 0


def test_it_runs_on_for_a_sandbox_that_has_idled(node):
    box = node.client.launch(spec=SLEEPER | {"idle_timeout": "100ms"})
    box.set_timeout("10m", awake=True)
    assert minutes_left(box.wait()) == minutes_left(box.unpause()) == 10
    box.set_timeout("1s", awake=True)
    eventually(lambda: box.info().state is State.ENDED)
    assert box.info().outcome.reason is Reason.TIMEOUT


def test_a_callers_hibernate_also_stops_it_for_a_sandbox_that_has_idled(node):
    box = node.client.launch(spec=SLEEPER | {"idle_timeout": "100ms"})
    assert minutes_left(box.wait()) == 60
    assert box.hibernate().awake_deadline is box.info().awake_deadline is None
    record = json.loads((node.volume / "hibernated" / box.id / "sandbox.json").read_text())
    assert record["info"]["awake_deadline"] is None
    assert len(node.rows("hibernate", sandbox=box.id)) == 1  # It was not woken for that.


def test_a_policy_bounds_it_also_in_a_live_sandbox(node, agent):
    box = node.client.launch(agent=agent)
    assert box.info().awake_deadline is None
    node.client.set_agent(agent, {"awake_timeout": "10m"})
    assert minutes_left(box.info()) == minutes_left(node.client.launch(agent=agent).info()) == 10
    assert minutes_left(box.set_timeout("5m", awake=True)) == 5
    with pytest.raises(errors.RefusedError, match="11m is over the agent's awake_timeout of 10m"):
        box.set_timeout("11m", awake=True)
    with pytest.raises(errors.RefusedError, match="awake_timeout: 11m is over"):
        node.client.launch(spec={"awake_timeout": "11m"}, agent=agent)


def test_a_new_policy_brings_in_a_deadline_that_had_been_moved(node, agent):
    box = node.client.launch(spec={"awake_timeout": "5m"}, agent=agent)
    assert minutes_left(box.set_timeout("10h", awake=True)) == 600
    node.client.set_agent(agent, {"awake_timeout": "10m"})
    assert minutes_left(box.info()) == 10


def test_a_policy_bounds_how_a_sandbox_hibernates_and_wakes(node, agent):
    def terms(info):
        return info.awake_timeout_hibernates, info.explicit_wake

    loose = {"awake_timeout_hibernates": True, "explicit_wake": False}
    box = node.client.launch(spec=SLEEPER | loose, agent=agent)
    assert terms(box.info()) == (True, False)
    node.client.set_agent(agent, {"awake_timeout_hibernates": False, "explicit_wake": True})
    assert terms(box.info()) == terms(box.hibernate()) == terms(box.unpause()) == (False, True)
    for name, value in loose.items():
        with pytest.raises(errors.RefusedError, match=f"{name}: the agent's policy"):
            node.client.plan(spec=SLEEPER | {name: value}, agent=agent)
    assert terms(node.client.plan(spec=SLEEPER, agent=agent)) == (False, True)
    assert not node.client.plan(spec={"explicit_wake": False}, agent=agent).hibernate


def test_the_command_line_has_all_of_it(node):
    flags = "--hibernate --awake-timeout 1h --awake-timeout-hibernates --explicit-wake"
    started = node.cli("run", "-d", *flags.split(), "--user-name", "ada", "--", "sleep", "600")
    box = node.client.sandbox(started.stdout.strip())
    assert box.shell("echo ~").stdout == b"/home/ada\n"
    assert node.cli("set-timeout", "--awake", box.id, "10m").returncode == 0
    info = box.info()
    assert (minutes_left(info), info.deadline, info.limits.awake_timeout_seconds) == (
        10,
        None,
        3600,
    )
    assert (info.awake_timeout_hibernates, info.explicit_wake) == (True, True)
