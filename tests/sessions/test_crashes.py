import contextlib
import threading

import pytest

from nodeagent.model.errors import UnavailableError
from tests.rigs.nodes import Node
from tests.sessions.conftest import SPEC, valid_event, valid_turn

WORK = "for n in range(20): call(n); time.sleep(0.003); answer(n); say('x' * 3000 * n)"


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_no_acknowledged_item_is_lost_to_a_sigkill(root, dice, rounds):
    kills, acknowledged = rounds(100, 30), {}
    with Node(root, {"volume": {"lease": "1h"}}) as node:
        for _ in range(kills):
            session = node.client.session("a", "s")
            # After a number of events, so that it falls within the turn on any machine.
            after_events, delay = dice.randrange(-40, 240), dice.random()
            killer = threading.Timer(delay * (0.1 if after_events < 0 else 0.01), node.process.kill)
            if after_events < 0:
                killer.start()
            with contextlib.suppress(UnavailableError):
                told = acknowledged[session.start(WORK, "one", SPEC).id] = []
                for event in map(valid_event, session.events()):
                    if event["sequence_number"] == after_events:
                        killer.start()
                    if event["type"] == "response.output_item.done":
                        told.append(event["item"])
            killer.join()
            node.crash()
        session, stored, up_to = node.client.session("a", "s"), [], kills
        while up_to:
            page = session.history(up_to=up_to)
            stored, up_to = [*map(valid_turn, page.turns), *stored], page.earlier
        assert session.turn("pass", "one", SPEC)["status"] == "completed"
    outputs = {response["id"]: response["output"] for response in stored}
    assert any(acknowledged.values())
    assert [key for key, told in acknowledged.items() if outputs[key][: len(told)] != told] == []
    assert [each["previous_response_id"] for each in stored] == [None, *outputs][:-1]
    assert sum(each["status"] == "incomplete" for each in stored) > kills / 6
    for response in stored:
        calls, answers = (
            {item["call_id"] for item in response["output"] if item["type"] == kind}
            for kind in ("function_call", "function_call_output")
        )
        assert (calls, response["status"] != "in_progress") == (answers, True)
