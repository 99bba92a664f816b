"""How the clients place a launch among nodes that are cordoned or full."""

import asyncio
import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from tests.client.groups import group
from tests.governance.test_identity import CALLERS, TlsNode
from tests.rigs.nodes import eventually
from tests.sessions.conftest import SPEC, said

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def small_nodes(root):
    with group(root, 2, shared=True, ceilings={"sandboxes": 1}) as made:
        yield made


@pytest.fixture
def pair(small_nodes):
    yield small_nodes
    with small_nodes.client() as client:
        client.uncordon(all=True)
        for each in client.sandboxes():
            client.sandbox(each.id).stop(0)


def queues(nodes):
    return [each.client.describe().capacity.waiting for each in nodes.nodes.values()]


def test_one_node_is_cordoned_by_name_and_all_only_on_request(pair, agent):
    def states():
        return [
            each["cordoned"] for each in json.loads(pair.cli("nodes", "--json").stdout).values()
        ]

    refused = pair.cli("cordon")
    assert (refused.returncode, "node-0 at" in refused.stderr, states()) == (1, True, [False] * 2)
    with pair.client() as client:
        name = pair.name_of_holder(client.run(["true"], agent=agent).id)
        assert "cordoned" in pair.cli("cordon", name, "--reason", "upgrade").stdout
        assert pair.nodes[name].rows("cordon")[-1]["reason"] == "upgrade"
        assert pair.name_of_holder(client.run(["true"], agent=agent).id) != name
        assert pair.nodes[name].rows("refuse", agent=agent) == []
        assert [each.cordoned for each in client.cordon(all=True).values()] == [True] * 2
        with pytest.raises(errors.DrainingError):
            client.run(["true"], agent=agent, wait_for_room="1h")
        (back,) = json.loads(pair.nodes[name].cli("uncordon", "--json").stdout).values()
        assert (back["name"], back["cordoned"], sorted(states())) == (name, False, [False, True])
        assert pair.name_of_holder(client.run(["true"], agent=agent).id) == name


def test_a_retry_finds_its_node_though_that_is_full_and_cordoned(pair, agent):
    with pair.client() as client:
        first = client.launch(request_id=agent)
        client.cordon(node=pair.name_of_holder(first.id))
        assert client.launch(request_id=agent, wait_for_room=60).id == first.id
        assert client.launch(request_id=agent + "-other").id != first.id


def test_a_turns_retry_is_answered_when_every_node_is_cordoned(pair, agent):
    with pair.client() as client:
        session = client.session(agent, "s")
        first = session.turn("say(1)", "one", SPEC, request_id="first")
        session.turn("say(2)", "one", SPEC, request_id="second")
        client.cordon(all=True)
        assert session.turn("say(1)", "one", SPEC, request_id="first") == first
        with pytest.raises(errors.DrainingError):
            session.turn("say(1)", "one", SPEC, request_id="third")


def test_a_launch_tries_every_node_then_queues_and_moves_on_from_a_cordon(pair, agent):
    with pair.client() as client, ThreadPoolExecutor() as pool:
        holders = [client.launch(agent=agent, wait_for_room="1h") for _ in range(2)]
        with pytest.raises(errors.NodeFullError):
            client.run(["true"], agent=agent, wait_for_room=0.1)
        running = pool.submit(client.run, ["cat"], stdin="in", agent=agent, wait_for_room="1h")
        first = eventually(lambda: (now := queues(pair)) and any(now) and now)
        assert "1 of 1, 1 waiting" in pair.cli("nodes").stdout
        client.cordon(node=f"node-{first.index(1)}")
        eventually(lambda: queues(pair) == first[::-1])
        for each in holders:
            each.stop(0)
        assert running.result().stdout == b"in"
        assert pair.name_of_holder(running.result().id) == f"node-{first.index(0)}"


def test_a_turn_waits_for_room_and_frees_its_session_if_its_caller_leaves(pair, agent):
    async def leave():
        async with AsyncClient(pair.addresses) as client:
            start = client.session(agent, "s").start("say(0)", "one", SPEC, wait_for_room="1h")
            task = asyncio.create_task(start)
            await asyncio.to_thread(eventually, lambda: any(queues(pair)))
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not any(queues(pair)))

    with pair.client() as client, ThreadPoolExecutor() as pool:
        holders = [client.launch() for _ in range(2)]
        asyncio.run(leave())
        eventually(lambda: not client.sessions(agent))
        session, prompt = client.session(agent, "s"), "say('waited') #" + "x" * 300_000
        with pytest.raises(errors.NodeFullError):
            session.start(prompt, "one", SPEC)
        turn = pool.submit(session.turn, prompt, "one", SPEC, wait_for_room="1h")
        eventually(lambda: any(queues(pair)))
        for each in holders:
            each.stop(0)
        assert (said(turn.result()), len(session.history().turns)) == (["waited"], 1)


@pytest.mark.parametrize("flags", [[], ["-d"]])
def test_the_command_line_waits_for_room_until_it_is_interrupted(pair, flags):
    node = pair.nodes["node-0"]
    command = ["--address", node.address, "run", *flags, "--wait-for-room", "1h", "--", "true"]
    with contextlib.ExitStack() as stack:
        holder = node.client.launch()
        assert node.cli("run", *flags, "--", "true").returncode == 125
        interrupted, patient = (stack.enter_context(node.account.start(*command)) for _ in range(2))
        for each in (interrupted, patient):
            stack.callback(each.kill)
        eventually(lambda: queues(pair)[0] == 2)
        interrupted.send_signal(signal.SIGINT)
        eventually(lambda: queues(pair)[0] == 1)
        holder.stop(0)
        assert (interrupted.wait(), patient.wait()) == (130, 0)


def test_an_observer_sees_teams_and_states_but_no_command_or_turn(root):
    teams = {"risk": {"agents": ["risk-*"], "quota": {"sandboxes": 5, "memory": "64Gi"}}}
    callers = [*CALLERS, {"identity": "oncall.test", "permissions": ["observe"]}]
    with TlsNode(root, teams=teams, callers=callers) as node:
        tls = node.authority.for_client("oncall.test")
        flags = [f"--tls-{name}={getattr(tls, name)}" for name in ("cert", "key", "ca")]
        flags += ["--tls-server-name", tls.server_name, "--address", node.tcp]
        node.client.session("risk-1", "s").turn("say('private')", "one", SPEC)
        live = node.client.launch(["sh", "-c", "sleep 999 # private"], agent="risk-1")
        for command in (["ls"], ["top"], ["top", "--json"], ["inspect", live.id]):
            seen = root.cli(*flags, *command)
            assert (seen.returncode, live.id in seen.stdout) == (0, True), seen.stderr
            assert ("private" in seen.stdout, "private" in node.cli(*command).stdout) == (
                False,
                True,
            )
        assert root.cli(*flags, "ls").stdout.splitlines()[1].split()[1:3] == ["risk", "risk-1"]
        assert root.cli(*flags, "nodes").stdout.splitlines()[-1].split()[2:5] == ["1", "of", "5"]
        with node.as_caller("oncall.test") as observer:
            assert [each.turns for each in observer.sessions()] == [1]
            session = observer.session("risk-1", "s")
            for call in (session.history, session.wait, session.cancel, session.delete):
                with pytest.raises(errors.UnauthorizedError):
                    call()
            with pytest.raises(errors.UnauthorizedError):
                next(session.raw_output())
