"""Pausing, watching and shutting down."""

import json
import signal

import grpc
import pytest

from nodeagent.model import errors
from tests.governance.test_identity import health
from tests.rigs.nodes import Node, eventually, first_output, free_port
from tests.sessions.conftest import SPEC, first_item

SPIN = ["sh", "-c", "trap 'echo bye; exit 3' TERM; echo up; while :; do :; done"]


@pytest.mark.cgroups
def test_a_paused_sandbox_uses_no_cpu_and_can_still_be_stopped(any_node):
    def cpu():
        return sandbox.info().usage.cpu_seconds

    sandbox = any_node.client.launch(SPIN)
    first_output(sandbox)
    assert [sandbox.pause().state for _ in range(2)] == ["paused"] * 2
    frozen_at = cpu()
    with pytest.raises(errors.SandboxStateError, match="is paused"):
        sandbox.exec(["true"])
    assert any_node.out("sleep 0.3; echo neighbour") == "neighbour"
    assert cpu() - frozen_at < 0.05
    assert sandbox.unpause().state == "running"
    eventually(lambda: cpu() - frozen_at > 0.05)
    sandbox.pause()
    assert sandbox.stop(60).outcome.exit_code == 3
    assert len(any_node.rows("pause", "unpause", sandbox=sandbox.id)) == 3


@pytest.mark.cgroups
def test_a_paused_sandbox_does_not_outlive_its_supervisor(root):
    with Node(root, {"volume": {"lease": "1h"}}) as node:
        sandbox = node.client.launch(["sleep", "999"], agent="a", session="s")
        process = node.process_named("sleep")
        assert (sandbox.pause().state, bool(node.cgroups(sandbox.id))) == ("paused", True)
        node.crash()
        eventually(lambda: not process.is_running())
        assert node.cgroups(sandbox.id) == []
        assert node.sh("true", agent="a", session="s").exit_code == 0


def test_top_shows_the_busiest_first(node):
    idle = node.client.launch(["sh", "-c", "curl -s denied.test; sleep 999 # \033[2J"])
    busy = node.client.launch(SPIN)
    first_output(idle)
    eventually(lambda: idle.info().usage.egress_denied)
    first, second = json.loads(node.cli("top", "--json").stdout)
    assert (first["id"], first["cpus"] > 0, second["egress_denied"]) == (busy.id, True, 1)
    assert node.cli("pause", busy.id).returncode == 0
    table = node.cli("top").stdout
    assert ("paused" in table, "DENIED" in table, "\033" in table) == (True, True, False)
    assert node.cli("unpause", busy.id).returncode == 0


def test_sigterm_turns_it_unready_lets_turns_finish_and_then_stops_the_rest(root):
    probes = f"127.0.0.1:{free_port()}"
    with Node(root, {"drain": "1h", "health": probes, "logs": "json"}) as node:
        other, session = node.client.launch(agent="a"), node.client.session("a", "s")
        session.start("say('begun'); until('go'); say('done')", "one", SPEC)
        events = session.events()
        next(events)
        assert health(grpc.insecure_channel(probes)) == 1
        with (
            grpc.insecure_channel(probes) as channel,
            pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"),
        ):
            channel.unary_unary("/nodeagent.v1.NodeService/Describe")(b"")

        node.supervisor.terminate()
        eventually(lambda: health(grpc.insecure_channel(probes)) == 2)
        assert health(grpc.insecure_channel(probes), "liveness") == 1
        with pytest.raises(errors.DrainingError):
            node.sh("true")
        (node.volume / "agents/a/workspace/go").touch()
        assert [*events][-1]["type"] == "response.completed"
        assert node.process.wait() == 0
        assert {json.loads(line)["level"] for line in node.log.splitlines()} == {"info"}
        node.start()
        (end,) = node.rows("teardown", sandbox=other.id)
        assert (end["reason"], end["exit_code"]) == ("stopped", 0)


def test_a_second_signal_ends_the_drain(root):
    with Node(root, {"drain": "1h"}) as node:
        node.client.session("a", "s").start("call(1); until('never')", "one", SPEC)
        first_item(node.client.session("a", "s"))
        node.supervisor.terminate()
        eventually(lambda: node.client.describe().draining)
        node.supervisor.send_signal(signal.SIGTERM)
        assert node.process.wait() == 0
