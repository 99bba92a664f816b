"""The addresses here are data for pure functions. Nothing is dialled."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model.decode import decode
from nodeagent.model.hosts import normal_host
from nodeagent.model.plan import EgressLayer
from nodeagent.model.spec import Rule
from nodeagent.policy.egress import EgressPolicy


def layer(rules, name="request"):
    return EgressLayer(name, decode(tuple[Rule, ...], rules))


RULES = [
    {"deny": "admin.example.com"},
    {"allow": "*.example.com"},
    {"allow": "db.example.com:5432"},
    {"allow": "Bücher.test."},
    {"allow": "[2001:DB8:0::1]:8443"},
]


@pytest.mark.parametrize(
    ("host", "port", "verdict", "reason"),
    [
        ("api.example.com", 443, "allow", "rule egress[1] (allow: *.example.com)"),
        ("A.B.example.com.", 80, "allow", "rule egress[1]"),
        ("example.com", 443, "deny", "no rule allows example.com:443"),
        ("notexample.com", 443, "deny", "no rule allows"),
        ("api.example.com.evil.test", 443, "deny", "no rule allows"),
        ("api.example.com", 8443, "deny", "its rules are for other ports"),
        ("db.example.com", 5432, "allow", "rule egress[2]"),
        ("admin.example.com", 443, "deny", "rule egress[0] (deny: admin.example.com)"),
        ("admin.example.com", 22, "deny", "rule egress[0]"),
        ("xn--bcher-kva.test", 443, "allow", "rule egress[3]"),
        ("BÜCHER.test", 443, "allow", "rule egress[3]"),
        ("2001:db8::0:1", 8443, "allow", "rule egress[4]"),
        ("192.0.2.1", 443, "deny", "no rule allows 192.0.2.1:443"),
    ],
)
def test_names(host, port, verdict, reason):
    judged = EgressPolicy([layer(RULES)], NetworkFacts()).judge_name(normal_host(host), port)
    assert (judged.verdict, reason in judged.reason) == (verdict, True), judged


@pytest.mark.parametrize(
    "host",
    ["", ".", "a..test", "a b.test", "a.test\n", "2130706433", "0x7f.1", "fe80::1%lo", "a@b"],
)
def test_a_malformed_host_has_no_normal_form(host):
    with pytest.raises(ValueError, match="is not"):
        normal_host(host)


def test_every_layer_must_allow():
    layers = [layer([{"allow": "a.test"}, {"allow": "b.test"}], "node")]
    layers.append(layer([{"allow": "b.test"}, {"allow": "c.test"}]))
    policy = EgressPolicy(layers, NetworkFacts())
    assert [policy.judge_name(f"{name}.test", 443).reason for name in "abc"] == [
        "no rule allows a.test:443",
        "rule egress[0] (allow: b.test)",
        "no node rule allows c.test:443",
    ]
    assert not EgressPolicy([], NetworkFacts()).judge_name("a.test", 443).allowed


NAMES = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3).map(".".join)
PORTS = st.sampled_from([80, 443, 22])


@given(
    st.lists(st.tuples(st.booleans(), st.booleans(), NAMES, st.none() | PORTS), max_size=8),
    NAMES,
    PORTS,
)
def test_the_index_agrees_with_reading_the_rules_in_order(rules, host, port):
    def by_the_manual():
        for allow, wildcard, name, rule_port in rules:
            on_host = host.endswith(f".{name}") if wildcard else host == name
            on_port = port == rule_port if rule_port else not allow or port in (80, 443)
            if on_host and on_port:
                return allow
        return False

    written = [
        {"allow" if allow else "deny": "*." * wildcard + name + (f":{at}" if at else "")}
        for allow, wildcard, name, at in rules
    ]
    judged = EgressPolicy([layer(written)], NetworkFacts()).judge_name(host, port)
    assert judged.allowed == by_the_manual()


def judge(address, *, private=(), pinned=False, own=(), listeners=()):
    network = NetworkFacts(private, {"a.test": (address,)} if pinned else {}, listeners)
    policy = EgressPolicy([layer([{"allow": "a.test"}])], network)
    named = policy.judge_name("a.test", 443)
    return policy.judge_address(named, ip_address(address), {*map(ip_address, own)})


EVERYTHING = ("0.0.0.0/0", "::/0")


@pytest.mark.parametrize(
    "address",
    ["93.184.215.14", "172.32.0.1", "100.128.0.1", "2606:2800::1", "64:ff9b::93.184.215.14"],
)
def test_a_public_address_is_allowed(address):
    assert judge(address).allowed


@pytest.mark.parametrize(
    "address",
    [
        *("10.0.0.1", "172.31.255.255", "192.168.0.1", "100.64.0.1", "198.18.0.1", "192.0.0.9"),
        *("240.0.0.1", "203.0.113.1", "fd12::1", "fec0::1", "2001:db8::1", "100::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "::ffff:0:a00:1"),
        "2001:0:5db8:d70e::f5ff:fffe",
    ],
)
def test_a_private_address_needs_the_operators_range(address):
    assert "network.private" in judge(address).reason
    assert not judge(address, pinned=True).allowed
    assert not judge(address, private=("10.20.0.0/16",)).allowed
    assert judge(address, private=EVERYTHING).allowed


@pytest.mark.parametrize(
    "address", ["127.0.0.1", "127.9.9.9", "::1", "64:ff9b::7f00:1", "10.0.0.7", "93.184.215.7"]
)
def test_loopback_and_the_nodes_own_need_a_pinned_name(address):
    own = ["10.0.0.7", "93.184.215.7"]
    refused = judge(address, private=EVERYTHING, own=own)
    assert not refused.allowed
    assert "network.hosts" in refused.reason
    assert judge(address, pinned=True, own=own).allowed


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.169.254", "169.254.0.1", "100.100.100.200", "168.63.129.16", "192.0.0.192"),
        *("fd00:ec2::254", "fe80::1", "224.0.0.1", "ff02::1", "255.255.255.255", "0.0.0.0", "::"),
        *("::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "2002:a9fe:a9fe::"),
    ],
)
def test_no_setting_opens_these(address):
    refused = judge(address, private=EVERYTHING, pinned=True)
    assert not refused.allowed
    assert "no setting allows" in refused.reason


@pytest.mark.parametrize("bound", ["127.0.0.1", "0.0.0.0", "::"])
def test_no_setting_opens_the_supervisors_listener(bound):
    assert not judge("127.0.0.1", pinned=True, listeners=((bound, 443),)).allowed
    assert judge("127.0.0.1", pinned=True, listeners=((bound, 9464),)).allowed
    assert judge("93.184.215.14", listeners=((bound, 443),)).allowed
