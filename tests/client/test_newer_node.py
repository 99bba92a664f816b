"""Both clients and the command line, against a fake node that sends enum values newer than they."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent import AsyncClient, Client
from nodeagent.model.errors import InvalidInputError, UnsupportedError
from nodeagent.model.plan import MountKind
from nodeagent.model.spec import HarnessKind, Tier
from nodeagent.model.status import Cause, Decision, Output, Reason, State, Stream
from nodeagent.model.wire import ACCEPTS_UNKNOWN_ENUMS
from nodeagent.v1 import agent_pb2, agent_pb2_grpc, sandbox_pb2_grpc
from nodeagent.v1 import sandbox_pb2 as pb
from tests.rigs.accounts import NODEAGENT

NEW = 99
VERDICT = {"verdict": NEW, "cause": NEW, "host": "a.test", "port": 443, "reason": "it is held"}
OUTCOME = {"reason": NEW, "exit_code": 3, "message": "it was evicted"}
BOUNDARY = {"isolation": {"backend": "microvm"}, "limits": {"memory_bytes": 2**30}}
LIVE = {"id": "new", "state": NEW, "created": {"seconds": 1}, **BOUNDARY}
ENDED = LIVE | {"state": "STATE_ENDED", "outcome": OUTCOME, "egress": [VERDICT]}
EVENTS = [
    {"output": {"stream": "STREAM_STDOUT", "data": b"known"}},
    {"output": {"stream": NEW, "data": b"aside", "offset": 5}},
    {"verdict": VERDICT},
    {},  # A new kind of event looks like this.
]


class NewerNode(
    sandbox_pb2_grpc.SandboxServiceServicer,
    agent_pb2_grpc.AgentServiceServicer,
    grpc.ServerInterceptor,
):
    def __init__(self, address):
        self.address = address
        self.accepted = {}
        """Whether each method's calls all said that they accept unknown values."""

    def intercept_service(self, continuation, call):
        name = call.method.rpartition("/")[2]
        says_so = ACCEPTS_UNKNOWN_ENUMS in map(tuple, call.invocation_metadata)
        self.accepted[name] = self.accepted.get(name, True) and says_so
        return continuation(call)

    def cli(self, *arguments):
        command = [NODEAGENT, "--address", self.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def RunStream(self, requests, context):
        for event in ({"started": LIVE}, *EVENTS, {"ended": ENDED}):
            yield pb.RunStreamResponse(**event)

    def Exec(self, requests, context):
        for event in ({"started": {}}, *EVENTS, {"ended": OUTCOME | {"message": ""}}):
            yield pb.ExecResponse(**event)

    def List(self, request, context):
        return pb.ListResponse(sandboxes=[LIVE, ENDED])

    def Watch(self, request, context):
        yield pb.WatchResponse(id="new", sandbox=LIVE)

    def Plan(self, request, context):
        return pb.PlanResponse(plan={"mounts": [{"kind": NEW, "at": "/new"}], **BOUNDARY})

    def GetAgent(self, request, context):
        harnesses = {"new": {"kind": "other"}, "old": {"kind": "codex"}}
        spec = {"tier": "microvm", "timeout": "1m", "harnesses": harnesses}
        return agent_pb2.GetAgentResponse(policy={"agent": "a", "spec": spec})


@pytest.fixture
def newer(tmp_path):
    node = NewerNode(f"unix:{tmp_path}/s")
    server = grpc.server(ThreadPoolExecutor(2), interceptors=[node])
    sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(node, server)
    agent_pb2_grpc.add_AgentServiceServicer_to_server(node, server)
    server.add_insecure_port(node.address)
    server.start()
    yield node
    server.stop(None).wait()


@pytest.fixture(params=["blocking", "asyncio"])
def ask(request, newer):
    """Makes a call with one of the two clients, and reads a stream into a list."""

    def blocking(call):
        with Client(newer.address) as client:
            made = call(client)
            return [*made] if hasattr(made, "__next__") else made

    async def asynchronous(call):
        async with AsyncClient(newer.address) as client:
            made = call(client)
            return [each async for each in made] if hasattr(made, "__anext__") else await made

    return blocking if request.param == "blocking" else lambda call: asyncio.run(asynchronous(call))


def test_an_unknown_reason_keeps_its_exit_code_and_an_unknown_verdict_is_no_allow(ask):
    for call in (lambda c: c.run(["x"]), lambda c: c.sandbox("new").exec(["x"])):
        result = ask(call)
        assert (result.reason, result.exit_code) == (Reason.UNKNOWN, 3)
        assert (result.stdout, result.stderr, result.truncated) == (b"known", b"", False)
        (verdict,) = result.egress
        assert (verdict.verdict, verdict.cause) == (Decision.UNKNOWN, Cause.UNKNOWN)
        assert (verdict.allowed, verdict.reason) == (False, "it is held")


def test_unknown_states_streams_and_mounts_arrive_beside_the_known(ask):
    assert [each.state for each in ask(lambda c: c.sandboxes())] == [State.UNKNOWN, State.ENDED]
    assert ask(lambda c: c.watch())[0].sandbox.state is State.UNKNOWN
    outputs = (each for each in ask(lambda c: c.stream(["x"])) if isinstance(each, Output))
    assert [each.stream for each in outputs] == [Stream.STDOUT, Stream.UNKNOWN]
    assert ask(lambda c: c.plan()).mounts[0].kind is MountKind.UNKNOWN


def test_a_policy_with_an_unknown_tier_can_be_read_but_not_sent_back(ask, newer):
    spec = ask(lambda c: c.agent("a")).spec
    assert (spec.tier, spec.timeout) == (Tier.UNKNOWN, 60)
    kinds = {name: each.kind for name, each in spec.harnesses.items()}
    assert kinds == {"new": HarnessKind.UNKNOWN, "old": HarnessKind.CODEX}
    with pytest.raises(InvalidInputError, match=r"Tier\.UNKNOWN .* upgrade this client"):
        ask(lambda c: c.set_agent("a", spec))
    assert "SetAgent" not in newer.accepted


def test_every_kind_of_call_says_that_it_accepts_unknown_values(ask, newer, tmp_path):
    ask(lambda c: c.run(["x"]))
    ask(lambda c: c.sandbox("new").exec(["x"], stdin=b"input"))
    ask(lambda c: c.plan())
    ask(lambda c: c.watch())
    (archive := tmp_path / "archive").touch()
    with pytest.raises(UnsupportedError):
        ask(lambda c: c.sandbox("new").write_file("a", b""))
    with pytest.raises(UnsupportedError):
        ask(lambda c: c.import_image(archive, "a"))
    called = ("RunStream", "Exec", "Plan", "Watch", "Upload", "ImportImage")
    assert newer.accepted == dict.fromkeys(called, True)


def test_the_command_line_shows_what_it_can(newer):
    ran = newer.cli("run", "--", "x")
    assert (ran.returncode, ran.stdout) == (3, "known")
    assert ran.stderr.splitlines() == [
        "asidenodeagent: an unknown verdict on a.test:443: it is held",
        "nodeagent: it was evicted",
    ]
    assert "the command ended (reason: unknown)" in newer.cli("exec", "new", "--", "x").stderr
    assert json.loads(newer.cli("run", "--json", "--", "x").stdout)["reason"] == "unknown"
    _, live, ended = newer.cli("ls").stdout.splitlines()
    assert (live.split()[2], ended.split()[2:4]) == ("unknown", ["unknown", "(3)"])
    assert "/new (unknown, read-only)" in newer.cli("plan").stdout
    assert "tier: unknown" in newer.cli("agent", "get", "a").stdout
    assert set(newer.accepted.values()) == {True}
