"""`nodeagent mcp` as a process, as docs/mcp.md sets it up: its clients, its start and its end."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import mcp
import psutil
import pytest

from tests.mcp.conftest import ServerProcess, text_of
from tests.rigs import models
from tests.rigs.accounts import NODEAGENT
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import PATIENCE, eventually
from tests.sessions.real import INSTALLED, KEY, MODELS

EXAMPLE = Path("examples/mcp.json").absolute()
PATH = os.pathsep.join([os.path.dirname(NODEAGENT), os.environ["PATH"]])


def test_the_official_client_uses_the_example(node):
    settings = json.loads(EXAMPLE.read_text())["mcpServers"]["sandbox"]
    env = node.account.env | {"PATH": PATH, "NODEAGENT_ADDRESS": node.address}

    async def use():
        server = mcp.StdioServerParameters(**settings, env=env)
        async with mcp.Client(mcp.stdio_client(server, errlog=sys.stderr)) as client:
            assert "allow: api.example.com" in client.instructions
            assert [each.limits.memory_bytes for each in node.client.sandboxes()] == [1 << 30]
            listed = (await client.list_tools()).tools
            assert {each.name: each.annotations.read_only_hint for each in listed} == {
                "run_command": False,
                "read_file": True,
                "write_file": False,
                "list_files": True,
            }
            await client.call_tool("write_file", {"path": "a.sh", "content": "hostname"})
            return text_of(await client.call_tool("run_command", {"command": "sh a.sh"}))

    assert asyncio.run(use()) == "sandbox\n[Exit status 0]"
    eventually(lambda: not node.client.sandboxes())


@pytest.mark.harnesses
def test_claude_code_uses_the_example(root):
    claude = next(INSTALLED.glob("node_modules/@anthropic-ai/claude-code-linux-*/claude"), None)
    if not claude:
        cannot_run("the harnesses are not installed; use ./dev test harnesses")
    home, tool = root.directory(), "mcp__sandbox__run_command"
    order = f"call {tool} " + json.dumps({"command": "echo $((6 * 7)) in $(hostname)"})
    with models.ModelServer("127.0.0.1", 0, None, KEY) as model:
        env = {
            "PATH": PATH,
            "HOME": str(home),
            "ANTHROPIC_BASE_URL": model.url("127.0.0.1", ""),
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        flags = ["--model", MODELS["claude"], "--mcp-config", EXAMPLE, "--allowedTools", tool]
        done = root.cli("-p", *flags, program=claude, input=order, env=env, cwd=home)
    assert (done.returncode, done.stdout) == (0, "It printed: [Exit status 0]\n"), done
    asked = json.dumps(model.asked[-1])
    assert "42 in sandbox" in asked
    assert "allow: api.example.com" in asked


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
def test_no_sandbox_is_left_however_it_ends(node, ending):
    with ServerProcess(node.account, "--address", node.address, "mcp") as server:
        server.start("trap '' TERM; sleep 1000")
        node.process_named("sleep")
        if ending:
            server.process.send_signal(ending)
        else:
            server.process.stdin.close()
        assert server.process.wait(PATIENCE) == -(ending or 0)
        if ending is signal.SIGKILL:
            eventually(lambda: not node.client.sandboxes())
        assert (node.client.sandboxes(), node.processes_named("sleep")) == ([], [])
        assert all(json.loads(line)["jsonrpc"] for line in server.process.stdout)
        assert all(line.startswith("nodeagent: ") for line in server.process.stderr)


def test_a_private_node_is_started_again_if_it_dies_and_dies_with_the_server(user):
    with ServerProcess(user, "mcp") as server:
        (first,) = psutil.Process(server.process.pid).children()
        first.kill()
        next(line for line in server.process.stderr if "has ended" in line)
        text = server.sh("sleep 1000 & echo again")
        assert text.startswith("[This is a new sandbox. The last one ended: its node was lost")
        assert text.endswith("\nagain\n[Exit status 0]")
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert len(family) > 2
    eventually(lambda: not any(map(_is_alive, family)))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--memory", "lots"], "--memory: "), (["--image", "absent"], "--image: ")],
)
def test_a_bad_spec_fails_at_the_start(node, flags, words):
    with node.account.start("--address", node.address, "mcp", *flags) as process:
        assert process.wait(PATIENCE) == 1
        assert process.stdout.read() == ""
        (line,) = process.stderr
    assert line.startswith(f"nodeagent: {words}")


def test_no_plug_in_reaches_into_the_client():
    sources = [*Path("nodeagent/integrations").rglob("*.py")]
    assert len(sources) > 10
    assert [each for each in sources if "nodeagent.client" in each.read_text()] == []
