"""The Agent Client Protocol. Its official Python package judges all that the adapter sends."""

import json

import pytest
from acp import schema

from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.spec import Harness
from nodeagent.model.status import Outcome, Reason
from nodeagent.supervisor.sessions.approvals import Answer
from nodeagent.supervisor.sessions.bounds import TooLargeError
from nodeagent.supervisor.sessions.harnesses.acp import Acp
from nodeagent.supervisor.sessions.harnesses.base import HarnessContext
from nodeagent.supervisor.sessions.prompts import Attachment, Prompt
from nodeagent.supervisor.sessions.responses import Tokens
from nodeagent.supervisor.sessions.transcript import Transcript
from tests.sessions.conftest import kinds, said, valid

_PARAMS = {
    "initialize": schema.InitializeRequest,
    "session/new": schema.NewSessionRequest,
    "session/load": schema.LoadSessionRequest,
    "session/resume": schema.ResumeSessionRequest,
    "session/set_config_option": schema.SetSessionConfigOptionSelectRequest,
    "session/prompt": schema.PromptRequest,
    "session/cancel": schema.CancelNotification,
}
OPTIONS = [
    {"optionId": kind, "name": kind, "kind": kind}
    for kind in ("allow_once", "allow_always", "reject_once")
]


class Agent:
    """This plays the agent's side, with no process."""

    def __init__(self, capabilities=None, resume_id="", parts=("hello",), version=1, **keys):
        self.adapter = Acp(decode(Harness, keys), resume_id)
        self.transcript, self.rows = Transcript(self.adapter, "acp", 1), []
        self.adapter.begin(
            Prompt([], parts=[*parts]), HarnessContext(env={"NODEAGENT_MCP_far": "p"})
        )
        self.answer(protocolVersion=version, agentCapabilities=capabilities or {})

    @property
    def last(self):
        sent = json.loads(self.adapter.outbox[-1])
        if "method" in sent:
            _PARAMS[sent["method"]].model_validate(sent["params"])
        return sent

    def write(self, **message):
        self.rows += self.transcript.read(json.dumps(message).encode() + b"\n")

    def answer(self, **result):
        sent = map(json.loads, reversed(self.adapter.outbox))
        assert self.last
        self.write(id=next(e["id"] for e in sent if {"id", "method"} <= e.keys()), result=result)
        return self

    def update(self, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        self.write(method="session/update", params={"sessionId": "s", "update": update})

    def say(self, words):
        self.update("agent_message_chunk", content={"type": "text", "text": words})

    def ask(self, options=OPTIONS):
        params = {"sessionId": "s", "toolCall": {"toolCallId": "c"}, "options": options}
        self.write(id="q", method="session/request_permission", params=params)

    def end(self, reason=Reason.EXITED):
        outcome = Outcome(reason, 0)
        rows = self.rows + self.transcript.last_rows(outcome)
        rows += self.transcript.ending(outcome, None, Tokens())
        last = {key: value for row in rows for key, value in row.items()}
        return last | last["end"] | {"output": [row["item"] for row in rows if "item" in row]}


@pytest.mark.parametrize(
    ("capabilities", "method"),
    [({"loadSession": True}, "load"), ({"sessionCapabilities": {"resume": {}}}, "resume")],
)
def test_a_session_is_resumed_and_its_replay_is_not_recorded(capabilities, method):
    agent = Agent(capabilities, resume_id="s")
    assert agent.last["method"] == f"session/{method}"
    agent.say("old")
    agent.answer().say("new")
    agent.update("a_kind_of_the_future", content=1)
    agent.write(method="session/update", params={"sessionId": "other", "update": {}})
    ended = agent.answer(stopReason="end_turn").end()
    assert (said(ended), ended["status"], ended["harness"].resume_id) == (["new"], "completed", "s")


@pytest.mark.parametrize(
    ("reason", "status", "why"),
    [
        ("max_tokens", "incomplete", "max_output_tokens"),
        ("max_turn_requests", "incomplete", "max_turn_requests"),
        ("refusal", "incomplete", "refusal"),
        ("cancelled", "incomplete", "cancelled"),
        ("bored", "failed", "unknown reason bored"),
    ],
)
def test_the_reason_to_stop_is_the_turns_status(reason, status, why):
    (agent := Agent().answer(sessionId="s")).say("so far")
    ended = agent.answer(stopReason=reason).end()
    assert (ended["status"], why in json.dumps(ended["end"])) == (status, True)
    assert ended["output"][0]["status"] == "incomplete"


def test_what_the_agent_cannot_do_fails_the_turn():
    far = {"mcp_servers": {"far": {"url": "https://mcp.test/"}}}
    assert "version 2" in Agent(version=2).end()["error"]["message"]
    assert "MCP server at a URL" in Agent(**far).end()["error"]["message"]
    (server,) = Agent({"mcpCapabilities": {"http": True}}, **far).last["params"]["mcpServers"]
    assert (server["url"], server["headers"][0]["value"]) == ("https://mcp.test/", "Bearer p")
    (agent := Agent()).write(id=2, error={"code": -32000, "message": "Log in"})
    assert agent.end()["error"]["message"] == "session/new failed: Log in"
    (agent := Agent()).write(id=2, error="boom")
    assert agent.end()["error"]["message"] == "session/new failed: boom"


def test_a_turn_keeps_its_status_once_it_has_ended_and_a_cancel_is_no_success():
    agent = Agent().answer(sessionId="s").answer(stopReason="end_turn")
    assert agent.end(Reason.TIMEOUT)["status"] == "completed"
    assert (agent := Agent().answer(sessionId="s")).adapter.interrupt()
    assert agent.answer(stopReason="end_turn").end()["status"] == "incomplete"


def test_a_call_with_no_status_is_pending_and_ends_once():
    agent = Agent().answer(sessionId="s")
    agent.update("tool_call", toolCallId="c", title="List the files")
    agent.update("tool_call_update", toolCallId="c", rawInput={"command": "ls"}, status="failed")
    agent.update("tool_call_update", toolCallId="c", status="completed")
    call, output = agent.answer(stopReason="end_turn").end()["output"]
    assert (call["arguments"], output["output"]) == ('{"command": "ls"}', "It failed.")


def test_short_requests_cannot_multiply_long_arguments():
    def ask_often(size):
        agent = Agent(approvals="deny").answer(sessionId="s")
        agent.update("tool_call", toolCallId="c", rawInput="x" * size)
        for _ in range(200):
            agent.ask()
        return len(json.dumps(agent.end()["output"]))

    assert ask_often(500_000) < 1_000_000
    with pytest.raises(TooLargeError):
        ask_often(200_000)


def test_a_call_is_recorded_with_its_arguments_and_its_last_output():
    agent = Agent().answer(sessionId="s")
    agent.update("tool_call", toolCallId="c", title="t", kind="read", status="pending")
    agent.update("tool_call_update", toolCallId="c", status="in_progress", rawInput={"path": "a"})
    part = {"type": "content", "content": {"type": "text", "text": "all of it"}}
    agent.update("tool_call_update", toolCallId="c", content=[part])
    agent.update("tool_call_update", toolCallId="c", status="completed")
    agent.update("tool_call", toolCallId="d", title="never run", status="pending")
    call, output, other, its_output = agent.answer(stopReason="end_turn").end()["output"]
    assert (call["name"], call["arguments"], output["output"]) == (
        "read",
        '{"path": "a"}',
        "all of it",
    )
    assert (other["call_id"], its_output["status"]) == ("d", "incomplete")


@pytest.mark.parametrize(
    ("approvals", "options", "chosen"),
    [
        ("allow", OPTIONS, "allow_once"),
        ("deny", OPTIONS, "reject_once"),
        ("deny", OPTIONS[:2], None),
    ],
)
def test_a_permission_is_for_one_call(approvals, options, chosen):
    (agent := Agent(approvals=approvals).answer(sessionId="s")).ask(options)
    outcome = schema.RequestPermissionResponse.model_validate(agent.last["result"]).outcome
    assert (agent.last["id"], getattr(outcome, "option_id", None)) == ("q", chosen)


def test_a_request_waits_for_its_answer_and_any_other_is_refused():
    (agent := Agent(approvals="ask").answer(sessionId="s")).ask()
    assert agent.last["method"] == "session/prompt"
    agent.write(id=5, method="fs/read_text_file", params={"path": "/etc/shadow"})
    assert (agent.last["id"], agent.last["error"]["code"]) == (5, -32601)
    agent.transcript.answer(*agent.transcript.approvals.pending, Answer(True, "caller"))
    assert agent.last["result"]["outcome"]["optionId"] == "allow_once"


def test_the_model_instructions_and_attachments_go_as_the_agent_can_take_them():
    parts = [
        "hello",
        Attachment("/a b", "image/png", "UE5H"),
        Attachment("/b", "application/pdf", ""),
    ]
    plain = Agent(parts=parts, instructions="Be brief.").answer(sessionId="s")
    assert ["Be brief." in each["text"] for each in plain.last["params"]["prompt"]] == [True, False]

    able = {"promptCapabilities": {"image": True, "embeddedContext": True}}
    able["sessionCapabilities"] = {"systemPrompt": {}}
    agent = Agent(able, parts=parts, instructions="Be brief.", model="large")
    assert agent.last["params"]["systemPrompt"]["content"][0]["text"] == "Be brief."
    agent.answer(
        sessionId="s", configOptions=[{"category": "model", "id": "m", "currentValue": "small"}]
    )
    assert agent.last["params"] == {"sessionId": "s", "configId": "m", "value": "large"}
    blocks = agent.answer().last["params"]["prompt"]
    assert [each["type"] for each in blocks] == ["text", "image", "resource"]


STUBBORN = """
import json, sys, time
def write(**message): print(json.dumps(message), flush=True)
def say(text):
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    write(method="session/update", params={"sessionId": "s", "update": update})
for request in map(json.loads, sys.stdin):
    if request["method"] == "session/cancel":
        say(" and stopped")
        write(id=prompted, result={"stopReason": "cancelled"})
    elif request["method"] == "session/prompt":
        prompted, text = request["id"], request["params"]["prompt"][0]["text"]
        say(text)
        if text != "wait":
            write(id=prompted, result={"stopReason": "end_turn"})
    else:
        write(id=request["id"], result={"protocolVersion": 1, "sessionId": "s"})
time.sleep(999)
"""
"""An agent that cannot load a session, and that stays when its input ends."""


def test_an_agent_is_cancelled_is_handed_what_it_forgets_and_is_not_left_running(node, agent):
    session = node.client.session(agent, "s")
    harness = {"kind": "acp", "command": ["python3", "-S", "-c", STUBBORN]}
    session.start("wait", "own", spec := {"harnesses": {"own": harness}})
    next(each for each in session.events() if each["type"] == "response.output_text.delta")
    response = valid(session.cancel())
    assert (response["incomplete_details"], said(response)) == (
        {"reason": "cancelled"},
        ["wait and stopped"],
    )

    response = valid(session.turn("again", "own", spec))
    assert (response["status"], kinds(response)) == ("completed", ["message"])
    assert "assistant: wait and stopped" in said(response)[0]

    with pytest.raises(InvalidInputError, match="project_instructions: cannot be set"):
        session.start("x", "own", {"harnesses": {"own": harness | {"project_instructions": True}}})
