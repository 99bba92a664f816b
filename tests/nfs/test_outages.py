"""A server that stalls, restarts or fills up, and a machine that is cut off from it."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodeagent.model.errors import AuditError, IncompleteError, SessionBusyError, VolumeError
from tests.nfs.conftest import harness, out, turn, turn_if_free
from tests.rigs.nodes import PATIENCE, eventually
from tests.sessions.conftest import first_item, said

TALK = "n=0; until [ -e /tmp/end ]; do n=$((n + 1)); say $n; sleep 0.5; done"


def start_talking(node, agent):
    started = node.client.session(agent, "s").start("go", "sh", harness(TALK))
    first_item(node.client.session(agent, "s"), started.id)
    return started


def assert_whole(response, told):
    words = said(response)
    assert told
    assert words[: len(told)] == told
    assert words == [str(n + 1) for n in range(len(words))]


def told_so_far(node, agent):
    return said(node.client.session(agent, "s").history().turns[-1].response)


def listed_by(node):
    """In a stall, the list is whole only for as long as the machine's cache of the volume lasts."""
    try:
        return node.client.sandboxes(with_usage=True)
    except IncompleteError as error:
        return error.partial


def assert_alive(node):
    with grpc.insecure_channel(node.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        reply = check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert reply.status == reply.SERVING
    assert node.client.describe().name == node.name
    assert ("nodeagent_warm_launches_total",) in node.metrics()


def assert_the_trail_is_whole(*nodes):
    for node in nodes:
        assert node.client.verify_audit().problems == ()


def test_a_stall_loses_nothing_and_work_resumes(server, one, two, agent):
    """It outlasts the leases of `one`, and not those of `two`."""
    agents = {one: f"{agent}-1", two: f"{agent}-2"}
    turns = {node: start_talking(node, name) for node, name in agents.items()}
    told = {node: told_so_far(node, name) for node, name in agents.items()}
    bystander = one.client.launch()
    with ThreadPoolExecutor(8) as threads, server.silent():
        late = threads.submit(out, one, "echo late >>log", agent=agent)
        waiting = [
            threads.submit(call)
            for call in (
                lambda: one.client.set_agent(f"{agent}-3", disabled=True),
                lambda: one.client.sessions(agents[one]),
                lambda: one.rows("launch", agent=agents[one]),
                one.client.images,
            )
        ]
        eventually(lambda: not one.sandbox_processes(turns[one].sandbox))
        for node in (one, two):
            assert_alive(node)
        assert bystander.id in [each.id for each in listed_by(one)]
        assert not any(each.done() for each in waiting)
    assert [each.exception() for each in waiting] == [None] * len(waiting)
    # If the client's cache let the launch get as far as its audit row, it gave up there.
    assert isinstance(late.exception(), AuditError | None)
    assert out(one, "touch log; cat log", agent=agent) == ([] if late.exception() else ["late"])
    assert bystander.exec(["true"]).exit_code == 0
    two.client.sandbox(turns[two].sandbox).write_file("/tmp/end", b"")
    for node, status in ((one, "incomplete"), (two, "completed")):
        response = node.client.session(agents[node], "s").wait(turns[node].id)
        assert response["status"] == status
        assert_whole(response, told[node])
        assert (
            eventually(lambda n=node: turn_if_free(n, agents[n], "true"))["status"] == "completed"
        )
    assert_the_trail_is_whole(one, two)


def test_a_machine_that_is_cut_off_stops_writing_before_the_other_takes_over(
    server, one, two, agent
):
    started = start_talking(one, agent)
    told = told_so_far(one, agent)
    with server.silent(one.machine):
        with pytest.raises(SessionBusyError, match="another node, one"):
            turn(two, agent, "true")
        eventually(lambda: not two.client.sessions(agent)[0].busy)
        assert not one.sandbox_processes(started.sandbox)
        assert said(turn(two, agent, "say next")) == ["next"]
        before = two.client.session(agent, "s").history().turns
        assert_alive(one)
    assert one.client.sandbox(started.sandbox).wait().outcome.reason == "node_lost"
    assert turn(one, agent, "true")["previous_response_id"] == before[1].response["id"]
    for node in (one, two):
        lost, taken, _ = (each.response for each in node.client.session(agent, "s").history().turns)
        assert (lost["status"], taken) == ("incomplete", before[1].response)
        assert_whole(lost, told)
    assert_the_trail_is_whole(one, two)


def test_a_halt_stops_sandboxes_while_the_server_is_silent(server, one, two, agent):
    here, there = one.client.launch(agent=agent), two.client.launch()
    try:
        with ThreadPoolExecutor() as threads, server.silent():
            halting = threads.submit(one.client.halt, "a drill")
            eventually(lambda: not one.sandbox_processes(here.id))
            assert one.client.describe().halt.reason == "a drill"
        assert (halting.result(), there.wait().outcome.reason) == (1, "halted")
    finally:
        one.client.lift("over")


def test_a_turn_outlives_a_restart_of_the_server(server, one, two, agent):
    started = start_talking(two, agent)
    told = told_so_far(one, agent)
    server.restart()
    out(one, "touch file", agent=agent)
    with pytest.raises(SessionBusyError):
        turn(one, agent, "true")
    two.client.sandbox(started.sandbox).write_file("/tmp/end", b"")
    response = one.client.session(agent, "s").wait(started.id)
    assert response["status"] == "completed"
    assert_whole(response, told)
    assert_the_trail_is_whole(one, two)


def test_a_full_volume_refuses_launches_and_leaves_the_trail_whole(server, one, two, agent):
    """NFS takes a write into its cache, and reports only later that there was no room for it."""
    ran, workspace = [], one.client.workspace(agent)
    workspace.write("note", b"kept")
    workspace.snapshot("before")

    def is_refused():
        try:
            ran.append(one.sh(f"true {'x' * 3000}").id)
        except (AuditError, VolumeError):
            return True

    with (filler := server.disk / "filler").open("wb") as file:
        for size in (1 << 20, 1024):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, size)
    try:
        eventually(is_refused)
        assert is_refused()
    finally:
        filler.unlink()
    eventually(lambda: not is_refused())
    workspace.restore("before")  # The kernel still holds the old error, for the next syncfs.
    assert workspace.read("note") == b"kept"
    assert {*ran} <= {row["sandbox"] for row in two.rows("launch")}
    assert_the_trail_is_whole(one, two)
