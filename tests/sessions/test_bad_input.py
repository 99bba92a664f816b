"""Whatever a harness writes, and whatever befalls the volume, earlier records stay whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.errors import AuditError, VolumeFullError
from nodeagent.supervisor.sessions import items, responses
from tests.rigs.disks import fill, mounted
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, first_item, kinds, said, valid, valid_turn


def raw(session):
    return b"".join(each.data for each in session.raw_output())


def test_output_that_is_not_json_or_not_utf8_is_kept(session):
    written = b'\xff\0junk\n{"type": "message"\n{"answer": 42}\n' + b'{"a":' * 5000 + b"\n"
    cut_pair = b'{"type": "message", "content": "a\\ud83d \xfe"}'
    response = valid(session.turn(f"sys.stdout.buffer.write({written + cut_pair!r})", "one", SPEC))
    assert response["status"] == "completed"
    assert said(response) == ["a? \ufffd", written.decode(errors="replace").strip()]
    assert raw(session) == written + cut_pair


def test_a_line_of_megabytes_is_recorded_and_a_longer_one_is_only_kept_raw(session):
    response = session.turn("say('x' * 8_000_000); say('y' * 26_000_000); say('z')", "one", SPEC)
    assert [len(text) for text in said(response)] == [8_000_000, 1]
    assert (response["metadata"]["overlong_lines"], len(raw(session)) > 34_000_000) == ("1", True)


def test_a_turn_that_never_stops_writing_fails_at_its_limit(session):
    response = valid(session.turn("while True: say('x' * 3_000_000)", "one", SPEC))
    assert (response["error"]["code"], len(response["output"])) == ("record_full", 11)


@pytest.mark.soak
def test_a_swarm_of_parts_values_or_calls_is_bounded(session):
    swarm = """
emit(type="message", content=["p"] * 50_000); emit(type="message", content=[[]] * 300_000)
say("," * 300_000); emit(type="function_call", id="x", call_id="c", name="n")
emit(type="reasoning", id="x_cut")
for n in range(30_000): call(n)
"""
    response = valid(session.turn(swarm, "one", SPEC))
    parts, commas = response["output"][:2]
    assert (len(parts["content"]), commas["content"][0]["text"]) == (17, "," * 300_000)
    assert (response["metadata"]["overlong_lines"], response["error"]["code"]) == (
        "1",
        "record_full",
    )


def test_binary_output_is_cut_to_fit(session):
    response = session.turn("sys.stdout.write('\\0' * 6_000_000)", "one", SPEC)
    assert (response["status"], response["output"][0]["status"]) == ("completed", "incomplete")


def test_links_and_pipes_that_a_harness_leaves_lead_nowhere(any_node, agent):
    outside = any_node.account.file(any_node.workspace() / "file", "safe")
    plant = f"""
for place in ("/workspace", "/home/agent"):
    os.mkfifo(place + "/.claude"); os.symlink("{outside}", place + "/.size")
    os.symlink("{outside.parent}", place + "/turns"); os.symlink("/", place + "/.codex")
    open(place + "/huge", "w").truncate(1 << 40); open(place + "/real", "w").write("x" * 999_999)
"""
    session = any_node.client.session(agent, "s")
    statuses = [session.turn(each, "one", SPEC)["status"] for each in (plant, "say('again')")]
    session.delete()
    assert statuses == ["completed"] * 2
    assert ([*outside.parent.iterdir()], outside.read_text()) == ([outside], "safe")


def test_a_torn_line_loses_that_line_alone(node, session, agent):
    whole = [session.turn(f"say('{n}'); call(1)", "one", SPEC) for n in range(4)]
    files = sorted((node.volume / "agents" / agent / "sessions/s/turns").glob("*.jsonl"))
    files[0].write_bytes(files[0].read_bytes() + b'{"item": {"ty')
    files[1].write_bytes(files[1].read_bytes()[:-9])
    files[3].write_bytes(files[3].read_bytes()[:9])
    first, second, third = map(valid_turn, session.history().turns)
    assert (first, third) == (whole[0], whole[2])
    assert (second["status"], second["output"][:2]) == ("incomplete", whole[1]["output"])
    assert session.turn("pass", "one", SPEC)["previous_response_id"] == third["id"]


def test_a_full_volume_fails_the_turn_and_damages_nothing(root):
    with (
        mounted(root, "tmpfs", "size=8m") as disk,
        Node(root, {"state_dir": str(disk), "volume": {"min_free": 1}}) as node,
    ):
        session = node.client.session("a", "s")
        first = session.turn("say('first')", "one", SPEC)
        fill(disk / "ballast")
        with pytest.raises((VolumeFullError, AuditError), match=r"is full|No space"):
            session.turn("say('refused')", "one", SPEC)
        with (disk / "ballast").open("r+b") as ballast:
            ballast.truncate(ballast.seek(0, 2) - 65536)
        session.start("say('kept'); until('/tmp/go'); say('x' * 100_000)", "one", SPEC)
        first_item(session)
        node.client.sandbox(node.client.sandboxes()[0].id).exec(["touch", "/tmp/go"])
        failed = valid(session.wait())
        assert (failed["status"], said(failed)) == ("failed", ["kept"])
        assert failed["error"]["code"] in ("volume_full", "disk_full")
        (disk / "ballast").unlink()
        assert kinds(session.turn("say('on')", "one", SPEC)) == ["message"]
        turns = [*map(valid_turn, session.history().turns)]
        assert (turns[0], [*map(said, turns)]) == (first, [["first"], ["kept"], ["on"]])


KEYS = [
    "content",
    "role",
    "summary",
    "call_id",
    "name",
    "arguments",
    "output",
    "id",
    "status",
    "text",
]
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "x", "user", "in_progress"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=4,
)
TYPES = st.sampled_from(["message", "reasoning", "function_call", "function_call_output"])
USUAL = {"content": "x", "call_id": "c", "name": "n", "output": "o"}


@given(TYPES, st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_whatever_is_taken_for_an_item_is_valid(kind, fields):
    assert items.from_untrusted({"type": kind, **USUAL})
    if item := items.from_untrusted({"type": kind, **USUAL, **fields}):
        response = responses.new_response("r", None, "m", 0, {})
        valid(response | {"output": [{"id": items.new_id(item["type"])} | item]})
