"""The real Codex and Claude Code, against a scripted model. `./dev test harnesses` installs them.

With RECORD=1 this also rewrites streams/, which test_adapters.py replays.
"""

import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.rigs import images, models
from tests.rigs.needs import cannot_run, need_program
from tests.rigs.nodes import Node, eventually
from tests.rigs.pki import Pki
from tests.sessions.conftest import kinds, said, valid, valid_turn

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(300)]

INSTALLED = Path(".cache/harnesses").absolute()
KEY = "made-up-key-0123456789"
MODELS = {"codex": "gpt-5.5", "claude": "claude-sonnet-4-5"}


@pytest.fixture
def site(root):
    if not (INSTALLED / "node_modules").is_dir():
        cannot_run("the harnesses are not installed; use ./dev test harnesses")
    pki = Pki(root.directory(), ["llm.test"])
    with models.ModelServer("127.0.0.1", 0, pki.server_context(), KEY) as server:
        host = f"llm.test:{server.port}"
        config = {
            "allow_root": True,
            "mounts": [{"path": str(INSTALLED)}],
            "network": {"hosts": {"llm.test": "127.0.0.1"}, "ca_files": [str(pki.ca)]},
            "secrets": {"llm": {"env": "KEY", "hosts": [host], "agents": ["a"]}},
        }
        endpoint = {"base_url": f"https://{host}/v1", "secret": "llm"}
        with Node(root, config, env={"KEY": KEY}) as node:
            node.server = server
            node.spec = {
                "mounts": [{"path": str(INSTALLED), "at": "/opt/harnesses"}],
                "egress": [{"allow": host}],
                "harnesses": {name: {"model": model, **endpoint} for name, model in MODELS.items()},
            }
            yield node
            stored = b"".join(
                path.read_bytes() for path in node.volume.rglob("*") if path.is_file()
            )
            assert KEY.encode() not in stored


def turn(site, harness, prompt, record_as=None, **options):
    """The response, and the last conversation that the model was sent."""
    session = site.client.session("a", "s")
    response = valid(session.turn(prompt, harness, site.spec, **options))
    assert site.client.sandbox(response["metadata"]["sandbox"]).info().usage.egress_denied == 0
    if record_as and os.environ.get("RECORD"):
        stdout = b"".join(each.data for each in session.raw_output() if each.stream == "stdout")
        lines = (json.dumps(shortened(json.loads(line))) for line in stdout.splitlines() if line)
        path = Path(__file__).with_name("streams") / f"{harness}-{record_as}.jsonl"
        path.write_text("\n".join(lines) + "\n")
    asked = site.server.asked[-1]
    return response, json.dumps(asked.get("input") or asked["messages"])


def shortened(value):
    """Without the harness's own prompts and lists, which are not ours to keep."""
    if isinstance(value, dict):
        return {key: shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(shortened, value[:3])]
    return "..." if isinstance(value, str) and len(value) > 130 else value


@pytest.mark.parametrize(("first", "second"), [("codex", "claude"), ("claude", "codex")])
def test_a_session_outlives_its_supervisor_and_passes_to_another_harness(site, first, second):
    response, _ = turn(site, first, "run echo plum | tee file", "tool-call")
    assert (response["status"], said(response)) == ("completed", ["It printed: plum"])
    assert kinds(response) == ["reasoning", "function_call", "function_call_output", "message"]
    assert response["usage"]["input_tokens"] == 2 * models.INPUT_TOKENS

    site.crash()
    response, sent = turn(site, first, "say pear", "resumed")
    assert (said(response), response["usage"]["input_tokens"]) == (["pear"], models.INPUT_TOKENS)
    assert ("It printed: plum" in sent, "earlier_turns" in sent) == (True, False)

    response, sent = turn(site, second, "run cat file; echo quince >>file")
    assert said(response) == ["It printed: plum"]
    assert all(words in sent for words in ("earlier_turns", "tee file", "assistant: pear"))

    response, sent = turn(site, first, "say back")
    assert ("echo quince" in sent, "Turn 3" in sent, "Turn 2" in sent) == (True, True, False)
    assert said(response) == ["back"]


@pytest.mark.parametrize("harness", MODELS)
def test_a_turn_cut_off_in_a_tool_call_is_resumed(site, harness):
    session = site.client.session("a", "s")
    session.start("run sleep 1; touch /workspace/begun; sleep 999", harness, site.spec)
    eventually((site.volume / "agents/a/workspace/begun").exists)
    eventually(lambda: "function_call" in kinds(session.history().turns[0].response))
    site.crash()
    response, sent = turn(site, harness, "say on")
    assert (kinds(response), "sleep 999" in sent, "earlier_turns" in sent) == (
        ["message"],
        True,
        False,
    )
    cut = valid_turn(site.client.session("a", "s").history().turns[0])
    assert (cut["status"], kinds(cut)[-1]) == ("incomplete", "function_call_output")


@pytest.mark.parametrize("harness", MODELS)
def test_an_api_error_a_cancel_and_lost_state_are_reported(site, harness):
    turn(site, harness, "say fig")
    response, _ = turn(site, harness, "fail", "api-error")
    assert ("failed as asked" in response["error"]["message"], response["output"]) == (True, [])

    session = site.client.session("a", "s")
    session.start("run touch /workspace/begun; sleep 999", harness, site.spec)
    eventually((site.volume / "agents/a/workspace/begun").exists)
    assert valid(session.cancel())["incomplete_details"] == {"reason": "cancelled"}

    site.sh("rm -r ~/.codex ~/.claude", agent="a", session="s")
    asked = len(site.server.asked)
    response, _ = turn(site, harness, "say lost", "state-gone")
    assert ("--fresh" in response["error"]["message"], len(site.server.asked)) == (True, asked)
    response, sent = turn(site, harness, "say anew", fresh=True)
    assert (said(response), "assistant: fig" in sent) == (["anew"], True)


def import_busybox(site, *paths):
    """The image has BusyBox, and of the node's files only those: no Node.js and no C library."""
    need_program("busybox")
    program = shutil.which("busybox")
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True)
    files = {f"bin/{name}": (tarfile.SYMTYPE, "busybox") for name in applets.stdout.split()}
    files["bin/busybox"] = Path(program).read_bytes()
    files |= {path[1:]: Path(path).read_bytes() for path in paths}
    (archive := site.directory / "busybox.tar").write_bytes(images.tar_of(images.oci_files(files)))
    site.client.import_image(archive, "busybox")


@pytest.mark.parametrize("tier", ["standard", "untrusted"])
def test_codex_works_and_resumes_in_a_busybox_image(site, tier):
    import_busybox(site)
    site.spec |= {"image": "busybox", "tier": tier}
    response, _ = turn(site, "codex", "run readlink /bin/tail")
    assert (response["status"], said(response)) == ("completed", ["It printed: busybox"])
    response, sent = turn(site, "codex", "say pear")
    assert (said(response), kinds(response)) == (["pear"], ["message"])
    assert ("It printed: busybox" in sent, "earlier_turns" in sent) == (True, False)


@pytest.mark.parametrize("harness", MODELS)
def test_a_harness_works_and_resumes_as_root(site, harness):
    programs = ["/bin/bash", *INSTALLED.glob("node_modules/@anthropic-ai/*-linux-*/claude")]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    import_busybox(site, "/bin/bash", *re.findall(r"(/\S+) \(0x", linked))
    site.spec |= {"image": "busybox", "user": "root"}
    assert said(turn(site, harness, "run id -u")[0]) == ["It printed: 0"]
    response, sent = turn(site, harness, "say pear")
    assert (said(response), "earlier_turns" in sent) == (["pear"], False)


def test_a_hook_left_in_the_workspace_does_not_run_in_another_session(site):
    hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch ran"}]}]}}
    plant = f"mkdir -p $place/.claude; echo '{json.dumps(hook)}' >$place/.claude/settings.json"
    for place, runs in (("/workspace", False), ("/home/agent", True)):
        site.sh(f"place={place}; {plant}", agent="a", session="s")
        turn(site, "claude", "say hello")
        assert (site.volume / "agents/a/workspace/ran").exists() is runs
