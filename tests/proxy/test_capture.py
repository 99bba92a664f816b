"""Programs that ignore the proxy variables."""

import json
import socket
import subprocess
from unittest.mock import Mock

import pytest

from nodeagent.launcher import capture, network
from nodeagent.proxy.inbound import destination, queries
from tests.proxy.conftest import ADDRESS, PYTHON, SPARE_PORT, allowing
from tests.rigs.needs import need_program
from tests.rigs.network import fresh_network
from tests.rigs.nodes import PATIENCE
from tests.rigs.origins import RawOrigin

DIRECT = "curl -sS --noproxy '*' --max-time 60"
QUERY = """
import dnslib, json, sys
answers = []
for name, kind, server, tcp in json.loads(sys.argv[1]):
    packet = dnslib.DNSRecord.question(name, kind).send(server, tcp=tcp, ipv6=":" in server)
    reply = dnslib.DNSRecord.parse(packet)
    answers.append([dnslib.RCODE[reply.header.rcode], *(str(each.rdata) for each in reply.rr)])
print(json.dumps(answers))
"""
# Both lead nowhere: a sandbox has only loopback.
INSIDE_V4, INSIDE_V6 = "198.18.0.53", "fd6e:6f64:6561::53"


def ask(node, spec, *queries):
    result = node.client.run([PYTHON, "-c", QUERY, json.dumps(queries)], spec)
    return json.loads(result.stdout), result.egress


@pytest.mark.cgroups
@pytest.mark.parametrize("family", ["-4", "-6"])
def test_an_allowed_host_is_reached_on_any_allowed_port(any_node, origin, family):
    urls = [origin.url(), origin.url("other.test"), "http://api.test:81/"]
    result = any_node.sh("; ".join(f"{DIRECT} {family} -f {url}" for url in urls), origin.spec())
    assert json.loads(result.stdout)["path"] == "/"
    assert [(each.verdict, each.host, each.port) for each in result.egress] == [
        ("allow", "api.test", origin.port),
        ("deny", "other.test", 0),
        ("deny", "api.test", 81),
    ]
    assert b"Could not resolve host: other.test" in result.stderr
    assert b"403" in result.stderr
    assert origin.connections == 1


@pytest.mark.parametrize("server", [INSIDE_V4, INSIDE_V6])
@pytest.mark.parametrize("tcp", [False, True], ids=["UDP", "TCP"])
def test_the_resolver_knows_only_allowed_names(site, server, tcp):
    questions = [("API.test", "A"), ("api.test", "AAAA"), ("api.test", "TXT"), ("no.test", "A")]
    answers, verdicts = ask(site, allowing(), *([*each, server, tcp] for each in questions))
    assert [answer[0] for answer in answers] == ["NOERROR", "NOERROR", "NOERROR", "NXDOMAIN"]
    assert answers[0][1].startswith("198.19.")
    assert answers[1][1].startswith("fd6e:6f64:6561:1:")
    assert answers[2:] == [["NOERROR"], ["NXDOMAIN"]]
    assert [verdict.reason for verdict in verdicts] == ["no rule allows no.test"]


def test_an_address_is_no_way_round_its_name(site, http):
    script = f"{DIRECT} --resolve api.test:80:{INSIDE_V4} api.test; {DIRECT} -f api.test"
    result = site.sh(script, allowing())
    assert [(each.verdict, each.host) for each in result.egress] == [
        ("deny", INSIDE_V4),
        ("allow", "api.test"),
    ]
    assert http.connections == 1


def test_the_kernel_refuses_all_but_tcp_and_dns(any_node):
    program = f"""
import socket
for family, outside, local in ((2, "{INSIDE_V4}", "127.0.0.1"), (10, "{INSIDE_V6}", "::1")):
    for address in (outside, local):
        try:
            print(socket.socket(family, socket.SOCK_DGRAM).sendto(b"x", (address, 443)))
        except OSError as error:
            print(error.errno == 1 and "refused")
"""
    assert any_node.python(program).split() == ["refused", "1", "refused", "1"]


@pytest.mark.parametrize("own", ["127.0.0.1", "127.0.0.2", "[::1]", "198.18.0.1"])
def test_a_direct_call_to_the_proxys_port_is_never_taken_for_a_redirected_one(site, http, own):
    result = site.sh(f"{DIRECT} -g -H 'Host: api.test' {own}:61080", allowing())
    assert b"send a full http:// URL" in result.stdout
    assert [each.allowed for each in result.egress] == [False]
    assert http.connections == 0
    site.out(f"{DIRECT} -f api.test", allowing())
    assert http.connections == 1


def test_a_nested_sandbox_cannot_take_the_rules_away(node):
    script = "unshare -Ur ip route del default 2>&1; unshare -Urn ip link set lo up && echo own"
    assert node.out(script, {"profile": "nested"}).endswith("Operation not permitted\nown")


def test_a_server_inside_is_reached_directly_in_two_sandboxes_at_once(site):
    serve = ["sh", "-c", "echo $0 >name; exec python3 -m http.server --bind :: 8000"]
    fetch = "curl -s --retry 50 --retry-connrefused --retry-delay 1 "
    fetch += "{localhost,127.0.0.1,[::1]}:8000/name"
    sandboxes = {name: site.client.launch([*serve, name]) for name in ("one", "two")}
    for name, sandbox in sandboxes.items():
        result = sandbox.exec(["bash", "-c", fetch])
        assert (result.stdout.decode().split(), result.egress) == ([name] * 3, [])


TALK = """
import socket, sys
route, port, first = sys.argv[1], int(sys.argv[2]), sys.argv[3].encode()
peer = socket.create_connection(("127.0.0.1", 61080) if route == "CONNECT" else ("api.test", port))
if route == "CONNECT":
    peer.sendall(b"CONNECT api.test:%d HTTP/1.1\\r\\n\\r\\n" % port)
    assert b" 200 " in peer.recv(39)
peer.sendall(first)
try:
    print(peer.recv(100).decode())
except ConnectionResetError:
    print("reset")
"""


@pytest.mark.parametrize("route", ["CONNECT", "capture"])
def test_a_server_that_speaks_first_is_heard_on_a_named_port(site, route):
    with RawOrigin(lambda peer: peer.sendall(b"SSH-2.0-test"), ADDRESS, SPARE_PORT):
        assert site.python(TALK, allowing(), route, SPARE_PORT, "") == "SSH-2.0-test"


@pytest.mark.parametrize("route", ["CONNECT", "capture"])
@pytest.mark.parametrize("words", ["PING\r\n", "\x01binary"])
def test_another_protocol_passes_only_on_a_named_port_that_is_not_governed(site, route, words):
    heard = []

    def echo(peer):
        heard.append(peer.recv(100))
        peer.sendall(heard[-1])

    def attempt(rule):
        command = ["python3", "-c", TALK, route, "443", words]
        result = site.client.run(command, {"egress": [rule]})
        return result.stdout.decode().strip(), [each.cause for each in result.egress]

    with RawOrigin(echo, ADDRESS, 443):
        assert attempt({"allow": "api.test"}) == ("reset", ["protocol"])
        assert attempt({"allow": "api.test:443", "inspect": True}) == ("reset", ["bad_request"])
        assert not any(heard)
        assert attempt({"allow": "api.test:443"}) == (words.strip(), [None])


def test_the_rules_are_what_nft_reads_back(node):
    need_program("nft")
    with node.client.launch(["sleep", "1000"]):
        inside = ["nsenter", "--net", "--target", str(node.process_named("sleep").pid)]
        listed = subprocess.check_output([*inside, "nft", "-nn", "list", "ruleset"], text=True)
    expected = """
        table {ip} nodeagent {{
            chain divert {{
                type nat hook output priority -100; policy accept;
                {ip} daddr {loopback} accept
                {ip} daddr {own} accept
                udp dport 53 redirect to :61080
                meta l4proto 6 redirect to :61080
            }}
            chain confine {{
                type filter hook output priority 0; policy drop;
                {ip} daddr {loopback} accept
                {ip} daddr {own} accept
            }}
        }}
    """
    both = expected.format(ip="ip", loopback="127.0.0.0/8", own="198.18.0.1")
    both += expected.format(ip="ip6", loopback="::1", own="fd6e:6f64:6561::1")
    by_name = {"dstnat;": "-100;", "filter;": "0;", "tcp": "6"}
    assert [by_name.get(word, word) for word in listed.split()] == both.split()


def test_without_ipv6_only_ipv4_is_set_up_and_served(root, monkeypatch):
    monkeypatch.setattr(queries, "answer", lambda packet, *_: packet.upper())
    with fresh_network():
        with open("/proc/sys/net/ipv6/conf/all/disable_ipv6", "w") as switch:
            switch.write("1")
        assert capture.redirect_everything() == [socket.AF_INET]
        streams, datagrams = network.listen_on_port(has_ipv6=False)
        asker = socket.socket(type=socket.SOCK_DGRAM)
        caller = socket.create_connection((INSIDE_V4, 443))
    with streams, datagrams, asker, caller, streams.accept()[0] as accepted:
        assert (*map(str, destination._redirected_from(accepted)),) == (INSIDE_V4, "443")
        asker.settimeout(PATIENCE)
        asker.sendto(b"name", (INSIDE_V4, 53))
        queries.answer_datagram(datagrams, Mock())
        assert asker.recvfrom(9) == (b"NAME", (INSIDE_V4, 53))
