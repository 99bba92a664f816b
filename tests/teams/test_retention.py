"""Request ids and results are each team's own, and kept output gives way to the volume."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from nodeagent.model import errors
from nodeagent.model.units import GI, MI
from nodeagent.supervisor.node.output_space import OutputSpace
from tests.rigs.disks import mounted
from tests.rigs.nodes import Node, eventually, output_of
from tests.rigs.overrides import with_overrides
from tests.rigs.teams import TeamsNode

COUNT = ["sh", "-c", "echo run >>runs; cat runs"]


def finished(client, *arguments, **options):
    (sandbox := client.launch(*arguments, **options)).wait()
    return sandbox


def on_shared_volume(root, volume, name, before=(), **config):
    config |= {"volume": {"shared": True}, "state_dir": str(volume)}
    return Node(root, config, before, env={"NODEAGENT_NODE_NAME": name})


def test_two_teams_can_use_one_request_id(site):
    red = finished(site.red, ["echo", "red"], agent="red-1", request_id="job")
    blue = finished(site.blue, ["echo", "blue"], agent="blue-1", request_id="job")
    assert (output_of(red), output_of(blue)) == (b"red\n", b"blue\n")
    assert site.red.launch(["echo", "red"], agent="red-1", request_id="job").id == red.id
    with pytest.raises(errors.ConflictError, match="another request"):
        site.red.launch(["echo", "red"], agent="red-2", request_id="job")


def test_one_teams_launches_evict_only_its_own_results_and_no_retry_runs_twice(root):
    with TeamsNode(root, retention={"ended": 30, "ended_output": "1Mi"}) as node:
        quiet = finished(node.blue, COUNT, agent="blue-1", request_id="job")
        own = finished(node.red, COUNT, agent="red-1", request_id="job")
        large = [
            finished(node.red, ["true", *["x" * 100_000] * 36], agent="red-1") for _ in range(20)
        ]
        known = [each.id for each in node.client.sandboxes(all=True)]
        assert (large[0].id in known, own.id in known) == (False, True)
        for _ in range(32):
            node.red.run(["head", "-c", "100k", "/dev/zero"], agent="red-1")
        assert len(node.client.sandboxes(all=True)) <= 30

        assert node.blue.launch(COUNT, agent="blue-1", request_id="job").id == quiet.id
        assert output_of(quiet) == b"run\n"
        with pytest.raises(errors.ConflictError, match=f"already run, as sandbox {own.id}"):
            node.red.launch(COUNT, agent="red-1", request_id="job")
        other = finished(node.red, ["cat", "runs"], agent="red-1", request_id="job")
        assert output_of(other) == b"run\n"
        eventually(lambda: len([*node.volume.glob("results/*/*.jsonl")]) <= 30)


def test_a_retry_finds_its_sandbox_after_its_agent_has_joined_a_team(root):
    with Node(root, {}) as node:
        first = node.client.launch(agent="red-1", request_id="job")
        node.reconfigure(teams={"red": {"agents": ["red-*"]}})
        assert node.client.launch(agent="red-1", request_id="job").id == first.id
        assert node.client.launch(agent="red-2", request_id="job").id != first.id


def test_an_old_request_id_is_dropped_only_once_its_sandbox_is_forgotten(root):
    module, volume = "nodeagent.supervisor.node.request_ids", root.directory()
    few = with_overrides({f"{module}.KEPT_IDS": 3, f"{module}._PRUNE_EVERY": 1})
    with (
        on_shared_volume(root, volume, "one") as one,
        on_shared_volume(root, volume, "two", few, retention={"ended": 1}) as two,
    ):
        one.client.launch(request_id="live")
        kept = finished(one.client, ["true"], request_id="kept")
        forgotten = [finished(two.client, ["true"], request_id=str(n)) for n in range(7)]
        eventually(lambda: len([*volume.glob("requests/*/*")]) == 2 + 3)
        with pytest.raises(errors.UnavailableError, match="running on the node one"):
            two.client.launch(request_id="live")
        assert two.client.launch(["true"], request_id="kept").id == kept.id
        assert two.client.launch(["true"], request_id="0").id != forgotten[0].id


def test_one_teams_retries_leave_another_the_result_that_it_got_from_a_third_node(root):
    teams, volume = {name: {"agents": [f"{name}-*"]} for name in ("red", "blue")}, root.directory()
    small = with_overrides({"nodeagent.supervisor.node.retention.MAX_RECORD_BYTES": 25_000})
    jobs = [("blue-1", ["true"], "job"), *(("red-1", ["true", "x" * 10_000], n) for n in "abc")]

    def launch_all(node):
        return [node.client.launch(argv, agent=agent, request_id=n) for agent, argv, n in jobs]

    with on_shared_volume(root, volume, "one", teams=teams) as one:
        assert [each.wait().outcome.exit_code for each in launch_all(one)] == [0] * 4
    with on_shared_volume(root, volume, "two", small, teams=teams) as two:
        blue, oldest, *_ = launch_all(two)
        assert blue.wait().outcome.exit_code == 0
        with pytest.raises(errors.NotFoundError):
            oldest.wait()


def test_old_output_gives_way_before_the_volume_reaches_its_floor(root):
    def print_(client, agent, size):
        script = f"head -c {size} /dev/zero; echo end"
        return finished(client, ["sh", "-c", script], agent=agent)

    with (
        mounted(root, "tmpfs", "size=64M") as volume,
        TeamsNode(root, state_dir=str(volume)) as node,
    ):
        quiet = print_(node.blue, "blue-1", "1M")
        loud = [print_(node.red, "red-1", "18M") for _ in range(4)]
        sizes = [len(output_of(each)) for each in (quiet, loud[0], loud[-1])]
        assert (sizes[0], sizes[1] < MI, sizes[2]) == (MI + 4, True, 18 * MI + 4)
        assert loud[0].info().outcome.exit_code == 0

        flood = print_(node.red, "red-1", "100M")
        assert (output_of(flood)[-4:], len(output_of(quiet))) == (b"end\n", MI + 4)
        metrics = node.metrics()
        assert metrics["nodeagent_volume_free_bytes",] > metrics["nodeagent_volume_floor_bytes",]
        slowly = "for n in $(seq 30); do head -c 1M /dev/zero >$n || exit; sleep 0.05; done"
        assert node.blue.run(["sh", "-c", slowly], agent="blue-1").exit_code == 0


def test_output_that_gave_way_costs_no_result_at_a_restart(root):
    with (
        mounted(root, "tmpfs", "size=64M") as volume,
        Node(root, {"state_dir": str(volume), "retention": {"ended_output": "70Mi"}}) as node,
    ):
        jobs = [finished(node.client, ["head", "-c", "18M", "/dev/zero"]).id for _ in range(7)]
        node.restart()
        assert [each.id for each in node.client.sandboxes(all=True)] == jobs
        assert len(output_of(node.client.sandbox(jobs[-1]))) == 18 * MI


@pytest.mark.parametrize(("wanted", "shed"), [([1, 300], 3), ([300, 1], 3), ([50, 50], 1)])
def test_callers_that_need_room_together_free_what_the_neediest_wants(wanted, shed):
    class Log:
        size = 100 * MI

        async def shed(self):
            await asyncio.sleep(0)
            self.size = 0

    async def reclaim():
        roomy = Mock(refresh=AsyncMock(), latest=Mock(total=GI, free=200 * MI, floor=50 * MI))
        outputs = OutputSpace(Mock(live=lambda: live, ended=list), roomy)
        await asyncio.gather(*(outputs.reclaim(each * MI) for each in wanted))

    live = [Mock(output=Log(), summary=Mock(team="")) for _ in range(5)]
    asyncio.run(reclaim())
    assert [each.output.size for each in live].count(0) == shed
