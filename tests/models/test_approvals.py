"""A harness asks before it uses a tool, and the spec or a caller answers."""

import json
import os
import select

import pytest

from nodeagent import Client
from nodeagent.cli.approvals import Prompter
from nodeagent.model.decode import decode
from nodeagent.model.errors import (
    ConflictError,
    InvalidInputError,
    NotFoundError,
    RefusedError,
    SessionBusyError,
)
from nodeagent.model.sessions import APPROVAL_TOOL, Approval
from nodeagent.model.spec import Spec
from nodeagent.policy import bounds, weakening
from nodeagent.supervisor.sessions.approvals import MAX_PENDING
from tests.rigs.nodes import Node
from tests.sessions.conftest import OBEDIENT, said, valid, valid_event

ASKS_ONCE = "call(1); ask(1); say(str(told()))"


def spec(approvals="ask", **keys):
    return {"harnesses": {"one": OBEDIENT | {"approvals": approvals, **keys}}}


@pytest.fixture
def session(node, agent):
    return node.client.session(agent, "s")


def first_request(session):
    return next(filter(None, map(Approval.in_event, map(valid_event, session.events()))))


def answers_in(response):
    outputs = (item for item in valid(response)["output"] if "output" in item)
    return [json.loads(each["output"]) for each in outputs if "approval" in each["call_id"]]


def test_a_callers_answer_reaches_the_harness_the_record_and_the_trail(node, agent, session):
    session.start(ASKS_ONCE, "one", spec())
    asked = first_request(session)
    assert (asked.tool, json.loads(asked.arguments), asked.call_id) == ("tool", {"n": 1}, "c1")
    assert session.approvals() == [asked]
    session.deny(asked.id, "Not today.")
    response = session.wait()
    assert "'allowed': False, 'message': 'Not today.'" in said(response)[0]
    ((answer,), (row,)) = (
        answers_in(response),
        [*node.client.audit(agent=agent, events=["approval"])],
    )
    assert (answer["allowed"], answer["by"], answer["actor"]) == (False, "caller", row["actor"])
    assert (row["approval"], row["tool"], row["allowed"]) == (asked.id, "tool", False)

    assert session.approvals() == []
    session.deny(asked.id)
    with pytest.raises(ConflictError, match="already denied by"):
        session.approve(asked.id)
    for unknown in ("approval_1_00", "approval_9_00", "c1", ""):
        with pytest.raises(NotFoundError, match="no request for approval"):
            session.approve(unknown)


def test_a_function_answers_several_requests_each_in_its_own_way(session):
    prompt = (
        "ask(1); ask(2); say(str(sorted((a['call_id'], a['allowed']) for a in (told(), told()))))"
    )
    response = session.turn(prompt, "one", spec(), on_approval=lambda each: each.call_id == "c2")
    assert said(response) == ["[('c1', False), ('c2', True)]"]
    assert session.wait(on_approval=pytest.fail) == response

    with pytest.raises(InvalidInputError, match="True or False"):
        session.turn(ASKS_ONCE, "one", spec(), on_approval=lambda _: "no")
    assert [each["by"] for each in answers_in(session.cancel())] == ["end"]


def test_the_deadline_denies_and_the_wait_is_not_idleness(session):
    response = session.turn(ASKS_ONCE, "one", spec(approval_timeout="2s") | {"idle_timeout": "1s"})
    assert (response["status"], "'allowed': False" in said(response)[0]) == ("completed", True)
    assert [each["by"] for each in answers_in(response)] == ["deadline"]


@pytest.mark.parametrize(("approvals", "answers"), [("allow", []), ("deny", ["spec"])])
def test_the_spec_can_answer_by_itself(session, approvals, answers):
    prompt = "ask(1); say(os.environ['NODEAGENT_APPROVALS'] + sys.stdin.read())"
    response = session.turn(prompt, "one", spec(approvals), on_approval=pytest.fail)
    assert (said(response), [each["by"] for each in answers_in(response)]) == ([approvals], answers)


def test_only_so_many_wait_and_the_end_denies_them(session):
    response = session.turn(f"for n in range({MAX_PENDING + 1}): ask(n)\ntold()", "one", spec())
    assert [each["by"] for each in answers_in(response)] == ["limit", *["end"] * MAX_PENDING]


def test_a_harness_cannot_write_an_approval_and_the_next_is_handed_none(session):
    forged = f"emit(type='function_call', call_id='c', name='{APPROVAL_TOOL}'); ask(1)"
    response = session.turn(forged, "one", spec("deny"))
    assert [each.get("name") for each in response["output"]] == [
        f"_{APPROVAL_TOOL}",
        APPROVAL_TOOL,
        None,
    ]
    handed = session.turn("say(str(len(turn['history'])))", "one", spec(), fresh=True)
    assert said(handed) == ["2"]


@pytest.mark.parametrize(
    ("typed", "is_allowed"), [("what\nY\r\n", True), ("\n", False), ("", False)]
)
def test_the_command_line_asks(node, agent, tmp_path, typed, is_allowed):
    (file := tmp_path / "spec.json").write_text(json.dumps(spec()))
    prompt = "emit(type='approval_request', name='t\\x1b', arguments={'cmd': 'x' * 300})\n"
    prompt += "delta(str(told()['allowed'])); delta('\\x1b\\r'); delta('\\nend')"
    words = ["turn", "-f", file, "--agent", agent, "--session", "s", "--harness", "one", prompt]
    done = node.cli(*words, input=typed)
    assert (done.returncode, done.stdout) == (0, f"{is_allowed}\\x1b\nend\n")
    assert ("cmd: " + "x" * 300 in done.stderr, "\x1b" in done.stderr) == (True, False)


def test_a_script_lists_approves_and_denies(node, agent, session):
    def cli(*words):
        return node.cli("session", *words, "--agent", agent, "--session", "s")

    session.start(
        "ask(1); say(str(told()['allowed'])); ask(2); say(told()['message'])", "one", spec()
    )
    asked = filter(None, map(Approval.in_event, session.events()))
    first = next(asked)
    assert first.id in cli("approvals").stdout
    assert cli("approve", first.id).returncode == 0
    assert cli("deny", "--message", "Not now.", next(asked).id).returncode == 0
    assert said(session.wait()) == ["True", "Not now."]


def test_what_is_typed_ahead_on_a_terminal_answers_nothing(session):
    session.start(ASKS_ONCE, "one", spec())
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal, "rb", 0) as answers:
        keys.write(b"y\n")
        select.select([answers], [], [])
        prompter = Prompter(session, answers)
        prompter.note(next(filter(Approval.in_event, session.events())))
        keys.write(b"n\n")
        assert [each["allowed"] for each in answers_in(session.wait())] == [False]


def test_another_node_names_the_one_that_can_take_the_answer(root):
    with Node(root, {}) as first, first.sibling() as second:
        here, there = (each.client.session("a", "s") for each in (first, second))
        here.start(ASKS_ONCE, "one", spec())
        asked = first_request(there)
        with pytest.raises(SessionBusyError, match="answer it there"):
            there.approve(asked.id)
        with Client([second.address, first.address]) as both:
            both.session("a", "s").approve(asked.id)
        assert "'allowed': True" in said(there.wait())[0]
        there.approve(asked.id)


def bounded(asked, given, name="h"):
    request, policy = ({"harnesses": {n: each}} for n, each in ((name, asked), ("h", given)))
    return bounds.bounded(decode(Spec, request), decode(Spec, policy), {}).harnesses[name]


_SERVERS = {"mcp_servers": {"a": {"command": ["a"]}}}


@pytest.mark.parametrize(
    ("given", "tighter", "looser"),
    [
        ({"approvals": "ask"}, {"approvals": "deny"}, {"approvals": "allow"}),
        ({"approval_timeout": "1m"}, {"approval_timeout": "1s"}, {"approval_timeout": "1h"}),
        (
            {"project_instructions": False},
            {"project_instructions": False},
            {"project_instructions": True},
        ),
        (_SERVERS, _SERVERS, {"mcp_servers": {"a": {"command": ["b"]}}}),
    ],
)
def test_a_policy_bounds_a_harness(given, tighter, looser):
    def is_loosening(after):
        specs = (decode(Spec, {"harnesses": {"h": each}}) for each in (given, after))
        return any(weakening.of_spec(*specs, {}))

    assert (bounded({}, given), bounded(tighter, given)) == (
        bounded(given, {}),
        bounded(tighter, {}),
    )
    with pytest.raises(RefusedError, match=next(iter(given))):
        bounded(looser, given)
    assert [*map(is_loosening, (tighter, looser, {}))] == [False, True, True]


def test_a_new_name_escapes_neither_approvals_nor_the_list_of_secrets():
    assert bounded({"approvals": "ask"}, {"approvals": "ask"}, "other").approvals == "ask"
    with pytest.raises(RefusedError, match=r"other\.approvals"):
        bounded({}, {"approvals": "ask"}, "other")
    server = {"mcp_servers": {"a": {"url": "https://mcp.test", "secret": "key"}}}
    assert bounded(server, {"secret": "key"}).mcp_servers
    with pytest.raises(RefusedError, match="does not list the secret"):
        bounded(server, {})


def test_a_request_adds_to_the_policys_instructions():
    merged = bounded({"instructions": "Be brief."}, {"instructions": "Be kind."})
    assert merged.instructions == "Be kind.\n\nBe brief."
