"""The adapters, on what the real harnesses wrote in test_real_harnesses.py."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.decode import decode
from nodeagent.model.sessions import TurnRecord
from nodeagent.model.spec import Harness, Spec
from nodeagent.model.status import Outcome, Reason
from nodeagent.supervisor.sessions import handover, items, responses
from nodeagent.supervisor.sessions.harnesses import ADAPTERS
from nodeagent.supervisor.sessions.launch import TurnRequest, workload_for
from nodeagent.supervisor.sessions.transcript import Transcript
from tests.rigs import models
from tests.sessions.conftest import kinds, said, valid

STREAMS = Path(__file__).with_name("streams")
both = pytest.mark.parametrize("kind", ["codex", "claude"])


def replay(kind, stream, exit_code=0):
    """The Response, and the harness's state."""
    transcript = Transcript(ADAPTERS[kind](Harness(model="m")), kind, 1)
    rows = [row for n in range(0, len(stream), 999) for row in transcript.read(stream[n : n + 999])]
    rows += transcript.last_rows() + transcript.ending(Outcome(Reason.EXITED, exit_code), None)
    last = {key: value for row in rows for key, value in row.items()}
    output = [row["item"] for row in rows if "item" in row]
    response = responses.new_response("r", None, "m", 0, {}) | last["end"]
    return valid(response | {"output": output, "usage": last.get("usage")}), last.get("harness")


def recorded(kind, name):
    return (STREAMS / f"{kind}-{name}.jsonl").read_bytes()


@both
def test_a_tool_call(kind):
    response, state = replay(kind, stream := recorded(kind, "tool-call"))
    thought, call, output, _ = response["output"]
    assert (response["status"], said(response)) == ("completed", ["It printed: plum"])
    assert thought["summary"][0]["text"] == models.THOUGHT
    assert "echo plum | tee file" in json.loads(call["arguments"]).values()
    assert (output["call_id"], "plum" in output["output"]) == (call["call_id"], True)
    assert (len(state.resume_id), state.resume_id.encode() in stream) == (36, True)


@both
def test_usage_is_that_turns_own(kind):
    one = (models.INPUT_TOKENS, models.OUTPUT_TOKENS, models.CACHED_TOKENS)
    for name, requests in (("tool-call", 2), ("resumed", 1)):
        expected = responses.Tokens(*(requests * each for each in one)).as_usage()
        assert replay(kind, recorded(kind, name))[0]["usage"] == expected


@both
def test_a_harness_that_exits_0_after_an_api_error_has_failed(kind):
    response, state = replay(kind, recorded(kind, "api-error"))
    assert "failed as asked" in response["error"]["message"]
    assert (response["status"], response["output"], state) == ("failed", [], None)


@both
def test_a_turn_needs_both_its_last_event_and_status_0(kind):
    stream = recorded(kind, "tool-call")
    unfinished = b"\n".join(stream.splitlines()[:-1])
    for response, _ in (replay(kind, unfinished), replay(kind, stream, exit_code=1)):
        assert (response["status"], len(response["output"])) == ("failed", 4)


def test_a_turn_of_codex_whose_rollout_was_not_read_has_failed():
    lines = recorded("codex", "tool-call").splitlines()
    own_output = [line for line in lines if b'"payload"' not in line]
    for stream in (own_output, lines[:9] + own_output, own_output[-1:]):
        response, _ = replay("codex", b"\n".join(stream))
        assert "could not be read" in response["error"]["message"]
    assert replay("codex", b"\n".join(lines))[0]["status"] == "completed"


def test_a_turn_whose_only_item_was_too_long_to_read_has_failed():
    line = json.dumps({"type": "message", "content": [[]] * 300_000}).encode()
    assert "too long to read" in replay("command", line)[0]["error"]["message"]
    assert replay("command", line + b"\nmore")[0]["status"] == "completed"


def test_claude_says_when_its_state_is_gone():
    response, state = replay("claude", recorded("claude", "state-gone"), exit_code=1)
    assert ("No conversation found" in response["error"]["message"], state) == (True, None)


def test_a_custom_tool_of_codex_is_a_function_call():
    payloads = [
        {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"text": "Done"}]},
    ]
    stream = "\n".join(json.dumps({"type": "response_item", "payload": each}) for each in payloads)
    response, _ = replay("codex", stream.encode())
    assert kinds(response) == ["function_call", "function_call_output"]
    assert json.loads(response["output"][0]["arguments"]) == {"input": "*** Begin"}


def test_an_id_that_could_be_a_flag_is_not_stored():
    stream = recorded("claude", "tool-call")
    honest = replay("claude", stream)[1].resume_id.encode()
    assert len(honest) == 36
    assert replay("claude", stream.replace(honest, b"--evil"))[1].resume_id == ""


@both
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
    assert len(replay(kind, "\n".join(map(json.dumps, events)).encode())[0]["output"]) >= 3


@both
def test_a_model_an_endpoint_and_a_secret_are_all_that_is_needed(kind):
    harness = {"model": "m", "base_url": "https://llm.test/v1/", "secret": "llm"}
    request = TurnRequest("a", "s", kind, "hello", decode(Spec, {"harnesses": {kind: harness}}))
    adapter = ADAPTERS[kind](request.chosen(), "the-id")
    workload = workload_for(request, adapter)
    assert adapter.endpoint().rpartition("/")[0] == "https://llm.test/v1"
    assert [each.secret for each in workload.spec.credentials] == ["llm"]
    assert any(word.endswith("the-id") for word in workload.command)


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
