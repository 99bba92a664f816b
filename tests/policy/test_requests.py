import posixpath
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.errors import InvalidInputError
from nodeagent.policy import globs
from nodeagent.policy.egress import EgressPolicy, Request
from nodeagent.policy.rules import idle_denials, refuse_shadowed
from tests.policy.properties import reaching, scaled
from tests.policy.test_egress import layer


def allows(rules, path, method="GET", websocket=False):
    policy = EgressPolicy([layer(rules)], NetworkFacts())
    return policy.judge_request("a.test", 443, Request((method,), path, websocket)).allowed


ONLY_REPOS = [{"allow": "a.test", "paths": ["/repos/**", "/users/*/keys", "/café au lait"]}]
NOT_ADMIN = [{"deny": "a.test", "paths": ["/admin/**"]}, {"allow": "a.test"}]


@pytest.mark.parametrize(
    "path",
    [
        *("/repos", "/repos/", "/repos/a/b.c", "/repos/a%2Fb", "/%72epos/a", "/repos/a/../b"),
        *("/repos//a", "/repos/a;v=1", "/repos/100%25", "/users/me/keys", "/caf%C3%A9%20au%20lait"),
    ],
)
def test_paths_that_are_inside(path):
    assert allows(ONLY_REPOS, path)
    assert allows(NOT_ADMIN, path)


@pytest.mark.parametrize(
    "path",
    [
        *("/admin", "/admin/", "//admin", "/./admin", "/%61dmin", "/ADMIN/x", "/admin;x/y"),
        *("/repos/../admin", "/repos/%2e%2E/admin", "/repos/..%2fadmin", "/repos/..;/admin"),
        *("/repos/%252e%252e/admin", "/repos/..\\admin", "/repos/a//../../admin", "/admin%3Fx"),
        *("/admin/../repos", "/repos/%00", "/repos/" + "a" * 9000),
    ],
    ids=lambda path: path[:40],
)
def test_paths_that_some_server_would_read_as_outside(path):
    assert not allows(ONLY_REPOS, path)
    assert not allows(NOT_ADMIN, path)


def test_a_star_stays_in_its_segment():
    assert allows(ONLY_REPOS, "/users/a/keys")
    assert not any(allows(ONLY_REPOS, f"/users/{name}/keys") for name in ("a/b", "a%2Fb", ".."))
    assert not allows(ONLY_REPOS, "/repository")


PARTS = ["/", "/", "repos", "admin", "..", ".", "%2e", "%2F", "%252f", "\\", ";", "%61dmin"]


@reaching(allowed=scaled(100), outside=scaled(20))
@settings(max_examples=scaled(3000))
@given(st.lists(st.sampled_from(PARTS), max_size=9).map(lambda parts: "/repos" + "".join(parts)))
def test_no_usual_way_of_reading_an_allowed_path_leads_outside(reached, path):
    reached["allowed"] += allows(ONLY_REPOS, path)
    as_a_servlet = re.sub(";[^/]*", "", path)
    for reading in (path, unquote(path), unquote(unquote(path)), unquote(as_a_servlet)):
        for each in (reading, reading.replace("\\", "/")):
            top = posixpath.normpath(each).split("/")[1]
            reached["outside"] += top != "repos"
            assert top == "repos" or not allows(ONLY_REPOS, path)
            assert top != "admin" or not allows(NOT_ADMIN, path)


def joined(*segments):
    return st.lists(st.sampled_from(segments), min_size=1, max_size=5).map(
        lambda s: "/" + "/".join(s)
    )


@settings(max_examples=scaled(2000))
@given(joined("a", "b", "*", "a*", "*b*", "**", "[a]"), joined("a", "b", "ab", "ba", "[a]"))
def test_a_glob_means_what_its_regular_expression_does(glob, path):
    pattern = "".join(
        "(/[^/]*)*" if part == "**" else "/" + re.escape(part).replace(r"\*", "[^/]*")
        for part in glob.split("/")[1:]
    )
    assert globs.matches(glob, path) == bool(re.fullmatch(pattern, path))


METHODS, PATHS = st.sampled_from(["GET", "PUT"]), st.sampled_from(["/a", "/b"])
RULES = st.builds(
    lambda kind, host, more: {kind: host, **more},
    st.sampled_from(["allow", "deny"]),
    st.sampled_from(["a.test", "*.test", "b.test", "a.test:443", "a.test:22"]),
    st.fixed_dictionaries({}, optional={"methods": st.tuples(METHODS), "paths": st.tuples(PATHS)}),
)


@reaching(tunnelled=scaled(10))
@settings(max_examples=scaled(1000))
@given(st.lists(RULES, max_size=5), METHODS, PATHS)
def test_the_first_rule_that_matches_a_request_decides(reached, rules, method, path):
    matching = [
        "allow" in rule
        for rule in rules
        if rule.get("allow", rule.get("deny")) in ("a.test", "*.test", "a.test:443")
        and method in rule.get("methods", [method])
        and path in rule.get("paths", [path])
    ]
    assert allows(rules, path, method) == (matching[:1] == [True])
    policy = EgressPolicy([layer(rules)], NetworkFacts())
    if policy.judge_name("a.test", 443).allowed and not policy.is_governed("a.test", 443):
        reached["tunnelled"] += 1
        assert allows(rules, path, method), "a tunnel would pass what a rule denies"


def test_a_websocket_cannot_pass_a_deny_by_way_of_the_rule_after_it():
    assert not allows(NOT_ADMIN, "/chat", websocket=True)
    assert allows([{"allow": "a.test", "inspect": True}], "/chat", websocket=True)


READ = {"allow": "a.test", "methods": ["GET"]}


@pytest.mark.parametrize(
    ("rules", "fix"),
    [
        ([READ, {"allow": "*.test"}], 'add {deny: "a.test"} between them'),
        ([{"allow": "*.test"}, READ], "move it up"),
        ([{"allow": "a.test"}, {"allow": "a.test:443", "inspect": True}], "move it up"),
        ([READ, {"deny": "a.test"}, {"allow": "*.test"}], None),
        ([READ, {"allow": "a.test:22"}], None),
        ([{"allow": "*.test", "methods": ["GET"]}, {"allow": "a.test"}], None),
    ],
)
def test_a_restriction_that_restricts_nothing_is_refused_with_the_fix(rules, fix):
    problem = None
    try:
        refuse_shadowed(layer(rules).rules)
    except InvalidInputError as error:
        problem = error.message.rpartition("; ")[2]
    assert problem == fix


def test_a_glob_with_an_escaped_slash_allows_that_path():
    rules = [{"allow": "a.test", "paths": ["/projects/a%2Fb/**"]}]
    assert allows(rules, "/projects/a%2fb/issues")
    assert not allows(rules, "/projects/a%2Fc/issues")


def test_a_long_path_with_many_readings_is_refused():
    tangle = "/b//c;d/e\\f/./g"
    assert allows(ONLY_REPOS, "/repos/a" + tangle)
    assert not allows(ONLY_REPOS, "/repos" + "/a" * 4000 + tangle)


def test_a_deny_that_comes_too_late_is_pointed_out():
    assert not [*idle_denials(layer(NOT_ADMIN).rules)]
    (words,) = idle_denials(layer(NOT_ADMIN[::-1]).rules)
    assert words.startswith("egress[1] (deny: a.test /admin/**) loses to egress[0]")


@pytest.mark.parametrize(("glob", "path"), [("/%41dmin", "/Admin"), ("/%C3%89", "/É")])
def test_a_deny_glob_with_an_escaped_capital_matches_that_path(glob, path):
    assert globs.matches(glob, path, loosely=True)
    assert not globs.matches(glob, "/other", loosely=True)
