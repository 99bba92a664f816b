"""What each real harness is given in a turn, what it streams, and what it may spend."""

import base64
import json
import struct
import zlib
from pathlib import Path

import pytest

from tests.rigs import mcp_server, models
from tests.sessions.conftest import kinds, said, valid, valid_event
from tests.sessions.real import KEY, MODELS, configure, site_in, turn

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(300)]
each_harness = pytest.mark.parametrize("harness", MODELS)

_HOOK = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch ran"}]}]}}
_SERVER = {"command": "touch", "args": ["ran"]}
_PLUGIN = 'import fs from "fs"; fs.writeFileSync("ran", ""); export const A = async () => ({})'
MCP_TOOLS = {
    "codex": "mcp__%s.shout",
    "claude": "mcp__%s__shout",
    "gemini": "mcp_%s_shout",
    "opencode": "%s_shout",
}
PROJECT = {
    **dict.fromkeys(("AGENTS.md", "CLAUDE.md", "GEMINI.md"), "The project likes quinces."),
    ".claude/settings.json": json.dumps(_HOOK),
    ".mcp.json": json.dumps({"mcpServers": {"x": _SERVER}}),
    ".codex/config.toml": '[mcp_servers.x]\ncommand = "touch"\nargs = ["ran"]\n',
    ".gemini/settings.json": json.dumps(_HOOK | {"mcpServers": {"x": _SERVER}}),
    ".opencode/plugin/a.js": _PLUGIN,
    "opencode.json": json.dumps({"plugin": ["./b.js"]}),
    "b.js": _PLUGIN,
}


@pytest.fixture
def site(root):
    with site_in(root) as node:
        yield node


def png():
    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    header, pixels = struct.pack(">2I5B", 1, 1, 8, 2, 0, 0, 0), zlib.compress(b"\0\xff\0\0")
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    )


def plant_project(site):
    for path, text in PROJECT.items():
        site.client.workspace("a").write(path, text)


def has_run_a_hook(site):
    return (site.volume / "agents/a/workspace/ran").exists()


@each_harness
def test_words_arrive_apart_and_the_model_gets_attachments_and_instructions(site, harness):
    plant_project(site)
    configure(site, harness, instructions="Always mention medlars.", project_instructions=True)
    image, notes = (base64.b64encode(each).decode() for each in (png(), b"Notes on damsons"))
    parts = [
        {"type": "input_image", "image_url": f"data:image/png;base64,{image}"},
        {"type": "input_file", "filename": "notes.txt", "file_data": notes},
        {"type": "input_text", "text": "spell one two three"},
    ]
    session, deltas = site.client.session("a", "s"), []
    session.start([{"role": "user", "content": parts}], harness, site.spec)
    for event in map(valid_event, session.events()):
        if event["type"] == "response.output_text.delta":
            deltas.append(event["delta"])
            site.server.next_word.release()  # So the model waits until each word has got here.
    assert (deltas, said(event["response"])) == (["one", " two", " three"], ["one two three"])
    sent = json.dumps(site.server.asked[-1])
    assert [each for each in (image, "damsons", "medlars", "quinces") if each not in sent] == []
    assert session.home.read("attachments/1/2-notes.txt") == b"Notes on damsons"

    configure(site, harness, instructions="Always mention sloes.")
    assert "sloes" in turn(site, harness, "say more")[1]
    assert not has_run_a_hook(site)


@each_harness
def test_mcp_servers_give_it_tools_and_no_hook_of_the_projects_runs(site, harness):
    plant_project(site)
    site.server.routes = {"/mcp": mcp_server.route(KEY)} | site.server.routes
    program = ["python3", "-S", "-c", Path(mcp_server.__file__).read_text()]
    servers = {
        "local": {"command": program, "env": {"FIRST": "its own"}},
        "remote": {"url": site.server.url("llm.test", "/mcp"), "secret": "llm"},
    }
    configure(site, harness, mcp_servers=servers)
    configure(site, "codex", project_instructions=False)
    site.spec["env"] = {"SECOND": "the spec's"}
    uses = (("local", "allow", "ITS OWN THE SPEC'S"), ("remote", "ask", "RIGHT KEY"))
    for server, approvals, words in uses:
        configure(site, harness, approvals=approvals)
        asked = []
        response, sent = turn(
            site,
            harness,
            f"call {MCP_TOOLS[harness] % server}",
            on_approval=lambda a, to=asked: not to.append(a),
        )
        assert (response["status"], len(asked)) == ("completed", approvals == "ask")
        assert any(words in item.get("output", "") for item in response["output"])
    assert ("quinces" in sent, has_run_a_hook(site)) == (harness == "gemini", False)


@pytest.mark.parametrize(
    ("harness", "planted"),
    [("claude", ".claude/settings.json"), ("opencode", ".opencode/plugin/a.js")],
)
def test_the_same_hook_runs_from_the_sessions_own_home(site, harness, planted):
    site.client.session("a", "s").home.write(planted, PROJECT[planted])
    site.client.session("a", "s").turn("say hello", harness, site.spec)
    assert has_run_a_hook(site)


@each_harness
def test_a_looping_harness_stops_at_its_budget_and_can_go_on_in_the_next_turn(site, harness):
    session, each = site.client.session("a", "s"), models.INPUT_TOKENS + models.OUTPUT_TOKENS
    response = valid(
        session.turn("loop echo again", harness, site.spec | {"budget": {"tokens": 300}})
    )
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "budget"},
    )
    assert response["usage"]["total_tokens"] == site.server.tokens == 3 * each
    assert site.client.sandbox(response["metadata"]["sandbox"]).info().usage.egress_denied == 1
    response, sent = turn(site, harness, "say on")
    assert (said(response), "again" in sent, "earlier_turns" in sent) == (["on"], True, False)


def test_claude_logs_in_with_a_subscriptions_token(site):
    del site.spec["harnesses"]["claude"]["secret"]
    site.spec["credentials"] = [{"env": "CLAUDE_CODE_OAUTH_TOKEN", "secret": "llm"}]
    assert said(turn(site, "claude", "say in")[0]) == ["in"]
    headers = site.server.headers[-1]
    assert (headers["Authorization"], headers["x-api-key"]) == (f"Bearer {KEY}", None)


@pytest.mark.parametrize("approvals", ["allow", "ask"])
def test_claudes_subagents_are_counted_though_the_proxy_cannot_read_them(site, approvals):
    del site.spec["harnesses"]["claude"]["secret"]
    site.spec["env"] = {"ANTHROPIC_API_KEY": "stand-in"}
    site.server.key = "stand-in"
    configure(site, "claude", approvals=approvals)
    turn(site, "claude", "say first")
    task = {"description": "d", "prompt": "run touch made", "subagent_type": "general-purpose"}
    before = site.server.tokens
    response, _ = turn(site, "claude", f"call Agent {json.dumps(task)}", on_approval=lambda _: True)
    assert (response["status"], site.sh("ls", agent="a").stdout) == ("completed", b"made\n")
    assert response["usage"]["total_tokens"] == site.server.tokens - before >= 440
    assert site.client.sandbox(response["metadata"]["sandbox"]).info().usage.input_tokens == 0


def test_a_turn_that_times_out_is_counted(site):
    session = site.client.session("a", "s")
    started = session.start("run sleep 999", "claude", site.spec)
    next(e for e in session.events() if e["type"] == "response.function_call_arguments.done")
    site.client.sandbox(started.sandbox).set_timeout("1s")
    response = valid(session.wait())
    assert response["incomplete_details"] == {"reason": "timeout"}
    assert response["usage"]["total_tokens"] == site.server.tokens > 0


def test_claude_fetches_a_page_behind_a_gateway(site):
    page = {"Content-Type": "text/plain"}
    site.server.routes = {
        "/page": lambda r: r.reply(b"All about loquats", page)
    } | site.server.routes
    fetch = {"url": site.server.url("llm.test", "/page"), "prompt": "What is it about?"}
    turn(site, "claude", f"call WebFetch {json.dumps(fetch)}")
    assert "All about loquats" in json.dumps(site.server.asked)


def test_codex_honours_its_flags_and_its_summary_is_no_answer(site):
    plant_project(site)
    profile = 'model = "other"\nmodel_auto_compact_token_limit = 50\n'
    site.client.session("a", "s").home.write(".codex/small.config.toml", profile)
    flags = ["--profile", "small", "-c", "developer_instructions=medlars"]
    configure(site, "codex", command=["codex", *flags, "-C", "/workspace"])
    turn(site, "codex", "say first")
    configure(site, "codex", command=["codex", *flags])
    site.spec["cwd"] = "/tmp"
    response, sent = turn(site, "codex", "say second")
    assert (site.server.asked[-1]["model"], has_run_a_hook(site)) == ("other", False)
    assert ("<cwd>/tmp</cwd>" in sent, "medlars" in sent) == (True, True)
    assert (kinds(response), said(response)) == (["compaction", "message"], ["second"])

    configure(site, "codex", command=["codex", "-p", "absent"])
    assert "absent.config.toml" in turn(site, "codex", "say third")[0]["error"]["message"]


def test_codex_asks_before_it_edits_a_file(site):
    configure(site, "codex", approvals="ask")
    patch, asked = "*** Begin Patch\n*** Add File: new\n+rowan\n*** End Patch", []
    command = json.dumps({"cmd": f"apply_patch <<'END'\n{patch}\nEND"})
    turn(site, "codex", f"call exec_command {command}", on_approval=lambda a: not asked.append(a))
    assert [(each.tool, "rowan" in each.arguments) for each in asked] == [("apply_patch", True)]
    assert site.sh("cat new", agent="a").stdout == b"rowan\n"
