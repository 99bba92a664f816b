"""The audit trail when it is huge, when its readers misbehave, and when its node is killed."""

import contextlib
import itertools
import json
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import grpc
import pytest

from nodeagent.model.errors import NodeagentError
from nodeagent.model.governance import EVENT_PREFIX
from nodeagent.model.units import MI
from nodeagent.supervisor.audit.chain import Chain, timestamp
from nodeagent.v1 import audit_pb2, audit_pb2_grpc
from tests.rigs.nodes import Node, eventually
from tests.rigs.volumes import leftovers

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]


def add_rows(node, count):
    """Adds a closed chain, and returns its size."""
    when = timestamp(datetime.now(UTC))
    row = {"time": when, "event": f"{EVENT_PREFIX}exec", "sandbox": "", "agent": "old"}
    chain = Chain(node.volume / "audit", "")
    size = sum(map(len, chain.write(deque([row | {"command": ["x" * 200]}] * count), 10**12)))
    chain.close()
    return size


def bytes_read_by(node):
    return node.supervisor.io_counters().read_chars


def read_once_at_rest(node):
    def look():
        before = bytes_read_by(node)
        time.sleep(0.5)
        return (after := bytes_read_by(node)) - before < 50_000 and after

    return eventually(look)


def test_scans_hold_up_no_launch_and_end_with_their_calls(root, rounds):
    with Node(root, {}) as node, grpc.insecure_channel(node.address) as channel:
        size, api = (
            add_rows(node, rounds(1_000_000, 100_000)),
            audit_pb2_grpc.AuditServiceStub(channel),
        )
        node.sh("true", agent="quiet")
        at_first = bytes_read_by(node)
        # Every line has these bytes, so each must be decoded, and none is wanted.
        request = audit_pb2.ReadAuditRequest(filter={"sandbox": "old"})
        calls = [api.ReadAudit(request) for _ in range(32)]
        calls += (api.VerifyAudit.future(audit_pb2.VerifyAuditRequest()) for _ in range(16))
        eventually(lambda: bytes_read_by(node) > at_first + 2 * MI)
        assert node.sh("true", agent="quiet").exit_code == 0
        assert not any(call.done() for call in calls)
        for call in calls:
            call.cancel()
        assert read_once_at_rest(node) - at_first < 16 * size  # To the end, it would be 48 times.
        assert len(node.rows("launch", agent="quiet")) == 2


def test_followers_that_never_read_take_little_memory_and_idle_ones_no_work(root, rounds):
    options = [("grpc.http2.bdp_probe", 0)]  # So that this process does not take it all instead.
    with Node(root, {}) as node, grpc.insecure_channel(node.address, options) as channel:
        add_rows(node, 2_000)
        api, count = audit_pb2_grpc.AuditServiceStub(channel), rounds(1000, 100)
        assert len(node.rows()) == 2_000
        memory = node.supervisor.memory_info().rss
        stuck = [api.ReadAudit(audit_pb2.ReadAuditRequest(follow=True)) for _ in range(count)]
        request = audit_pb2.ReadAuditRequest(follow=True, filter={"agent": "new"})
        idle = [api.ReadAudit(request) for _ in range(20)]
        read_once_at_rest(node)
        assert node.supervisor.memory_info().rss - memory < 20 * MI + count * 64 * 1024
        result = node.sh("true", agent="new")
        assert {json.loads(next(each).rows[0])["sandbox"] for each in idle} == {result.id}
        assert not any(call.done() for call in stuck)


def test_after_kills_at_any_moment_each_version_has_one_row_and_each_row_a_version(
    root, dice, rounds
):
    def change_until_lost(client, agent):
        with contextlib.suppress(NodeagentError):
            for pids in itertools.cycle([50, 60]):  # It tightens and loosens by turns.
                client.set_agent(agent, {"limits": {"pids": pids}}, reason="a soak")

    with ThreadPoolExecutor(8) as threads, Node(root, {}) as node:
        interrupted = 0
        for round_ in range(rounds(100, 3)):
            agents = [f"a{round_}-{n}" for n in range(8)]
            calls = [threads.submit(change_until_lost, node.client, each) for each in agents]
            eventually((node.volume / "agents" / agents[0] / "policy/00000002.json").exists)
            time.sleep(dice.uniform(0, 0.05))
            node.process.kill()
            node.process.wait()
            [call.result() for call in calls]
            interrupted += len([*node.volume.glob("intents/*")])
            node.crash()
        voids = {(row["agent"], row["voids"]["time"]) for row in node.rows("fail")}
        rows = [
            row for row in node.rows("config.update") if (row["agent"], row["time"]) not in voids
        ]
        stored = [
            (path.parts[-3], int(path.stem)) for path in node.volume.glob("*/*/policy/*.json")
        ]
        assert Counter((row["agent"], row["version"]) for row in rows) == Counter(stored)
        assert interrupted, "no kill landed in a change"
        assert leftovers(node) == []
        assert node.client.verify_audit().problems == ()
