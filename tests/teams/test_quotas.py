"""A team's quota, and the queue for room."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from nodeagent.model.config import Config, Team, TeamQuota
from nodeagent.model.units import MI, Size
from nodeagent.supervisor.audit import team_quotas
from tests.rigs.nodes import Node, eventually
from tests.rigs.teams import TeamsNode, teams_config


def limits(**given):
    return {"limits": given}


def queue(node, pool, client, spec=None, **options):
    """Returns the future of a launch, once that waits for room."""
    before = node.client.describe().capacity.waiting
    launching = pool.submit(client.launch, (), spec, wait_for_room="100s", **options)
    eventually(lambda: node.client.describe().capacity.waiting > before or launching.done())
    assert not launching.done(), launching.result()
    return launching


def test_a_team_at_its_quota_is_refused_and_the_others_are_not(root):
    with TeamsNode(root, red={"sandboxes": 2, "memory": "256Mi"}) as node:
        first = node.red.launch(spec=limits(memory="200Mi"), agent="red-1")
        with pytest.raises(errors.NodeFullError, match="red has 56Mi left of its memory quota"):
            node.red.launch(spec=limits(memory="64Mi"), agent="red-2")
        with pytest.raises(errors.RefusedError, match="memory: 1Gi is over the whole quota"):
            node.red.launch(spec=limits(memory="1Gi"), agent="red-2", wait_for_room="1h")
        assert node.red.plan(["true"], agent="red-2").limits.memory_bytes == 256 * MI
        node.red.launch(spec=limits(memory="16Mi"), agent="red-2")
        for client in (node.red, node.client):
            with pytest.raises(errors.NodeFullError, match="red has its quota of 2 sandboxes"):
                client.launch(spec=limits(memory="16Mi"), agent="red-3")
        assert node.blue.run(["true"], agent="blue-1").exit_code == 0
        use = node.use_of("red")
        assert (use.sandboxes, use.memory_bytes, use.max_sandboxes) == (2, 216 * MI, 2)
        assert node.metrics()["nodeagent_team_max_memory_bytes", "red"] == 256 * MI

        with ThreadPoolExecutor() as pool:
            waiting = queue(node, pool, node.red, limits(memory="16Mi"), agent="red-3")
            assert node.blue.run(["true"], agent="blue-1").exit_code == 0
            node.reconfigure(**teams_config(red={"sandboxes": 3}))
            assert waiting.result().info().state == "running"
        node.reconfigure(**teams_config(red={"sandboxes": 1, "memory": "32Mi", "disk": "8Mi"}))
        with pytest.raises(errors.NodeFullError, match="quota of 1 sandboxes"):
            node.red.launch(agent="red-4")
        assert first.exec(["sleep", "1"]).exit_code == 0


def test_what_a_teams_agents_keep_counts_against_its_disk_and_can_be_cleaned_up(root):
    def run(agent, script, disk):
        return node.red.run(["sh", "-c", script], limits(disk=disk), agent=agent).exit_code

    with TeamsNode(root, red={"disk": "32Mi"}) as node:
        assert run("red-1", "head -c 20M /dev/zero >kept", "24Mi") == 0
        assert run("red-2", "true", "8Mi") == 0
        with pytest.raises(
            errors.NodeFullError, match=r"has 1\S+Mi left of its disk quota of 32Mi"
        ):
            run("red-2", "true", "16Mi")
        node.reconfigure(**teams_config(red={"disk": "16Mi"}))
        assert run("red-1", "rm kept", "8Mi") == 0
        spec = limits(disk="15Mi")
        assert node.red.run(["true"], spec, agent="red-2", wait_for_room="100s").exit_code == 0

        with pytest.raises(errors.NodeFullError, match="gone on adding to that beyond its disk"):
            # In one call, since a slower writer is stopped at its own limit, short of the quota.
            [run("red-1", f"fallocate -l 20M {name}", "8Mi") for name in "abc"]
        assert not (node.volume / "agents/red-1/workspace/c").exists()


def test_the_records_of_a_teams_turns_count_against_its_disk(root):
    def turn(client, agent):
        return client.session(agent, "s").turn("go", "loud", spec)

    loud = {"command": ["sh", "-c", "head -c 3M /dev/zero | tr '\\0' x >&2"]}
    spec = limits(disk="2Mi") | {"harnesses": {"loud": loud}}
    with TeamsNode(root, red={"disk": "4Mi"}) as node:
        turn(node.red, "red-1")
        with pytest.raises(errors.NodeFullError, match="left of its disk quota of 4Mi"):
            [turn(node.red, "red-1") for _ in range(2)]
        assert all(turn(node.blue, "blue-1") for _ in range(2))


def test_the_default_disk_limit_leaves_room_for_what_a_team_keeps(root):
    spec = {"harnesses": {"short": {"command": ["echo", "hi"]}}}
    with TeamsNode(root, red={"disk": "1Gi"}, blue={"disk": "2Gi"}) as node:
        assert node.red.plan(["true"], agent="red-1").limits.disk_bytes == 512 * MI
        assert node.blue.plan(["true"], agent="blue-1").limits.disk_bytes == 1024 * MI
        for _ in range(2):
            assert node.red.session("red-1", "s").turn("go", "short", spec)
        assert node.red.run(["true"], agent="red-2").exit_code == 0
        with pytest.raises(errors.NodeFullError, match=r"1023.9Mi left .* 1Gi for its limits.disk"):
            node.red.run(["true"], limits(disk="1Gi"), agent="red-3")


def test_a_team_that_has_used_its_audit_quota_can_only_read_and_end_its_work(root):
    with TeamsNode(root, red={"audit": "64Ki"}, blue={"audit": "64Ki"}) as node:
        red = node.red.launch(agent="red-1", request_id="job")
        blue = node.blue.launch(agent="blue-1")
        with pytest.raises(errors.LimitError, match="red has used its audit quota of 64Ki a day"):
            [red.exec(["true", "x" * 8000]) for _ in range(10)]
        assert len(node.rows("exec")) == 8
        for call, error in (
            (lambda: node.client.launch(agent="red-2"), errors.NodeFullError),
            (lambda: node.red.set_agent("red-2", disabled=True), errors.LimitError),
            (lambda: red.set_egress([]), errors.LimitError),
        ):
            with pytest.raises(error, match="audit quota") as refusal:
                call()
            assert refusal.value.metadata == {"quota": "audit"}
        assert node.red.launch(agent="red-1", request_id="job").id == red.id
        assert red.read_file("/etc/hosts")
        with pytest.raises(errors.LimitError, match="audit quota"):
            [red.read_file("/" * 4000 + "etc/hosts") for _ in range(300)]

        for _ in range(200):
            with pytest.raises(errors.NotFoundError):
                node.red.sandbox(blue.id).info()
        assert blue.exec(["true"]).exit_code == 0
        node.client.set_agent("red-2", disabled=True)
        node.client.sandbox(red.id).pause()
        assert (red.info().state, red.stop(0).state) == ("paused", "ended")
        assert [*node.red.audit(events=["teardown"], sandbox=red.id)]


def test_a_signal_that_the_audit_quota_stops_is_reported(root):
    with TeamsNode(root, red={"audit": "16Ki"}) as node:
        sandbox, tls = node.red.launch(agent="red-1"), node.authority.for_client("red.test")
        as_red = ["--address", node.tcp, "--tls-server-name", tls.server_name]
        as_red += ["--tls-ca", tls.ca, "--tls-cert", tls.cert, "--tls-key", tls.key]
        script = "trap 'echo caught' USR1; echo ready; while :; do sleep 1; done"
        with node.account.start(*as_red, "exec", sandbox.id, "sh", "-c", script) as run:
            assert run.stdout.readline() == "ready\n"
            run.send_signal(signal.SIGUSR1)
            assert run.stdout.readline() == "caught\n"
            with pytest.raises(errors.LimitError):
                [sandbox.read_file("/" * 4000 + "etc/hosts") for _ in range(20)]
            run.send_signal(signal.SIGUSR1)
            assert any("signal on: the team red has used its audit" in line for line in run.stderr)
            sandbox.stop(0)


def test_an_audit_quota_grows_back_over_a_day_and_is_not_saved_up(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr(team_quotas, "time", clock)
    team = Team(("a",), TeamQuota(audit=Size(2400)))
    quotas = team_quotas.AuditQuotas(lambda: Config(teams={"red": team}))
    for idle_hours in (0, 1000):
        clock.now += idle_hours * 3600
        quotas.charge("a", 2550)
        clock.now += 3600
        with pytest.raises(errors.LimitError):
            quotas.require_room("a")
        clock.now += 3600
        quotas.require_room("a")
    quotas.charge("a", 2400 * 100)
    clock.now += 49 * 3600
    quotas.require_room("a")


def test_room_goes_to_the_teams_in_turn_and_within_one_in_order(root):
    with TeamsNode(root, ceilings={"sandboxes": 1}) as node, ThreadPoolExecutor(6) as pool:
        holder = node.red.launch(agent="red-0")
        with pytest.raises(errors.NodeFullError, match="ceiling of 1 sandboxes"):
            node.blue.launch(agent="blue-0")
        with pytest.raises(errors.NodeFullError, match=r"no room came within 0.1s: .*ceiling of 1"):
            node.blue.launch(agent="blue-0", wait_for_room="100ms")
        agents = ["red-1", "red-2", "red-3", "blue-1", "blue-2"]
        waiting = {each: queue(node, pool, node.client, agent=each) for each in agents}
        assert (node.use_of("red").waiting, node.use_of("blue").waiting) == (3, 2)
        order = []
        while waiting:
            holder.stop(0)
            order.append(eventually(lambda: next((a for a, f in waiting.items() if f.done()), "")))
            holder = waiting.pop(order[-1]).result()
        assert order == ["blue-1", "red-1", "blue-2", "red-2", "red-3"]


def test_a_teams_queue_is_bounded_and_a_full_one_leaves_the_others_theirs(root):
    async def crowd(node, pool):
        async with AsyncClient(node.address) as client:
            asked = (client.launch(agent="red-1", wait_for_room="1h") for _ in range(1001))
            launches = [*map(asyncio.ensure_future, asked)]
            [refused], _ = await asyncio.wait(launches, return_when="FIRST_COMPLETED")
            with pytest.raises(errors.LimitError, match="1,000 launches already wait for room"):
                refused.result()
            assert node.use_of("red").waiting == 1000
            waiting = queue(node, pool, node.blue, agent="blue-1")
            for each in launches:
                each.cancel()
            await asyncio.wait(launches)
            return waiting

    with TeamsNode(root, ceilings={"sandboxes": 1}) as node, ThreadPoolExecutor() as pool:
        holder = node.red.launch(agent="red-0")
        waiting = asyncio.run(crowd(node, pool))
        eventually(lambda: not node.use_of("red").waiting)
        holder.stop(0)
        assert waiting.result().info().team == "blue"


def test_small_launches_cannot_starve_a_large_one_nor_a_huge_one_hold_up_the_rest(root):
    with TeamsNode(root, overcommit=1) as node, ThreadPoolExecutor() as pool:
        whole = node.client.describe().capacity.max_admitted_memory_bytes
        quarter, half = limits(memory=whole // 4), limits(memory=whole // 2)
        held = [node.red.launch(spec=quarter, agent="red-1") for _ in range(4)]
        large = queue(node, pool, node.blue, half, agent="blue-1")
        held.pop().stop(0)
        with pytest.raises(errors.NodeFullError, match="kept for a launch that waits"):
            node.red.launch(spec=quarter, agent="red-1")
        held.pop().stop(0)
        large.result().stop(0)

        huge = queue(node, pool, node.red, limits(memory=whole), agent="red-1")
        assert node.blue.run(["true"], quarter, agent="blue-1").exit_code == 0
        for each in held:
            each.stop(0)
        assert huge.result().info().state == "running"


def test_a_launch_leaves_the_queue_with_its_caller_or_when_the_node_closes(root):
    async def give_up():
        async with AsyncClient(node.address) as client:
            launching = asyncio.ensure_future(client.launch(request_id="id", wait_for_room="1h"))
            await asyncio.to_thread(eventually, lambda: node.client.describe().capacity.waiting)
            launching.cancel()

    with Node(root, {"ceilings": {"sandboxes": 1}}) as node, ThreadPoolExecutor() as pool:
        holder = node.client.launch()
        asyncio.run(give_up())
        eventually(lambda: not node.client.describe().capacity.waiting)

        waiting = queue(node, pool, node.client)
        node.client.cordon()
        assert type(waiting.exception()) is errors.DrainingError
        node.client.uncordon()

        waiting = queue(node, pool, node.client, agent="late")
        node.client.set_agent("late", disabled=True)
        holder.stop(0)
        assert "late is disabled" in str(waiting.exception())

        node.client.launch(request_id="id")
        waiting = queue(node, pool, node.client)
        node.client.halt("a test")
        assert type(waiting.exception()) is errors.HaltedError
        assert node.client.describe().capacity.sandboxes == 0
        assert len(node.rows("launch")) == 2
