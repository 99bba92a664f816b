"""The contracts in the proto files, through the generated stubs."""

import contextlib
import json
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from nodeagent.model import errors
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1 import sandbox_pb2_grpc, status_pb2
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node, eventually, first_output

Code = grpc.StatusCode


@pytest.fixture
def channel(node):
    with grpc.insecure_channel(node.address) as opened:
        yield opened


@pytest.fixture
def api(channel):
    return sandbox_pb2_grpc.SandboxServiceStub(channel)


def failure(call, request):
    with pytest.raises(grpc.RpcError) as raised:  # noqa: PT012
        reply = call(request)
        if isinstance(reply, grpc.Call):
            list(reply)
    return raised.value


def test_run_takes_input_and_returns_both_streams(api):
    command = ["sh", "-c", "cat; echo problem >&2; exit 4"]
    reply = api.Run(pb.RunRequest(command=command, stdin=b"\xff\0in"))
    assert (reply.stdout, reply.stderr, reply.truncated) == (b"\xff\0in", b"problem\n", False)
    assert reply.sandbox.outcome == status_pb2.Outcome(reason="REASON_EXITED", exit_code=4)


def test_run_says_when_it_cut_the_output_and_attach_has_the_rest(api):
    reply = api.Run(pb.RunRequest(command=["head", "-c", "3M", "/dev/zero"]))
    assert (len(reply.stdout), reply.truncated) == (1 << 20, True)
    rest = api.Attach(pb.AttachRequest(id=reply.sandbox.id, offset=1 << 20))
    assert sum(len(each.output.data) for each in rest) == 2 << 20


def test_a_retried_launch_starts_nothing_twice(node, api):
    workspace = node.workspace()
    spec = {"workspace": str(workspace)}
    request = pb.LaunchRequest(command=["mktemp", "-p", "."], spec=spec, request_id="once")
    with ThreadPoolExecutor(8) as pool:
        (sandbox_id,) = {reply.sandbox.id for reply in pool.map(api.Launch, [request] * 8)}
    api.Wait(pb.WaitRequest(id=sandbox_id))
    assert api.Launch(request).sandbox.id == sandbox_id
    assert len(list(workspace.iterdir())) == 1
    request.command.append("-u")
    assert failure(api.Launch, request).code() is Code.ALREADY_EXISTS


def test_a_failed_launch_does_not_use_up_its_request_id(api):
    refused = pb.LaunchRequest(spec={"limits": {"memory": "999Ti"}}, request_id="again")
    assert failure(api.Launch, refused).code() is Code.PERMISSION_DENIED
    assert api.Launch(pb.LaunchRequest(request_id="again")).sandbox.id


def test_a_cancelled_run_stops_unless_it_has_a_request_id(node, api):
    command = ["sh", "-c", "echo first; until [ -e go ]; do sleep 0.05; done; echo second"]
    sandboxes = []
    for request_id in ("", "kept"):
        call = api.Run.future(request := pb.RunRequest(command=command, request_id=request_id))
        sandboxes.append(node.client.sandbox(eventually(node.client.sandboxes)[0].id))
        first_output(sandboxes[-1])
        call.cancel()
        assert sandboxes[0].wait().outcome.message == "its caller went away"
    sandboxes[1].exec(["touch", "go"])
    assert api.Run(request).stdout == b"first\nsecond\n"


def test_stop_is_repeatable_and_can_be_hastened(node, api):
    sandbox = node.client.launch(["sh", "-c", "trap '' TERM; echo; sleep 1000"])
    first_output(sandbox)
    slow = api.Stop.future(pb.StopRequest(id=sandbox.id, grace_seconds=3000))
    eventually(lambda: sandbox.info().state == "stopping")
    with pytest.raises(errors.SandboxStateError, match="is stopping"):
        sandbox.exec(["true"])
    assert sandbox.stop(0) == sandbox.stop() == sandbox.wait()
    assert slow.result().sandbox.outcome.exit_code == 137
    finished = node.sh("exit 9").id
    assert node.client.sandbox(finished).stop().outcome.reason == "exited"


def test_signal_reaches_the_command_and_says_when_there_is_none(node):
    sandbox = node.client.launch(["sh", "-c", "trap 'exit 42' USR1; echo; sleep 1000 & wait"])
    first_output(sandbox)
    with pytest.raises(errors.InvalidInputError):
        sandbox.signal(0)
    sandbox.signal(10)
    assert sandbox.wait().outcome.exit_code == 42
    with pytest.raises(errors.SandboxStateError, match="no running command"):
        sandbox.signal(10)


def test_list_is_paged_oldest_first(node, api):
    ended = node.sh("true").id
    live = [node.client.launch().id for _ in range(3)]
    first = api.List(pb.ListRequest(page_size=2))
    second = api.List(pb.ListRequest(page_size=2, page_token=first.next_page_token))
    assert [each.id for each in (*first.sandboxes, *second.sandboxes)] == live
    assert (len(first.sandboxes), second.next_page_token) == (2, "")
    assert [each.id for each in node.client.sandboxes(all=True)][-4:] == [ended, *live]


def test_watch_gives_the_present_and_then_every_change(node):
    present = node.client.launch()
    with contextlib.closing(node.client.watch()) as events:
        assert next(events).id == present.id
        result = node.sh("curl -s a.test")
        seen = [next(events) for _ in range(4)]
    assert {event.id for event in seen} == {result.id}
    steps = [event.sandbox.state if event.sandbox else event.verdict.host for event in seen]
    assert steps == ["starting", "running", "a.test", "ended"]
    assert [event.sandbox.state for event in node.client.watch(result.id)] == ["ended"]


def test_the_plan_is_what_a_launch_sets_up(node):
    spec = {"env": {"A": "b"}, "mounts": [{"path": node.workspace(), "at": "/data"}]}
    known = len(node.client.sandboxes(all=True))
    plan = node.client.plan(["env"], spec)
    assert len(node.client.sandboxes(all=True)) == known
    with node.client.launch(spec=spec) as sandbox:
        env = sandbox.exec(["env"]).stdout.decode().splitlines()
        rows = map(str.split, sandbox.read_file("/proc/mounts").decode().splitlines())
        assert all(sandbox.read_file(path).decode() == text for path, text in plan.files.items())
        assert sandbox.info().limits == plan.limits
    assert dict(line.split("=", 1) for line in env) == plan.env
    writable = {at: options.startswith("rw") for _, at, _, options, *_ in rows}
    planned = {each.at: each.writable for each in plan.mounts if each.kind not in ("link", "proc")}
    assert ("/etc/passwd" in plan.files, planned["/data"]) == (True, False)
    assert planned.items() <= writable.items()
    assert all(at == "/" or at.startswith(("/proc", "/sys", *planned)) for at in writable)


def test_a_field_that_the_node_does_not_know_is_refused(api):
    start = pb.RunStart(command=["true"])
    start.spec.MergeFromString(b"\xb8\x3e\x01")
    assert failure(api.Launch, pb.LaunchRequest(spec=start.spec)).code() is Code.UNIMPLEMENTED
    streamed = iter([pb.RunStreamRequest(start=start)])
    assert failure(api.RunStream, streamed).code() is Code.UNIMPLEMENTED


def test_a_profile_never_weakens_its_tier_or_passes_min_tier(root, node):
    with pytest.raises(errors.RefusedError, match="nested would weaken the standard tier"):
        node.sh("true", {"tier": "standard", "profile": "nested"})
    with Node(root, {"min_tier": "standard"}) as strict:
        assert strict.sh("true").exit_code == 0
        for spec in ({"profile": "nested"}, {"tier": "trusted"}):
            with pytest.raises(errors.RefusedError, match="below this node's min_tier"):
                strict.sh("true", spec)
    with Node(root, {"defaults": {"tier": "standard"}}) as explicit:
        assert explicit.sh("true", {"tier": "trusted"}).isolation.profile == "nested"
        with pytest.raises(errors.RefusedError, match="ask for the trusted tier"):
            explicit.sh("true", {"profile": "nested"})


def test_an_error_carries_its_reason_and_its_field(api):
    error = failure(api.Launch, pb.LaunchRequest(spec={"limits": {"memory": "lots"}}))
    info, fault = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    details = rpc_status.from_call(error).details
    assert details[0].Unpack(info)
    assert details[1].Unpack(fault)
    assert (error.code(), info.domain) == (Code.INVALID_ARGUMENT, "nodeagent")
    assert fault.field_violations[0].field == "limits.memory"


@pytest.mark.parametrize(
    ("method", "request_", "code"),
    [
        ("Get", pb.GetRequest(id="x" * 100_000), Code.NOT_FOUND),
        ("Stop", pb.StopRequest(id="gone"), Code.NOT_FOUND),
        ("Stop", pb.StopRequest(grace_seconds=float("nan")), Code.INVALID_ARGUMENT),
        ("Attach", pb.AttachRequest(id="gone"), Code.NOT_FOUND),
        ("Run", pb.RunRequest(), Code.INVALID_ARGUMENT),
        ("Run", pb.RunRequest(command=["a\0b"]), Code.INVALID_ARGUMENT),
        ("Launch", pb.LaunchRequest(spec={"workspace": "relative"}), Code.INVALID_ARGUMENT),
        ("Launch", pb.LaunchRequest(spec={"profile": "../default"}), Code.INVALID_ARGUMENT),
        ("Launch", pb.LaunchRequest(spec={"profile": ""}), Code.INVALID_ARGUMENT),
        ("Launch", pb.LaunchRequest(spec={"limits": {"pids": 0}}), Code.INVALID_ARGUMENT),
        ("Launch", pb.LaunchRequest(request_id="x" * 129), Code.INVALID_ARGUMENT),
        ("Exec", [pb.ExecRequest(stdin=b"no start")], Code.INVALID_ARGUMENT),
        ("RunStream", [], Code.INVALID_ARGUMENT),
        ("RunStream", [pb.RunStreamRequest(start={"command": ["cat"]})] * 2, Code.INVALID_ARGUMENT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_status(api, method, request_, code):
    sent = iter(request_) if isinstance(request_, list) else request_
    assert failure(getattr(api, method), sent).code() is code


def test_a_full_node_answers_resource_exhausted_and_forgets_the_oldest(root):
    config = {"ceilings": {"sandboxes": 1}, "retention": {"ended": 2}}
    with Node(root, config) as node, grpc.insecure_channel(node.address) as channel:
        ids = [node.sh("true").id for _ in range(3)]
        assert [info.id for info in node.client.sandboxes(all=True)] == ids[1:]
        launch = sandbox_pb2_grpc.SandboxServiceStub(channel).Launch
        launch(pb.LaunchRequest())
        assert failure(launch, pb.LaunchRequest()).code() is Code.RESOURCE_EXHAUSTED


def test_health_answers_during_a_long_job_and_a_large_delete(node, channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    node.client.launch(["sh", "-c", "while :; do :; done"])
    sandbox = node.client.launch()
    assert sandbox.exec(["sh", "-c", "seq 200000 | xargs touch"]).exit_code == 0
    with ThreadPoolExecutor() as pool:
        stopping, answers = pool.submit(sandbox.stop), []
        while not stopping.done():
            answers.append(check(health_pb2.HealthCheckRequest()).status)
    assert set(answers) == {health_pb2.HealthCheckResponse.SERVING}


def test_only_its_owner_may_use_the_socket(root, user):
    directory = user.directory()
    path = directory / "roots.sock"
    with Node(root, {}, socket=path) as node:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert "Permission denied" in user.cli("--address", node.address, "ls").stderr
        assert node.cli("ls").returncode == 0


def test_a_second_node_does_not_take_a_socket_or_destroy_a_file(root, node):
    precious = root.file(root.directory() / "file", "kept")
    for path, words in ((node.socket, "another node"), (precious, "other than a socket")):
        refused = root.cli("--address", f"unix:{path}", "serve")
        assert (refused.returncode, words in refused.stderr) == (1, True)
    assert precious.read_text() == "kept"
    with socket.socket(socket.AF_UNIX) as probe:
        assert probe.connect_ex(str(node.socket)) == 0


def test_grpcurl_works_with_no_proto_file(node):
    need_program("grpcurl")

    def grpcurl(*words, data=None):
        flags = ["-plaintext", *(["-d", json.dumps(data)] if data else [])]
        command = ["grpcurl", *flags, f"unix://{node.socket}", *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert "nodeagent.v1.SandboxService" in grpcurl("list").stdout
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check").stdout
    run = {"command": ["echo", "hi"], "spec": {"limits": {"memory": "64Mi"}}}
    reply = json.loads(grpcurl("nodeagent.v1.SandboxService/Run", data=run).stdout)
    assert (reply["stdout"], reply["sandbox"]["outcome"]) == ("aGkK", {"reason": "REASON_EXITED"})
    refused = grpcurl("nodeagent.v1.SandboxService/Run", data=run | {"session": "s"})
    assert '"reason": "INVALID_INPUT"' in refused.stderr
