"""Agents' policies, and the node's config, on live nodes."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model import errors
from tests.conftest import CONFIG
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output
from tests.sessions.conftest import SPEC, said


def reached(node, origin, spec=None, agent=""):
    hosts = ("api.test", "other.test", "wild.test")
    script = "".join(f"curl -sf {origin.url(host)} >/dev/null && echo {host};" for host in hosts)
    return node.sh(script, spec, agent=agent).stdout.decode().split()


def test_egress_is_what_the_node_the_agent_and_the_request_all_allow(node, origin, agent):
    api, other, wild = (origin.rule(each) for each in ("api.test", "other.test", "wild.test"))
    node.client.set_agent(agent, {"egress": [api, other]})
    assert reached(node, origin, agent=agent) == ["api.test", "other.test"]
    assert reached(node, origin, {"egress": [other, wild]}, agent) == ["other.test"]
    assert reached(node, origin, {"egress": []}, agent) == []
    with node.sibling(**CONFIG, egress=[api, wild]) as narrower:
        assert reached(narrower, origin, agent=agent) == ["api.test"]
        layers = narrower.client.plan(spec={"egress": [api]}, agent=agent).egress
        assert [layer.name for layer in layers] == ["node", "agent", "request"]


def test_a_policy_gives_a_turn_its_harness(node, agent):
    node.client.set_agent(agent, SPEC | {"env": {"WHO": "policy"}})
    assert said(node.client.session(agent, "s").turn("say(os.environ['WHO'])", "one")) == ["policy"]


def test_a_tightening_reaches_live_sandboxes_on_every_node(node, held, agent):
    node.client.set_agent(agent, held.spec())
    with node.sibling(**CONFIG) as other:
        here, there = (each.client.launch(held.command, agent=agent) for each in (node, other))
        bystander = node.client.launch(held.command, held.spec())
        assert {first_output(each)[:4] for each in (here, there, bystander)} == {b"open"}
        change = node.client.set_agent(agent, {"limits": {"pids": 7, "memory": "64Mi"}})
        assert (change.version, change.weakening) == (2, ())
        assert all(held.ended.acquire(timeout=PATIENCE) for _ in range(2))
        assert (here.info().limits.pids, here.info().state) == (7, "running")
        assert (
            here.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=99M", "count=1"]).reason
            == "out_of_memory"
        )
        node.client.set_agent(agent, disabled=True)
        assert all("is disabled" in each.wait().outcome.message for each in (here, there))
        assert not held.ended.acquire(blocking=False)
    with pytest.raises(errors.RefusedError, match="is disabled"):
        node.sh("true", agent=agent)


def test_an_agent_that_is_disabled_and_enabled_is_as_it_was(node, origin, agent):
    spec = origin.spec(mounts=[{"path": str(node.workspace())}])
    before = node.client.plan(spec=spec, agent=agent)
    for _ in range(2):
        assert node.cli("agent", "set", agent, "--disable").returncode == 0
    with pytest.raises(errors.RefusedError, match="is disabled"):
        node.sh("true", agent=agent)
    with pytest.raises(errors.InvalidInputError, match="the agent is enabled"):
        node.client.set_agent(agent, disabled=False)
    for ways in (("the agent is enabled",), ()):
        assert node.client.set_agent(agent, disabled=False, reason="why").weakening == ways
        assert node.client.plan(spec=spec, agent=agent) == before
    assert reached(node, origin, spec, agent) == ["api.test"]
    assert agent not in [each.agent for each in node.client.agents()]

    # An empty policy is a policy, even if it is set while the agent is disabled.
    node.client.set_agent(agent, disabled=True)
    node.client.set_agent(agent, {})
    node.client.set_agent(agent, disabled=False, reason="why")
    assert reached(node, origin, origin.spec(), agent) == []


def test_undoing_a_disable_does_not_list_an_agent(node, agent):
    with node.sibling(only_listed_agents=True) as strict:
        assert strict.client.set_agent(agent, disabled=True).weakening == ()
        strict.client.set_agent(agent, disabled=False, reason="why")
        with pytest.raises(errors.RefusedError, match="only for agents that have a policy"):
            strict.sh("true", agent=agent)
        strict.client.set_agent(agent, disabled=True)
        with pytest.raises(errors.InvalidInputError, match="the agent is listed"):
            strict.client.set_agent(agent, {})
        strict.client.set_agent(agent, {}, disabled=False, reason="why")
        assert strict.sh("true", agent=agent).exit_code == 0
        strict.client.set_agent(f"{agent}-new", disabled=False, reason="why")
        assert strict.sh("true", agent=f"{agent}-new").exit_code == 0


def test_enabling_an_agent_whose_policy_was_damaged_gives_it_nothing(node, origin, agent):
    node.client.set_agent(agent, {})
    (node.volume / "agents" / agent / "policy/00000001.json").write_text("{")
    for disabled in (True, False):
        node.client.set_agent(agent, disabled=disabled, reason="why")
    assert reached(node, origin, origin.spec(), agent) == []


def test_what_cannot_be_taken_from_a_live_sandbox_stops_it(node, agent):
    mounts = [{"path": str(node.workspace())}]
    node.client.set_agent(agent, {"mounts": mounts})
    with_mount, without = (
        node.client.launch(spec=each, agent=agent) for each in ({}, {"mounts": []})
    )
    node.client.set_agent(agent, {})
    assert "does not list the mount" in with_mount.wait().outcome.message
    assert without.exec(["true"]).exit_code == 0
    node.client.set_agent(agent, {"timeout": "1ms"})
    assert without.wait().outcome.reason == "timeout"


def test_a_secret_is_withdrawn_from_a_live_sandbox(root, origin):
    host = f"api.test:{origin.port}"
    secret = {
        "env": "SUPERVISORS_SECRET",
        "hosts": [host],
        "agents": ["*"],
        "allow_plaintext": True,
    }
    spec = origin.spec(credentials=[{"env": "KEY", "secret": "s"}])

    def is_injected(sandbox):
        sandbox.exec(["sh", "-c", f'curl -H "X-Api-Key: $KEY" {origin.url()}'])
        return origin.requests.pop()["headers"]["X-Api-Key"] == "must-not-leak"

    with Node(root, CONFIG | {"secrets": {"s": secret}}) as node:
        node.client.set_agent("a", spec)
        agents, anyones = node.client.launch(agent="a"), node.client.launch(spec=spec)
        assert is_injected(agents)
        node.client.set_agent("a", origin.spec())
        assert (is_injected(agents), is_injected(anyones)) == (False, True)
        node.reconfigure(secrets={"s": secret | {"hosts": ["other.test"]}})
        eventually(lambda: not is_injected(anyones))


def test_loosening_needs_a_reason_and_every_change_is_audited(node, agent):
    spec = node.account.file(node.workspace() / "policy.yaml", "limits: {memory: 512Mi}")
    assert node.cli("agent", "set", agent, "-f", spec).returncode == 0
    spec.write_text(node.cli("agent", "get", agent).stdout + "egress: [{allow: api.test}]")
    refused = node.cli("agent", "set", agent, "-f", spec)
    assert (refused.returncode, "--reason: is needed" in refused.stderr) == (1, True)
    assert (
        "api.test:80 is allowed"
        in node.cli("agent", "set", agent, "-f", spec, "--reason", "why").stderr
    )
    listed = {each["agent"]: each for each in json.loads(node.cli("agent", "ls", "--json").stdout)}
    assert listed[agent]["spec"] == {
        "limits": {"memory": "512Mi"},
        "egress": [{"allow": "api.test"}],
    }
    assert "agent: allow: api.test" in node.cli("plan", "--agent", agent).stdout
    with pytest.raises(errors.InvalidInputError, match="its policy is removed"):
        node.client.delete_agent(agent)
    assert node.cli("agent", "rm", agent, "--reason", "done").returncode == 0
    with pytest.raises(errors.NotFoundError):
        node.client.agent(agent)
    rows = node.rows("config.update", agent=agent)
    assert [(row["weakening"], row["reason"]) for row in rows] == [
        (False, ""),
        (True, "why"),
        (True, "done"),
    ]
    assert [row["before"] for row in rows] == [None, *(row["after"] for row in rows[:2])]
    assert (rows[1]["after"], rows[2]["after"]) == (listed[agent]["spec"], None)


def test_concurrent_changes_do_not_overwrite_each_other(node, agent):
    def count_up(client):
        while True:
            policy = client.agent(agent)
            counted = {"env": {"N": int(policy.spec.env["N"]) + 1}}
            try:
                return client.set_agent(agent, counted, if_version=policy.version)
            except errors.ConflictError:
                continue

    node.client.set_agent(agent, {"env": {"N": 0}}, if_version=0)
    with node.sibling() as other:
        list(ThreadPoolExecutor(6).map(count_up, [node.client, other.client] * 10))
    assert (node.client.agent(agent).spec.env, node.client.agent(agent).version) == (
        {"N": "20"},
        21,
    )


def test_a_damaged_policy_fails_closed_and_can_be_replaced(node, agent):
    node.client.set_agent(agent, {})
    live = node.client.launch(agent=agent)
    (node.volume / "agents" / agent / "policy/00000001.json").write_text("{")
    with pytest.raises(errors.VolumeError, match="is damaged"):
        node.sh("true", agent=agent)
    assert "is damaged" in live.wait().outcome.message
    assert [each.disabled for each in node.client.agents() if each.agent == agent] == [True]
    assert node.client.set_agent(agent, {}, reason="mended").weakening
    assert node.sh("true", agent=agent).exit_code == 0


def test_a_changed_config_is_taken_up_and_a_broken_one_is_not(root, held, origin):
    with Node(root, CONFIG) as node:
        node.client.set_agent("listed", held.spec())
        listed = node.client.launch(held.command, agent="listed")
        unlisted = node.client.launch()
        first_output(listed)
        row = node.reconfigure(egress=[origin.rule()], only_listed_agents=True)
        assert (row["weakening"], "egress" in row["before"], row["after"]["egress"]) == (
            False,
            False,
            [origin.rule()],
        )
        assert held.ended.acquire(timeout=PATIENCE)
        assert "only for agents that have a policy" in unlisted.wait().outcome.message
        for broken in (
            {"only_listed_agents": "perhaps"},
            {"only_listed_agents": False, "logs": "json"},
        ):
            assert [*broken][-1] in node.reconfigure(**broken)["reason"]
            with pytest.raises(errors.RefusedError):
                node.sh("true", agent="other")
        assert (node.metrics()["nodeagent_config_ok",], "the old config stays" in node.log) == (
            0,
            True,
        )
        network = {
            "hosts": {"api.test": "127.0.0.1"},
            "upstream": "http://me:hunter2@127.0.0.1:9",
            "direct": ["api.test"],
        }
        assert node.reconfigure(logs="text", network=network)["weakening"]
        assert reached(node, origin, origin.spec()) == ["api.test"]
        assert node.metrics()["nodeagent_config_ok",] == 1
        trail = str(node.rows())
        assert ("127.0.0.1:9" in trail, "hunter2" in trail) == (True, False)


def test_a_first_policy_gives_a_live_sandbox_nothing(node, origin, agent):
    live, fetch = node.client.launch(agent=agent), ["curl", "-sf", origin.url()]
    node.client.set_agent(agent, origin.spec())
    assert (live.exec(fetch).exit_code, node.client.run(fetch, agent=agent).exit_code) == (22, 0)


def test_moving_one_mount_away_does_not_save_another_from_a_tightening(root):
    with Node(root, {}) as node:
        kept, taken = node.workspace(), node.workspace()
        (kept / "sub").mkdir()
        mounts = [{"path": str(kept / "sub"), "at": "/opt/a"}, {"path": str(taken), "at": "/opt/b"}]
        both, one = (
            node.client.launch(spec={"workspace": str(kept), "mounts": each})
            for each in (mounts, mounts[:1])
        )
        assert both.exec(["mv", "sub", "moved"]).exit_code == 0
        node.reconfigure(mounts=[{"path": str(kept), "writable": True}])
        assert "is not under a root" in both.wait().outcome.message
        assert one.exec(["true"]).exit_code == 0


def test_no_command_starts_once_its_agent_has_been_disabled(node, agent):
    def launch_until_refused(starts):
        for _ in range(2000):
            try:
                printed = node.client.run(["date", "+%s.%N"], agent=agent).stdout
            except errors.RefusedError as refusal:
                return refusal.message
            if printed:  # One that is stopped as it starts prints nothing.
                starts.append(float(printed))
        return "never refused"

    node.client.set_agent(agent, {})
    starts_by_thread = [[] for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        refusals = pool.map(launch_until_refused, starts_by_thread)
        eventually(lambda: all(starts_by_thread))
        node.client.set_agent(agent, disabled=True)
        disabled = time.time()
        # Each thread was launching both before and after the change, so all of them raced it.
        assert ["is disabled" in each for each in refusals] == [True] * 8
    assert max(map(max, starts_by_thread)) < disabled


def test_a_loosening_that_cannot_be_audited_does_not_happen(root):
    with Node(root, {}) as node:
        node.client.set_agent("a", disabled=True)
        trail = node.volume / "audit"
        trail.rename(aside := node.volume / "aside")
        trail.touch()
        with pytest.raises(errors.AuditError):
            node.client.set_agent("a", disabled=False, reason="why")
        trail.unlink()
        aside.rename(trail)
        assert node.client.agent("a").disabled
        node.sh("true")
        attempt, correction = node.rows("config.update", "fail")[1:]
        assert correction["voids"] == {key: attempt[key] for key in ("event", "time")}


def test_a_config_that_changed_with_a_restart_is_audited(root):
    with Node(root, {}) as node:
        node.crash()
        assert node.rows("config.update") == []
        looser = json.loads(node.config.read_text()) | {"network": {"private": ["10.0.0.0/8"]}}
        node.supervisor.suspend()
        root.file(node.config, looser)
        node.crash()
        (row,) = node.rows("config.update")
        assert (row["weakenings"], row["after"]["network"]) == (
            ["network: may allow more"],
            looser["network"],
        )
