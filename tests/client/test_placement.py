"""Where a call goes, given what the nodes said."""

import pytest

from nodeagent.client import outcomes, placement
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Survey, ToAgent
from nodeagent.model import errors
from nodeagent.v1.node_pb2 import DescribeResponse

A, B, C = NODES = [NodeEndpoint(f"unix:/{name}") for name in "abc"]
FULL = errors.NodeFullError("full")


def survey(*, shared, silent=(), **said):
    def described(name):
        fields = dict(said.get(name, {}))
        node = {"name": name, "shared_volume": shared} | fields.pop("node", {})
        return DescribeResponse(node=node, **fields)

    answers = {each: described(each.address[-1]) for each in NODES if each not in silent}
    return Survey(answers, {each.address: "it hangs" for each in silent})


def order(route, described):
    refusals = {}
    while node := placement.next_to_try(route, described, refusals):
        refusals[node] = FULL
    return [*refusals]


@pytest.mark.parametrize("state", ["cordoned", "draining"])
def test_a_closed_node_comes_last(state):
    first, *rest = order(ToAgent("x"), survey(shared=True))
    closed = survey(shared=True, **{first.address[-1]: {"node": {state: True}}})
    assert order(ToAgent("x"), closed) == [*rest, first]


@pytest.mark.parametrize("shared", [True, False])
def test_a_retry_goes_only_to_the_node_that_has_it_even_if_that_is_closed(shared):
    route, has_it = ToAgent(request_id="r"), {"has_request": True, "node": {"cordoned": True}}
    assert len(order(route, survey(shared=shared))) == 3
    assert order(route, survey(shared=shared, silent=[A], b=has_it)) == [B]


def test_a_request_id_that_a_silent_node_may_have_is_placed_only_if_that_can_be_ruled_out():
    assert len(order(ToAgent(), survey(shared=False, silent=[A]))) == 2
    assert len(order(ToAgent("", "r"), survey(shared=True, silent=[A]))) == 2
    assert order(ToAgent("x", "r"), survey(shared=False, silent=[A], c={"has_agent": True})) == [C]
    with pytest.raises(errors.IncompleteError):
        order(ToAgent("", "r"), survey(shared=False, silent=[A]))


@pytest.mark.parametrize("kind", [errors.UnavailableError, errors.SessionBusyError])
def test_a_call_that_is_referred_to_a_node_goes_there_or_nowhere(kind):
    route, refusals = ToAgent("x"), {A: kind("ask c", metadata={"node": "c"}), B: FULL}
    assert placement.next_to_try(route, survey(shared=True), refusals) == C
    without_it = survey(shared=True, silent=[C])
    assert placement.next_to_try(route, without_it, {A: refusals[A]}) is None
    assert placement.shortest_queue(without_it, refusals) is None
    assert placement.most_telling(refusals) is refusals[A]


def test_a_launch_queues_at_the_full_node_with_the_shortest_queue():
    queues = {name: {"node": {"capacity": {"waiting": n}}} for n, name in enumerate("abc")}
    refusals = {C: FULL, A: errors.DrainingError("cordoned"), B: FULL}
    assert placement.shortest_queue(survey(shared=True, **queues), refusals) == B
    assert placement.most_telling(refusals) is FULL
    refusals[B] = errors.NodeFullError("has no queue", metadata={"quota": "audit"})
    assert placement.shortest_queue(survey(shared=True, **queues), refusals) == C


def test_a_node_must_be_named_if_there_may_be_more_than_one():
    assert placement.chosen("b", survey(shared=True, silent=[A])) == B
    assert placement.chosen("unix:/c", survey(shared=True)) == C
    assert placement.chosen("", Survey({A: DescribeResponse()})) == A
    for name, described, kind in (
        ("", survey(shared=True), errors.InvalidInputError),
        ("", survey(shared=True, silent=[A, B]), errors.InvalidInputError),
        ("a", survey(shared=True, b={"node": {"name": "a"}}), errors.InvalidInputError),
        ("d", survey(shared=True), errors.NotFoundError),
        ("a", survey(shared=True, silent=[A]), errors.IncompleteError),
    ):
        with pytest.raises(kind):
            placement.chosen(name, described)


def test_a_removal_fails_as_its_first_refusal_did_and_tells_of_every_volume():
    absent, in_use = errors.NotFoundError("absent"), errors.InUseError("in use")
    outcomes.require_removed({"a": absent, "b": None})
    with pytest.raises(errors.InUseError, match=r"^a: absent; b: in use; c: removed$"):
        outcomes.require_removed({"a": absent, "b": in_use, "c": None})
    with pytest.raises(errors.NotFoundError):
        outcomes.require_removed({"a": absent, "b": absent})
    with pytest.raises(errors.IncompleteError, match=r"^b did not answer: gone$"):
        outcomes.require_removed({"a": absent, "b": errors.UnavailableError("gone")})
