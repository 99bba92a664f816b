"""`nodeagent usage` on real nodes: what counts, who sees it, and what it outlives."""

import asyncio
import json
import time
from datetime import timedelta

import pytest

from nodeagent import AsyncClient, Client
from nodeagent.model.errors import InvalidInputError, NotFoundError, UnauthorizedError, VolumeError
from nodeagent.model.usage import UsageTotal, added
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.usage import DAY, Batch, Entry, Owner, UsageFiles
from tests.conftest import CONFIG
from tests.rigs import models
from tests.rigs.nodes import Node, eventually, now
from tests.rigs.overrides import with_overrides
from tests.rigs.teams import TeamsNode, teams_config

WORK = "import time\nheld = b'x' * (40 << 20)\nwhile time.process_time() < 0.1: pass"


@pytest.fixture(scope="module")
def site(root):
    with TeamsNode(root) as node:
        yield node


def traffic_of(*usages):
    return tuple(
        sum(getattr(each, name) for each in usages)
        for name in ("egress_sent_bytes", "egress_received_bytes")
    )


def test_live_hibernated_woken_and_ended_sandboxes_count_once(site, origin, agent):
    def total(**period):
        return site.client.usage(agent=agent, **period).total

    spec = {"egress": [origin.rule(), origin.rule("other.test")], "hibernate": True}
    sandbox = site.client.launch(spec=spec, agent=agent)
    sandbox.exec(["python3", "-c", WORK])
    sandbox.exec(["curl", origin.url(), origin.url("other.test"), origin.url(), "denied.test"])
    live, usage = total(), sandbox.info().usage
    assert 0.1 <= live.cpu_seconds <= usage.cpu_seconds
    assert 40 << 20 <= live.memory_peak_bytes <= usage.memory_peak_bytes
    assert 0 < live.memory_byte_seconds <= live.memory_peak_bytes * live.wall_seconds
    assert [*live.hosts] == ["api.test", "other.test"]
    assert sum(each.received_bytes for each in live.hosts.values()) == traffic_of(live)[1] > 0
    assert traffic_of(live) == traffic_of(usage)

    first = sandbox.hibernate().usage
    assert total().cpu_seconds == pytest.approx(first.cpu_seconds)
    time.sleep(1 - time.time() % 1)  # The finest step is a second.
    woken_at = now()
    sandbox.exec(["curl", origin.url("other.test")])
    second = sandbox.stop(0).usage
    assert total().cpu_seconds == pytest.approx(first.cpu_seconds + second.cpu_seconds)
    assert traffic_of(total()) == traffic_of(first, second)
    assert [*total(since=woken_at).hosts] == ["other.test"]
    assert total(until=woken_at).cpu_seconds == pytest.approx(first.cpu_seconds)
    assert total(since=now() + timedelta(hours=1)) == UsageTotal()

    shown = site.cli("usage", "--agent", agent, "--since", "1h").stdout.splitlines()
    assert [line.split()[:1] for line in shown[:4]] == [["AGENT"], [agent], [], ["HOST"]]
    assert sorted(line.split()[0] for line in shown[4:]) == ["api.test", "other.test"]
    report = json.loads(site.cli("usage", "--agent", agent, "--json").stdout)
    assert report["total"]["cpu_seconds"] == report["agents"][0]["total"]["cpu_seconds"] > 0.1


def test_tokens_are_in_the_report_and_outlast_their_sandbox_in_the_metrics(site):
    body = json.dumps({"model": "a", "input": [{"role": "user", "content": "say hi"}]})
    with models.ModelServer("127.0.0.1", 0, None, "key") as model:
        spec = model.spec(budget={"tokens": 1000})
        with site.red.launch(spec=spec, agent="red-talker") as sandbox:
            for _ in range(2):
                url = model.url(path="/v1/responses")
                sandbox.exec(["curl", "-H", "x-api-key: key", "-d", body, url])
            total, during = site.red.usage(team="red").total, site.metrics()
    assert total.input_tokens + total.output_tokens == model.tokens == 220
    after = site.metrics()
    for name, count in {"input": 200, "output": 20, "cached": 80, "reasoning": 0}.items():
        assert getattr(total, f"{name}_tokens") == count
        assert during[f"nodeagent_sandbox_{name}_tokens_total", "red-talker", sandbox.id] == count
        by_team = [after[f"nodeagent_{name}_tokens_total", each] for each in ("red", "blue", "")]
        assert by_team == [count, 0, 0]


def test_a_team_sees_only_its_own_and_an_observer_sees_all(site):
    for name in ("red-a", "red-b", "blue-a", ""):
        site.sh("true", agent=name)

    def seen(client, **wanted):
        names = {each.agent for each in client.usage(**wanted).agents if not each.purged}
        return names & {"red-a", "blue-a", ""}

    assert seen(site.red) == seen(site.red, team="red") == {"red-a"}
    assert seen(site.client, team="blue") == seen(site.blue) == {"blue-a"}
    assert seen(site.client, team="blue", agent="red-a") == set()
    with site.as_caller("observer.test") as observer:
        assert seen(observer) == {"red-a", "blue-a", ""}
    for wanted in ({"team": "blue"}, {"team": "absent"}, {"agent": "blue-a"}):
        with pytest.raises(UnauthorizedError):
            site.red.usage(**wanted)

    moved = {"red": {"agents": ["red-[b-z]*"]}, "blue": {"agents": ["blue-*", "red-a"]}}
    site.reconfigure(teams=moved)
    try:
        assert (seen(site.red), seen(site.blue)) == ({"red-a"}, {"blue-a"})
    finally:
        site.reconfigure(teams=teams_config()["teams"])


def test_bad_input_is_named(site):
    with pytest.raises(NotFoundError, match="no team 'rde'"):
        site.client.usage(team="rde")
    with pytest.raises(InvalidInputError, match=r"team: .* is not a name"):
        site.client.usage(team="../red")
    with pytest.raises(InvalidInputError, match="until: lies before"):
        site.client.usage(since=now(), until=now() - timedelta(days=1))
    assert "--since: 'Monday' is not a time" in site.cli("usage", "--since", "Monday").stderr


def test_a_purged_agent_stays_in_its_teams_total_without_its_name_or_hosts(site, origin):
    before = [each.total for each in site.blue.usage().agents if each.purged]
    result = site.sh(f"curl {origin.url()}", origin.spec(), agent="blue-gone")
    site.blue.purge_agent("blue-gone", "it has left")
    assert site.client.usage(agent="blue-gone").agents == ()
    (purged,) = (each for each in site.blue.usage().agents if each.purged)
    assert (purged.team, purged.agent, purged.total.hosts) == ("blue", "", {})
    assert traffic_of(purged.total) == traffic_of(result.usage, *before) != traffic_of(*before)
    assert not any(each.purged for each in site.red.usage().agents)
    assert [*(site.volume / "usage").rglob("blue-gone")] == []


def test_many_nodes_count_each_volume_once_and_a_crash_or_a_restart_keeps_it(
    site, root, origin, agent
):
    def fetched(node):
        sandbox = node.client.launch(spec=origin.spec(), agent=agent)
        sandbox.exec(["curl", origin.url()])
        return sandbox

    async def from_all():
        async with AsyncClient(addresses) as client:
            return (await client.usage(agent=agent)).total

    def cpu_on(node):
        return node.client.usage(agent=agent).total.cpu_seconds

    with site.sibling(**CONFIG) as sibling, Node(root, CONFIG) as apart:
        sandboxes = [fetched(each) for each in (site, sibling, apart)]
        addresses = [each.address for each in (site, sibling, apart)]
        usages = [each.info().usage for each in sandboxes]
        assert traffic_of(asyncio.run(from_all())) == traffic_of(*usages)
        with Client(addresses[:2]) as shared:
            assert traffic_of(shared.usage(agent=agent).total) == traffic_of(*usages[:2])

        # An end reaches the volume unasked, which the other node shows.
        cpu = sandboxes[0].stop(0).usage.cpu_seconds
        sandboxes[1].exec(["python3", "-c", WORK])
        cpu += sandboxes[1].stop(0).usage.cpu_seconds
        eventually(lambda: cpu_on(site) == pytest.approx(cpu))
        sibling.crash()
        assert cpu_on(sibling) == pytest.approx(cpu)
        sandbox = fetched(sibling)
        usages[2] = sandbox.info().usage
    assert traffic_of(site.client.usage(agent=agent).total) == traffic_of(*usages)


def test_use_is_kept_while_it_cannot_be_written(site, agent):
    (obstacle := site.volume / "usage/by-team/_" / agent).parent.mkdir(parents=True, exist_ok=True)
    obstacle.touch()
    cpu = site.sh("true", agent=agent).usage.cpu_seconds
    with pytest.raises(VolumeError, match=agent):
        site.client.usage(agent=agent)
    cpu += site.sh("true", agent=agent).usage.cpu_seconds
    obstacle.unlink()
    assert site.client.usage(agent=agent).total.cpu_seconds == pytest.approx(cpu)


@pytest.mark.cgroups
def test_an_idle_sandbox_is_left_alone_until_it_works_again(root):
    def stored(agent):
        found = UsageFiles(Layout(node.volume)).read(lambda each: each.agent == agent, 0, 2**40)
        return added(each.total for each in found if each)

    periods = ("_MEASURE_SECONDS", "_WRITE_SECONDS", "_AFTER_AN_END_SECONDS")
    often = with_overrides({f"nodeagent.supervisor.node.usage.{each}": 0.02 for each in periods})
    with Node(root, {}, before=often) as node:
        idle = node.client.launch(agent="idle")
        node.client.launch(["sh", "-c", "while :; do :; done"], agent="busy")
        eventually(lambda: stored("busy").cpu_seconds > 0.2)
        before, busy = stored("idle"), stored("busy").cpu_seconds
        eventually(lambda: stored("busy").cpu_seconds > busy + 0.2)
        assert stored("idle") == before != UsageTotal()
        idle.exec(["python3", "-c", WORK])
        eventually(lambda: stored("idle").cpu_seconds > before.cpu_seconds + 0.05)


def test_old_days_expire(root):
    volume = root.directory()
    for days in (1, 4):
        entry = Entry(time.time() - days * DAY, UsageTotal(input_tokens=days))
        UsageFiles(Layout(volume)).append(Owner("", ""), "w", Batch("b", [entry]))
    with Node(root, {"state_dir": str(volume), "retention": {"usage": "2d"}}) as node:
        eventually(lambda: node.client.usage().total.input_tokens == 1)
