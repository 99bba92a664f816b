"""Text in deltas, and the events that a follower gets for it."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.supervisor.sessions import items, streaming
from nodeagent.supervisor.sessions.events import ItemEvents
from nodeagent.supervisor.sessions.harnesses.base import Delta
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, kinds, said, valid, valid_event

CALL, THINKS, END = items.call("c", "tool", {}), Delta("reasoning", "hm"), None


def events_for(*news):
    made, events = streaming.ItemRows(), ItemEvents()
    rows = []
    for each in news:
        if isinstance(each, dict):
            rows += made.add_item(json.loads(json.dumps(each)))
        else:
            rows += made.add_delta(each) if each else made.close()
    rows = json.loads(json.dumps([*rows, *made.close()]))
    return [valid_event({"sequence_number": 0} | e) for row in rows for e in events.of(row)]


def deltas_in(events):
    return [each["delta"] for each in events if each["type"].endswith("text.delta")]


def texts_in(events):
    done = (each["item"] for each in events if each["type"] == "response.output_item.done")
    return ["".join(part["text"] for part in items.streamed_parts(item)) for item in done]


def text(words, name=""):
    return Delta("message", words, name)


def whole(words, name=None):
    return items.message(words) | ({"id": name} if name else {})


@pytest.mark.parametrize(
    ("news", "deltas", "texts"),
    [
        ([text("a"), text(" b")], ["a", " b"], ["a b"]),
        ([text("a"), whole("a")], ["a"], ["a"]),
        ([text("a"), whole("a b")], ["a", " b"], ["a b"]),
        ([text("a\n"), whole("a")], ["a\n"], ["a\n"]),
        ([text("a"), whole("b")], ["a", "b"], ["a", "b"]),
        ([text("a", "m"), whole("bcd", "m")], ["a"], ["bcd"]),
        ([text("a", "m"), text("b", "n")], ["a", "b"], ["a", "b"]),
        ([Delta("reasoning", "hm"), text("a")], ["hm", "a"], ["hm", "a"]),
        ([text("a", "m"), whole("ab", "n")], ["a", "ab"], ["a", "ab"]),
        ([text("a"), END, whole("a")], ["a"], ["a"]),
        ([text("a"), END, whole("ab")], ["a", "ab"], ["a", "ab"]),
        ([THINKS, text("a"), items.reasoning("hm"), whole("a")], ["hm", "a"], ["hm", "a"]),
        ([THINKS, items.from_untrusted({"type": "reasoning", "content": ["hm"]})], ["hm"], ["hm"]),
        ([text("a"), CALL, whole("a")], ["a", "a"], ["a", "", "a"]),
        ([text("a", "m"), CALL, whole("a", "m")], ["a"], ["a", ""]),
        ([text("a", "m"), CALL, text("b", "m"), whole("abc", "m")], [*"abc"], ["a", "", "bc"]),
    ],
)
def test_text_is_recorded_once_however_it_comes(news, deltas, texts):
    events = events_for(*news)
    assert (deltas_in(events), texts_in(events)) == (deltas, texts)


_WORDS, _NAMES = st.sampled_from(["", "a", "ab", " "]), st.sampled_from(["", "m", "n"])
_KINDS = st.sampled_from(["message", "reasoning"])


@given(
    st.lists(
        st.builds(Delta, _KINDS, _WORDS, _NAMES)
        | st.builds(whole, _WORDS, _NAMES)
        | st.builds(items.reasoning, _WORDS)
        | st.sampled_from([CALL, END])
    )
)
def test_each_item_is_added_and_done_before_the_next(news):
    by_index = itertools.groupby(events_for(*news), lambda event: event["output_index"])
    ids = set()
    for number, (index, group) in enumerate(by_index):
        first, *within, last = group
        assert (index, first["type"][-5:], last["type"]) == (
            number,
            "added",
            "response.output_item.done",
        )
        assert {first["item"]["id"], *(each["item_id"] for each in within)} == {last["item"]["id"]}
        assert last["item"]["id"] not in ids
        ids.add(last["item"]["id"])


def test_past_the_bound_on_deltas_the_rest_comes_at_once(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_DELTAS", 2)
    assert deltas_in(events_for(*map(text, "abcd"))) == ["a", "b", "cd"]


def test_the_events_of_whole_items_are_those_of_the_first_release():
    events = events_for(items.reasoning("hm"), whole("a"), CALL)
    assert [each["type"].removeprefix("response.") for each in events] == [
        *("output_item.added", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        "output_item.done",
    ]


def test_a_word_arrives_before_the_next_is_written_and_a_rejoin_is_exact(node, agent):
    session, seen = node.client.session(agent, "s"), []
    prompt = "delta('hm', 'reasoning')\nfor word in 'abc': delta(word); until(word)"
    session.start(prompt, "one", SPEC)
    for event in map(valid_event, session.events()):
        seen.append(event)
        if event["type"] == "response.output_text.delta":
            node.client.workspace(agent).write(event["delta"], b"")
    response = valid(seen[-1]["response"])
    assert (deltas_in(seen), kinds(response)) == (["hm", *"abc"], ["reasoning", "message"])
    assert (response["status"], said(response)) == ("completed", ["abc"])
    for number in range(len(seen) - 1):
        assert [*session.events(starting_after=number)] == seen[number + 1 :]


def test_text_that_a_failure_cuts_off_is_kept_as_incomplete(node, agent):
    response = valid(node.client.session(agent, "s").turn("delta('a'); exit(3)", "one", SPEC))
    assert (response["output"][0]["status"], said(response)) == ("incomplete", ["a"])


def test_a_crash_keeps_the_words_so_far_and_the_numbers_of_their_events(root):
    with Node(root, {}) as node:
        session = node.client.session("a", "s")
        session.start("delta('a'); delta('b'); time.sleep(999)", "one", SPEC)
        before = [*itertools.islice(session.events(), 6)]
        assert deltas_in(before) == ["a", "b"]
        node.crash()
        after = [*map(valid_event, node.client.session("a", "s").events())]
    assert (after[:6], deltas_in(after), texts_in(after)) == (before, ["a", "b"], ["ab"])
    response = valid(after[-1]["response"])
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "incomplete")
