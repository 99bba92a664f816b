"""What one team can see of another, and what they do not share."""

import contextlib
import json
import threading
from pathlib import Path

import pytest

from nodeagent.model import errors
from tests.conftest import CONFIG
from tests.rigs.nodes import Node, eventually, first_output
from tests.rigs.origins import RawOrigin
from tests.rigs.overrides import with_overrides

TALK = (
    "exec 3<>/dev/tcp/api.test/$0; while read -u 3 line; do echo $line; done; echo cut; sleep 999"
)


def failure(call):
    with pytest.raises(errors.NodeagentError) as raised:
        call()
    return raised.value


def test_a_new_agent_needs_no_change_of_the_config(site):
    with_key = {"credentials": [{"env": "KEY", "secret": "key"}]}
    result = site.red.run(["true"], with_key, agent="red-newcomer")
    assert (result.exit_code, site.red.sandbox(result.id).info().team) == (0, "red")
    assert site.red.plan(["true"], agent="red-newcomer").team == "red"
    refused = failure(lambda: site.blue.run(["true"], with_key, agent="blue-1"))
    assert "no secret 'key'" in str(refused)
    assert "those of the team red are red-*" in str(failure(lambda: site.red.run(["true"])))


def test_another_teams_sandbox_looks_like_none_and_its_owner_sees_the_attempt(site):
    sandbox = site.red.launch(agent="red-secret-project")
    for call in (lambda box: box.info(), lambda box: box.exec(["echo", "blue's words"])):
        real, absent = (
            failure(lambda: call(site.blue.sandbox(each)))  # noqa: B023
            for each in (sandbox.id, "0" * 12)
        )
        assert type(real) is errors.NotFoundError
        assert str(real).replace(sandbox.id, "0" * 12) == str(absent)
    assert type(failure(lambda: next(site.blue.watch(sandbox.id)))) is errors.NotFoundError
    assert sandbox.id not in [each.id for each in site.blue.sandboxes(all=True)]
    rows = [*site.red.audit(events=["refuse"], sandbox=sandbox.id)]
    assert {(row["actor"], row["agent"]) for row in rows} == {("blue.test", "red-secret-project")}
    assert {row["call"] for row in rows} == {"Get", "Exec", "Watch"}
    assert "blue's words" not in json.dumps(rows)
    assert [*site.blue.audit(sandbox=sandbox.id)] == []
    assert sandbox.exec(["true"]).exit_code == 0
    assert type(failure(site.blue.sandbox(site.client.launch().id).info)) is errors.NotFoundError


def test_a_launch_for_another_teams_agent_leaves_none_of_its_text_in_that_trail(site):
    site.red.run(["true"], agent="red-target")
    failure(lambda: site.blue.launch(agent="red-do-as-blue-says"))
    assert "do-as-blue-says" not in json.dumps([*site.red.audit()])
    assert "do-as-blue-says" in json.dumps(site.rows("refuse"))
    for client in (site.blue, site.red):
        asked = {"agent": "red-target", "session": "planted-session"}
        failure(lambda: client.launch(["planted"], {"profile": "absent"}, **asked))  # noqa: B023
    outsider, own = site.red.audit(events=["refuse"], agent="red-target")
    assert (outsider["actor"], "planted" in json.dumps(outsider)) == ("blue.test", False)
    assert (own["command"], own["session"]) == (["planted"], "planted-session")


def test_a_team_sees_only_its_own_quota(site):
    with site.as_caller("observer.test") as observer:
        seen = [[t.name for t in each.describe().teams] for each in (site.red, site.blue, observer)]
    assert seen == [["red"], ["blue"], ["blue", "red"]]


def test_an_observer_sees_states_usage_and_verdicts_and_no_content(site):
    script = "echo the-output >file; cat file; curl -s http://other.test; : the-prompt; sleep 999"
    sandbox = site.red.launch(["sh", "-c", script], agent="red-1", session="s")
    absent = site.red.launch(["the-prompt"], agent="red-1")
    eventually(lambda: sandbox.info().egress)
    with site.as_caller("observer.test") as observer:
        seen = observer.sandbox(sandbox.id)
        info = seen.info()
        assert (info.state, info.egress[0].host) == ("running", "other.test")
        assert info.usage.memory_bytes > 0
        with contextlib.closing(observer.watch(sandbox.id)) as events:
            shown = [info, next(events), observer.sandboxes(all=True), observer.sessions()]
        shown.append(observer.sandbox(absent.id).wait())
        assert "the-prompt" not in repr(shown)
        assert "the-prompt" in repr(sandbox.info())
        for call in (
            lambda: next(seen.attach()),
            lambda: seen.exec(["cat", "file"]),
            lambda: seen.read_file("file"),
            seen.stop,
            lambda: observer.session("red-1", "s").history(),
            lambda: next(observer.audit()),
            lambda: observer.plan(["true"], agent="red-1"),
        ):
            assert type(failure(call)) is errors.UnauthorizedError


def test_an_observer_sees_nothing_that_a_sandbox_sent_but_where_to(site, origin):
    script = r"""
    say() { exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}; printf "$1" >&3; head -1 <&3; }
    say "GET http://api.test:the-prompt/ HTTP/1.1\r\nHost: api.test\r\n\r\n"
    say "GET http://api.test:$0/the-prompt HTTP/1.1\r\nHost: api.test:$0\r\n\r\n"
    say "GET http://api.test:$0/the-spec HTTP/1.1\r\nHost: api.test:$0\r\n\r\n"
    """
    rules = [{"allow": f"api.test:{origin.port}", "paths": ["/the-spec"]}, {"allow": "b.test"}]
    rules.append({"deny": "b.test", "paths": ["/the-spec"]})
    spec = {"egress": rules, "mounts": [{"path": str(site.shared), "at": "/the-spec"}]}
    sandbox = site.red.launch(spec=spec, agent="red-observed")
    with site.as_caller("observer.test") as observer:
        watches = [each.watch(sandbox.id) for each in (site.red, observer)]
        assert all(next(each).sandbox for each in watches)
        sandbox.exec(["bash", "-c", script, str(origin.port)])
        eventually(lambda: len(sandbox.info().egress) == 3)
        site.client.set_agent("red-observed", {"egress": rules, "mounts": []})
        ends = [each.sandbox(sandbox.id).wait() for each in (site.red, observer)]
        own, observed = (repr([*watch, end]) for watch, end in zip(watches, ends, strict=True))
    assert all("the-prompt" in each.reason for each in ends[0].egress if not each.allowed)
    assert "the-spec" in ends[0].warnings[0]
    assert (str(site.shared) in own, str(site.shared) in observed) == (True, False)
    assert ("the-prompt" in observed, "the-spec" in observed) == (False, False)
    assert {(v.host, v.cause, v.reason) for v in ends[1].egress} == {
        ("", "bad_request", "the proxy refused or closed this connection"),
        ("api.test", "no_rule", "the rules do not allow this request"),
        ("api.test", None, "rule egress[0]"),
    }
    assert ends[1].outcome.message == "stopped by a change of policy"


@contextlib.contextmanager
def talking():
    """A server, and a function that launches a sandbox which prints all that it is sent."""
    peers = []

    def hold(peer):
        peers.append(peer)
        peer.sendall(b"open\n")
        peer.recv(1)

    def launch(client, **more):
        sandbox = client.launch(["bash", "-c", TALK, str(server.port)], server.spec(), **more)
        assert first_output(sandbox) == b"open\n"
        return sandbox, peers[-1]

    with RawOrigin(hold) as server:
        yield launch


def said(sandbox):
    return b"".join(each.data for each in sandbox.attach(follow=False)).split()


def proxy_of(node, peer):
    port = peer.getpeername()[1]
    (proxy,) = (p for p in node.proxies if any(c.laddr.port == port for c in p.net_connections()))
    return proxy


@pytest.mark.cgroups
def test_a_teams_proxy_is_its_own_and_its_death_cuts_no_other_team(site):
    with talking() as launch:
        red, to_red = launch(site.red, agent="red-1")
        blue, to_blue = launch(site.blue, agent="blue-1")
        proxies = [proxy_of(site, to_red), proxy_of(site, to_blue), site.proxy]
        assert len({each.uids().real for each in proxies} - {0}) == 3
        assert "/team-red/proxy" in Path(f"/proc/{proxies[0].pid}/cgroup").read_text()
        proxies[0].kill()
        eventually(lambda: said(red) == [b"open", b"cut"])
        to_blue.sendall(b"still\n")
        eventually(lambda: said(blue) == [b"open", b"still"])
        launch(site.red, agent="red-1")


def test_a_lookup_outwaits_a_proxy_that_is_slow_to_start(site):
    with talking() as launch:
        sandbox, peer = launch(site.red, agent="red-1")
        (proxy := proxy_of(site, peer)).suspend()
        # By default, the C library gives up after 10 s.
        (resuming := threading.Timer(11, proxy.resume)).start()
        assert sandbox.exec(["getent", "ahostsv4", "api.test"]).exit_code == 0
        resuming.join()


def test_with_no_teams_sandboxes_are_spread_over_proxies_that_end_when_idle(root):
    idle = with_overrides({"nodeagent.supervisor.egress.proxies.IDLE_SECONDS": 1})
    with Node(root, CONFIG | {"proxy": {"processes": 2}}, before=idle) as node, talking() as launch:
        launched = [launch(node.client) for _ in range(4)]
        pids = [proxy_of(node, peer).pid for _, peer in launched]
        assert sorted(map(pids.count, {*pids})) == [2, 2]
        assert node.client.halt("a test") == 4
        node.client.lift("it is over")
        eventually(lambda: len(node.proxies) == 1)
        assert len({proxy_of(node, launch(node.client)[1]).pid for _ in range(2)}) == 2
