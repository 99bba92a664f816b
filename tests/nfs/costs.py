"""Counts what a node's work costs an NFS server, and prints the figures of docs/sizing.md.

The counters are the whole server's, so this runs by itself, as `./dev test nfs costs`.
"""

import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import time
from collections import Counter, deque
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import grpc
import pytest

from nodeagent.model.governance import EVENT_PREFIX
from nodeagent.supervisor.audit.chain import Chain, timestamp
from nodeagent.v1.node_pb2 import DescribeRequest as Question
from nodeagent.v1.node_pb2_grpc import NodeServiceStub
from tests.nfs.conftest import harness
from tests.rigs.nfs import Server
from tests.rigs.nodes import Node
from tests.rigs.overrides import with_overrides

pytestmark = pytest.mark.timeout(3600)

MANY, FEW = 100, 10
SETTLING_SECONDS, WINDOW_SECONDS = 15, 30
QUIET_SECONDS = 2.5
HARNESS = harness("say hello")
_NEVER = 10**7
WITHOUT_POLLS = with_overrides(
    {
        f"nodeagent.supervisor.{name}": _NEVER
        for name in (
            "agent_data.expiry._LONGEST_PAUSE",
            "governance.polling._HALT_SECONDS",
            "governance.polling._POLICY_SECONDS",
            "governance.polling._RECOVERY_SECONDS",
            "governance.polling._UPKEEP_SECONDS",
            "startup_data._PURGE_SECONDS",
            "audit.trail._HEARTBEAT_SECONDS",
        )
    }
    | {"nodeagent.supervisor.storage.space_watch.SpaceWatch._poll": mock.DEFAULT}
)
"""With them, the count for a piece of work would depend on how long the guest takes over it."""


@pytest.fixture
def _left_empty():
    """The suite's two nodes must not start."""


@pytest.fixture
def server(root):
    with Server(root, squashes_root=True) as made:
        made.machine()
        yield made


def start(server, name, before=(), lease="15s"):
    """Starts a node on a new mount, so that it has nothing cached."""
    (machine,), root = server.machines, server.account
    config = {"state_dir": str(machine.mount()), "cache_dir": str(root.directory())}
    config["volume"] = {"shared": True, "lease": lease}
    config["teams"] = {"crew": {"agents": ["crew-*"], "quota": {"disk": "100Gi"}}}
    return Node(root, config, [*machine.before, *before], {"NODEAGENT_NODE_NAME": name})


def show(what, cost, divisor=1):
    figures = (cost["requests"], cost["changes"], cost["bytes"] / 1000)
    print(f"\n| {what} |", *(f"{each / divisor:.1f} |" for each in figures), end="", flush=True)


def minus(cost, other):
    return Counter({name: cost[name] - other[name] for name in ("requests", "changes", "bytes")})


def rate_of(server, window=WINDOW_SECONDS):
    time.sleep(SETTLING_SECONDS)  # What follows a start or a launch is over by then.
    before, began = server.counters(), time.monotonic()
    time.sleep(window)
    cost, seconds = minus(server.counters(), before), time.monotonic() - began
    return Counter({name: amount / seconds for name, amount in cost.items()})


def once_quiet(server):
    """Returns the counters once all that follows in the background is over."""
    last, changed_at = server.counters(), time.monotonic()
    while time.monotonic() - changed_at < QUIET_SECONDS:
        time.sleep(0.2)
        if (now := server.counters())["requests"] != last["requests"]:
            last, changed_at = now, time.monotonic()
    return last


def cost_of(server, work):
    before = server.counters()
    work()
    return minus(once_quiet(server), before)


def usual_cost_of(server, work):
    """Returns the median of three, after one that makes whatever is made only once."""
    costs = [cost_of(server, work) for _ in range(4)][1:]
    return Counter({name: statistics.median(each[name] for each in costs) for name in costs[0]})


def add_other_nodes(server):
    """Writes the chains that so many live nodes on other machines would have."""
    for number in range(MANY):
        chain = Chain(server.disk / "volume/audit", f"{number:032x}-{number:012x}")
        row = {"time": timestamp(datetime.now(UTC)), "event": f"{EVENT_PREFIX}cordon"}
        row |= {"sandbox": "", "agent": "", "actor": "local", "node": f"node-{number}"}
        deque(chain.write(deque([row]), rotate_at=2**20))
        chain.write_head(chain.head())
    subprocess.run(["chown", "-R", "nobody:", server.disk / "volume/audit"], check=True)


def add_agents(server, client):
    """Makes an agent that has one session of one turn, and copies it."""
    client.session("model", "s").turn("go", "sh", HARNESS)
    script = 'for n in $(seq "$0"); do cp -a model "crew-$n"; done'
    subprocess.run(["sh", "-ec", script, str(MANY)], cwd=server.disk / "volume/agents", check=True)


def test_each_piece_of_work(server):
    def measure(what, work):
        show(what, usual_cost_of(server, work))

    def measure_uncached(what, work):
        Path("/proc/sys/vm/drop_caches").write_text("2")  # Those of the guest.
        once_quiet(server)
        show(what, cost_of(server, work), MANY)

    def run(**options):
        assert node.client.launch(["true"], **options).wait().outcome.exit_code == 0

    @contextlib.contextmanager
    def started(name):
        shutil.rmtree(server.disk / "volume/sweeps", ignore_errors=True)
        before = server.counters()
        with start(server, name, WITHOUT_POLLS, lease="1h") as node:
            yield node, minus(once_quiet(server), before)

    ids = map(str, itertools.count())
    with started("first") as (node, alone):
        show("A node's first start", alone)
        measure("A launch with no agent", run)
        measure("A launch with a request id", lambda: run(request_id=next(ids)))
        measure("A launch with an agent", lambda: run(agent="plain"))
        measure("A turn", lambda: node.client.session("plain", "s").turn("go", "sh", HARNESS))
        with node.client.launch() as sandbox:
            measure("An audit row", lambda: sandbox.files.write("/tmp/file", b""))
        measure("`ls`", node.client.sandboxes)
        with grpc.insecure_channel(node.address) as channel:
            ask = NodeServiceStub(channel).Describe
            measure("Being asked for a request id", lambda: ask(Question(request_id=next(ids))))
        add_other_nodes(server)
        measure_uncached("`audit`, for each node", lambda: node.rows("halt"))
    with started("second") as (node, among_nodes):
        show("A search for dead nodes, for each node", minus(among_nodes, alone), MANY)
        add_agents(server, node.client)
        measure_uncached("`session ls`, for each session", node.client.sessions)
        measure_uncached("`agent ls`, for each agent", node.client.agents)
        measure_uncached("A team's disk quota, for each agent", lambda: run(agent="crew-new"))
    with started("third") as (node, among_agents):
        show("The other sweeps, for each agent", minus(among_agents, among_nodes), MANY)


def test_each_idle_second(server):
    def rate_with_sessions(numbers):
        for number in numbers:
            sandbox = node.client.launch(agent=f"idle-{number}", session="s")
            assert sandbox.exec(["touch", "file"]).exit_code == 0
        return rate_of(server)

    with start(server, "one") as node:
        node.client.run(["true"])
        show("An idle node", rate_of(server))
        add_agents(server, node.client)
        add_other_nodes(server)
        crowded = rate_of(server, 60)  # Each sweep comes round once a minute, or more often.
        show(f"The same, among {MANY} nodes and {MANY} agents", crowded)
        for stamp in (server.disk / "volume/sweeps").iterdir():  # No sweep may blur the rest.
            os.utime(stamp, (time.time() + 3000,) * 2)
        show("A node with one idle session", one := rate_with_sessions([0]))
        more = rate_with_sessions(range(1, FEW + 1))
        show("Each further idle session, of another agent", minus(more, one), FEW)
