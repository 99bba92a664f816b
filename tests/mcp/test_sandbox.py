"""What the assistant is told of its sandbox, and what happens when that ends."""

import pytest

from nodeagent.integrations.mcp.instructions import instructions
from tests.mcp.conftest import text_of
from tests.rigs.nodes import Node, eventually


def test_the_instructions_follow_the_plan_and_stay_short(node, agent):
    plain = instructions(node.client.plan(spec={"env": {"A": "private-value"}}))
    assert "no network access" in plain
    assert "all files that were written are lost" in plain
    assert "private-value" not in plain

    spec = {
        "workspace": str(node.workspace()),
        "hide": [".env"],
        "timeout": "1h",
        "limits": {"memory": "256Mi"},
        "egress": [{"allow": f"host{n}.example.com"} for n in range(500)],
    }
    full = instructions(node.client.plan(spec=spec))
    for words in ("/workspace (writable)", "be read: .env", "ends 1h after", "memory 256Mi"):
        assert words in full
    assert "allow: host0.example.com; " in full
    assert len(full) < 2000

    node.client.set_agent(agent, {"egress": [{"allow": "api.test"}]}, reason="a test")
    governed = instructions(node.client.plan(agent=agent))
    assert "allow: api.test" in governed
    assert "only the files in /workspace are kept" in governed


def test_an_ended_sandbox_is_replaced_once_and_that_is_said_once(node, assistant):
    assistant.sh("touch a")
    old = node.client.sandbox(assistant.sandbox_id)
    old.set_timeout("1ms")
    eventually(assistant.keeper.held.ending.done)
    calls = [assistant.start("list_files") for _ in range(4)]
    *plain, told = sorted((text_of(each.result()) for each in calls), key=len)
    assert plain == ["[The directory has 0 entries.]"] * 3
    assert told.startswith(
        f"[This is a new sandbox. The last one ended: {old.info().outcome.message}"
    )
    assert "all files that were written are lost" in told
    assert len(node.client.sandboxes()) == 1


def test_a_call_during_which_it_ends_is_not_repeated(node, connect, agent):
    assistant = connect(node, agent=agent)
    call = assistant.start("run_command", command="echo once >>log; sleep 1000")
    node.process_named("sleep")
    node.client.sandbox(assistant.sandbox_id).stop(0)
    assert "[The sandbox ended during this call: " in text_of(call.result())
    note, log = assistant.ok("read_file", path="log").splitlines()
    assert (log, "only the files in /workspace are kept" in note) == ("once", True)


def test_a_command_that_runs_out_of_memory_says_so_and_the_sandbox_stays(node, connect):
    assistant = connect(node, {"limits": {"memory": "32Mi"}})
    assistant.sh("echo kept >a")
    assert "memory" in assistant.fails("run_command", command="tail /dev/zero").splitlines()[-1]
    assert assistant.ok("read_file", path="a") == "kept\n"


def test_a_replacement_goes_on_from_the_changes_that_were_held(node, connect):
    workspace = node.workspace()
    assistant = connect(node, {"workspace": str(workspace), "review": True, "changes": "new"})
    assistant.sh("echo held >a")
    node.client.sandbox(assistant.sandbox_id).stop(0)
    eventually(assistant.keeper.held.ending.done)
    assert assistant.sh("cat a").endswith("]\nheld")
    assert [*workspace.iterdir()] == []


@pytest.fixture
def own_node(root):
    with Node(root, {}) as node:
        yield node


def test_it_outlasts_its_node_and_a_halt(own_node, connect):
    assistant = connect(own_node)
    call = assistant.start("run_command", command="sleep 1000")
    own_node.process_named("sleep")
    own_node.process.kill()
    assert "ended during this call: its node was lost" in text_of(call.result())
    assert "no new one could start" in assistant.fails("list_files")
    own_node.crash()
    assert "The last one ended: its node was lost" in assistant.ok("list_files")

    own_node.client.halt("a drill")
    eventually(assistant.keeper.held.ending.done)
    assert "a drill" in assistant.fails("list_files")
    own_node.client.lift("it is over")
    assert assistant.ok("list_files").startswith("[This is a new sandbox.")
