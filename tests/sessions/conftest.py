"""Scripted harnesses, and the schema that every record must meet."""

import pytest
from openresponses_types import types
from pydantic import TypeAdapter

PRELUDE = """
import json, os, pathlib, sys, time
turn = json.loads(sys.stdin.readline())
def emit(**item): print(json.dumps(item), flush=True)
def say(text): emit(type="message", content=text)
def call(n): emit(type="function_call", call_id=f"c{n}", name="tool", arguments={"n": n})
def answer(n): emit(type="function_call_output", call_id=f"c{n}", output=f"out {n}")
def delta(text, kind="output_text", **more): emit(type=f"response.{kind}.delta", delta=text, **more)
def ask(n): emit(type="approval_request", call_id=f"c{n}", name="tool", arguments={"n": n})
def told(): return json.loads(sys.stdin.readline())
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
exec(turn["input"][-1]["content"][0]["text"])
"""
OBEDIENT = {"command": ["python3", "-S", "-c", PRELUDE]}
"""Runs each prompt as Python."""
SPEC = {"harnesses": {"one": OBEDIENT, "two": OBEDIENT}}

_EVENTS = {
    next(iter(kind.model_fields["type"].annotation)).value: kind
    for name, kind in vars(types).items()
    if name.startswith("Response") and name.endswith("StreamingEvent")
}
_INPUT = TypeAdapter(list[types.Message | types.FunctionCall | types.FunctionCallOutput])


def valid(response):
    types.ResponseResource.model_validate(response)
    ids = [item["id"] for item in response["output"]]
    assert len(set(ids)) == len(ids)
    return response


def valid_turn(turn):
    _INPUT.validate_python(turn.input)
    return valid(turn.response)


def valid_event(event):
    _EVENTS[event["type"]].model_validate(event)
    return event


def said(response):
    messages = (item for item in response["output"] if item["type"] == "message")
    return [part["text"] for item in messages for part in item["content"]]


def kinds(response):
    return [item["type"] for item in response["output"]]


def first_item(session, turn_id=""):
    """Waits for it."""
    events = session.events(turn_id)
    return next(each for each in events if each["type"] == "response.output_item.done")["item"]


@pytest.fixture
def session(node, agent):
    return node.client.session(agent, "s")
