"""A sandbox with no command, which lasts as long as the call that holds it."""

import contextlib

import grpc
import pytest

from nodeagent.model.status import Reason
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub


def test_a_held_sandbox_takes_commands_and_ends_with_its_stream(node):
    with contextlib.closing(node.client.hold({"env": {"A": "1"}})) as events:
        info = next(events)
        sandbox = node.client.sandbox(info.id)
        assert (info.command, sandbox.shell("echo $A").stdout) == ((), b"1\n")
    assert sandbox.wait().outcome.reason is Reason.STOPPED


def test_the_stream_tells_of_verdicts_and_of_the_end(node):
    events = node.client.hold()
    sandbox = node.client.sandbox(next(events).id)
    sandbox.shell("curl -s http://other.test/")
    sandbox.set_timeout("1ms")
    verdict, ended = events
    assert (verdict.host, ended.outcome.reason) == ("other.test", Reason.TIMEOUT)


@pytest.mark.parametrize("more", [{"command": ["true"]}, {"terminal": pb.TerminalSize()}])
def test_no_command_goes_with_neither_a_command_nor_a_terminal(node, more):
    request = pb.RunStreamRequest(start=pb.RunStart(no_command=True, **more))
    with grpc.insecure_channel(node.address) as channel:
        responses = SandboxServiceStub(channel).RunStream(iter([request]))
        with pytest.raises(grpc.RpcError, match="does not go with a command or a terminal"):
            next(responses)
