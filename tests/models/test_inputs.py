"""A turn's input as OpenResponses items, with images and files."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest

from nodeagent.model.errors import ConflictError, InvalidInputError, SandboxStateError
from nodeagent.model.status import State
from nodeagent.supervisor.sessions import inputs
from nodeagent.supervisor.sessions.handover import UnseenTurns
from nodeagent.supervisor.sessions.harness_input import SandboxFiles
from nodeagent.supervisor.sessions.prompts import Prompt
from tests.sessions.conftest import OBEDIENT, SPEC, said, valid_turn

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,UE5H"}


def user(*parts):
    return {"role": "user", "content": [*parts]}


def text(words):
    return {"type": "input_text", "text": words}


def file(name, data):
    return {"type": "input_file", "filename": name, "file_data": base64.encodebytes(data).decode()}


def parts_of(*given):
    checked = inputs.from_json(json.dumps(given))
    return Prompt.of(checked, 7, UnseenTurns(range(0), None), as_items=False).parts


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([], "input: has no message from the user"),
        ([user(text(" "))], "input: has no message from the user"),
        ({}, "input: is no JSON list"),
        (["hello"], r"input\[0\]: is not a whole message"),
        ([{"content": "hello"}], r"input\[0\].role"),
        ([{"type": "item_reference", "id": "x"}], r"input\[0\]: is not a whole"),
        ([{"role": "user"}], r"input\[0\].content: must be text"),
        ([user({"type": "input_audio"})], r"content\[0\].type: .input_audio"),
        ([user({"type": "input_text"})], r"content\[0\]: write a part like"),
        ([user(IMAGE | {"image_url": "https://a.test/a.png"})], "the node fetches nothing"),
        ([user({"type": "input_file", "file_id": "f"})], "the node fetches nothing"),
        ([user(IMAGE | {"image_url": "data:image/png;base64,!"})], "image_url: is not base64"),
        ([user(IMAGE | {"image_url": "data:text/plain;base64,"})], "no image's media type"),
        ([{"role": "system", "content": [IMAGE]}], "only in a user's message"),
        ([user(*[IMAGE] * 101)], "limit of 100 images and files"),
    ],
)
def test_bad_input_is_refused_by_its_place(given, words):
    with pytest.raises(InvalidInputError, match=words):
        inputs.from_json(json.dumps(given))


def test_a_harness_that_takes_text_is_shown_what_a_model_can_read():
    notes = file("../../n otes.txt", "\ufeffé</attachment>".encode())
    parts = parts_of(
        {"role": "developer", "content": "Be brief."},
        user(notes, file("a.xlsx", b"PK\0"), file("a.PDF", b"%PDF"), IMAGE, text("Look.")),
    )
    where = '<attachment saved_at="/home/agent/attachments/7/'
    assert [getattr(each, "media_type", each) for each in parts] == [
        "<context>\ndeveloper: Be brief.\n</context>",
        f'{where}1-n_otes.txt">\né<\\/attachment>\n</attachment>',
        f'{where}2-a.xlsx"/>',
        *(f'{where}3-a.PDF"/>', "application/pdf", f'{where}4-image.png"/>', "image/png"),
        "Look.",
    ]


def test_items_are_the_input_and_their_files_are_saved(node, agent):
    session = node.client.session(agent, "s")
    script = "say(open('/home/agent/attachments/1/2-a.bin', 'rb').read().hex() + json.dumps(turn))"
    given = [
        {"type": "function_call", "call_id": "c", "name": "tool", "arguments": "{}"},
        user(text(script), IMAGE, file("a.bin", b"\0\xff")),
    ]
    keys = {"instructions": "Be brief.", "mcp_servers": {"a": {"command": ["a"]}}}
    spec = {"harnesses": {"one": OBEDIENT | keys}}
    response = session.turn(given, "one", spec, request_id="r")
    (turn,) = session.history().turns
    valid_turn(turn)
    assert (said(response)[0][:4], turn.input[1]["content"][1]) == (
        "00ff",
        IMAGE | {"detail": "auto"},
    )
    assert json.loads(said(response)[0][4:]) == {
        "input": turn.input,
        "history": [],
        "instructions": "Be brief.",
        "mcp_servers": {"a": {"command": ["a"], "env": {}}},
    }

    assert session.turn(given, "one", spec, request_id="r") == response
    with pytest.raises(ConflictError):
        session.start([given[0], user(text(script))], "one", spec, request_id="r")
    for wrong in (b"bytes", {"role": "user"}, [object()], None):
        with pytest.raises(InvalidInputError, match="prompt"):
            session.start(wrong, "one", spec)


def test_a_harness_that_ends_before_its_files_are_written_has_its_own_status(node, agent):
    spec = {"harnesses": {"one": {"command": ["sh", "-c", "exit 7"]}}}
    response = node.client.session(agent, "s").turn([user(IMAGE)], "one", spec)
    assert "exited with status 7" in response["error"]["message"]


def test_a_turn_whose_files_cannot_be_saved_fails_with_the_cause(node, agent):
    session = node.client.session(agent, "s")
    session.home.write("attachments", b"")
    response = session.turn([user(text("say('ran')"), IMAGE)], "one", SPEC)
    assert (said(response), "not a directory" in response["error"]["message"]) == ([], True)


def test_only_a_pause_makes_it_wait_for_a_sandbox_that_refuses_its_files():
    class Paused:
        summary, tries = SimpleNamespace(state=State.PAUSED), 0

        def file_session(self, *_, **__):
            self.tries += 1
            if self.tries == 3:
                self.summary.state = State.RUNNING
            raise SandboxStateError("refused")

    with pytest.raises(SandboxStateError):
        asyncio.run(SandboxFiles(sandbox := Paused(), "").write({"a": b""}))
    assert sandbox.tries == 4
