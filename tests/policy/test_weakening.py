"""What counts as loosening, and what a policy makes of a request."""

import itertools
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import RefusedError
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Spec, Tier
from nodeagent.policy import weakening
from nodeagent.policy.bounds import amounts_of, bounded, secrets_of, tier_of
from nodeagent.policy.egress import EgressPolicy, Request
from tests.policy.properties import reaching, scaled

TIERS = {"default": Tier.STANDARD, "nested": Tier.TRUSTED, "other": Tier.STANDARD}


def spec(written):
    return decode(Spec, written if isinstance(written, dict) else {"egress": written})


def loosens(before, after):
    return [*weakening.of_spec(spec(before), spec(after), TIERS)]


def allow(host="a.test", **more):
    return {"allow": host, **more}


def deny(host="a.test", **more):
    return {"deny": host, **more}


KEY = {"env": "K", "secret": "s"}
TIGHTENINGS = [
    ([allow(), allow("b.test")], [allow()]),
    ([allow()], []),
    ([allow()], {}),
    ([allow("*.a.test")], [allow("api.a.test")]),
    ([allow("*.test")], [allow("*.a.test")]),
    ([allow("*.test")], [deny(), allow("*.test")]),
    ([allow()], [allow(methods=["GET"])]),
    ([allow()], [allow(inspect=True)]),
    ([allow()], [deny(paths=["/admin/**"]), allow()]),
    ([allow(), allow("a.test:22")], [allow()]),
    ([allow(methods=["GET", "PUT"])], [allow(methods=["GET"])]),
    ([allow(methods=["GET"])], [allow(methods=["GET"], paths=["/a/**"])]),
    ([allow(paths=["/a/**"])], [allow(paths=["/a/b/*", "/a"])]),
    ([allow(paths=["/a/*", "/b"])], [allow(paths=["/a/one"])]),
    ([allow(paths=["/a"], websocket=True)], [allow(paths=["/a"])]),
    ([deny(paths=["/admin/x"]), allow()], [deny(paths=["/admin/**"]), allow()]),
    ([deny(paths=["/admin/**"]), allow()], [allow(paths=["/repos/**"])]),
    ([deny(methods=["PUT"]), allow()], [deny(methods=["PUT", "POST"]), allow()]),
    ({"limits": {"memory": "2Gi"}}, {"limits": {"memory": "1Gi"}}),
    ({}, {"limits": {"pids": 9}}),
    ({}, {"timeout": "1h"}),
    ({"idle_timeout": "1h"}, {"idle_timeout": "5m"}),
    ({"tier": "trusted"}, {"tier": "standard"}),
    ({"profile": "nested"}, {"profile": "default"}),
    ({"profile": "nested"}, {"tier": "standard"}),
    ({"credentials": [KEY]}, {}),
    (
        {"harnesses": {"codex": {"model": "m", "secret": "s"}}},
        {"harnesses": {"codex": {"model": "m"}}},
    ),
    ({"mounts": [{"path": "/a"}, {"path": "/b"}]}, {"mounts": [{"path": "/b"}]}),
    ({"workspace": "/a"}, {}),
    ({}, {"socket_only": True}),
    ({}, {"awake_timeout": "1h"}),
    ({"awake_timeout": "1h"}, {"awake_timeout": "5m"}),
    ({}, {"awake_timeout_hibernates": False}),
    ({"awake_timeout_hibernates": True}, {"awake_timeout_hibernates": False}),
    ({}, {"explicit_wake": True}),
    ({"explicit_wake": False}, {"explicit_wake": True}),
]


@pytest.mark.parametrize(("wide", "narrow"), TIGHTENINGS, ids=str)
def test_an_everyday_tightening_is_one_and_its_reverse_is_not(wide, narrow):
    assert loosens(wide, narrow) == []
    assert loosens(narrow, wide)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([allow(), allow("b.test")], [allow("B.test."), allow()]),
        ([allow()], [allow(), deny("b.test")]),
        ({"env": {"A": "1"}}, {"env": {"A": "2"}}),
        ({"user_name": "ada"}, {}),
        ({"credentials": [KEY]}, {"credentials": [KEY | {"env": "OTHER"}]}),
        ({"harnesses": {"codex": {"model": "m"}}}, {"harnesses": {"codex": {"model": "n"}}}),
    ],
)
def test_a_change_that_moves_no_bound_is_neither(one, other):
    assert loosens(one, other) == loosens(other, one) == []


def test_listing_disabling_and_removing():
    def ways(before, after, only_listed=False):
        return [*weakening.of_agent(before, after, TIERS, Config(only_listed_agents=only_listed))]

    on, off = (
        AgentPolicy("a", Spec(), each, 1, datetime.now(UTC), "", "") for each in (False, True)
    )
    assert ways(None, on) == ways(on, off) == []
    assert all([ways(off, on), ways(on, None), ways(None, on, only_listed=True)])
    trusted = replace(on, spec=Spec(tier=Tier.TRUSTED))
    assert all([ways(None, trusted), ways(on, trusted), not ways(trusted, trusted)])


GLOBS = ["/**", "/a/**", "/a/*", "/a/b", "/a", "/a/", "/A/**", "/ab", "/b/**", "/*/b", "/a%2Fb"]
HOSTS = st.sampled_from(["a.test", "a.test", "*.test", "*.a.test", "a.test:443", "a.test:22"])
CONDITIONS = {
    "methods": st.lists(st.sampled_from(["GET", "PUT"]), min_size=1, max_size=2),
    "paths": st.lists(st.sampled_from(GLOBS), min_size=1, max_size=2),
}
FLAGS = dict.fromkeys(["inspect", "websocket"], st.just(True))
RULES = st.fixed_dictionaries(
    {"allow": HOSTS}, optional=CONDITIONS | FLAGS
) | st.fixed_dictionaries({"deny": HOSTS}, optional=CONDITIONS)
PLACES = [*itertools.product(["a.test", "b.test", "x.a.test"], [22, 80, 443])]
PATHS = ["/", "/a", "/a/", "/a/b", "/A/b", "/a/b/c", "/ab", "/b/b", "/a%2Fb", "/a/../b", "/a/%00"]
REQUESTS = [
    Request((method,), path, websocket)
    for method, path, websocket in itertools.product(["GET", "PUT", "POST"], PATHS, [False, True])
]


def all_that_passes(rules):
    policy, passing = (
        EgressPolicy([EgressLayer("agent", spec(rules).egress)], NetworkFacts()),
        set(),
    )
    for place in (each for each in PLACES if policy.judge_name(*each).allowed):
        passing |= {
            (place, each) for each in REQUESTS if policy.judge_request(*place, each).allowed
        }
        passing |= {(place, "a connection")}
        if not policy.is_governed(*place):
            passing |= {
                (place, "unread"),
                (place, "any protocol" if policy.names_port(*place) else "unread"),
            }
    return passing


@reaching(changed=scaled(30))
@settings(max_examples=scaled(1200))
@given(st.lists(RULES, max_size=4), st.lists(RULES, max_size=2), st.data())
def test_rules_that_are_judged_no_looser_let_nothing_new_pass(reached, before, added, data):
    kept = [rule for rule in before if data.draw(st.integers(0, 3))]
    after = data.draw(st.permutations(kept + added))
    if not loosens(before, after):
        passing = all_that_passes(after)
        reached["changed"] += bool(passing) and after != before
        assert passing - all_that_passes(before) == set()


SPECS = st.fixed_dictionaries(
    {},
    optional={
        "limits": st.fixed_dictionaries({}, optional={"pids": st.sampled_from([10, 20])}),
        "timeout": st.sampled_from([5, 9]),
        "tier": st.sampled_from(["trusted", "standard"]),
        "profile": st.sampled_from([*TIERS]),
        "socket_only": st.booleans(),
        "workspace": st.sampled_from(["/a", "/b"]),
        "mounts": st.lists(st.sampled_from([{"path": "/a"}, {"path": "/b"}]), max_size=2),
        "credentials": st.lists(st.sampled_from([KEY, KEY | {"secret": "t"}]), max_size=1),
    },
)


def granted(request, policy):
    try:
        return bounded(request, policy, TIERS)
    except RefusedError:
        return None


@reaching(changed=scaled(30))
@settings(max_examples=scaled(1200))
@given(SPECS, SPECS, SPECS, st.data())
def test_under_a_policy_that_is_judged_no_looser_a_sandbox_gets_nothing_new(
    reached, before, new, asked, data
):
    def some_of(fields):
        return {key: value for key, value in fields.items() if not data.draw(st.integers(0, 2))}

    after = {key: value for key, value in before.items() if data.draw(st.integers(0, 3))} | some_of(
        new
    )
    if not loosens(before, after) and (got := granted(spec(some_of(asked)), spec(after))):
        old = spec(before)
        reached["changed"] += bool(before) and after != before
        assert all(
            amounts_of(got).get(field, 1e9) <= most for field, most in amounts_of(old).items()
        )
        assert not (tier_of(got, TIERS) or Tier.TRUSTED).weaker_than(
            tier_of(old, TIERS) or Tier.TRUSTED
        )
        assert (secrets_of(got) <= secrets_of(old), got.workspace in (None, old.workspace)) == (
            True,
            True,
        )
        assert {*(got.mounts or ())} <= {*(old.mounts or ())}
        assert got.socket_only or not old.socket_only


POLICY = {
    "tier": "standard",
    "profile": "default",
    "limits": {"memory": "1Gi", "pids": 99},
    "timeout": "1h",
    "env": {"A": "agent", "B": "agent"},
    "mounts": [{"path": "/opt/a"}],
    "credentials": [KEY],
    "harnesses": {"codex": {"model": "m", "secret": "llm"}},
}


def test_a_policy_fills_in_what_a_request_leaves_out():
    assert bounded(Spec(), spec(POLICY), TIERS) == spec(POLICY)
    request = {
        "limits": {"pids": 9},
        "env": {"B": "own"},
        "mounts": [],
        "harnesses": {"codex": {"model": "n"}},
    }
    assert bounded(spec(request), spec(POLICY), TIERS) == spec(
        POLICY
        | {"limits": {"memory": "1Gi", "pids": 9}, "env": {"A": "agent", "B": "own"}, "mounts": []}
        | {"harnesses": {"codex": {"model": "n", "secret": "llm"}}}
    )


@pytest.mark.parametrize(
    ("asked", "field"),
    [
        ({"limits": {"memory": "2Gi"}}, "limits.memory"),
        ({"timeout": "2h"}, "timeout"),
        ({"tier": "trusted"}, "tier"),
        ({"profile": "nested"}, "profile"),
        ({"profile": "other"}, "profile"),
        ({"mounts": [{"path": "/opt/a/link"}]}, "mounts[0]"),
        ({"workspace": "/opt/a"}, "workspace"),
        ({"credentials": [KEY | {"secret": "other"}]}, "credentials[0]"),
        ({"harnesses": {"codex": {"secret": "other"}}}, "harnesses.codex.secret"),
    ],
)
def test_a_request_for_more_is_refused(asked, field):
    with pytest.raises(RefusedError) as raised:
        bounded(spec(asked), spec(POLICY), TIERS)
    assert raised.value.field == field


SECRET = {"env": "E", "hosts": ["a.test", "b.test"], "agents": ["*"]}
READER = {"identity": "r.test", "permissions": ["read", "launch"]}


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ({}, {"egress": [allow()]}),
        ({"egress": [allow("*.test")]}, {"egress": [allow()]}),
        ({}, {"ceilings": {"memory": "1Gi", "sandboxes": 9}}),
        ({}, {"min_tier": "standard", "only_listed_agents": True}),
        ({"mounts": [{"path": "/a", "writable": True}]}, {"mounts": [{"path": "/a"}]}),
        ({"network": {"private": ["10.0.0.0/8"]}}, {}),
        (
            {"secrets": {"s": SECRET}},
            {"secrets": {"s": SECRET | {"hosts": ["a.test"], "agents": ["a"]}}},
        ),
        ({"callers": [READER]}, {"callers": [READER | {"permissions": ["read"], "agents": ["a"]}]}),
        ({"audit": {"keep": "30d"}}, {}),
    ],
    ids=str,
)
def test_a_config_is_judged_the_same_way(wide, narrow):
    assert [*weakening.of_config(decode(Config, wide), decode(Config, narrow))] == []
    assert [*weakening.of_config(decode(Config, narrow), decode(Config, wide))]
