"""What a node depends on fails. It refuses or waits, harms no one else, and recovers by itself."""

import contextlib
import resource
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model.errors import NodeagentError, NodeFullError
from tests.conftest import CONFIG
from tests.rigs import disks
from tests.rigs.holdings import holdings_at_rest
from tests.rigs.network import Resolver, fresh_network, serve_address
from tests.rigs.nodes import PATIENCE, POOL, Node, eventually, first_output
from tests.rigs.origins import RawOrigin, WebOrigin

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


def attempt(work):
    """Its result, or an error that names a cause."""
    try:
        return work()
    except NodeagentError as error:
        if error.reason == "INTERNAL":
            raise
        return error


@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_volume_that_takes_no_writes(root, fault):
    with disks.mounted(root, "tmpfs", "size=8m") as disk:
        config = POOL | {"state_dir": str(disk / "state"), "audit": {"rotate": "1Ki"}}
        with Node(root, config) as node:
            live = node.client.launch(["sh", "-c", "echo; sleep 999"])
            node.sh("echo kept >file", agent="a")
            with _refusing_writes(disk, fault):
                tries = [lambda: node.sh("echo lost >file", agent="b"), lambda: node.sh("true")]
                eventually(lambda: isinstance(attempt(tries[1]), NodeagentError))
                tries.append(lambda: node.client.set_agent("c", {}))
                tries.append(lambda: node.sh("true", agent="a", session="s"))
                for work in tries:
                    assert isinstance(attempt(work), NodeagentError)
                assert live.stop(0).outcome.reason == "stopped"
            assert node.sh("cat file", agent="a", session="s").stdout == b"kept\n"
            assert [row["reason"] for row in node.rows("teardown", sandbox=live.id)] == ["stopped"]
            assert node.client.verify_audit().problems == ()


@contextlib.contextmanager
def _refusing_writes(disk, fault):
    if fault == "full":
        disks.fill(disk / "filler")
        yield
        (disk / "filler").unlink()
    else:  # Over it, since a filesystem with a file open for writing cannot be made read-only.
        subprocess.run(["mount", "--bind", "-o", "ro", disk, disk], check=True)
        yield
        subprocess.run(["umount", "--lazy", disk], check=True)


@contextlib.contextmanager
def descriptors_left(process, count):
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + count, limits[1]))
    yield
    process.rlimit(resource.RLIMIT_NOFILE, limits)


def test_a_supervisor_near_its_last_descriptor_starts_nothing_and_ends_what_runs(root):
    with Node(root, POOL) as node:
        live = node.client.launch(["sleep", "999"], agent="a", session="s")
        with descriptors_left(node.supervisor, 30):
            for work in (lambda: node.sh("true"), lambda: live.exec(["true"])):
                with pytest.raises(NodeFullError, match="open files"):
                    work()
            assert live.stop().outcome.reason == "stopped"
        assert node.sh("true", agent="a", session="s").exit_code == 0


def test_a_disk_limit_still_holds_after_a_measurement_had_no_descriptors(root):
    fill = "head -c 32M /dev/zero >big; sleep 999"
    with Node(root, {}) as node:
        live = node.client.launch(spec={"limits": {"disk": "8Mi"}}, agent="a")
        with descriptors_left(node.supervisor, -25):
            time.sleep(3)  # The first measurement is due after two seconds.
        attempt(lambda: live.exec(["timeout", "20", "sh", "-c", fill]))
        assert "over the disk limit" in live.stop(0).outcome.message


def test_a_supervisor_that_runs_out_of_descriptors_at_any_moment(root, origin, dice, rounds):
    fetch, spec, refusals = ["curl", "-sf", origin.url()], origin.spec(), 0
    with (
        ThreadPoolExecutor() as pool,
        Node(root, CONFIG | POOL | {"volume": {"lease": "1s"}}) as node,
    ):
        live = node.client.launch(spec=spec)
        works = [
            lambda: node.client.run(fetch, spec),
            lambda: node.client.run(fetch, spec, agent="a", session="s"),
            lambda: live.exec(fetch),
        ]
        assert [work().exit_code for work in works] == [0, 0, 0]
        before = holdings_at_rest(node)
        for _ in range(rounds(600, 60)):
            calls = [pool.submit(attempt, work) for work in works]
            time.sleep(dice.uniform(0, 0.06))
            with descriptors_left(node.supervisor, dice.randrange(-25, 3)):
                time.sleep(dice.uniform(0, 0.03))
            refusals += sum(isinstance(call.result(PATIENCE), NodeagentError) for call in calls)
        assert refusals
        eventually(lambda: [getattr(attempt(work), "exit_code", 1) for work in works] == [0, 0, 0])
        assert holdings_at_rest(node) == before
        assert node.client.verify_audit().problems == ()


def test_a_proxy_that_runs_out_of_descriptors(root, origin):
    hog = 'for fd in {10..259}; do eval "exec $fd<>/dev/tcp/api.test/$0"; done; echo; sleep 999'
    with Node(root, CONFIG, before=["prlimit", "--nofile=300"]) as node:
        hogging = node.client.launch(["bash", "-c", hog, f"{origin.port}"], origin.spec())
        first_output(hogging)
        eventually(lambda: origin.connections > 50)
        fetch = node.client.launch(["curl", "-sf", origin.url()], origin.spec())
        time.sleep(0.5)
        hogging.stop(0)
        assert b"GET" in first_output(fetch)
        assert node.metrics()["nodeagent_proxy_restarts_total",] == 0


def test_a_resolver_that_hangs(root):
    with fresh_network():
        serve_address("10.20.0.5")
        resolver, origin = (
            Resolver({"quick.test": ["10.20.0.5"]}, root.directory()),
            WebOrigin("0.0.0.0"),
        )
        resolver.ignores = ".slow.test"
        node = Node(root, {"network": {"private": ["10.20.0.0/16"]}}, before=resolver.before)
    with origin, node:
        asking = [
            "curl",
            "-iZ",
            "--parallel-immediate",
            "--no-progress-meter",
            origin.url("a[1-40].slow.test"),
        ]
        stuck = [node.client.launch(asking, origin.spec("*.slow.test")) for _ in range(10)]
        eventually(lambda: len(resolver.asked) >= 80)
        assert node.out(f"curl -sf -m 5 {origin.url('quick.test')}", origin.spec("quick.test"))
        for sandbox in stuck:
            assert sandbox.stop(0).outcome.reason == "stopped"


def test_an_upstream_proxy_that_hangs(root, origin):
    released = threading.Event()
    with RawOrigin(lambda _: released.wait()) as upstream:
        site = {"upstream": f"http://127.0.0.1:{upstream.port}", "direct": ["api.test"]}
        with Node(root, {"network": CONFIG["network"] | site}) as node:
            node.sh("true")
            before = holdings_at_rest(node)
            asking = ["curl", "-si", origin.url("other.test")]
            stuck = [node.client.launch(asking, origin.spec("other.test")) for _ in range(2)]
            eventually(lambda: upstream.connections == 2)
            assert node.out(f"curl -sf {origin.url()}", origin.spec())
            stuck[1].stop(0)
            released.set()
            assert b"502 Bad Gateway: " in first_output(stuck[0])
            stuck[0].wait()
            assert (holdings_at_rest(node), origin.connections) == (before, 1)


def test_a_proxy_that_hangs_is_replaced_and_the_log_says_why(root, origin):
    with Node(root, CONFIG) as node, ThreadPoolExecutor() as threads:
        users = [node.client.launch(spec=origin.spec()) for _ in range(2)]
        for sandbox in users:
            assert sandbox.exec(["curl", "-sf", origin.url()]).exit_code == 0
        (hung := node.proxy).suspend()
        ended = threads.map(lambda sandbox: sandbox.stop(0).outcome.reason, users)
        assert list(ended) == ["stopped", "stopped"]
        assert node.out(f"curl -sf {origin.url()}", origin.spec())
        assert not hung.is_running()
        assert node.log.count("killing the proxy, since it did not answer within 20 s") == 1


def test_clients_that_never_read(root):
    with Node(root, {"retention": {"output": "1Mi"}}) as node:
        node.sh("true")
        before, size = holdings_at_rest(node), node.supervisor.memory_info().rss
        talker = node.client.launch(["head", "-c", "200M", "/dev/zero"])
        idle = node.client.launch()
        streams = [talker.attach(), node.client.watch(), node.client.audit(follow=True)]
        streams += [idle.stream(["yes"]), *(node.client.stream(["yes"]) for _ in range(4))]
        for stream in streams:
            next(stream)
        assert talker.wait().outcome.exit_code == 0
        assert node.out("echo heard") == "heard"
        assert node.supervisor.memory_info().rss - size < 40e6
        assert node.client.halt("a drill") == 5
        for stream in streams:
            stream.close()
        eventually(lambda: holdings_at_rest(node)["processes"] == before["processes"])
