import asyncio
import json
import tracemalloc

import pytest

from nodeagent.model.errors import ConflictError, LimitError
from nodeagent.model.spec import Spec
from nodeagent.model.units import MI
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sessions import handover, items, read_budget, request_index, responses
from nodeagent.supervisor.sessions.following import Follower
from nodeagent.supervisor.sessions.launch import TurnRequest
from nodeagent.supervisor.sessions.record import CUT_OFF, SessionRecord, TurnHeader, TurnReader
from nodeagent.supervisor.volume import journal
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.leases import Leases
from nodeagent.supervisor.volume.liveness import LivenessLock


def test_a_turn_reads_as_ended_only_once_its_session_is_free(tmp_path):
    layout = Layout(tmp_path)
    leases = Leases(LivenessLock(layout.locks), 100)
    record, lease = SessionRecord(layout, leases, "a", "s"), leases.take(layout.lease("a", "s"))
    response = {"id": "resp_1_x", "status": "in_progress", "metadata": {"sandbox": ""}}
    rows = record.begin(1, TurnHeader([], response, {}, lease.claim.name))
    rows.append(journal.encode([{"item": {"type": "message"}}, {"end": {"status": "completed"}}]))
    reader = TurnReader(record, 1).to_the_end()
    assert (reader.has_ended, len(reader.response["output"])) == (False, 1)
    lease.release()
    assert reader.to_the_end().response["status"] == "completed"


@pytest.fixture
def record(tmp_path):
    layout = Layout(tmp_path)
    return SessionRecord(layout, Leases(LivenessLock(layout.locks), 100), "a", "s")


def store(record, number, texts=(), *, request_id="", indexed=False):
    """Writes an ended turn, by default as the first release did."""
    metadata = {"sandbox": "", "harness": "one", "turn": str(number)}
    response = responses.new_response(f"resp_{number}_x", None, "m", 0, metadata)
    prompt = items.message("hello", "user")
    file = record.begin(number, TurnHeader([prompt], response, {}, "", request_id, "", indexed))
    rows = [{"item": items.message(text) | {"id": f"msg_{n}"}} for n, text in enumerate(texts)]
    file.append(journal.encode([*rows, {"end": {"status": "completed"}}]))
    file.close()


def repeated(record, request_id, prompt="hello"):
    request = TurnRequest(
        "a", "s", "one", [items.message(prompt, "user")], Spec(), request_id=request_id
    )
    return (found := request_index.repeated_turn(record, request)) and found.number


def test_the_first_releases_request_ids_are_found_before_and_after_they_are_indexed(record):
    for number in (1, 2, 3):
        store(record, number, request_id=f"r{number}")
    assert [repeated(record, f"r{number}") for number in (1, 2, 3, 4)] == [1, 2, 3, None]
    request_index.catch_up(record)
    store(record, 4, indexed=True)
    assert [repeated(record, f"r{number}") for number in (1, 2, 3, 4)] == [1, 2, 3, None]
    with pytest.raises(ConflictError):
        repeated(record, "r1", "another prompt")


def test_an_id_whose_turn_never_began_is_not_used_up(record):
    request_index.add(record, 1, "failed")
    assert repeated(record, "failed") is None
    request_index.add(record, 1, "started")
    store(record, 1, request_id="started", indexed=True)
    assert (repeated(record, "failed"), repeated(record, "started")) == (None, 1)


def test_finding_a_request_id_reads_two_turns_however_long_the_session(record, monkeypatch):
    for number in range(1, 31):
        request_index.add(record, number, f"r{number}")
        store(record, number, request_id=f"r{number}", indexed=True)
    read, header_of = [], record.header_of
    monkeypatch.setattr(record, "header_of", lambda n: read.append(n) or header_of(n))
    assert (repeated(record, "r3"), read) == (3, [30, 3])


def test_a_follower_holds_little_of_a_large_turn_and_says_when_it_needs_more(record):
    store(record, 1, ["x" * 50_000] * 80 + ["y" * MI] + ["z"] * 3)
    tracemalloc.start()
    try:
        follower, held, large_steps, numbers = Follower(record, "", -1), [], [], []
        while not follower.has_ended:
            if not follower.is_within_step and follower.next_step_size > read_budget.SMALL_READ:
                large_steps.append(follower.next_step_size // MI)
            numbers += [each.sequence_number for each in follower.next_batch(CUT_OFF)]
            if not follower.is_within_step:
                held.append(tracemalloc.get_traced_memory()[0])
        whole = record.turn(1)
        as_a_whole = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert max(held) < MI / 4 < 4 * MI < as_a_whole
    assert large_steps == [1, 4]
    assert numbers == [*range(2 + 6 * 84 + 1)]
    rejoined, batches = Follower(record, "", numbers[-2]), []
    while not rejoined.has_ended:
        batches += rejoined.next_batch(CUT_OFF)
    assert [json.loads(each.json)["response"] for each in batches] == [whole.response]


def test_large_reads_wait_for_their_own_team_alone_and_are_refused_if_it_is_stuck(monkeypatch):
    budget, most = read_budget.ReadBudget(), read_budget.MAX_READING

    async def read(team, size):
        with fair_share.charged_to(team):
            async with budget.holding(size):
                return "read"

    async def use():
        with fair_share.charged_to("red"):
            async with budget.holding(most):
                assert await read("blue", most) == await read("red", 1000) == "read"
                with monkeypatch.context() as patch:
                    patch.setattr(read_budget, "_PATIENCE_SECONDS", 0)
                    with pytest.raises(LimitError, match=f"limit of {most}"):
                        await read("red", MI)
                waiting = asyncio.create_task(read("red", MI))
                await asyncio.sleep(0)
                assert not waiting.done()
        assert await waiting == "read"

    asyncio.run(use())


@pytest.mark.parametrize(("size", "turns_read"), [(1000, 100), (32 * MI, 8)])
def test_a_handover_reads_a_bounded_part_of_turns_that_say_little(record, size, turns_read):
    store(record, 1)
    turn, read = record.turn(1), []
    unseen = handover.UnseenTurns(range(1, 101), lambda n: read.append(n) or turn, lambda _: size)
    assert ("left out" in unseen.before("go on"), len(read)) == (turns_read < 100, turns_read)
