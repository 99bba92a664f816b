"""A supervisor is killed between a change and its row, and another makes the two agree."""

import json
import os
import shutil
from collections import deque

import pytest

from nodeagent.supervisor.audit.chain import Chain, timestamp
from nodeagent.supervisor.volume import partials
from nodeagent.supervisor.volume.layout import Layout
from tests.audit.stalling import StallingNode
from tests.rigs.images import oci_files, tar_of
from tests.rigs.nodes import Node, eventually, now
from tests.rigs.overrides import with_overrides
from tests.rigs.volumes import leftovers
from tests.sessions.conftest import SPEC
from tests.volume.test_formats import FORMATS

BOUNDED = {"limits": {"pids": 50}}
EVENTS = ("config.update", "session.delete", "image", "halt", "cordon")


def standing(node):
    """The rows about changes that no `fail` row has voided, in words, and how many one has."""
    voids = [row["voids"] for row in node.rows("fail") if "voids" in row]
    rows = node.rows(*EVENTS)
    stand = [row for row in rows if {"event": row["event"], "time": row["time"]} not in voids]
    assert len(stand) + len(voids) == len(rows)
    keys = ("event", "agent", "version", "session", "image", "lifted")
    words = (" ".join(str(row[key]) for key in keys if row.get(key, "") != "") for row in stand)
    return sorted(each.removeprefix("agent_sandbox.") for each in words), len(voids)


@pytest.fixture(scope="module")
def archive(root):
    (path := root.directory() / "image.tar").write_bytes(tar_of(oci_files({"file": b"data"})))
    return path


@pytest.fixture
def node(root):
    with StallingNode(root, {}) as node:
        yield node
        assert (leftovers(node), node.client.verify_audit().problems) == ([], ())


def test_changes_that_were_stored_with_no_row_get_one(node, archive):
    client = node.client
    client.import_image(archive, "old")
    client.run(["true"], agent="a", session="s")
    node.stall_at("row *")
    with node.killed_during(
        lambda: client.set_agent("a", BOUNDED, reason="why"),
        lambda: client.session("a", "s").delete(),
        lambda: client.delete_image("old"),
        lambda: client.import_image(archive, "new"),
        lambda: client.halt("drill"),
        lambda: client.cordon("upgrade"),
    ):
        made = ("agents/a/policy/00000001.json", "images/new", "halt", "cordons/*")
        eventually(lambda: all(any(node.volume.glob(each)) for each in made))
        removed = ("agents/a/sessions/s", "images/old")
        eventually(lambda: not any((node.volume / each).exists() for each in removed))
    node.stall_at("os.remove */intents/[!.]*")  # The node that recovers is killed too.
    node.begin_to_start()
    with node.killed_during():
        node.wait_until_stalled(1)
    node.start()
    assert standing(node) == (
        [
            *("config.update a 1", "cordon False", "halt False"),
            *("image.delete old", "image.import new", "image.import old", "session.delete a s"),
        ],
        0,
    )
    (row,) = node.rows("config.update")
    assert (row["actor"], row["reason"], row["after"]) == ("local", "why", BOUNDED)
    assert row["recovered"] < row["time"]


def test_rows_of_changes_that_were_never_stored_are_voided(node, archive):
    client = node.client
    client.import_image(archive, "old")
    client.run(["true"], agent="a", session="s")
    client.set_agent("a", BOUNDED)
    client.halt("drill")
    node.stall_at(
        "os.link * */policy/*",
        "os.remove */halt",
        "os.rename */sessions/s *",
        "os.rename */images/old *",
        "os.rename * */images/new",
        "os.rename * */configs/*.json",
    )
    looser = json.loads(node.config.read_text()) | {"network": {"private": ["10.0.0.0/8"]}}
    as_it_was = node.config.read_text()
    with node.killed_during(
        lambda: client.set_agent("a", {}, reason="looser"),
        lambda: client.set_agent("b", BOUNDED),
        lambda: client.lift("over"),
        lambda: client.session("a", "s").delete(),
        lambda: client.delete_image("old"),
        lambda: client.import_image(archive, "new"),
        lambda: node.account.file(node.config, looser),
    ):
        node.wait_until_stalled(7)
        assert len([*node.volume.glob("agents/*/policy/.partial-*")]) == 2
    node.config.write_text(as_it_was)
    node.start()
    assert standing(node) == (["config.update a 1", "halt False", "image.import old"], 3)
    assert (node.client.agent("a").version, node.client.describe().halt.reason) == (1, "drill")
    assert [each.name for each in node.client.images()] == ["old"]

    node.client.lift("over")
    node.stall_at("os.rename * */halt")
    with node.killed_during(lambda: node.client.halt("never stored")):
        node.wait_until_stalled(1)
        eventually(lambda: len(node.rows("halt")) == 4)
    node.start()
    changes = ["config.update a 1", "halt False", "halt True", "image.import old"]
    assert (standing(node), node.client.describe().halt) == ((changes, 4), None)


def test_a_live_node_finishes_a_dead_ones_work_and_touches_no_live_ones(root):
    often = with_overrides({"nodeagent.supervisor.governance.polling._RECOVERY_SECONDS": 0.05})
    with StallingNode(root, {}) as node:
        client = node.client
        client.run(["touch", ".partial-0", "/home/agent/.partial-1"], agent="a", session="s")
        users = [*node.volume.rglob(".partial-[01]")]
        for agent in ("a", "whole"):
            client.set_agent(agent, BOUNDED)
        lost = client.launch()
        node.stall_at("os.link * */a/policy/*", "os.remove */intents/[!.]*")
        with node.killed_during(
            lambda: client.set_agent("a", {}, reason="never stored"),
            lambda: client.set_agent("whole", {}, reason="stored and recorded"),
        ):
            node.wait_until_stalled(2)
            (unsigned := node.volume / "uids/.partial-of-the-first-release").touch()
            under_way = {*leftovers(node)}
            (old := unsigned.with_name(".partial-old")).touch()
            os.utime(old, (0, 0))
            config, env = {"state_dir": str(node.volume)}, {"NODEAGENT_NODE_NAME": "other"}
            other = Node(root, config, before=often, env=env)
            seen_while_alive = {*leftovers(node)}
        with other:
            assert (len(users), under_way <= seen_while_alive, old.exists()) == (2, True, False)
            other.client.set_agent("a", disabled=True)  # It takes the version that was announced.
            eventually(lambda: sorted(leftovers(node)) == sorted(users))
            versions = ("a 1", "a 2", "whole 1", "whole 2")
            assert standing(other) == ([f"config.update {each}" for each in versions], 1)
            assert [row["reason"] for row in other.rows("teardown", sandbox=lost.id)] == [
                "node_lost"
            ]


def test_no_kill_loses_or_doubles_the_teardown_of_a_lost_sandbox(node):
    node.stall_at("os.rename * *.head")  # The chain never gets a head.
    with node.killed_during(node.client.launch):
        node.wait_until_stalled(1)
    node.stall_at("row *teardown")
    node.begin_to_start()
    with node.killed_during():
        node.wait_until_stalled(1)
        assert len([*node.volume.glob("audit/*.closed")]) == 1
    node.start()
    launch, teardown = node.rows()
    assert (teardown["sandbox"], teardown["reason"]) == (launch["sandbox"], "node_lost")


def test_a_policy_change_that_the_first_release_left_half_done_is_reconciled(root):
    volume = shutil.copytree(FORMATS / "1-governed", root.directory() / "volume")
    policy = volume / "agents/bounded/policy"
    when = now()
    stored = {"updated": when.isoformat(), "actor": "ci", "reason": "why", "disabled": False}
    (policy / "00000003.json").write_text(json.dumps(stored | {"spec": BOUNDED}))
    (policy / ".partial-0123456789abcdef").touch()
    announced = {"time": timestamp(when), "event": "agent_sandbox.config.update"}
    row = announced | {"sandbox": "", "agent": "disabled", "actor": "ci", "version": 2}
    list((chain := Chain(volume / "audit", "")).write(deque([row]), 0))
    chain.close()
    with Node(root, {"state_dir": str(volume)}) as node:
        eventually((volume / "audit/checked").exists)
        node.crash()  # The next start must add nothing.
        _, void, recovered = node.rows("config.update", "fail", since=when)
        assert (void["agent"], void["voids"]) == ("disabled", announced)
        assert (recovered["agent"], recovered["version"], recovered["actor"]) == (
            "bounded",
            3,
            "ci",
        )
        assert (recovered["before"]["env"], recovered["after"]) == ({"TEAM": "blue"}, BOUNDED)
        assert leftovers(node) == []


def test_partial_files_are_found_wherever_a_node_writes_and_nowhere_else(
    root_node, agent, tmp_path
):
    """It fails if the volume gets a directory that `partials` does not know."""
    root_node.client.set_agent(agent, SPEC)
    root_node.client.session(agent, "s").turn("os.mkdir('turns')", "one", request_id=agent)
    root_node.client.launch(["true"], request_id=f"{agent}-launch").wait()
    sleeper = root_node.client.launch(spec={"hibernate": True}, agent=agent)
    sleeper.snapshot("saved")
    sleeper.hibernate()
    directories = [each for each, _, _ in os.walk(root_node.volume)]
    sleeper.stop()
    for directory in directories:
        (copy := tmp_path / os.path.relpath(directory, root_node.volume)).mkdir(exist_ok=True)
        (copy / ".partial-0").touch()
    others = {"workspace", "home", "images", "layers", "cache", "teams", "trash"}
    others |= {"lease", "users", "snapshots"}  # These are linked, touched or renamed into place.
    planted = (path.relative_to(tmp_path) for path in tmp_path.rglob(".partial-0"))
    found = filter(None, partials.find(Layout(tmp_path)))
    assert {*found} == {tmp_path / path for path in planted if not others & {*path.parts}}
