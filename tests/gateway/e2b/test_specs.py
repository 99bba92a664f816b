"""How a key's spec, a template and a request make a sandbox's spec. Nothing here does I/O."""

import itertools

import msgspec
import pytest

from nodeagent.gateway.e2b import labels, network, specs
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.decode import decode, written
from nodeagent.model.spec import Rule, Spec
from nodeagent.policy.widening import widenings

CREDENTIAL = {"env": "KEY", "secret": "model"}


def spec_for(own, template=None, **request):
    asked = msgspec.convert({"templateID": "t", **request}, specs.NewSandbox)
    key, templates = Key("helper", decode(Spec, own), b""), {"t": decode(Spec, template or {})}
    return written(specs.spec_for(key, specs.with_template(key, templates, "t"), asked, 30))


def rules(*given):
    return decode(tuple[Rule, ...], given)


@pytest.mark.parametrize(
    ("own", "template", "field", "expected"),
    [
        ({}, {"credentials": [CREDENTIAL]}, "credentials", None),
        ({"credentials": []}, {"credentials": [CREDENTIAL]}, "credentials", []),
        ({"credentials": [CREDENTIAL]}, {}, "credentials", [CREDENTIAL]),
        ({}, {"egress": [{"allow": "example.com"}]}, "egress", None),
        ({}, {"harnesses": {"codex": {"model": "m", "secret": "model"}}}, "harnesses", None),
        ({"socket_only": True}, {"socket_only": False}, "socket_only", True),
        ({"workspace": "/srv", "review": True}, {"ephemeral": False}, "ephemeral", True),
        ({}, {"workspace": "/srv"}, "workspace", None),
        ({"workspace": "/srv", "cwd": "/workspace/src"}, {}, "cwd", "/home/user"),
        ({"hibernate": False}, {"hibernate": True}, "hibernate", False),
        ({"hibernate": False}, {}, "explicit_wake", None),
        ({"limits": {"pids": 9}}, {"limits": {"cpus": 1}}, "limits", {"pids": 9, "cpus": 1}),
        ({"budget": {"tokens": 9}}, {}, "budget", {"tokens": 9}),
        ({"tier": "untrusted"}, {"image": "python"}, "tier", "untrusted"),
    ],
)
def test_a_template_is_laid_over_the_keys_spec(own, template, field, expected):
    assert spec_for(own, template).get(field) == expected


@pytest.mark.parametrize(
    ("own", "template", "asked", "text"),
    [
        ({"limits": {"disk": "1Gi"}}, {"limits": {"disk": "2Gi"}}, {}, "limits.disk of 1Gi"),
        ({"budget": {"tokens": 1}}, {"budget": {"tokens": 2}}, {}, "budget.tokens"),
        ({"timeout": "1h"}, {"timeout": "2h"}, {}, "timeout of 1h"),
        ({"tier": "untrusted"}, {"tier": "standard"}, {}, "weaker tier"),
        ({"profile": "default"}, {"profile": "nested"}, {}, "another profile"),
        ({"workspace": "/srv", "hide": [".env"]}, {"mounts": [{"path": "/srv"}]}, {}, "guards"),
        ({"limits": {"cpus": 1}}, {}, {"cpuCount": 2}, "limits.cpus of 1"),
        ({"awake_timeout": "1m"}, {}, {"timeout": 61}, "awake_timeout of 1m"),
        ({"hibernate": False}, {}, {"autoPause": True}, "autoPause: .* cannot pause"),
        ({"hibernate": False}, {}, {"autoResume": {"enabled": True}}, "autoResume: .* cannot"),
        ({}, {"labels": {"metadata/a": "1"}}, {"metadata": {"a": "2"}}, "metadata.a: .* another"),
        ({}, {}, {"metadata": {"a": "x" * 257}}, "metadata.a: "),
        ({}, {}, {"metadata": {"é" * 29: ""}}, "name is too long"),
        ({}, {}, {"metadata": dict.fromkeys(map(str, range(30)), "")}, "metadata: .* 32 entries"),
        ({}, {}, {"metadata": dict.fromkeys("abcdefgh", "x" * 256)}, "metadata: .* 2,048"),
    ],
)
def test_more_than_the_key_or_a_label_allows_is_refused(own, template, asked, text):
    with pytest.raises(HttpError, match=text):
        spec_for(own, template, **asked)


@pytest.mark.parametrize("name", ["a", "", " ", "a" * 119, "é" * 28, "a\nb", "metadata-hex/61"])
def test_metadata_comes_back_as_it_was_given(name):
    made = spec_for({"labels": {"team": "blue"}}, metadata={name: " é ", "team": "red"})["labels"]
    assert (labels.metadata_in(made), made["team"]) == ({name: " é ", "team": "red"}, "blue")


def test_no_spec_changes_the_gateways_labels():
    own = labels.for_sandbox("helper", "t")
    written_over = {"labels": dict.fromkeys(map(str, own), "other")}
    assert spec_for(written_over, written_over)["labels"] == own


OWN = rules(
    {"deny": "admin.example.com"},
    {"allow": "api.example.com", "methods": ["GET"]},
    {"deny": "api.example.com"},
    {"allow": "*.example.com:8443"},
    {"allow": "a.b.test"},
    {"allow": "192.0.2.1"},
)


@pytest.mark.parametrize(
    ("hosts", "allowed"),
    [
        ([], []),
        (["API.example.com"], ["api.example.com GET", "api.example.com:8443"]),
        (["*.w.example.com"], ["*.w.example.com:8443"]),
        (["*.com"], ["api.example.com GET", "*.example.com:8443"]),
        (["*.test", "a.b.test", "192.0.2.1/32"], ["a.b.test", "192.0.2.1"]),
    ],
)
def test_allow_out_keeps_the_keys_ports_conditions_and_denials(hosts, allowed):
    narrowed = network.narrowed(OWN, network.Egress(allow_out=hosts), False)
    assert [str(each) for each in narrowed if each.allow] == [f"allow: {each}" for each in allowed]
    assert network.narrowed(OWN, network.Egress(allow_out=hosts), None) == OWN


def test_no_list_of_hosts_allows_what_the_key_does_not():
    hosts = [
        "*.com",
        "*.example.com",
        "api.example.com",
        "admin.example.com",
        "*.test",
        "0.0.0.0/0",
    ]
    for some in itertools.chain(*(itertools.combinations(hosts, n) for n in (1, 2, 3))):
        asked = network.Egress(allow_out=[*some], deny_out=["0.0.0.0/0"])
        assert [*widenings(OWN, network.narrowed(OWN, asked, None))] == []
    assert [*widenings(OWN, OWN[1:])]
    for host in ("example.com", "b.test", "*.a.b.test", "192.0.2.2"):
        with pytest.raises(HttpError, match="rules do not allow"):
            network.narrowed(OWN, network.Egress(allow_out=[host]), False)
