"""How soon a halt ends the egress of 200 sandboxes, each with a connection open."""

import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import Row
from benchmarks.nodes import served

SANDBOXES, HALTS, TARGET_MS = 200, 5, 250
TALK = "exec 3<>/dev/tcp/api.test/$0; read -u 3"


def halt(directory, rounds):
    with (
        served(directory, network={"hosts": {"api.test": "127.0.0.1"}}) as node,
        socket.create_server(("127.0.0.1", 0)) as origin,
    ):
        times = [_one_halt(node.client, origin) for _ in range(HALTS)]
    work = f"halt of {SANDBOXES} connected sandboxes"
    yield Row(work, times, "the target", [TARGET_MS], 1)


def _one_halt(node, origin):
    port = origin.getsockname()[1]
    with selectors.DefaultSelector() as connections, ThreadPoolExecutor(1) as pool:
        for _ in range(SANDBOXES):
            node.launch(
                ["bash", "-c", TALK, f"{port}"], {"egress": [{"allow": f"api.test:{port}"}]}
            )
            connections.register(origin.accept()[0], selectors.EVENT_READ)
        time.sleep(1)
        assert not connections.select(0)
        began, halting = time.perf_counter(), pool.submit(node.halt, "a benchmark")
        while connections.get_map():
            for key, _ in connections.select():
                connections.unregister(key.fileobj).fileobj.close()
        taken = time.perf_counter() - began
        assert halting.result() == SANDBOXES
    node.lift("it is over")
    return 1000 * taken
