"""What a large turn, and those who read it, cost the supervisor."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent.model.units import MI
from nodeagent.v1 import session_pb2 as pb
from nodeagent.v1.session_pb2_grpc import SessionServiceStub
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, first_item, said

pytestmark = pytest.mark.soak


@pytest.fixture
def own_node(root):
    with Node(root, {}) as node:
        yield node


def test_followers_of_a_large_turn_do_not_each_hold_it(own_node, rounds):
    followers, size = rounds(100, 8), 8 * MI
    session = own_node.client.session("a", "s")
    work = f"for _ in range(80): call(0); emit(type='reasoning', summary='x' * {size // 80})"
    session.start(f"{work}\nsay('written'); until('go')", "one", SPEC)
    first_item(session)
    request = pb.FollowTurnRequest(agent="a", session="s", starting_after=2 + 80 * 6)
    with grpc.insecure_channel(own_node.address) as channel, contextlib.ExitStack() as stack:

        def follow_to_the_latest_item():
            stack.callback((call := SessionServiceStub(channel).FollowTurn(request)).cancel)
            assert "written" in next(each.json for each in call if each.type.endswith("text.done"))

        follow_to_the_latest_item()
        before = own_node.supervisor.memory_info().rss
        for _ in range(followers):
            follow_to_the_latest_item()
        assert own_node.supervisor.memory_info().rss - before < followers * size / 8
    own_node.sh("touch go", agent="a")
    assert len(session.wait()["output"]) == 161


def test_more_readers_of_a_large_turn_than_the_budget_holds_are_all_served(own_node, rounds):
    session = own_node.client.session("a", "s")
    response = session.turn("for _ in range(25): say('x' * 2**20)", "one", SPEC)
    assert len(said(response)) == 25
    with ThreadPoolExecutor(6) as pool:
        for _ in range(rounds(5, 1)):
            pages = [pool.submit(session.history) for _ in range(3)] + [pool.submit(session.cancel)]
            assert pages.pop().result() == response
            assert all(each.result().turns[0].response == response for each in pages)


def test_a_flood_of_output_is_parsed_off_the_event_loop(own_node):
    def seconds():
        threads = {each.id: each.user_time + each.system_time for each in supervisor.threads()}
        return threads[supervisor.pid], sum(threads.values())

    supervisor, session = own_node.supervisor, own_node.client.session("a", "s")
    session.turn("pass", "one", SPEC)
    loop_before, all_before = seconds()
    assert session.turn("print('{}\\n' * 300_000)", "one", SPEC)["status"] == "completed"
    loop_after, all_after = seconds()
    assert loop_after - loop_before < (all_after - all_before) / 3
