"""The stock OpenAI SDK, through a real gateway, against harnesses that run each prompt."""

import base64
import functools
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.conftest import bearer, head, rest_of, sdk
from tests.rigs.gateways import Gateway
from tests.rigs.nodes import Node, eventually
from tests.sessions.conftest import OBEDIENT, SPEC, first_item, valid, valid_event

COUNT = "p = pathlib.Path.home() / 'n'; p.open('a').write('x'); say(str(len(p.read_text())))"
FOR_EVER = "say('begun'); time.sleep(600)"


@pytest.fixture
def client(gateway):
    with sdk(gateway, "ours") as made:
        yield made


@pytest.fixture
def ask(client):
    return lambda prompt, **more: client.responses.create(
        **{"model": "one", "input": prompt} | more
    )


def refusal(kind, call, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    return caught.value


def test_a_conversation_keeps_its_state_and_passes_to_another_harness(gateway, client, ask):
    first = ask(COUNT)
    second = ask(COUNT, previous_response_id=first.id)
    assert (first.output_text, second.output_text, ask(COUNT).output_text) == ("1", "2", "1")
    assert (second.status, second.previous_response_id) == ("completed", first.id)
    third = ask("say(str(len(turn['history'])))", model="two", conversation=second.conversation.id)
    assert (third.model, third.output_text, third.previous_response_id) == ("two", "4", second.id)
    assert client.responses.retrieve(second.id) == second
    on_the_node = gateway.node.client.session("ours", first.conversation.id).history()
    assert len(on_the_node.turns) == 3


def test_a_conversation_is_made_or_is_named_by_the_caller(client, ask):
    for name in (client.conversations.create().id, f"ticket_{secrets.token_hex(4)}"):
        assert ask(COUNT, conversation=name).output_text == "1"
        latest = ask(COUNT, conversation={"id": name})
        assert (latest.output_text, client.responses.retrieve(latest.id)) == ("2", latest)
    assert refusal(openai.BadRequestError, ask, COUNT, conversation="../x").param == "conversation"
    assert refusal(openai.BadRequestError, client.conversations.create, metadata={"a": "b"}).param


def test_a_stream_has_valid_events_and_the_sdks_helper_assembles_them(client):
    prompt = "delta('hm', 'reasoning_summary_text'); call(1); answer(1); delta('a '); delta('b')"
    with client.responses.stream(model="one", input=prompt) as stream:
        deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert ("".join(deltas), final.output_text) == ("a b", "a b")
    events = [each.to_dict() for each in client.responses.retrieve(final.id, stream=True)]
    assert len([*client.responses.retrieve(final.id, stream=True, starting_after=-1)]) == len(
        events
    )
    assert [valid_event(each)["sequence_number"] for each in events] == [*range(len(events))]
    assert {each["response"]["id"] for each in events if "response" in each} == {final.id}
    assert valid(events[-1]["response"]) == client.responses.retrieve(final.id).to_dict()
    with client.responses.stream(response_id=final.id, starting_after=3) as rejoined:
        assert next(rejoined).sequence_number == 4
        assert rejoined.get_final_response().output_text == "a b"


def test_a_background_stream_is_left_and_rejoined_with_no_gap(gateway, client, ask):
    gate = secrets.token_hex(4)
    with ask(f"say('a'); until('{gate}'); say('b')", stream=True, background=True) as events:
        seen = [next(events)]
        while seen[-1].type != "response.output_item.done":
            seen.append(next(events))
    so_far = client.responses.retrieve(seen[0].response.id)
    assert (so_far.status, so_far.background, so_far.output_text) == ("in_progress", True, "a")
    rest = client.responses.retrieve(so_far.id, stream=True, starting_after=len(seen) - 1)
    gateway.node.client.workspace("ours").write(gate, "")
    seen += rest
    assert [each.sequence_number for each in seen] == [*range(len(seen))]
    assert (seen[-1].type, seen[-1].response.output_text) == ("response.completed", "ab")
    assert [*client.responses.retrieve(so_far.id, stream=True, starting_after=len(seen))] == []


def test_a_busy_conversation_is_refused_and_goes_on_after_a_cancel(client, ask):
    started = ask(FOR_EVER, background=True)
    busy = refusal(openai.ConflictError, ask, COUNT, previous_response_id=started.id)
    assert (started.status, busy.code) == ("in_progress", "session_busy")
    assert client.responses.cancel(started.id).status == "cancelled"
    assert client.responses.cancel(started.id) == client.responses.retrieve(started.id)
    assert ask(COUNT, previous_response_id=started.id).status == "completed"


def test_of_many_that_continue_from_one_response_one_runs(gateway, ask):
    first = ask(COUNT)

    def go_on(_):
        while True:
            try:
                return ask(COUNT, previous_response_id=first.id)
            except openai.ConflictError as error:
                if error.code != "session_busy":
                    return error

    with ThreadPoolExecutor(4) as pool:
        outcomes = [*pool.map(go_on, range(4))]
    [winner] = (each for each in outcomes if not isinstance(each, Exception))
    assert winner.output_text == "2"
    for error in (each for each in outcomes if each is not winner):
        assert (error.code, error.param) == ("previous_response_not_latest", "previous_response_id")
        assert winner.id in error.message
        assert error.response.headers["x-should-retry"] == "false"
    assert len(gateway.node.client.session("ours", first.conversation.id).history().turns) == 2


def test_a_retry_with_an_idempotency_key_runs_once(ask):
    headers = {"Idempotency-Key": secrets.token_hex()}
    assert ask(COUNT, extra_headers=headers) == ask(COUNT, extra_headers=headers)
    for other in ({"input": "pass"}, {"instructions": "Other."}, {"metadata": {"a": "b"}}):
        error = refusal(openai.ConflictError, ask, COUNT, **other, extra_headers=headers)
        assert error.param == "Idempotency-Key"


def test_input_items_are_given_to_the_harness_and_listed_in_pages(client, ask):
    file = {
        "type": "input_file",
        "filename": "a.txt",
        "file_data": base64.b64encode(b"plum").decode(),
    }
    prompt = "say(next(pathlib.Path.home().glob('attachments/1/*')).read_text())"
    history = [*ask("say('earlier')").output, {"role": "user", "content": [file]}]
    response = ask(
        [{"role": "system", "content": "s"}, *history, {"role": "user", "content": prompt}]
    )
    assert response.output_text == "plum"
    listed = [*client.responses.input_items.list(response.id, limit=3, order="asc")]
    assert [each.role for each in listed] == ["system", "assistant", "user", "user"]
    assert [*client.responses.input_items.list(response.id, limit=1)] == listed[::-1]
    wrong = refusal(openai.BadRequestError, client.responses.input_items.list, response.id, limit=0)
    assert wrong.param == "limit"


def test_instructions_last_for_one_turn_and_metadata_is_the_callers_own(client, ask):
    metadata = {"session": "mine", "é": "a\nb"}
    prompt = "say(repr(turn.get('instructions')))"
    first = ask(prompt, instructions="Be brief.", metadata=metadata, user="u")
    again = client.responses.retrieve(first.id)
    assert (again.output_text, again.instructions) == ("'Be brief.'", "Be brief.")
    assert (again.metadata, again.user, again.background) == (metadata, "u", False)
    second = ask(prompt, previous_response_id=first.id)
    assert (second.output_text, second.instructions, second.metadata) == ("None", None, {})


def test_a_turn_that_fails_is_a_response(ask):
    response = ask("sys.exit('no luck')")
    assert (response.status, response.error.code) == ("failed", "harness_error")


@pytest.mark.parametrize(
    ("given", "status", "param"),
    [
        ({"temperature": 0.2}, 400, "temperature"),
        ({"model": "gpt-5.5"}, 404, "model"),
        ({"input": " "}, 400, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, 400, "input[0]"),
        ({"instructions": "\0"}, 400, "instructions"),
        ({"previous_response_id": ""}, 404, "previous_response_id"),
        ({"previous_response_id": f"resp_1_{'0' * 24}_absent"}, 404, "previous_response_id"),
    ],
)
def test_a_refusal_names_its_parameter_and_starts_nothing(gateway, ask, given, status, param):
    before = len(gateway.node.client.sessions("ours"))
    error = refusal(openai.APIStatusError, ask, COUNT, **given)
    assert (error.status_code, error.param, error.type) == (status, param, "invalid_request_error")
    assert len(gateway.node.client.sessions("ours")) == before


@pytest.mark.parametrize(
    "route", ["GET models", "GET models/one", "POST conversations", "POST responses/a/approvals/b"]
)
def test_a_query_is_not_ignored(gateway, route):
    method, path = route.split()
    answer = gateway.request(method, f"/v1/{path}?limit=1", headers=bearer(gateway, "ours"))
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "limit")


def test_a_key_sees_only_its_own(gateway, client, ask):
    ours = ask(FOR_EVER, background=True)
    theirs = sdk(gateway, "theirs").responses
    for call in (
        lambda: theirs.retrieve(ours.id),
        lambda: theirs.retrieve(ours.id, stream=True),
        lambda: theirs.cancel(ours.id),
        lambda: theirs.input_items.list(ours.id),
        lambda: theirs.create(model="one", input=COUNT, previous_response_id=ours.id),
        lambda: theirs.create(model="one", input=COUNT, conversation=ours.conversation.id),
    ):
        assert "ours" not in refusal(openai.NotFoundError, call).message
    assert client.responses.retrieve(ours.id).status == "in_progress"
    assert client.responses.cancel(ours.id).status == "cancelled"
    name = secrets.token_hex(4)
    named = ask(COUNT, conversation=name)
    assert theirs.create(model="one", input=COUNT, conversation=name).output_text == "1"
    refusal(openai.NotFoundError, theirs.retrieve, named.id)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("waits", [False, True])
def test_a_client_that_vanishes_leaves_no_turn_running(gateway, stream, waits):
    name = secrets.token_hex(4)
    body = json.dumps({"model": "one", "input": FOR_EVER, "conversation": name, "stream": stream})
    request = head(gateway, f"Content-Length: {len(body)}") + body.encode()
    node, answered = gateway.node.client, gateway.log.count("POST /v1/responses ")

    def turns():
        return sum(each.turns for each in node.sessions("ours") if each.session == name)

    with gateway.connect(request):
        if waits:
            eventually(turns)
    eventually(lambda: gateway.log.count("POST /v1/responses ") > answered)
    if waits or turns():  # The gateway may have seen it leave before it had read the request.
        ended = node.session("ours", name).wait()
        assert ended["incomplete_details"] == {"reason": "cancelled"}
    assert [each for each in node.sandboxes() if each.session == name] == []


def test_a_policys_harnesses_are_models_and_its_approvals_are_answered(node, agent):
    policy = {"harnesses": {"careful": OBEDIENT | {"approvals": "ask", "instructions": "First."}}}
    node.client.set_agent(agent, policy, reason="test")
    with Gateway(node, {agent: {}}) as gateway, sdk(gateway, agent) as client:
        assert [each.id for each in client.models.list()] == ["careful"]
        assert client.models.retrieve("careful").object == "model"
        refusal(openai.NotFoundError, client.models.retrieve, "one")
        prompt = "ask(1); say(str(told()['allowed'])); ask(2); say(told()['message'])"
        prompt += "; say(turn['instructions'])"
        answers = iter([{"approve": True}, {"approve": False, "reason": "No."}])
        options = {"model": "careful", "input": prompt, "instructions": "Then."}
        earlier = client.responses.create(model="careful", input="pass").id
        events = client.responses.create(**options, stream=True, previous_response_id=earlier)
        path = f"/responses/{next(events).response.id}/approvals"
        post = functools.partial(client.post, cast_to=object)
        for event in events:
            if event.type == "response.output_item.done" and event.item.type == "function_call":
                wrong = f"/responses/{earlier}/approvals/{event.item.call_id}"
                refusal(openai.NotFoundError, post, wrong, body={"approve": True})
                post(f"{path}/{event.item.call_id}", body=next(answers))
        assert event.response.output_text == "TrueNo.First.\n\nThen."


def test_a_turn_outlives_its_gateway_and_a_conversation_its_node(root):
    with Node(root, {}) as node, Gateway(node, {"a": SPEC}) as gateway, sdk(gateway, "a") as client:
        create = client.responses.create
        started = create(model="one", input=f"until('go'); {COUNT}", background=True)
        gateway.crash()
        node.client.workspace("a").write("go", "")
        *_, last = client.responses.retrieve(started.id, stream=True)
        assert last.response.output_text == "1"
        events = create(model="one", input=FOR_EVER, previous_response_id=started.id, stream=True)
        cut = next(events).response.id
        seen = next(each for each in events if each.type == "response.output_item.done")
        path = f"/v1/responses/{cut}?stream=true&starting_after={seen.sequence_number - 1}"
        bare = gateway.connect(head(gateway, agent="a", asking=f"GET {path}"))
        eventually(lambda: b"output_item.done" in bare.recv(65536))
        body = json.dumps({"model": "one", "input": FOR_EVER, "conversation": "b"}).encode()
        waiting = gateway.connect(head(gateway, f"Content-Length: {len(body)}", agent="a") + body)
        eventually(lambda: any(s.turns for s in node.client.sessions() if s.session == "b"))
        first_item(node.client.session("a", "b"))
        node.process.kill()
        assert refusal(openai.APIError, list, events).code == "unavailable"
        [error] = (each for each in rest_of(bare).split(b"\n") if b'"type":"error"' in each)
        assert json.loads(error.removeprefix(b"data:"))["sequence_number"] == seen.sequence_number
        assert b"x-should-retry: false" in waiting.recv(65536)
        waiting.close()
        node.process.wait()
        absent = refusal(openai.InternalServerError, client.responses.retrieve, cut)
        assert (absent.code, node.address in absent.message) == ("unavailable", False)
        node.client.close()
        node.start()
        eventually(
            lambda: gateway.request("GET", "/v1/models", headers=bearer(gateway, "a")).is_success
        )
        assert client.responses.retrieve(cut).incomplete_details.reason == "node_lost"
        again = create(model="one", input=COUNT, previous_response_id=cut)
        assert again.output_text == "2"
