"""From a denial to a rule: `policy allow`, `policy suggest` and rule sets, with no daemon too."""

import contextlib
import json
import socket

import pytest
import yaml

from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, RefusedError
from nodeagent.model.hosts import HostPattern
from nodeagent.model.spec import Rule
from nodeagent.policy.allowing import with_allowed
from nodeagent.policy.rules import refuse_shadowed
from tests.conftest import CONFIG
from tests.repository.terminal import PROMPT, Terminal
from tests.rigs.accounts import NODEAGENT, ORDINARY_UID, account
from tests.rigs.nodes import Node, eventually, free_port


def reached(sandbox, origin, *hosts):
    urls = " ".join(origin.url(host) for host in hosts)
    script = f"for url in {urls}; do curl -sfo /dev/null $url && echo yes || echo no; done"
    return " ".join(sandbox.shell(script).stdout.decode().split())


@pytest.fixture
def ada(root):
    """A user with no other private nodes, and a config that only pins the test's names."""
    with account(ORDINARY_UID, delegated=True) as user:
        user.env["NODEAGENT_CONFIG"] = str(user.file(user.home / "config.json", CONFIG))
        yield user


def test_an_added_host_is_reached_and_the_other_rules_stay(node, origin):
    rules = [origin.rule(), {"deny": f"a.wild.test:{origin.port}"}]
    hosts = "api.test", "other.test", "a.wild.test", "deep.a.wild.test"
    with node.client.launch(spec={"egress": rules}) as sandbox:
        assert reached(sandbox, origin, *hosts) == "yes no no no"
        for host in ("other.test", "other.test", "*.wild.test"):
            sandbox.allow(f"{host}:{origin.port}")
        assert (reached(sandbox, origin, *hosts), len(sandbox.egress())) == ("yes yes no yes", 4)
        rows = node.rows("config.update", sandbox=sandbox.id)
        assert [row["weakening"] for row in rows] == [True, False, True]
        with pytest.raises(InvalidInputError, match="host: "):
            sandbox.allow("https://other.test/")
        said = node.cli("policy", "allow", sandbox.id, rules[1]["deny"]).stderr
        assert "replaces the rule `deny: a.wild.test" in said


def rules_in(text):
    """Reads rules like `allow a.test GET, deny a.test /admin/**`."""
    for verb, host, *conditions in map(str.split, text.split(", ")):
        more = {"paths" if "/" in each else "methods": [each] for each in conditions}
        yield decode(Rule, {verb: host, **more})


@pytest.mark.parametrize(
    ("before", "host", "after"),
    [
        ("allow api.test:443 GET", "api.test", "allow api.test"),
        ("allow api.test GET", "api.test:443", "allow api.test:80 GET, allow api.test:443"),
        ("allow api.test:81 GET", "api.test", "allow api.test:81 GET, allow api.test"),
        ("allow api.test GET, deny api.test", "api.test", "allow api.test"),
        ("allow a.wild.test GET", "*.wild.test", "allow *.wild.test"),
        (
            "allow a.wild.test GET, deny a.wild.test",
            "*.wild.test",
            "allow a.wild.test GET, deny a.wild.test, allow *.wild.test",
        ),
        ("deny api.test /admin/**", "api.test", "deny api.test /admin/**, allow api.test"),
        ("deny *.test", "*.wild.test", "allow *.wild.test, deny *.test"),
        (
            "deny *.test, deny a.wild.test",
            "*.wild.test",
            "deny a.wild.test, allow *.wild.test, deny *.test",
        ),
        (
            "deny api.test, deny *.test POST",
            "api.test",
            "deny api.test POST, allow api.test, deny *.test POST",
        ),
    ],
)
def test_an_added_host_takes_effect_and_a_narrower_denial_stays(before, host, after):
    rules = with_allowed((*rules_in(before),), HostPattern.parse(host))
    assert rules == (*rules_in(after),) == with_allowed(rules, HostPattern.parse(host))
    refuse_shadowed(rules)


def test_a_host_that_is_allowed_for_a_time_is_then_closed(node, origin):
    hosts = "api.test", "other.test", "wild.test"
    with node.client.launch(spec=origin.spec()) as sandbox:
        sandbox.allow(f"wild.test:{origin.port}", "1h")
        sandbox.allow(f"other.test:{origin.port}", "1h")
        assert (reached(sandbox, origin, *hosts), len(sandbox.egress())) == ("yes yes yes", 1)
        hold = f"import socket; s = socket.create_connection(('other.test', {origin.port}));"
        hold += (
            "s.send(b'GET / HTTP/1.1\\r\\nHost: other.test:%d\\r\\n\\r\\n' % s.getpeername()[1])\n"
        )
        opened = sandbox.spawn(["python3", "-uc", hold + "while data := s.recv(9999): print(data)"])
        assert b"200 OK" in next(opened.output()).data
        sandbox.allow(f"other.test:{origin.port}", "50ms")
        opened.wait()
        assert reached(sandbox, origin, *hosts) == "yes no yes"
        eventually(lambda: node.rows("config.update", sandbox=sandbox.id)[-1]["actor"] == "expiry")
        sandbox.set_egress(sandbox.egress())
        assert reached(sandbox, origin, *hosts) == "yes no no"


def test_a_host_that_the_agent_may_not_reach_is_refused(node, origin, agent):
    node.client.set_agent(agent, {"egress": [origin.rule(), origin.rule("other.test")]})
    with node.client.launch(spec=origin.spec(), agent=agent) as sandbox:
        with pytest.raises(RefusedError, match="it would still be denied"):
            sandbox.allow(f"wild.test:{origin.port}")
        sandbox.allow(f"other.test:{origin.port}")
        assert reached(sandbox, origin, "api.test", "other.test", "wild.test") == "yes yes no"


def test_rule_sets_stand_for_their_rules_and_follow_the_config(root, origin, agent):
    both, hosts = (
        [origin.rule(), origin.rule("other.test")],
        ("api.test", "other.test", "wild.test"),
    )
    with Node(root, CONFIG | {"rule_sets": {"python": both}}) as node:
        client, spec = node.client, {"egress": [{"use": "python"}]}
        assert f"allow: other.test:{origin.port}" in node.cli("plan", "--use", "python").stdout
        assert (
            "--use: the node's config has no rule set 'npm'"
            in node.cli("plan", "--use", "npm").stderr
        )
        client.set_agent(agent, {"egress": [origin.rule()]})
        assert client.set_agent(agent, spec, reason="a test").weakening
        own, of_agent, later = client.launch(spec=spec), client.launch(agent=agent), client.launch()
        later.set_egress(spec["egress"])
        for sandbox in (own, of_agent, later):
            assert reached(sandbox, origin, *hosts) == "yes yes no"
        assert not node.reconfigure(rule_sets={"python": both[:1]})["weakening"]
        for sandbox in (own, of_agent, later):
            eventually(lambda each=sandbox: reached(each, origin, *hosts) == "yes no no")
        assert node.reconfigure(rule_sets={"other": both})["weakening"]
        for sandbox in (own, of_agent, later):
            assert "no rule set 'python'" in sandbox.wait().outcome.message


def test_a_suggestion_that_is_set_loses_no_rule(node, origin):
    with node.client.launch(spec=origin.spec()) as sandbox:
        assert reached(sandbox, origin, "api.test", "other.test") == "yes no"
        rules = node.account.file(
            node.workspace() / "f", node.cli("policy", "suggest", sandbox.id).stdout
        )
        assert node.cli("policy", "set", "-f", rules, sandbox.id).returncode == 0
        assert reached(sandbox, origin, "api.test", "other.test", "wild.test") == "yes yes no"


def test_a_suggestion_needs_no_node_once_the_run_has_ended(ada, origin):
    urls, allow = [origin.url(), origin.url("other.test")], f"api.test:{origin.port}"
    ran = json.loads(ada.cli("run", "--json", "--allow", allow, "--", "curl", "-s", *urls).stdout)
    suggested = ada.cli("policy", "suggest", ran["id"]).stdout
    assert yaml.safe_load(suggested) == {"egress": [origin.rule("other.test"), origin.rule()]}
    assert ada.cli("policy", "suggest").stdout == suggested
    assert "there is no sandbox" in ada.cli("policy", "suggest", "0" * 12).stderr


def test_a_second_terminal_reaches_private_nodes_and_denials_wait_for_the_end(ada, origin):
    script = f"until curl -sf {origin.url()}; do echo refused; read; done; python3 -m http.server"
    with (
        contextlib.closing(Terminal(ada, ada.env, ada.home)) as terminal,
        ada.start("run", "-i", "--", "sh", "-c", "echo up; cat") as other,
    ):
        terminal.enter(f"{NODEAGENT} run -it -- bash -c '{script}'")
        terminal.wait_for("\nrefused")
        other.stdout.readline()
        listed = json.loads(ada.cli("ls", "--json").stdout)
        sandbox_id = next(each["id"] for each in listed if each["command"][0] == "bash")
        assert (len(listed), ada.cli("exec", sandbox_id, "--", "hostname").stdout) == (
            2,
            "sandbox\n",
        )
        assert "start it with `nodeagent serve`" in ada.cli("run", "-d").stderr
        allowed = ada.cli("policy", "allow", sandbox_id, f"api.test:{origin.port}", "--for", "1h")
        assert allowed.returncode == 0, allowed.stderr
        terminal.press("Enter")
        terminal.wait_for("Serving HTTP")
        with ada.start("port-forward", sandbox_id, f"{(port := free_port())}:8000") as forward:
            forward.stdout.readline()
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert connection.recv(12) == b"HTTP/1.0 200"
            assert "denied" not in terminal.screen
            terminal.press("C-c")
        terminal.wait_for(rf"denied api.test.*\n.*policy suggest {sandbox_id}`\n{PROMPT}")


def test_a_workstations_node_takes_what_a_private_one_does(user_without_cgroup):
    user, repo = user_without_cgroup, user_without_cgroup.directory()
    address = f"unix:{user.directory()}/api.sock"
    with user.start("--address", address, "serve", "--workstation") as serving:
        try:
            while "listening on" not in (line := serving.stderr.readline()):
                assert line
            ran = user.cli("--address", address, "run", "--workspace", repo, "--", "touch", "made")
        finally:
            serving.terminate()
    assert (ran.returncode, (repo / "made").exists()) == (0, True)
    with Node(user, {"mounts": [], "allow_uncapped": True}) as strict:
        assert "serve --workstation" in strict.cli("run", "--workspace", repo, "--", "true").stderr
