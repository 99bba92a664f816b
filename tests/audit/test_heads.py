"""A chain's head, whose file may be slow to replace."""

import asyncio
import threading

from nodeagent.model.config import Audit
from nodeagent.supervisor.audit.chain import Chain, head_of
from nodeagent.supervisor.audit.trail import Trail
from tests.rigs.nodes import PATIENCE


def test_rows_do_not_wait_for_the_head_and_the_last_head_names_the_last_row(tmp_path):
    has_begun, may_end = threading.Event(), threading.Event()

    class Slow(Chain):
        def write_head(self, head):
            if head:
                has_begun.set()
                may_end.wait()
            super().write_head(head)

    async def record(chain):
        trail = Trail(chain, "node", Audit)
        try:
            await trail.record("exec", actor="first").synced()
            assert has_begun.wait(PATIENCE)
            await trail.record("exec", actor="second").synced()
            assert head_of(tmp_path, chain.id) is None
        finally:
            may_end.set()
            await trail.close()

    asyncio.run(record(chain := Slow(tmp_path, "")))
    assert head_of(tmp_path, chain.id).last.seq == 2
