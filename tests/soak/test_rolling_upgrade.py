"""Three nodes go from the released code to this checkout and back, under a stream of work.

Here they share a local directory. tests/nfs/test_upgrade.py does the same on NFS, where a released
node may take a minute to find a file that it has looked for before.
"""

import contextlib
import itertools
import json
import time
from collections import Counter

import pytest

from nodeagent.model import errors
from nodeagent.model.status import State
from tests.images.layering import layer, stock
from tests.images.layering import said as said_in
from tests.nfs.conftest import harness, out, turn
from tests.rigs.nodes import eventually
from tests.rigs.released import Caller, Fleet, Host, released_env
from tests.rigs.steady_caller import JOB_AGENTS, SESSION
from tests.rigs.trees import sh
from tests.sessions.conftest import first_item, said, valid_turn

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

NEW_CONFIG = {"teams": {"crew": {"agents": ["jobs-a", "crew-*"], "quota": {"disk": "100Gi"}}}}
COUNT = "echo x >>~/count; say $(wc -l <~/count)"
DELTA = """echo '{"type": "response.output_text.delta", "delta": "fir"}'"""


def test_nothing_is_lost_in_an_upgrade_or_a_roll_back(root):
    upgrade_and_roll_back(root, [Host(root.directory())] * 3)


def upgrade_and_roll_back(root, hosts):
    with Fleet(root, hosts, NEW_CONFIG) as fleet:
        first, second, third = fleet.nodes
        stock(fleet.nodes[first], "old", layer("old"))
        with (
            Caller(fleet, "old", is_released=True) as old_caller,
            Caller(fleet, "new", is_released=False) as new_caller,
        ):
            callers = old_caller, new_caller
            with work_going_on(callers):
                assert said_in(fleet.nodes[second], "old") == "old"
            new, old = fleet.replace(first), fleet.nodes[second]
            for name, one, other in (("old-first", old, new), ("new-first", new, old)):
                with work_going_on(callers):
                    a_halt_is_obeyed(one, other)
                    sessions_pass_between(one, other, f"sessions-{name}")
                    a_lease_is_respected(one, other, f"leases-{name}")
                    a_policy_is_obeyed(one, other, f"policies-{name}")
                    a_released_image_is_shared(one, other)
            with work_going_on(callers):
                new_keys_fail_closed(fleet, old, new)
                a_workspace_in_use_is_left_alone(old, new)
                hibernated = save_things(old, new)
            for direction, others in (("upgrade", [third]), ("roll-back", [third, first])):
                with work_going_on(callers):
                    a_crash_costs_only_the_rest_of_a_turn(fleet, second, direction)
                    for name in others:
                        fleet.replace(name)
                with work_going_on(callers):
                    versions = {each.is_released for each in fleet.nodes.values()}
                    assert versions == {direction == "roll-back"}
        notes = [note for each in callers for note in each.notes()]
        assert old_caller.notes()[0]["client"].startswith(released_env(root)["PYTHONPATH"])
        everything_is_there_once(fleet.nodes[first], notes)
        assert said_in(fleet.nodes[first], "old") == "old"
        everything_is_there_once(new := fleet.replace(third), notes)
        saved_things_are_whole(new, hibernated)
        print("The callers' requests:", dict(Counter(each["end"] for each in notes)))


@contextlib.contextmanager
def work_going_on(callers):
    """Ends only once each caller has finished another job and another turn."""

    def done(caller):
        return Counter(n["name"].split("-")[0] for n in caller.notes() if n["end"] == "done")

    before = {each: done(each) for each in callers}
    yield
    while not all(len(done(each) - before[each]) == 2 for each in callers):
        time.sleep(1)


def once_it_sees(call, *unseen):
    """Repeats a call to a node for as long as it fails in one of those ways."""

    def attempt():
        with contextlib.suppress(*unseen):
            return [call()]

    return eventually(attempt)[0]


def sessions_pass_between(one, other, agent):
    responses = []
    for number, (runner, reader) in enumerate([(one, other), (other, one), (one, other)]):
        responses.append(turn(runner, agent, COUNT, request_id=f"id-{number}"))
        session = reader.client.session(agent, "s")
        assert [*map(valid_turn, session.history().turns)] == responses
        assert turn(reader, agent, COUNT, request_id=f"id-{number}") == responses[-1]
    assert [*map(said, responses)] == [["1"], ["2"], ["3"]]
    new = other if one.is_released else one
    assert [turn(new, agent, COUNT, request_id=f"id-{n}") for n in range(3)] == responses


def a_lease_is_respected(holder, other, agent):
    first = "say first" if holder.is_released else f"{DELTA}; say first"
    spec = harness(f"{first}; until [ -e /tmp/go ]; do sleep 0.3; done; say second")
    started = holder.client.session(agent, "s").start("go", "sh", spec)
    session = other.client.session(agent, "s")
    first_item(session, started.id)
    for refused in (session.delete, lambda: turn(other, agent, "true")):
        with pytest.raises(errors.SessionBusyError, match="another node"):
            refused()
    holder.client.sandbox(started.sandbox).exec(["touch", "/tmp/go"])
    assert said(session.wait(started.id)) == ["first", "second"]
    assert turn(other, agent, "true")["status"] == "completed"


def a_policy_is_obeyed(setter, other, agent):
    setter.client.set_agent(agent, {"env": {"WORD": "set"}})
    sandbox = other.client.launch(agent=agent)
    assert sh(sandbox, "echo $WORD") == "set"
    setter.client.set_agent(agent, disabled=True)
    with pytest.raises(errors.RefusedError, match="disabled"):
        other.sh("true", agent=agent)
    assert "change of policy" in sandbox.wait().outcome.message
    other.client.set_agent(agent, disabled=False, reason="a test", if_version=2)
    assert out(setter, "echo $WORD", agent=agent) == ["set"]


def a_halt_is_obeyed(halter, other):
    sandbox = other.client.launch()
    halter.client.halt("a drill")
    with pytest.raises(errors.HaltedError, match="a drill"):
        other.sh("true")
    assert sandbox.wait().outcome.reason == "halted"
    other.client.lift("over")
    out(halter, "true")


def a_released_image_is_shared(user, other):
    with user.client.launch(spec={"image": "old"}) as sandbox:
        assert sandbox.exec(["/busybox", "cat", "/name"]).stdout == b"old"
        with pytest.raises(errors.InUseError, match=sandbox.id):
            other.client.delete_image("old")


def new_keys_fail_closed(fleet, old, new):
    spec = {"cwd": "/tmp"}
    with pytest.raises(errors.UnsupportedError):
        old.sh("true", spec)
    with fleet.client() as client:  # It finds the new node, wherever it would place each agent.
        for agent in JOB_AGENTS:
            assert client.run(["pwd"], spec, agent=agent).stdout == b"/tmp\n"

    new.client.set_agent("keys", {})
    sandbox = old.client.launch(agent="keys")
    new.client.set_agent("keys", spec, reason="a test")
    assert "is damaged" in sandbox.wait().outcome.message
    with pytest.raises(errors.VolumeError, match="is damaged"):
        old.sh("true", agent="keys")
    assert out(new, "pwd", agent="keys") == ["/tmp"]


def a_workspace_in_use_is_left_alone(old, new):
    out(new, "echo saved >note", agent="restored")
    (workspace := new.client.workspace("restored")).snapshot("before")
    with old.client.launch(agent="restored") as sandbox:
        sh(sandbox, "echo changed >note")
        for refused in (
            lambda: workspace.snapshot("torn"),
            lambda: workspace.restore("before"),
            lambda: new.client.purge_agent("restored", "a test"),
        ):
            with pytest.raises(errors.InUseError, match=sandbox.id):
                refused()
        assert sh(sandbox, "cat note") == "changed"
    once_it_sees(lambda: workspace.restore("before"), errors.InUseError)
    eventually(lambda: old.sh("cat note", agent="restored").stdout == b"saved\n")


def save_things(old, new):
    """Returns the id of a hibernated sandbox."""
    stock(new, "new", layer("new"))
    assert [each.name for each in old.client.images()] == ["new", "old"]
    with pytest.raises(errors.HostError, match="images/new/root"):
        said_in(old, "new")
    sandbox = new.client.launch(spec={"hibernate": True, "ephemeral": True}, agent="crew-saver")
    sh(sandbox, "echo forked >note")
    sandbox.snapshot("kept")
    sh(sandbox, "echo woken >note")
    assert sandbox.hibernate().team == "crew"
    return sandbox.id


def saved_things_are_whole(new, hibernated):
    assert (said_in(new, "old"), said_in(new, "new")) == ("old", "new")
    assert out(new, "cat note", {"snapshot": "kept"}, agent="crew-saver") == ["forked"]
    with new.client.sandbox(hibernated) as sandbox:
        assert sandbox.info().state is State.HIBERNATED
        assert sh(sandbox, "cat note") == "woken"
    assert out(new, "pwd", agent="keys") == ["/tmp"]


def a_crash_costs_only_the_rest_of_a_turn(fleet, name, agent):
    """The lease's term is an hour, so the successor must see by the lock that its holder died."""
    session = fleet.nodes[name].client.session(agent, "s")
    started = session.start("go", "sh", harness(f"{COUNT}; sleep 9999"))
    first_item(session, started.id)
    successor = fleet.replace_after_crash(name)
    assert said(turn(successor, agent, COUNT)) == ["2"]
    lost = successor.client.session(agent, "s").wait(started.id)
    assert (lost["status"], said(lost)) == ("incomplete", ["1"])
    (row,) = eventually(lambda: successor.rows("teardown", sandbox=started.sandbox))
    assert row["reason"] == "node_lost"


def everything_is_there_once(node, notes):
    def rows_of(event):
        return [row for row in node.rows(event) if row["agent"] in (*JOB_AGENTS, SESSION[0])]

    eventually(lambda: len(rows_of("launch")) == len(rows_of("teardown")))
    launches, teardowns = rows_of("launch"), rows_of("teardown")
    ends = {row["sandbox"]: (row["reason"], row["exit_code"]) for row in teardowns}
    assert sorted(row["sandbox"] for row in launches) == sorted(ends)
    # Only the halts and the crashes have cut anything short. No orderly replacement has.
    cut = [row for row in teardowns if ends[row["sandbox"]] != ("exited", 0)]
    for row in cut:
        assert row["reason"] == "node_lost" or "a drill" in row["message"], json.dumps(row)
    assert len({row["chain"] for row in launches}) >= 6
    assert node.client.verify_audit().problems == ()

    files = [each for agent in JOB_AGENTS for each in out(node, "grep -rc '' . || :", agent=agent)]
    log = out(node, "tr ' ' : <~/log", agent=SESSION[0], session=SESSION[1])
    begun = Counter(each.split(".")[1].removeprefix("/") for each in files)
    begun += Counter(each.removeprefix("begin:") for each in log if each.startswith("begin:"))
    whole = {each.split(".")[1].removeprefix("/") for each in files if each.endswith(":1")}
    whole |= {a[6:] for a, b in itertools.pairwise(log) if b == a.replace("begin:", "end:") != a}
    history = {each["id"]: each for each in all_turns(node.client.session(*SESSION))}
    assert begun.keys() <= {note["name"] for note in notes}
    for note in notes:
        name, end = note["name"], note["end"]
        assert begun[name] <= (0 if end == "refused" else 1), note
        if "sandbox" in note:
            has_finished = ends[note["sandbox"]][0] == "exited"
            assert has_finished or end != "done" or ends[note["sandbox"]][0] == "node_lost", note
            assert name in whole or not (has_finished or end == "done"), note
        if end == "done" and "response" in note:
            assert history[note["response"]["id"]] == note["response"]
            assert said(note["response"]) == [name]
    in_order = [text for each in history.values() for text in said(each)]
    assert in_order == [each[4:] for each in log if each[4:] in in_order]


def all_turns(session):
    page = session.history()
    turns = page.turns
    while page.earlier:
        turns = (page := session.history(up_to=page.earlier)).turns + turns
    return [*map(valid_turn, turns)]
