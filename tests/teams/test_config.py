"""Teams and globs in the config, with no node."""

import itertools
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.names import AgentGlob
from nodeagent.policy.weakening import of_config

RISK = {"risk": {"agents": ["risk-*"], "quota": {"sandboxes": 5, "memory": "1Gi"}}}
CALLER = {"identity": "ci.test", "permissions": ["launch"]}
NAMES = ["".join(each) for n in range(1, 7) for each in itertools.product("abc", repeat=n)]
GLOBS = st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]"]), min_size=1, max_size=3)


@given(GLOBS.map("".join), GLOBS.map("".join))
def test_two_globs_overlap_only_if_some_name_matches_both(one, other):
    shared = any(fnmatchcase(name, one) and fnmatchcase(name, other) for name in NAMES)
    assert AgentGlob.parse(one).overlaps(other) == shared


def test_an_agent_is_in_the_team_whose_glob_matches():
    config = decode(Config, {"teams": RISK | {"ops": {"agents": ["ops"]}}})
    found = [config.team_of(agent) for agent in ("risk-1", "risk", "ops", "RISK-1", "")]
    assert found == ["risk", "", "ops", "", ""]
    assert decode(Config, {"teams": {"all": {"agents": ["*"]}}}).team_of("") == ""


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            {"teams": RISK | {"bots": {"agents": ["*-bot"]}}},
            r"teams.bots.agents: '\*-bot' overlaps 'risk-\*' of the team risk",
        ),
        ({"teams": {"risk": {"agents": []}}}, "teams.risk.agents: is empty"),
        ({"teams": {"risk": {}}}, "teams.risk.agents: is missing"),
        ({"teams": {"risk": {"agents": ["risk/*"]}}}, "not an agent's name or a glob"),
        ({"teams": {"risk": {"agents": ["r[isk"]}}}, "not an agent's name or a glob"),
        ({"teams": {"../x": {"agents": ["a"]}}}, "is not a name"),
        ({"teams": {"a": {"agents": ["a"], "quota": {"cpus": 1}}}}, "quota.cpus: unknown key"),
        ({"teams": RISK, "callers": [CALLER | {"team": "rsik"}]}, "did you mean risk"),
        ({"callers": [CALLER | {"team": "risk"}]}, r"callers\[0\].team: .* add it to `teams`"),
        (
            {"teams": RISK, "callers": [CALLER | {"team": "risk", "permissions": ["halt"]}]},
            "halt is for the whole node",
        ),
        ({"proxy": {"processes": 65}}, "proxy.processes: must be from 1 to 64"),
    ],
)
def test_a_mistake_is_named(config, words):
    with pytest.raises(InvalidInputError, match=words):
        decode(Config, config)


def changed(**changes):
    return {"teams": {"risk": RISK["risk"] | changes}}


@pytest.mark.parametrize(
    ("after", "loosens"),
    [
        (changed(quota={"sandboxes": 4, "memory": "1Gi", "disk": "1Gi"}), False),
        ({"teams": RISK | {"ops": {"agents": ["ops-*"]}}}, False),
        ({"callers": [CALLER | {"team": "risk", "agents": ["risk-1"]}]}, False),
        ({"proxy": {"processes": 2}}, False),
        (changed(quota={"sandboxes": 6, "memory": "1Gi"}), True),
        (changed(quota={"sandboxes": 5}), True),
        (changed(agents=["risk*"]), True),
        (changed(agents=["risk-1"]), True),
        ({"callers": [CALLER]}, True),
        ({"teams": {}, "callers": []}, True),
    ],
)
def test_which_changes_loosen(after, loosens):
    before = {"teams": RISK, "callers": [CALLER | {"team": "risk"}]}
    assert bool([*of_config(decode(Config, before), decode(Config, before | after))]) == loosens
