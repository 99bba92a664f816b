"""A turn that must follow a given one, and a caller's metadata."""

import json

import pytest

from nodeagent.model.errors import ConflictError, InvalidInputError, NotFoundError
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, valid


def test_a_turn_follows_only_the_latest_on_whichever_node_it_ran(root):
    with Node(root, {}) as one, one.sibling() as other:
        here, there = (each.client.session("a", "s") for each in (one, other))
        with pytest.raises(NotFoundError):
            here.start("pass", "one", SPEC, after="resp_1_0")
        assert one.client.sessions() == []
        first = here.turn("pass", "one", SPEC)
        second = there.turn("pass", "one", SPEC, after=first["id"], request_id="r")
        with pytest.raises(ConflictError) as caught:
            here.start("pass", "one", SPEC, after=first["id"])
        assert (caught.value.field, caught.value.metadata["latest"]) == ("after", second["id"])
        assert here.start("pass", "one", SPEC, after=first["id"], request_id="r").id == second["id"]
        with pytest.raises(ConflictError, match="request_id"):
            here.start("pass", "one", SPEC, after=second["id"], request_id="r")
        with pytest.raises(ConflictError, match="request_id"):
            here.start("pass", "one", SPEC, metadata={"crm.ticket": "7"}, request_id="r")
        assert here.start("pass", "one", SPEC, after=second["id"]).number == 3


def test_the_command_line_takes_both(node, agent):
    spec = node.account.file(node.account.directory() / "spec.json", SPEC)

    def turn(*flags):
        names = "--agent", agent, "--session", "s", "--harness", "one"
        items = json.dumps([{"role": "user", "content": "pass"}])
        return node.cli("turn", "-f", spec, *names, "--json", *flags, "--items", items)

    first = valid(json.loads(turn("--metadata", "crm.ticket=a=é").stdout))
    assert first["metadata"].items() >= {"crm.ticket": "a=é", "turn": "1"}.items()
    second = json.loads(turn("--after", first["id"]).stdout)
    assert "crm.ticket" not in second["metadata"]
    assert f"latest turn, which is {second['id']}" in turn("--after", first["id"]).stderr


@pytest.mark.parametrize(
    "metadata",
    [{"session": "other"}, {"a. b": ""}, {"a.b": "é" * 600_000}, {f"a.{n}": "" for n in range(33)}],
    ids=range(4),
)
def test_metadata_cannot_be_the_nodes_own_or_without_bound(node, agent, metadata):
    with pytest.raises(InvalidInputError, match="metadata"):
        node.client.session(agent, "s").start("pass", "one", SPEC, metadata=metadata)
