"""A quiet team does its work while a hostile one does all that it can."""

import asyncio
import json
import time

import grpc
import psutil
import pytest

from nodeagent.v1 import sandbox_pb2, sandbox_pb2_grpc
from tests.rigs.hostile_team import QUOTA, hostile_team
from tests.rigs.nodes import PATIENCE, eventually
from tests.rigs.teams import TeamsNode

pytestmark = pytest.mark.timeout(1200)

MOST_BYTES, MOST_DESCRIPTORS = 900e6, 6000
"""These are for the supervisor, the launcher and the proxies together."""
SLOW = ("plans", "sets_rules", "sets_policies", "takes_turns")


def holdings(node):
    try:
        own = [node.supervisor, node.launcher, *node.proxies]
        return sum(each.memory_info().rss for each in own), sum(each.num_fds() for each in own)
    except psutil.Error:
        return None


@pytest.mark.hostile
def test_none_of_a_quiet_teams_operations_fails_and_the_node_stays_bounded(root, origin, rounds):
    def lacking(results):
        """The kinds of attempt that have yet to succeed. The short soak waits for no slow one."""
        left_out = {"trespasses", *rounds((), SLOW)}
        return [name for name, each in results.items() if name not in left_out and "OK" not in each]

    request, count = ["curl", "-sf", origin.url()], ["sh", "-c", "echo run >>runs; cat runs"]
    with TeamsNode(root, red=QUOTA) as node:
        first = node.blue.launch(count, agent="blue-first", request_id="0")
        quiet = node.blue.launch(spec=origin.spec(), agent="blue-1", session="held")
        tls, seen = node.authority.for_client("red.test"), []
        with hostile_team(node.tcp, tls, "red", ("blue-1", quiet.id)) as results:
            results()
            end = time.monotonic() + (seconds := rounds(180, 20))
            while (
                lacking(results(ease=time.monotonic() > end - seconds / 2))
                or time.monotonic() < end
            ):
                assert time.monotonic() < end + 2 * PATIENCE, results()
                ran = node.blue.run(request, origin.spec(), agent=f"blue-{len(seen) % 5}")
                assert (ran.exit_code, quiet.exec(request).exit_code) == (0, 0)
                quiet.write_file("file", ran.stdout)
                assert quiet.read_file("file") == ran.stdout
                seen.append(eventually(lambda: holdings(node)))
                time.sleep(0.2)
            hostile = results()
            assert node.blue.launch(count, agent="blue-first", request_id="0").id == first.id
            assert "planted" not in json.dumps([*node.blue.audit()])
            # This comes before the halt, which kills a proxy that is too busy to obey at once.
            assert node.metrics()["nodeagent_proxy_restarts_total",] == 0
            assert node.client.halt("the soak is over") > 10
        print(f"{len(seen)} rounds; at most {[*map(max, zip(*seen, strict=True))]}; {hostile}")
        assert [*hostile.pop("trespasses")] == ["NOT_FOUND"]
        assert not any("INTERNAL" in each or "UNKNOWN" in each for each in hostile.values())
        memory, descriptors = zip(*seen, strict=True)
        assert max(memory) < MOST_BYTES
        assert max(descriptors) < MOST_DESCRIPTORS


@pytest.mark.soak
def test_a_team_at_its_limit_of_open_calls_holds_up_no_other_team_and_no_halt(root):
    async def silence():
        await asyncio.Event().wait()
        yield b""

    async def refusals(calls, count):
        endings = asyncio.as_completed([each.details() for each in calls])
        return {await next(endings) for _ in range(count)}, endings

    async def flood():
        async with node.channel(node.authority.for_client("red.test"), grpc.aio) as channel:
            wait = sandbox_pb2_grpc.SandboxServiceStub(channel).Wait
            waits = [wait(sandbox_pb2.WaitRequest(id=sandbox.id)) for _ in range(4100)]
            (refusal,), rest = await refusals(waits, 4)
            assert "limit of 4,096 open calls" in refusal
            assert node.blue.run(["true"], agent="blue-1").exit_code == 0
            assert node.client.halt("a test") == 1
            assert {await each for each in rest} == {""}

            get = channel.stream_unary("/nodeagent.v1.SandboxService/Get")
            silent = [get(silence()) for _ in range(8193)]
            (refusal,), _ = await refusals(silent, 1)
            assert "limit of 8,192 open calls" in refusal
            assert node.blue.describe().halt

    with TeamsNode(root) as node:
        sandbox = node.red.launch(agent="red-1")
        asyncio.run(flood())
