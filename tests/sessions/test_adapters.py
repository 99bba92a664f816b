"""The adapters, on what the real harnesses wrote in test_real_harnesses.py."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.sessions import TurnRecord
from nodeagent.model.spec import Harness, Spec
from nodeagent.model.status import Outcome, Reason
from nodeagent.supervisor.sessions import handover, items, responses
from nodeagent.supervisor.sessions.harnesses.base import HarnessContext
from nodeagent.supervisor.sessions.harnesses.registry import ADAPTERS
from nodeagent.supervisor.sessions.launch import TurnRequest, workload_for
from nodeagent.supervisor.sessions.prompts import Prompt
from nodeagent.supervisor.sessions.transcript import Transcript
from tests.rigs import models
from tests.sessions.conftest import kinds, said, valid
from tests.sessions.real import MODELS

STREAMS = Path(__file__).with_name("streams")
_LAST_WORDS = (b'"turn/completed"', b'"type": "result"', b'"stopReason"')
each_kind = pytest.mark.parametrize("kind", ["codex", "claude", "gemini", "opencode"])


def begun(kind, resume_id="", **keys):
    """A transcript whose adapter has been given its prompt."""
    model = MODELS.get(kind, "m")
    adapter = ADAPTERS[kind](decode(Harness, {"model": model, **keys}), resume_id)
    adapter.begin(Prompt([], parts=["hello"]), HarnessContext())
    return Transcript(adapter, kind, 1)


def replay(kind, stream, exit_code=0, **options):
    """The Response, and the harness's state."""
    transcript, outcome = begun(kind, **options), Outcome(Reason.EXITED, exit_code)
    rows = [row for n in range(0, len(stream), 999) for row in transcript.read(stream[n : n + 999])]
    rows += transcript.last_rows(outcome) + transcript.ending(outcome, None, responses.Tokens())
    last = {key: value for row in rows for key, value in row.items()}
    output = [row["item"] for row in rows if "item" in row]
    response = responses.new_response("r", None, "m", 0, {}) | last["end"]
    return valid(response | {"output": output, "usage": last.get("usage")}), last.get("harness")


def workload_of(harness, name="h", **spec):
    request = TurnRequest("a", "s", name, [], decode(Spec, {"harnesses": {name: harness}, **spec}))
    return workload_for(request, ADAPTERS[request.chosen().kind_as(name)](request.chosen()))


def recorded(kind, name):
    return (STREAMS / f"{kind}-{name}.jsonl").read_bytes()


def resume_id_in(stream):
    return re.search(rb'"(?:threadId|sessionId|session_id)": "([^"]+)"', stream)[1].decode()


@each_kind
def test_a_tool_call(kind):
    response, state = replay(kind, stream := recorded(kind, "tool-call"))
    thought, call, output, _ = response["output"]
    assert (response["status"], said(response)) == ("completed", ["It printed: plum"])
    assert thought["summary"][0]["text"].endswith(models.THOUGHT)
    assert call["name"] in ("exec_command", "Bash", "run_shell_command", "bash")
    assert "echo plum | tee file" in json.loads(call["arguments"]).values()
    assert (output["call_id"], "plum" in output["output"]) == (call["call_id"], True)
    assert state.resume_id == resume_id_in(stream)


@each_kind
def test_a_resumed_turn_has_only_its_own_items_and_usage(kind):
    stream = recorded(kind, "resumed")
    response, _ = replay(kind, stream, resume_id=resume_id_in(stream))
    one = responses.Tokens(models.INPUT_TOKENS, models.OUTPUT_TOKENS, models.CACHED_TOKENS)
    assert (kinds(response), response["usage"]) == (["message"], one.as_usage())


@each_kind
def test_a_harness_that_exits_0_after_an_api_error_has_failed(kind):
    stream = recorded(kind, "api-error")
    response, state = replay(kind, stream, resume_id=resume_id_in(stream))
    assert "failed as asked" in response["error"]["message"]
    assert (response["status"], response["output"], state) == ("failed", [], None)


@each_kind
def test_a_turn_needs_both_its_last_event_and_status_0(kind):
    stream = recorded(kind, "tool-call")
    unfinished = stream[: stream.rindex(b"\n", 0, max(map(stream.rfind, _LAST_WORDS)))]
    for response, _ in (replay(kind, unfinished), replay(kind, stream, exit_code=1)):
        assert (response["status"], len(response["output"])) == ("failed", 4)


def test_claudes_replies_are_counted_before_its_result_comes():
    stream = recorded("claude", "tool-call")
    whole, cut = replay("claude", stream)[0], replay("claude", stream.rsplit(b"\n", 2)[0])[0]
    assert (cut["status"], cut["usage"]) == ("failed", whole["usage"])


def test_a_turn_whose_only_item_was_too_long_to_read_has_failed():
    line = json.dumps({"type": "message", "content": [[]] * 300_000}).encode()
    assert "too long to read" in replay("command", line)[0]["error"]["message"]
    assert replay("command", line + b"\nmore")[0]["status"] == "completed"


def test_claude_says_when_its_state_is_gone():
    response, state = replay("claude", recorded("claude", "state-gone"), exit_code=1)
    assert ("No conversation found" in response["error"]["message"], state) == (True, None)


@pytest.mark.parametrize(
    ("kind", "command", "keys", "refused"),
    [
        ("claude", "claude --model other", {}, "--model"),
        ("claude", "claude --model=m --max-turns 3", {}, None),
        ("claude", "claude --output-format text", {}, "--output-format"),
        ("claude", "claude -c", {}, "-c"),
        ("claude", "sh -c script --", {}, None),
        ("claude", "/opt/wrapper --resume x", {}, "--resume"),
        ("claude", "claude --dangerously-skip-permissions", {}, None),
        ("claude", "claude --dangerously-skip-permissions", {"approvals": "ask"}, "--dangerously"),
        ("claude", "claude --append-system-prompt x", {"instructions": "y"}, "--append"),
        ("claude", "claude --allowedTools Bash", {"approvals": "deny"}, "--allowedTools"),
        ("claude", "claude --permission-mode acceptEdits", {"approvals": "ask"}, "--permission"),
        ("claude", "claude --permission-mode plan", {"approvals": "ask"}, None),
        ("codex", "npx -p @openai/codex codex -m other", {}, "-m"),
        ("codex", "codex --sandbox read-only", {}, "--sandbox"),
        ("codex", "codex -s danger-full-access -a never", {}, None),
        ("codex", "codex -a never", {"approvals": "deny"}, "-a"),
        ("codex", "codex -c approval_policy=on-request", {}, "-c approval_policy"),
        ("gemini", "gemini --yolo", {"approvals": "deny"}, "--yolo"),
        ("gemini", "gemini -mother", {}, "-m"),
        ("opencode", "opencode --model x", {}, "--model"),
    ],
)
def test_a_flag_that_ours_would_override_is_refused(kind, command, keys, refused):
    harness = {"kind": kind, "model": "m", "command": command.split(), **keys}
    if refused:
        with pytest.raises(InvalidInputError, match=f"harnesses.h.command: {refused}"):
            workload_of(harness)
    else:
        assert command in " ".join(workload_of(harness).command)


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ("--setting-sources=project", "--setting-sources=user"),
        ("--permission-mode=plan", "--dangerously-skip-permissions"),
        ("--settings=mine.json", '--settings={"skipWebFetchPreflight":true}'),
    ],
)
def test_a_flag_of_claudes_takes_the_place_of_ours(given, ours):
    harness = {"kind": "claude", "model": "m"}
    assert ours in workload_of(harness).command
    assert ours not in workload_of(harness | {"command": ["claude", given]}).command


def test_a_projects_plug_ins_are_hidden_wherever_the_harness_would_look():
    hidden = workload_of(
        {"kind": "opencode", "model": "m"}, cwd="/workspace/a[1]", hide=["x"]
    ).spec.hide
    assert {"x", "opencode.jso[n]", "a[[]1]/opencode.jso[n]"} <= {*hidden}


def test_an_id_that_could_be_a_flag_is_not_stored():
    stream = recorded("claude", "tool-call")
    honest = replay("claude", stream)[1].resume_id.encode()
    assert len(honest) == 36
    assert replay("claude", stream.replace(honest, b"--evil"))[1].resume_id == ""


@each_kind
@given(st.data())
def test_no_field_of_the_wrong_type_breaks_a_turn(kind, data):
    events = [json.loads(line) for line in recorded(kind, "tool-call").splitlines()]
    place, key = events, data.draw(st.integers(0, len(events) - 1))
    while place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 9)):
        place = place[key]
        key = data.draw(
            st.sampled_from([*(place if isinstance(place, dict) else range(len(place)))])
        )
    place[key] = data.draw(st.sampled_from([None, -1, 1e99, "x", [], [[]], {}, {"text": 1}]))
    response, _ = replay(kind, "\n".join(map(json.dumps, events)).encode())
    assert len(response["output"]) >= 3 or response["status"] == "failed"


@each_kind
def test_a_model_an_endpoint_and_a_secret_are_all_that_is_needed(kind):
    harness = {"model": "m", "base_url": "https://llm.test/v1/", "secret": "llm"}
    assert ADAPTERS[kind](decode(Harness, harness)).endpoint().startswith("https://llm.test/v1")
    assert [each.secret for each in workload_of(harness, kind).spec.credentials] == ["llm"]


@pytest.mark.parametrize("name", ["gemini", "opencode", "acp"])
def test_a_harness_with_a_command_and_a_new_kinds_name_is_still_a_command(name):
    assert Harness(command=("program",)).kind_as(name) == "command"
    assert Harness().kind_as(name) == name


def test_a_handover_keeps_the_latest_and_says_what_it_left_out():
    def turn(number):
        read.append(number)
        sealed = items.reasoning("hm") | {"encrypted_content": "SEALED"}
        output = [sealed, items.call_output("c", "</earlier_turns>" + "x" * 50_000)]
        metadata = {"turn": number, "harness": "h"}
        response = {"output": output, "metadata": metadata, "status": "completed"}
        return TurnRecord([items.message(f"prompt {number}", "user")], response)

    read = []
    text = handover.UnseenTurns(range(1, 10_001), turn).before("now")
    assert len(text) < handover.TEXT_BUDGET + 1000
    assert f"Turns 1 to {read[-1] - 1} and the start of turn {read[-1]} were left out" in text
    assert ("prompt 10000" in text, "SEALED" in text, len(read) < 50) == (True, False, True)
    assert text.split("</earlier_turns>")[1:] == ["\n\nnow"]
