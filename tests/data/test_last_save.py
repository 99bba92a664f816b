"""A woken sandbox that the node ends goes back to its last save, on the terms that it last had."""

import asyncio
import contextlib

from nodeagent import AsyncClient
from nodeagent.model import errors
from nodeagent.model.status import Reason, State
from nodeagent.supervisor.sandbox.limits.calls import MAX_CALLS
from tests.conftest import CONFIG
from tests.rigs.nodes import Node, eventually

SLEEPER = {"hibernate": True}


def test_a_halt_undoes_no_change_of_its_rules_or_its_deadline(root, origin):
    fetch = f"curl -s http://api.test:{origin.port}/"
    with Node(root, CONFIG) as node:
        spec = SLEEPER | {"timeout": "10m", "egress": [{"allow": f"api.test:{origin.port}"}]}
        box = node.client.launch(spec=spec)
        box.hibernate()
        assert [each.allowed for each in box.shell(fetch).egress] == [True]
        box.set_egress([])
        deadline = box.set_timeout("3650d").deadline
        node.client.halt("an emergency")
        node.client.lift("it is over")
        assert (box.info().state, box.info().deadline) == (State.HIBERNATED, deadline)
        assert [each.allowed for each in box.shell(fetch).egress] == [False]
        assert abs((box.info().deadline - deadline).total_seconds()) < 60


def test_it_keeps_its_save_when_it_runs_out_of_memory(node):
    command = "until [ -e go ]; do sleep 0.02; done; exec tail /dev/zero"
    box = node.client.launch(["sh", "-c", command], SLEEPER | {"limits": {"memory": "32Mi"}})
    box.files.write("file", b"kept")
    box.hibernate()
    box.spawn(["sh", "-c", "sleep 0.1; touch go"])
    box.wait()
    assert node.rows("teardown", sandbox=box.id)[-1]["reason"] == Reason.OUT_OF_MEMORY
    assert (box.info().state, box.files.read("file")) == (State.HIBERNATED, b"kept")
    box.stop(0)


async def silence():
    await asyncio.Event().wait()
    yield b""


def test_a_drain_saves_one_that_is_at_its_limit_of_calls(root):
    server = "import socket, time; s = socket.create_server(('', 3000), backlog=999)\n"
    server += "print(flush=True); time.sleep(999)"
    with Node(root, {"drain": "0.1s"}) as node:
        box = node.client.launch(["python3", "-c", server], SLEEPER)
        next(box.attach())
        box.files.write("file", b"kept")

        async def fill_and_drain():
            async def connect():
                with contextlib.suppress(errors.NodeagentError):
                    async for _ in client.sandbox(box.id).connect(3000, silence()):
                        pass

            async with AsyncClient(node.address) as client:
                calls = [asyncio.create_task(connect()) for _ in range(MAX_CALLS)]
                await asyncio.to_thread(eventually, is_full)
                await asyncio.to_thread(node.restart)
                await asyncio.gather(*calls)

        def is_full():
            return len([row for row in node.rows("exec") if "port_forward" in row]) == MAX_CALLS

        asyncio.run(fill_and_drain())
        assert node.client.sandbox(box.id).files.read("file") == b"kept"
