"""What a node still answers while its volume does not. tests/nfs has a real stall."""

import pytest

from nodeagent.model.errors import IncompleteError
from tests.rigs.breakpoints import Breakpoint
from tests.rigs.nodes import Node


def test_a_stalled_volume_leaves_a_list_with_the_live_sandboxes_and_says_what_is_missing(root):
    stall = Breakpoint(root, "nodeagent.supervisor.volume_steps.step")
    stall.hold(False)
    with Node(root, {}, before=stall.before) as node:
        asleep, live = node.client.launch(spec={"hibernate": True}), node.client.launch()
        asleep.hibernate()
        stall.hold(True)
        with pytest.raises(IncompleteError, match="hibernated sandboxes are missing") as raised:
            node.client.sandboxes()
        assert [each.id for each in raised.value.partial] == [live.id]
        shown = node.cli("ls")
        assert live.id in shown.stdout
        assert "its volume has stalled" in shown.stderr
        stall.hold(False)
        assert [each.id for each in node.client.sandboxes()] == [asleep.id, live.id]
