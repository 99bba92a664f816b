"""Whenever a call on a live sandbox is given up, what it began is ended."""

import contextlib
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
MARK_THE_END_OF_INPUT = ["sh", "-c", "read line; : >ended"]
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
def node(request, root):
    with Node(root, BACKENDS[request.param]) as node:
        yield node


@pytest.fixture
def sandbox(node):
    """At the end it must be as it was."""

    def commands():
        return sorted(sandbox.exec(["ps", "-eo", "comm="]).stdout.split())

    def holdings():
        return holdings_at_rest(node) | {"processes": 0}  # gVisor keeps spare ones of its own.

    with node.client.launch(["python3", "-S", "-c", SERVER]) as sandbox:
        first_output(sandbox)
        ran, held = commands(), holdings()
        assert b"python3" in ran
        yield sandbox
        eventually(lambda: commands() == ran and holdings() == held)
        assert commands() == ran


@contextlib.contextmanager
def raw_api(node):
    """The stub, and what makes a stream of requests that does not end."""

    def unfinished(first):
        yield first
        over.wait(PATIENCE)

    over = threading.Event()
    with grpc.insecure_channel(node.address) as channel:
        yield SandboxServiceStub(channel), unfinished
        over.set()


def test_a_command_whose_time_runs_out_as_it_starts_is_killed(sandbox):
    for moment in MOMENTS:
        assert sandbox.exec(SLEEP, timeout=moment).reason == "timeout"


def test_a_start_that_is_given_up_does_not_look_like_the_end_of_input(node, sandbox):
    start = {"id": sandbox.id, "command": MARK_THE_END_OF_INPUT}
    with raw_api(node) as (api, unfinished):
        for milliseconds in range(1, 21):
            request = pb.ExecRequest(start=start | {"timeout": f"{milliseconds}ms"})
            assert [*api.Exec(unfinished(request))][-1].HasField("ended")
    assert sandbox.exec(["ls", "-A"]).stdout == b"large\n"
    sandbox.exec(MARK_THE_END_OF_INPUT)
    assert sandbox.exec(["ls", "-A"]).stdout == b"ended\nlarge\n"


def test_cancelled_calls_leave_no_process_file_or_descriptor(node, sandbox):
    def audited():
        return len(node.rows("exec", sandbox=sandbox.id))

    target, size = {"id": sandbox.id}, {"rows": 24, "columns": 80}
    with raw_api(node) as (api, unfinished):
        for method, first in [
            (api.Exec, pb.ExecRequest(start=target | {"command": SLEEP})),
            (api.Exec, pb.ExecRequest(start=target | {"command": SLEEP, "terminal": size})),
            (api.Upload.future, pb.UploadRequest(target=target | {"path": "cut"}, data=b"a")),
            (api.PortForward, pb.PortForwardRequest(target=target | {"port": 3000})),
            (lambda first: api.Download(next(first)), pb.DownloadRequest(path="large", **target)),
        ]:
            before, call = audited(), method(unfinished(first))
            eventually(lambda before=before: audited() > before)
            assert call.cancel(), call.details()
            for moment in MOMENTS:
                call = method(unfinished(first))
                time.sleep(moment)
                assert call.cancel(), call.details()
    eventually(lambda: sandbox.exec(["ls", "-A"]).stdout == b"large\n")


def test_a_cancelled_upload_ends_though_the_workload_has_stopped_its_process(node, sandbox):
    first = pb.UploadRequest(target={"id": sandbox.id, "path": "cut"}, data=b"a")
    stop = ["sh", "-c", "for pid in $(pgrep -P 1 -x init); do kill -STOP $pid; done; ps -eo s,comm"]
    with raw_api(node) as (api, unfinished):
        call = api.Upload.future(unfinished(first))
        eventually(lambda: b"T init" in sandbox.exec(stop).stdout)
        assert call.cancel(), call.details()
