"""Whenever a call on a live sandbox is given up, what it began is ended."""

import threading
import time

import grpc
import pytest

from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub
from tests.rigs.holdings import holdings_at_rest
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output
from tests.tiers.conftest import BACKENDS

MOMENTS = [0.001 * 1.5**step for step in range(13)]
"""Seconds, from before a command has started until after, on either backend."""

SLEEP = ["sleep", "999"]
SERVER = """
import socket
listener = socket.create_server(("127.0.0.1", 3000))
open("large", "wb").truncate(1 << 26)
print(flush=True)
while True:
    with listener.accept()[0] as peer:
        peer.recv(1)
"""


@pytest.fixture(scope="module", params=["bubblewrap", "gvisor"])
def serving(request, root):
    with Node(root, BACKENDS[request.param]) as node:
        first_output(sandbox := node.client.launch(["python3", "-S", "-c", SERVER]))
        yield node, sandbox


def commands_in(sandbox):
    return sorted(sandbox.exec(["ps", "-eo", "comm="]).stdout.split())


def descriptors_of(node):
    """gVisor keeps spare processes of its own."""
    return holdings_at_rest(node) | {"processes": 0}


def test_a_command_whose_time_runs_out_as_it_starts_is_killed(serving):
    _, sandbox = serving
    before = commands_in(sandbox)
    assert b"python3" in before
    for moment in MOMENTS:
        assert sandbox.exec(SLEEP, timeout=moment).reason == "timeout"
    eventually(lambda: commands_in(sandbox) == before)


def test_cancelled_calls_leave_no_process_file_or_descriptor(serving):
    def unfinished(first):
        yield first
        over.wait(PATIENCE)

    node, sandbox = serving
    over, target, size = threading.Event(), {"id": sandbox.id}, {"rows": 24, "columns": 80}
    commands, descriptors = commands_in(sandbox), descriptors_of(node)
    with grpc.insecure_channel(node.address) as channel:
        api = SandboxServiceStub(channel)
        calls = [
            (api.Exec, pb.ExecRequest(start=target | {"command": SLEEP})),
            (api.Exec, pb.ExecRequest(start=target | {"command": SLEEP, "terminal": size})),
            (api.Upload.future, pb.UploadRequest(target=target | {"path": "cut"}, data=b"a")),
            (api.PortForward, pb.PortForwardRequest(target=target | {"port": 3000})),
            (lambda first: api.Download(next(first)), pb.DownloadRequest(path="large", **target)),
        ]
        for moment in MOMENTS:
            for method, first in calls:
                call = method(unfinished(first))
                time.sleep(moment)
                assert call.cancel(), call.details()
        over.set()
    eventually(lambda: commands_in(sandbox) == commands)
    assert sandbox.exec(["ls", "-A"]).stdout == b"large\n"
    eventually(lambda: descriptors_of(node) == descriptors)
    assert {"upload", "download", "port_forward", "command"} <= set().union(*node.rows("exec"))
