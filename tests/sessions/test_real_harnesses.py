"""The real harnesses keep a session, and hand it on."""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.rigs import images, models
from tests.rigs.needs import need_program
from tests.rigs.nodes import eventually
from tests.sessions.conftest import kinds, said, valid, valid_turn
from tests.sessions.real import INSTALLED, MODELS, configure, site_in, turn

pytestmark = [pytest.mark.harnesses, pytest.mark.timeout(300)]


@pytest.fixture
def site(root):
    with site_in(root) as node:
        yield node


def test_one_session_passes_through_all_four_with_approvals_and_kills_of_the_supervisor(site):
    asked = []
    for number, harness in enumerate(MODELS):
        configure(site, harness, approvals="ask")
        command = f"touch file; wc -l <file; echo {harness} >>file"
        response, sent = turn(
            site, harness, f"run {command}", on_approval=lambda each: not asked.append(each)
        )
        assert (response["status"], said(response)) == ("completed", [f"It printed: {number}"])
        assert (len(asked), command in json.loads(asked[-1].arguments).values()) == (
            number + 1,
            True,
        )
        assert asked[-1].call_id == response["output"][1]["call_id"]
        assert ("earlier_turns" in sent, sent.count("assistant: It printed")) == (
            number > 0,
            number,
        )

    site.crash()
    for number, harness in enumerate(MODELS):
        response, sent = turn(site, harness, f"say back-{harness}", "resumed")
        assert (said(response), kinds(response)) == ([f"back-{harness}"], ["message"])
        assert response["usage"]["input_tokens"] == models.INPUT_TOKENS
        assert response["metadata"]["handed_over"] == "3"
        # Its own turn is in its saved state, so it is not handed that again.
        assert (f"It printed: {number}" in sent, f"## Turn {number + 1}," in sent) == (True, False)
    assert site.sh("cat file", agent="a").stdout.decode().split() == [*MODELS]


@pytest.mark.parametrize("harness", MODELS)
def test_a_tool_is_used_unless_the_spec_denies_it(site, harness):
    response, _ = turn(site, harness, "run echo plum | tee file", "tool-call")
    assert (response["status"], said(response)) == ("completed", ["It printed: plum"])
    assert kinds(response) == ["reasoning", "function_call", "function_call_output", "message"]
    assert response["usage"]["input_tokens"] == 2 * models.INPUT_TOKENS

    configure(site, harness, approvals="deny")
    response, _ = turn(site, harness, "run rm file")
    request, answer = (i for i in response["output"] if "approval" in i.get("call_id", ""))
    assert ("rm file" in request["arguments"], json.loads(answer["output"])["by"]) == (True, "spec")
    assert (response["status"], site.sh("cat file", agent="a").stdout) == ("completed", b"plum\n")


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

    site.sh("rm -r ~/.codex ~/.claude ~/.gemini ~/.local", agent="a", session="s")
    asked = len(site.server.asked)
    response, _ = turn(site, harness, "say lost", "state-gone" * (harness == "claude"))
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


@pytest.mark.parametrize("harness", ["codex", "claude", "opencode"])
def test_a_harness_works_and_resumes_as_root(site, harness):
    programs = ["/bin/bash", *INSTALLED.glob("node_modules/@anthropic-ai/*-linux-*/claude")]
    programs += INSTALLED.glob("node_modules/opencode-linux-*/bin/opencode")
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    import_busybox(site, "/bin/bash", *re.findall(r"(/\S+) \(0x", linked))
    site.spec |= {"image": "busybox", "user": "root"}
    assert said(turn(site, harness, "run id -u")[0]) == ["It printed: 0"]
    response, sent = turn(site, harness, "say pear")
    assert (said(response), "earlier_turns" in sent) == (["pear"], False)
