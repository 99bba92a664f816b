"""Policies, the halt and the audit trail, as the other node sees them."""

import contextlib

import pytest

from nodeagent.model.errors import ConflictError, HaltedError, RefusedError
from tests.nfs.conftest import out
from tests.rigs.nodes import now


@pytest.mark.parametrize("has_run", [True, False], ids=["known", "new"])
def test_a_policy_holds_on_the_other_node_once_it_is_acknowledged(one, two, agent, has_run):
    for _ in range(2):
        out(two, "true", agent=agent) if has_run else two.client.plan(["true"], agent=agent)
    one.client.set_agent(agent, disabled=True)
    with pytest.raises(RefusedError, match="disabled"):
        two.sh("true", agent=agent)
    one.client.set_agent(agent, {"env": {"WORD": "new"}}, disabled=False, reason="a test")
    assert out(two, "echo $WORD", agent=agent) == ["new"]
    one.client.set_agent(agent, disabled=True)
    with pytest.raises(ConflictError):
        two.client.set_agent(agent, {}, reason="late", if_version=2)
    assert agent in [each.agent for each in two.client.agents()]


def test_a_first_policy_stops_a_sandbox_on_the_other_node(one, two, agent):
    sandbox = two.client.launch(agent=agent)
    one.client.set_agent(agent, disabled=True)
    assert "change of policy" in sandbox.wait().outcome.message


def test_a_halt_reaches_the_other_node_and_so_does_its_end(one, two):
    sandbox = two.client.launch()
    one.client.halt("a drill")
    try:
        with pytest.raises(HaltedError, match="a drill"):
            two.sh("true")
        assert sandbox.wait().outcome.reason == "halted"
    finally:
        two.client.lift("over")
    out(one, "true")


def test_each_node_reads_the_others_rows_at_once_and_finds_a_changed_one(stored, one, two, agent):
    following = two.client.audit(events=["launch"], agent=agent, since=now(), follow=True)
    with contextlib.closing(following):
        for node, other in ((one, two), (two, one)):
            assert other.client.verify_audit().problems == ()
            sandbox = node.sh("true", agent=agent).id
            assert [row["node"] for row in other.rows("launch", sandbox=sandbox)] == [node.name]
            assert next(following)["sandbox"] == sandbox
    (path,) = (stored / "audit").glob(f"{two.rows('launch', agent=agent)[0]['chain']}.*.jsonl")
    place = path.read_bytes().index(agent.encode())

    def put(letter):
        with path.open("r+b") as file:
            file.seek(place)
            file.write(letter)

    put(b"A")
    try:
        assert "was changed" in two.client.verify_audit().problems[0]
    finally:
        put(b"a")
    assert two.client.verify_audit().problems == ()
