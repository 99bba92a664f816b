import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import HaltedError
from tests.conftest import CONFIG
from tests.rigs.breakpoints import Breakpoint
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output
from tests.sessions.conftest import SPEC, first_item


def test_a_halt_ends_everything_on_every_node_until_it_is_lifted(root, held):
    deaf = ["sh", "-c", 'trap "" TERM; exec "$@"', "sh", *held.command]
    with Node(root, CONFIG) as node, node.sibling(**CONFIG) as other:
        live = [each.client.launch(deaf, held.spec()) for each in (node, node, other)]
        assert {first_output(each)[:4] for each in live} == {b"open"}
        live[1].pause()
        session = other.client.session("a", "s")
        session.start("call(1); until('never')", "one", SPEC)
        first_item(session)
        assert node.sandbox_processes()

        assert json.loads(node.cli("halt", "--reason", "drill", "--json").stdout)["stopped"] == 2
        assert (node.sandbox_processes(), node.metrics()["nodeagent_halted",]) == ([], 1)
        for each in (node, other):
            with pytest.raises(HaltedError, match="drill"):
                each.sh("true")
        assert all(held.ended.acquire(timeout=PATIENCE) for _ in live)
        assert {each.wait().outcome.reason for each in live} == {"halted"}
        assert session.wait()["incomplete_details"] == {"reason": "halted"}

        node.crash()
        with pytest.raises(HaltedError):
            node.client.session("a", "s").start("pass", "one", SPEC)
        assert node.client.describe().halt.reason == "drill"
        assert other.cli("halt", "--lift", "--reason", "over").returncode == 0
        assert first_output(node.client.launch(held.command, held.spec()))[:4] == b"open"
        assert [(row["lifted"], row["reason"]) for row in node.rows("halt")] == [
            (False, "drill"),
            (True, "over"),
        ]


def test_a_halt_kills_every_sandbox_before_it_tells_any_to_stop(root):
    telling = Breakpoint(root, "nodeagent.supervisor.node.registry.SandboxRegistry.stop_all")
    with Node(root, {}, before=telling.before) as node, ThreadPoolExecutor() as threads:
        node.client.launch(["sleep", "999"])
        node.client.launch()
        assert len(node.inits()) == 2
        halting = threads.submit(node.client.halt, "drill")
        eventually(lambda: not node.sandbox_processes())
        telling.release()
        assert halting.result() == 2


def test_a_halt_cuts_egress_though_the_proxy_hangs_and_no_new_proxy_restores_it(root, held):
    with Node(root, CONFIG) as node:
        first_output(node.client.launch(held.command, held.spec()))
        (hung := node.proxy).suspend()
        node.client.halt("drill")
        assert (held.ended.acquire(timeout=PATIENCE), hung.is_running()) == (True, False)
        assert "killing the proxy, since it did not close its connections" in node.log
        eventually(lambda: node.proxy)
        node.client.lift("over")
        assert first_output(node.client.launch(held.command, held.spec()))[:4] == b"open"


def test_a_halt_with_no_node_running_stops_private_ones(user):
    env = {"XDG_STATE_HOME": str(user.directory())}
    with user.start("run", "sh", "-c", "echo; sleep 999", env=env) as running:
        running.stdout.readline()
        halted = user.cli("halt", "--reason", "drill", env=env)
        assert (halted.returncode, env["XDG_STATE_HOME"] in halted.stderr) == (0, True)
        assert (running.wait(), "halted: drill" in running.stderr.read()) == (137, True)
    assert user.cli("run", "true", env=env).returncode == 125
