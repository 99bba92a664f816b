"""What one team's calls may hold, and how the supervisor's time is shared."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import grpc
import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nodeagent.ipc.proxy import Traffic
from nodeagent.model import errors
from nodeagent.model.hosts import split_port
from nodeagent.model.pausing import checkpoint
from nodeagent.model.status import Verdict
from nodeagent.model.units import MI
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.egress.record import in_pieces
from nodeagent.v1 import audit_pb2, audit_pb2_grpc, sandbox_pb2_grpc
from nodeagent.v1 import sandbox_pb2 as pb
from tests.rigs.nodes import Node, eventually
from tests.rigs.overrides import with_overrides
from tests.rigs.teams import TeamsNode

Code = grpc.StatusCode
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]


@contextlib.contextmanager
def stub_of(node, team):
    with node.channel(node.authority.for_client(f"{team}.test")) as channel:
        yield sandbox_pb2_grpc.SandboxServiceStub(channel)


def refusals(calls, count):
    """Waits for that many of the calls to be refused, and returns what they were told."""
    eventually(lambda: sum(each.done() for each in calls) >= count)
    ended = [each for each in calls if each.done()]
    assert [each.code() for each in ended] == [Code.RESOURCE_EXHAUSTED] * count
    return " ".join({each.details() for each in ended})


def test_large_requests_and_watchers_are_bounded_for_each_team(site):
    with stub_of(site, "red") as red, stub_of(site, "blue") as blue:
        large = pb.RunRequest(command=["sleep", "999"], agent="red-1", stdin=bytes(3 * MI))
        runs = [red.Run.future(large) for _ in range(23)]
        assert "limit of 64Mi in the requests" in refusals(runs, 2)
        large.agent, large.command[1] = "blue-1", "0"
        assert blue.Run(large).sandbox.outcome.exit_code == 0
        watches = [red.Watch(pb.WatchRequest()) for _ in range(64)]
        assert all(next(each).id for each in watches)
        with pytest.raises(grpc.RpcError, match="limit of 64 calls that watch every sandbox"):
            next(red.Watch(pb.WatchRequest()))
        one = pb.WatchRequest(id=site.red.sandboxes()[0].id)
        watches = [red.Watch(one) for _ in range(64)]
        assert all(next(each).id for each in watches)
        with pytest.raises(grpc.RpcError, match="limit of 64 calls that watch this sandbox"):
            next(red.Watch(one))
        site.blue.launch(agent="blue-1")
        assert next(blue.Watch(pb.WatchRequest())).sandbox.team == "blue"


def test_followers_that_never_read_are_bounded_and_those_that_read_are_not(root):
    async def follow_all(count):
        async def follow():
            return sum([len(each.output.data) async for each in stub.Attach(request)])

        async with grpc.aio.insecure_channel(node.address) as channel:
            stub, request = sandbox_pb2_grpc.SandboxServiceStub(channel), pb.AttachRequest(id=short)
            return await asyncio.gather(*(follow() for _ in range(count)))

    def is_refused(agent):
        try:
            return not [*node.client.sandbox(printed[agent]).attach()]
        except errors.LimitError as error:
            return "128 streams with data that is not being read" in str(error)

    with TeamsNode(root) as node:
        printed = {a: node.sh("head -c 200k /dev/zero", agent=a).id for a in ("red-1", "blue-1")}
        short = printed["red-1"]
        assert asyncio.run(follow_all(300)) == [200 * 1024] * 300
        long = node.sh("head -c 8M /dev/zero", agent="red-1").id
        before = node.supervisor.memory_info().rss
        with grpc.insecure_channel(node.address, SMALL_WINDOW) as channel:
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)
            unread = [stub.Attach(pb.AttachRequest(id=long)) for _ in range(1000)]
            eventually(lambda: is_refused("red-1"))
            assert not is_refused("blue-1")
            assert node.supervisor.memory_info().rss - before < 100e6
            del unread
        assert eventually(lambda: node.cli("logs", short).returncode == 0)


def test_with_no_teams_slow_readers_take_little_memory_and_none_is_refused(root):
    def is_crowded():
        pieces = [each.data for each in short.attach() if hasattr(each, "data")]
        assert b"".join(pieces).split() == [b"%d" % n for n in range(1, 20_001)]
        return max(map(len, pieces)) == 4096

    with Node(root, {}) as node, grpc.insecure_channel(node.address, SMALL_WINDOW) as channel:
        stub, live = sandbox_pb2_grpc.SandboxServiceStub(channel), node.client.launch()
        short, long = node.client.sandbox(node.sh("seq 20000").id), node.sh("seq 150000")
        before = node.supervisor.memory_info().rss
        assert not is_crowded()
        slow = [stub.Attach(pb.AttachRequest(id=long.id)) for _ in range(1000)]
        eventually(is_crowded)
        first = [next(each).output.data for each in slow]
        assert node.supervisor.memory_info().rss - before < 120e6
        assert live.read_file("/etc/hosts")
        assert first[-1] + b"".join(each.output.data for each in slow[-1]) == long.stdout
        watches = [stub.Watch(pb.WatchRequest()) for _ in range(100)]
        assert {next(each).id for each in watches} == {live.id}


def test_connections_over_tcp_leave_the_sandboxes_their_descriptors(root):
    def is_served():
        with node.as_caller("blue.test") as late, contextlib.suppress(errors.UnavailableError):
            return late.describe()

    with TeamsNode(root, before=["prlimit", "--nofile=600"]) as node:
        assert node.blue.run(["true"], agent="blue-1").exit_code == 0
        with contextlib.ExitStack() as held:
            address = split_port(node.tcp)
            *_, last = (held.enter_context(socket.create_connection(address)) for _ in range(600))
            assert last.recv(1) == b""
            assert node.blue.run(["true"], agent="blue-1").exit_code == 0
            assert node.sh("true").exit_code == 0
        eventually(is_served)


def test_health_and_a_halt_do_not_wait_for_a_plan_that_never_ends(root):
    hang = "import threading, nodeagent.supervisor.node.launch_planner as planner\n"
    hang += "real = planner.make_plan\n"
    hang += "def plan(workload, *rest):\n"
    hang += "    if len(workload.spec.egress or ()) > 1000: print('hung', flush=True)\n"
    hang += "    while len(workload.spec.egress or ()) > 1000 and not done.exists(): pass\n"
    hang += "    return real(workload, *rest)\n"
    hang += f"import pathlib; done = pathlib.Path({str(done := root.directory() / 'done')!r})\n"
    hang += "planner.make_plan = plan\n"
    *python, program = with_overrides({})
    rules = [{"allow": "api.test", "paths": [f"/{n}"]} for n in range(7700)]
    with TeamsNode(root, before=[*python, hang + program], volume={"lease": "2s"}) as node:
        held = node.blue.launch(agent="blue-1", session="s")
        # Its rules must pass through its team's thread once it first uses the proxy.
        looking = ["sh", "-c", "until [ -e go ]; do sleep 0.05; done; getent hosts api.test"]
        node.red.launch(looking, {"egress": rules[:900]}, agent="red-1")
        planning = threading.Thread(
            target=node.red.plan, args=[["true"], {"egress": rules}], kwargs={"agent": "red-1"}
        )
        planning.start()
        try:
            eventually(lambda: "hung" in node.log)
            (node.volume / "agents/red-1/workspace/go").touch()
            assert held.exec(["sleep", "3"]).exit_code == 0
            assert node.blue.plan(["true"], {"egress": rules[:500]}, agent="blue-1").egress
            with grpc.insecure_channel(node.address) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert (health.status, node.client.halt("a test")) == (health.SERVING, 2)
            assert planning.is_alive()
        finally:
            done.touch()
            planning.join()


@pytest.mark.parametrize(
    ("other", "least", "most"), [("absent", 0, 0), ("heavier", 0, 0), ("lighter", 0.6, 0.72)]
)
def test_a_busy_account_gives_way_to_a_lighter_one_but_not_all_the_time(
    monkeypatch, other, least, most
):
    clock = SimpleNamespace(now=1000.0, held=0.0)

    def sleep(seconds):
        clock.now += seconds
        clock.held += seconds

    def work():
        for _ in range(10_000):
            clock.now += 0.001
            if other != "absent":
                accounts["other"].begin_call(1 if other == "heavier" else 1e-6)
            checkpoint()

    clock.monotonic, clock.sleep = lambda: clock.now, sleep
    clock.thread_time = lambda: clock.now - clock.held
    accounts = {name: fair_share.Account(name) for name in ("busy", "other")}
    monkeypatch.setattr(fair_share, "time", clock)
    monkeypatch.setattr(fair_share, "_accounts", accounts)
    accounts["busy"].is_metered = True
    with accounts["other"].launching() if other == "lighter" else contextlib.nullcontext():
        asyncio.run(accounts["busy"].run(work))
    assert least <= clock.held / (clock.now - 1000) <= most


def test_a_large_report_of_the_proxy_is_passed_on_in_pieces_that_add_up():
    verdicts = tuple(Verdict.denial(f"h{n}.test", 0, "no rule") for n in range(100))
    pieces = [*in_pieces(Traffic("id", 7, verdicts, allowed=3, denied=120, sent_bytes=9))]
    assert max(len(each.verdicts) for each in pieces) == 16
    assert tuple(verdict for each in pieces for verdict in each.verdicts) == verdicts
    assert all(each.denied == len(each.verdicts) for each in pieces[:-1])
    assert [
        sum(getattr(each, name) for each in pieces) for name in ("allowed", "denied", "sent_bytes")
    ] == [3, 120, 9]


def test_a_proxys_report_does_not_queue_behind_its_teams_calls(monkeypatch):
    """An answer that follows it would be so late that the proxy would be killed as hung."""

    async def calls_served_meanwhile():
        link = ProxyLink(Mock(), Mock(), Mock(), contextlib.nullcontext(), (), is_cut=False)
        with fair_share.charged_to("busy", is_metered=True):
            fair_share.charge(1000)
            calls = [asyncio.create_task(fair_share.turn()) for _ in range(1000)]
            await link._pass_on(Traffic("id", 0, verdicts, denied=100))
        return sum(each.done() for each in calls)

    monkeypatch.setattr(fair_share, "_accounts", {})
    verdicts = tuple(Verdict.denial(f"h{n}.test", 0, "no rule") for n in range(100))
    assert 0 < asyncio.run(calls_served_meanwhile()) < 100


def test_a_bad_timestamp_or_text_that_is_not_utf8_is_an_invalid_argument(node):
    def code_of(call):
        with pytest.raises(grpc.RpcError) as raised:
            call()
        return raised.value.code(), raised.value.details()

    def read(**stamp):
        request = audit_pb2.ReadAuditRequest(filter={"since": Timestamp(**stamp)})
        return [*audit_pb2_grpc.AuditServiceStub(channel).ReadAudit(request)]

    with grpc.insecure_channel(node.address) as channel:
        assert read(seconds=2**35) == []
        for stamp in ({"seconds": 2**62}, {"seconds": -(2**40)}, {"nanos": -5}):
            code, text = code_of(lambda: read(**stamp))  # noqa: B023
            assert (code, text.startswith("since: ")) == (Code.INVALID_ARGUMENT, True)
        service = "/nodeagent.v1.SandboxService"
        get = pb.GetRequest(id="ab").SerializeToString()
        start = pb.ExecRequest(start={"id": "ab", "command": ["true"]}).SerializeToString()
        for text, expected in ((b"ab", Code.NOT_FOUND), (b"\xff\xfe", Code.INVALID_ARGUMENT)):
            unary = channel.unary_unary(f"{service}/Get")
            stream = channel.stream_stream(f"{service}/Exec")(iter([start.replace(b"ab", text)]))
            assert code_of(lambda: unary(get.replace(b"ab", text)))[0] == expected  # noqa: B023
            assert code_of(stream.__next__)[0] == expected
    assert "Traceback" not in node.log
