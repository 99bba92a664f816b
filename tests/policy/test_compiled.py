"""Compiled rules give the very verdicts, word for word, that reading the rules in order gives."""

import contextlib
import os
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import PathGlob, Rule
from nodeagent.policy import globs, ports
from nodeagent.policy.egress import EgressPolicy, Request
from nodeagent.policy.rules import idle_denials, refuse_shadowed
from tests.policy import oracle
from tests.policy.properties import reaching

ROUNDS = int(os.environ.get("ORACLE_ROUNDS", "300"))
PIECES = ["/", "/", "/", "a", "a", "b", "A", "é", "%2F", "%2f", "%61", "%2A", "[", "%25", ";", "."]
PATTERNS = ["a.test", "a.test", "*.test", "*.a.test", "b.a.test", "*.b.a.test", "192.0.2.1"]
HOSTS = ["a.test", "a.test", "b.test", "b.a.test", "c.b.a.test", "192.0.2.1", "other"]
PORTS = [22, 80, 443, 443, 8443, 65535]
METHODS = ["GET", "PUT", *"ABCDEFGHIJ"]


def text(rng, *more):
    return "/" + "".join(rng.choices([*PIECES, *more], k=rng.randrange(6)))


def glob(rng):
    while True:
        with contextlib.suppress(ValueError):
            return PathGlob.parse(text(rng, *["*", "/**", "/**/"] * 4))


def rule(rng):
    fields = {}
    if rng.random() < 0.4:
        fields["methods"] = tuple(rng.sample(METHODS, rng.choice([1, 2, 6, 10])))
    if rng.random() < 0.6:
        fields["paths"] = tuple(glob(rng) for _ in range(rng.choice([1, 2, 10])))
    pattern = rng.choice(PATTERNS) + rng.choice(["", f":{rng.choice(PORTS)}"])
    if rng.random() < 0.3:
        return Rule(deny=pattern, **fields)
    flags = {name: True for name in ("inspect", "websocket") if rng.random() < 0.2}
    return Rule(allow=pattern, **fields, **flags)


def some_layers(rng, make, most):
    names = rng.choice([["request"], ["node", "request"], ["node", "agent", "request"]])
    return [EgressLayer(n, tuple(make(rng) for _ in range(rng.randrange(most)))) for n in names]


def test_every_verdict_is_the_oracles():
    rng, seen = random.Random(0), Counter()
    for _ in range(ROUNDS):
        layers = some_layers(rng, rule, 25)
        policy = EgressPolicy(layers, NetworkFacts())
        for _ in range(12):
            place = host, _ = rng.choice(HOSTS), rng.choice(PORTS)
            methods = tuple(rng.sample(METHODS, rng.choice([1, 1, 2])))
            path = rng.choice([text(rng, "*", "..", "\\")] * 20 + ["*", ""])
            request = Request(methods, path, rng.random() < 0.1)
            verdict = policy.judge_request(*place, request)
            assert verdict == oracle.judge_request(layers, *place, request), (layers, request)
            assert policy.judge_name(*place) == oracle.judge_name(layers, *place)
            assert policy.judge_lookup(host) == oracle.judge_lookup(layers, host)
            assert policy.is_governed(*place) == oracle.is_governed(layers, *place)
            assert policy.names_port(*place) == oracle.names_port(layers, *place)
            seen[verdict.allowed, " /" in verdict.reason] += 1
    assert len(seen) == 4
    assert min(seen.values()) > 50, seen


@pytest.mark.parametrize("stride", [2, 64])
def test_a_lookup_among_many_ports_is_the_oracles(monkeypatch, stride):
    def port_rule(rng):
        port = "" if rng.random() < 0.05 else f":{rng.randrange(70, 90)}"
        return Rule(**{rng.choice(["allow", "deny"]): rng.choice(PATTERNS) + port})

    monkeypatch.setattr(ports, "_STRIDE", stride)
    rng, seen = random.Random(stride), Counter()
    for _ in range(ROUNDS // 10):
        layers = some_layers(rng, port_rule, 80)
        policy = EgressPolicy(layers, NetworkFacts())
        for host in HOSTS:
            verdict = policy.judge_lookup(host)
            assert verdict == oracle.judge_lookup(layers, host)
            seen[verdict.allowed] += 1
    assert min(seen[True], seen[False]) > 20


def test_refusals_and_warnings_are_the_oracles():
    rng, seen = random.Random(1), Counter()
    for _ in range(ROUNDS):
        rules = [rule(rng) for _ in range(rng.randrange(10))]
        refused = None
        try:
            refuse_shadowed(rules)
        except InvalidInputError as error:
            refused = int(error.field.removeprefix("egress[")[:-1])
        assert refused == oracle.first_shadowed(rules)
        warnings = [*idle_denials(rules)]
        assert warnings == [*oracle.idle_denials(rules)]
        seen.update(refused=refused is not None, warned=bool(warnings))
    assert min(seen.values()) > 10, seen


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map(lambda each: "/" + "".join(each))


@reaching(matched=30)
@settings(max_examples=ROUNDS * 2)
@given(joined(*PIECES, *["*", "/**/", "/**"] * 6), joined(*PIECES, "*"), st.booleans())
def test_a_glob_matches_what_the_oracles_does(reached, written, path, loosely):
    with contextlib.suppress(ValueError):
        pattern = PathGlob.parse(written.replace("//", "/"))
        reached["matched"] += (expected := oracle.glob_matches(pattern, path, loosely))
        assert globs.matches(pattern, path, loosely=loosely) == expected


def test_a_rule_with_many_methods_and_many_paths_is_found_behind_others_like_it():
    paths = tuple(f"/{n}" for n in range(20))
    rules = tuple(
        Rule(allow="a.test", methods=tuple(f"{letter}{x}" for x in "ABCDEFGHIJ"), paths=paths)
        for letter in "XYZ"
    )
    layers = [EgressLayer("request", rules)]
    for method in ("XA", "YB", "ZJ", "GET"):
        request = Request((method,), "/7")
        verdict = EgressPolicy(layers, NetworkFacts()).judge_request("a.test", 443, request)
        assert verdict == oracle.judge_request(layers, "a.test", 443, request)
        assert verdict.allowed == (method != "GET")
