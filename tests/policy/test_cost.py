"""Rules cost in proportion to their number to take in, and next to nothing more to ask.

Work is counted as calls, of Python functions and of built-in ones, and never by the clock.
"""

import sys

import msgspec
import pytest

from benchmarks.rules import HOST, SHAPES
from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.policy import egress, layers, widening
from nodeagent.policy.egress import EgressPolicy, Request
from nodeagent.policy.widening import widenings
from nodeagent.supervisor.planning import egress_plan

FEW, MANY = 100, 1000
HOSTS = [HOST, "h7.test", "x." + "a." * 30 + "test"]
PATHS = ["/v1/items/7/x", "/q/p7", "/w7", "/x/a/y/z7", "/nothing//at;all/../%2f", "/a" * 4000]


def calls(work, *arguments):
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work(*arguments)
    finally:
        sys.setprofile(None)
    return count


def rules_of(written):
    """Skips the checks of `decode`, which are slow and are not what is counted here."""
    return tuple(
        Rule(**{key: tuple(item) if isinstance(item, list) else item for key, item in each.items()})
        for each in written
    )


def plan(rules):
    egress_plan.inspected_hosts(egress_plan.plan_layers(rules, None, Config()), ())
    egress_plan.rule_warnings(rules)


def policy_of(rules, *names):
    return EgressPolicy([EgressLayer(name, rules) for name in names or ["request"]], NetworkFacts())


def ask(policy):
    for host in HOSTS:
        policy.judge_lookup(host)
        for port in (443, 1000):
            for path in PATHS:
                policy.judge_request(host, port, Request(("GET", "HAAA"), path))


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_rules_cost_ten_times_to_take_in_and_little_more_to_ask(shape):
    last = {"allow": "example.com"}  # With no such rule, a plan need not look for shadowed ones.
    few, many = (rules_of([*SHAPES[shape](size), last]) for size in (FEW, MANY))
    for work in (plan, policy_of):
        assert calls(work, many) <= 12 * calls(work, few), work
    assert calls(ask, policy_of(many, "node", "request")) <= 2 * calls(
        ask, policy_of(few, "node", "request")
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_times_the_rules_cost_ten_times_to_compare(shape, monkeypatch):
    def compare(rules):
        return [*widenings(rules, rules[1:]), *widenings(rules[:-1], rules)]

    monkeypatch.setattr(widening, "_FREE_STEPS", 0)  # It would hide the growth of lists so short.
    few, many = (rules_of(SHAPES[shape](size)) for size in (FEW // 2, MANY // 2))
    assert calls(compare, many) <= 15 * calls(compare, few)


@pytest.mark.parametrize("shape", ["hosts", "ports", "hosts under wildcard ports"])
def test_to_drop_one_of_many_allow_rules_is_no_widening(shape):
    rules = rules_of(SHAPES[shape](100 if "under" in shape else MANY))
    assert [*widenings(rules, rules[1:])] == []
    assert [*widenings(rules[1:], rules)] != []


def test_a_change_that_is_too_costly_to_compare_counts_as_widening(monkeypatch):
    rules = rules_of(SHAPES["hosts under wildcard ports"](200))
    assert [*widenings(rules, rules[1:])] == []
    monkeypatch.setattr(widening, "_FREE_STEPS", 0)
    (words,) = widenings(rules, rules[1:])
    assert "over the limit of" in words


def test_a_long_path_costs_no_more_calls_than_a_short_one_against_deep_globs():
    policy = policy_of(rules_of([{"allow": HOST, "paths": [f"/**/a/**/{n}" for n in range(100)]}]))
    short, long = (Request(("GET",), "/a" * size + "/99") for size in (4, 4000))
    assert policy.judge_request(HOST, 443, long).allowed
    assert calls(policy.judge_request, HOST, 443, long) <= calls(
        policy.judge_request, HOST, 443, short
    )


def test_a_request_that_takes_too_many_steps_to_match_is_denied_by_name():
    def judge(size):
        globs = [f"/**/{n}/**/{'a' * 900}" for n in range(size)]
        policy = policy_of(rules_of([{"deny": HOST, "paths": globs}, {"allow": HOST}]))
        path = "".join(f"/{n}" for n in range(400))
        return policy.judge_request(HOST, 443, Request(("GET",), path))

    assert judge(100).allowed
    refused = judge(400)
    assert not refused.allowed
    assert f"limit of {egress.MAX_MATCHING_STEPS:,} steps" in refused.reason


def test_a_new_list_with_too_many_paths_is_refused_and_a_stored_one_still_works(monkeypatch):
    monkeypatch.setattr(egress_plan, "MAX_CONDITIONS", 3)
    most, more = (rules_of([{"allow": HOST, "paths": [f"/{n}" for n in range(k)]}]) for k in (3, 4))
    plan(most)
    with pytest.raises(InvalidInputError, match="limit of 3 methods and paths"):
        plan(more)
    (stored,) = egress_plan.plan_layers(None, None, Config(egress=more))[:1]
    policy = EgressPolicy([stored], NetworkFacts())
    assert policy.judge_request(HOST, 443, Request(("GET",), "/3")).allowed


@pytest.mark.parametrize("cached", [layers.compiled, lambda layer: layers.encoded([layer])])
def test_the_nodes_and_an_agents_layers_are_taken_in_once(cached):
    for name in ("node", "agent", "request"):
        layer = EgressLayer(name, decode(tuple[Rule, ...], SHAPES["paths"](FEW)))
        cached(layer)
        kept = [entry for each in (layers.compiled, layers._encoded) for entry in each._kept]
        assert (id(layer.rules) in kept) == (name != "request")
        assert name == "request" or calls(cached, layer) < 20


def test_an_encoded_layer_is_sent_as_the_same_bytes():
    layer = EgressLayer("agent", decode(tuple[Rule, ...], SHAPES["methods"](3)))
    plain = msgspec.msgpack.encode([layer], enc_hook=str)
    assert msgspec.msgpack.encode(layers.encoded([layer])) == plain
