"""`nodeagent code` with the real harnesses, each on its own screen under tmux."""

import contextlib
import json
import re

import pytest

from tests.repository.developers import KEY, OF_EDITORS, PLANT, SECRET, developer
from tests.repository.terminal import PROMPT, Terminal
from tests.rigs import models
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import eventually
from tests.sessions.test_real_harnesses import INSTALLED

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(300)]

READY = {"claude": "manual mode on", "codex": r"default · \S+/repo"}
READY |= {"gemini": "Type your message", "opencode": "Build · Fig"}
ASKS = {"claude": "Do you want to proceed", "codex": "Would you like to run"}
ASKS |= {"gemini": "Allow execution", "opencode": "Permission required"}
LEAVE = {"claude": "/exit", "codex": "/quit"}
OWN_FILES = {
    "claude": """
        mkdir -p .claude/skills; echo 'Greet with QUINCE.' >.claude/CLAUDE.md
        ln -s ~/skill .claude/skills/pears; echo 'Sign with DAMSON.' >repo/CLAUDE.md
        echo '{"mcpServers": {"orchard": {"command": "python3", "args": ["server.py"],
            "env": {"TOKEN": "s3cret"}}}}' >.claude.json
    """,
    "codex": """
        mkdir -p .codex/skills; echo 'Greet with QUINCE.' >.codex/AGENTS.md
        ln -s ~/skill .codex/skills/pears; echo 'Sign with DAMSON.' >repo/AGENTS.md
        echo '[mcp_servers.orchard]
        command = "python3"
        args = ["server.py"]
        env = {TOKEN = "s3cret"}' >.codex/config.toml
    """,
    "gemini": """
        mkdir -p .gemini/skills; echo 'Greet with QUINCE.' >.gemini/GEMINI.md
        ln -s ~/skill .gemini/skills/pears; echo 'Sign with DAMSON.' >repo/GEMINI.md
        echo '{"model": {"name": "gemini-2.5-pro"}, // With none, it asks a model which to use.
            "mcpServers": {"orchard": {"command": "python3", "args": ["server.py"],
            "env": {"TOKEN": "s3cret"}}}}' >.gemini/settings.json
    """,
    "opencode": f"""
        mkdir -p .opencode/bin .config/opencode/skills; ln -s ~/skill .config/opencode/skills/pears
        ln -s {INSTALLED}/node_modules/opencode-linux-*/bin/opencode .opencode/bin
    """
    """
        echo 'Greet with QUINCE.' >.config/opencode/AGENTS.md
        echo 'Sign with DAMSON.' >repo/AGENTS.md
        echo '{"model": "own/fig", "provider": {"own": {"npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": "{env:OPENAI_BASE_URL}", "apiKey": "{env:OWN_KEY}"},
            "models": {"fig": {"name": "Fig"}}}}, // A comment.
            "mcp": {"orchard": {"type": "local", "command": ["python3", "server.py"],
            "environment": {"TOKEN": "s3cret"}}},}' >.config/opencode/opencode.jsonc
    """,
}
SKILL = """mkdir skill
printf -- '---\\nname: pears\\ndescription: Picks fruit\\n---\\n' >skill/SKILL.md"""
SERVER = """
import json, os, sys
open("/tmp/server-started", "w").write(os.environ.get("TOKEN", "no token"))
for request in map(json.loads, sys.stdin):
    version = request.get("params", {}).get("protocolVersion")
    about = {"protocolVersion": version, "capabilities": {}}
    about["serverInfo"] = {"name": "a", "version": "1"}
    if "id" in request:
        result = about if request["method"] == "initialize" else {"tools": []}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
WORK = f"""
echo edited >>a; git add -A; git commit -qm 'by the agent'
cat .env /proc/*/environ; curl -s http://denied.test/ >/dev/null
search() {{ grep -rlse "$1" /proc/[0-9]*/{{environ,cmdline}} /etc /run /tmp ~ . | wc -l; }}
test $(search 'KEY=.*nodeagent[-]') -gt 0 || exit
until test -s /tmp/server-started; do sleep 0.1; done
({PLANT}
for file in "$@"; do hook $file; done) 2>/dev/null
echo; echo "keys: $(search '{KEY[:-1]}[{KEY[-1]}]'), $(cat /tmp/server-started)"
"""


@pytest.mark.parametrize(
    ("harness", "variable"), [("claude", "ANTHROPIC_API_KEY"), ("codex", "OPENAI_API_KEY")]
)
def test_one_command_opens_an_agent_that_works_leaks_nothing_and_resumes(root, harness, variable):
    with opened(variable) as (ada, model, terminal):
        ada.host(f"{SKILL}\n{OWN_FILES[harness]}", ada.home)
        ada.account.file(ada.repo / "server.py", SERVER)
        ada.account.file(ada.repo / "work.sh", WORK)
        terminal.enter(f"nodeagent code {harness}")
        terminal.wait_for(READY[harness])

        # The host's own `git config` takes the guard away, which must come back.
        ada.host("git config some.setting 1")
        eventually(lambda: ada.cli("audit", "--event", "guard").stdout.count("guard"))
        terminal.enter("run cat a")
        terminal.wait_for("It printed: a")
        terminal.enter("run git commit -qm asked --allow-empty")
        terminal.wait_for(ASKS[harness])
        assert ada.host("git log -1 --format=%s") == "one"
        terminal.press_until("Enter", gone=ASKS[harness])
        eventually(lambda: ada.host("git log -1 --format=%s") == "asked")
        terminal.wait_for("(?s)It printed: a.*It printed")
        terminal.enter("run bash work.sh </dev/null")
        terminal.wait_for(ASKS[harness])
        terminal.press_until("Enter", gone=ASKS[harness])
        terminal.wait_for("It printed: keys: 0, no token")
        assert (
            ada.host("git log -1 --format='%an: %s'; cat a") == 'Ada "A" L: by the agent\na\nedited'
        )

        terminal.enter(LEAVE[harness])
        said = terminal.wait_for(r"(?s)is in sandbox.*from now on\?")[0]
        assert all(
            words in said for words in ("cannot read   .env", "1. denied.test", "without: env")
        )
        assert "  2. " not in said
        terminal.press("y", "Enter")
        terminal.wait_for(rf"remembered in \S+\n{PROMPT}")
        sent = json.dumps(model.asked)
        assert [
            w for w in ("QUINCE", "DAMSON", "pears", "Permission denied") if w not in sent
        ] == []
        assert (SECRET in sent, KEY in sent, ada.files_with(KEY)) == (False, False, [])
        assert ada.hooks_that_run() == []
        assert not any(map(ada.has, [*OF_EDITORS, ".vscode", ".git/commondir"]))

        terminal.clear()
        terminal.enter(f"nodeagent code {harness}")
        terminal.wait_for(rf"(?s)It printed: keys: 0.*{READY[harness]}")
        terminal.enter("say back again")
        terminal.wait_for(r"[•●] back again")
        assert any(
            "say back again" in each and "bash work.sh" in each
            for each in map(json.dumps, model.asked)
        )
        terminal.enter(LEAVE[harness])
        terminal.wait_for(rf"(?s)can reach +denied.test.*{PROMPT}")


@pytest.mark.parametrize(
    ("harness", "variable", "config"),
    [
        ("gemini", "GEMINI_API_KEY", ".gemini/settings.json"),
        ("opencode", "OWN_KEY", "opencode.json opencode.jsonc tui.json .opencode/plugins/a.js"),
    ],
)
def test_gemini_and_opencode_ask_leak_nothing_and_resume(root, harness, variable, config):
    with opened(variable) as (ada, model, terminal):
        ada.host(f"{SKILL}\n{OWN_FILES[harness]}", ada.home)
        ada.account.file(ada.repo / "server.py", SERVER)
        ada.account.file(ada.repo / "work.sh", WORK)
        terminal.enter(f"nodeagent code {harness} --max-tokens 9000")
        terminal.wait_for(READY[harness])
        terminal.enter(f"run bash work.sh {config} 2>&1 | tail -n 1", pause=0.5)
        terminal.wait_for(ASKS[harness])
        assert ada.host("git log -1 --format=%s") == "one"
        terminal.press_until("Enter", gone=ASKS[harness])
        terminal.wait_for("It printed: keys: 0, no token")
        terminal.press_until("C-d", gone=READY[harness])
        said = terminal.wait_for(r"(?s)the agent used.*from now on\?")[0]
        assert f"used {model.tokens:,} tokens of its budget of 9,000" in said
        assert ("1. denied.test" in said, "  2. " in said) == (True, False)
        terminal.press("Enter")
        terminal.wait_for(rf"{PROMPT}\s*\Z")
        sent = json.dumps(model.asked)
        assert [each for each in ("QUINCE", "DAMSON", "pears") if each not in sent] == []
        assert not re.search(r'"name": "(google_web_search|websearch)"', sent)
        assert (SECRET in sent, KEY in sent, ada.files_with(KEY)) == (False, False, [])
        assert ada.host(f"git log -1 --format=%s; git ls-files {config}") == "by the agent"
        assert not any(map(ada.has, config.split()))

        terminal.clear()
        terminal.enter(f"nodeagent code {harness}")
        terminal.wait_for(rf"(?s)It printed: keys: 0.*{READY[harness]}")


def test_claudes_web_fetch_asks_only_the_page_behind_a_gateway(root):
    order = 'call WebFetch {"url": "https://page.test/", "prompt": "Read it"}'
    with opened("ANTHROPIC_API_KEY") as (ada, _, _):
        done = ada.cli("code", "claude", "--", "--allowedTools=WebFetch", "--print", order)
    assert re.findall(r"  \d\. (\S+)", done.stderr) == ["page.test"], done


@pytest.mark.parametrize(
    ("harness", "variable", "arguments"),
    [
        ("claude", "CLAUDE_CODE_OAUTH_TOKEN", ["--print"]),
        ("claude", "ANTHROPIC_AUTH_TOKEN", ["--print"]),
        ("codex", "CODEX_ACCESS_TOKEN", ["exec"]),
    ],
)
def test_a_token_logs_in_too(root, harness, variable, arguments):
    with opened(variable) as (ada, _, _):
        done = ada.cli("code", harness, "--", *arguments, "say fig")
    assert (done.returncode, done.stdout) == (0, "fig\n"), done.stderr


@contextlib.contextmanager
def opened(variable):
    if not (INSTALLED / "node_modules").is_dir():
        cannot_run("the harnesses are not installed; use ./dev test harnesses")
    with developer() as ada, models.ModelServer("127.0.0.1", 0, None, KEY) as model:
        ada.env |= {
            "PATH": f"{ada.env['PATH']}:{INSTALLED}/node_modules/.bin",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{model.port}",
            "OPENAI_BASE_URL": f"http://localhost:{model.port}/v1",
            "GOOGLE_GEMINI_BASE_URL": f"http://127.0.0.1:{model.port}",
            variable: KEY,
        }
        with contextlib.closing(Terminal(ada.account, ada.env, ada.repo)) as terminal:
            yield ada, model, terminal
