"""Many launches, ending in every way. Each gets its due, and the node ends as it began."""

import contextlib
import json
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from nodeagent import Client
from nodeagent.v1 import sandbox_pb2, sandbox_pb2_grpc
from tests.conftest import CONFIG
from tests.rigs.holdings import holdings_at_rest
from tests.rigs.nodes import POOL, Node, eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

STOPPED = {"stopped"}


class Launches:
    """Each way to launch takes a tag for the command, and returns the reasons that may end it."""

    def __init__(self, node, origin):
        self.node, self.origin = node, origin

    def run(self, tag, script, reason, code, spec=None, **options):
        result = self.node.client.run(["bash", "-c", script, tag], spec, **options)
        assert (result.reason, result.exit_code) == (reason, code), result
        return {reason}

    def exits(self, tag, chance):
        code = int(chance * 100)
        return self.run(tag, f"echo $0; exit {code}", "exited", code)

    def leaves_a_daemon(self, tag, _):
        return self.run(tag, "setsid sleep 999 &", "exited", 0)

    def keeps_a_workspace(self, tag, chance):
        return self.run(tag, "echo $0 >last", "exited", 0, agent=f"agent-{int(chance * 4)}")

    def reads_input(self, tag, _):
        return self.run(tag, "exit $(wc -c)", "exited", 7, stdin=iter([b"abc", b"defg"]))

    def kills_itself(self, tag, _):
        return self.run(tag, "kill -9 $$", "signaled", 137)

    def runs_out_of_memory(self, tag, _):
        return self.run(
            tag, "exec tail /dev/zero", "out_of_memory", 137, {"limits": {"memory": "16Mi"}}
        )

    def times_out(self, tag, chance):
        return self.run(tag, "exec sleep 999", "timeout", 124, {"timeout": 0.001 + chance / 20})

    def fetches(self, tag, _):
        script = f"""
            exec 3<>/dev/tcp/api.test/{self.origin.port}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3
            read -u 3 _ status _; [ $status = 200 ] && ! (: </dev/tcp/other.test/80)
        """
        return self.run(tag, script, "exited", 0, self.origin.spec())

    def is_not_found(self, tag, _):
        assert self.node.client.run(["absent", tag]).exit_code == 127
        return {"failed_to_start"}

    def is_stopped(self, tag, chance):
        sandbox = self.node.client.launch(_sleeping(tag))
        assert sandbox.exec(["sh", "-c", "exit 3"]).exit_code == 3
        assert sandbox.stop(0 if chance < 0.5 else 60).outcome.reason == "stopped"
        return STOPPED

    def is_dropped(self, tag, _):
        with contextlib.closing(self.node.client.stream(_sleeping(tag))) as events:
            next(events)
        return STOPPED

    def is_cancelled(self, tag, chance):
        """At any moment, so perhaps before the node has heard of it."""
        with grpc.insecure_channel(self.node.address) as channel:
            run = sandbox_pb2_grpc.SandboxServiceStub(channel).Run
            call = run.future(sandbox_pb2.RunRequest(command=_sleeping(tag)))
            time.sleep(chance / 10)
            assert call.cancel()
        return STOPPED | {None}

    def loses_its_client(self, tag, _):
        with _cable(self.node, tag) as (address, cut), Client(address) as client:
            next(events := client.stream(_sleeping(tag)))
            cut()
            events.close()
        return STOPPED


def _sleeping(tag):
    return ["sh", "-c", "exec sleep 999", tag]


@contextlib.contextmanager
def _cable(node, tag):
    """A way to the node that can be cut, with no word to either end."""
    ends, path = [], node.directory / tag

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                ends.extend([near := listener.accept()[0], far := socket.socket(socket.AF_UNIX)])
                far.connect(str(node.socket))
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=carry, args=pair).start()

    def cut():
        for end in (listener, *ends):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve).start()
        try:
            yield f"unix:{path}", cut
        finally:
            cut()
            path.unlink()


WAYS = [name for name in vars(Launches) if not name.startswith("_") and name != "run"]


def memory(node):
    return sum(each.memory_info().rss for each in (node.supervisor, node.launcher, node.proxy))


def test_every_launch_gets_its_status_and_its_rows_and_leaves_nothing(root, origin, dice, rounds):
    count, expected, sizes = rounds(10_000, 600), {}, []
    config = CONFIG | POOL | {"retention": {"ended": 50}}
    with ThreadPoolExecutor(8) as threads, Node(root, config) as node:
        launches = Launches(node, origin)
        launches.run("first", "true", "exited", 0)
        before = holdings_at_rest(node), node.metrics().keys()
        for quarter in range(4):
            chosen = {f"tag-{quarter}-{n}": dice.choice(WAYS) for n in range(count // 4)}
            for tag, way in chosen.items():
                expected[tag] = way, threads.submit(getattr(launches, way), tag, dice.random())
            for tag in chosen:
                expected[tag][1].result()
            eventually(lambda: not node.client.sandboxes())
            sizes.append(memory(node))
        assert (holdings_at_rest(node), node.metrics().keys()) == before
        rows, verification = node.rows(), node.client.verify_audit()
    print("MB after each quarter:", json.dumps([round(size / 1e6, 1) for size in sizes]))
    assert sizes[3] - sizes[1] < 6e6
    assert verification.problems == ()
    _check_rows(rows, expected)


def _check_rows(rows, expected):
    by_sandbox, by_tag = defaultdict(list), defaultdict(list)
    for row in rows:
        by_sandbox[row["sandbox"]].append(row)
        if row["event"].endswith("launch"):
            by_tag[row["command"][-1]].append(by_sandbox[row["sandbox"]])
    for tag, (way, reasons) in expected.items():
        (own,) = by_tag[tag] or [[]]
        assert (own[-1]["reason"] if own else None) in reasons.result(), (way, own)
        events = Counter(row["event"].partition(".")[2] for row in own)
        assert events["launch"] == events["teardown"] == bool(own)
        assert events["exec"] == (way == "is_stopped")
        assert bool(events["egress.deny"]) == events["egress.allow"] == (way == "fetches")
