"""Idle sandboxes on a huge workspace, writers that hide, and a launcher that falls behind."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.disks import mounted
from tests.rigs.nodes import PATIENCE, Node, eventually
from tests.rigs.walk_counter import counting_walks

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

STEADILY = "while head -c 1M /dev/zero; do sleep 0.05; done"
BUSY = ["sh", "-c", "while sleep 0.02; do :; done"]
# Each of its files has no name, and lies in a socket's queue, where nothing can see it.
HIDING = """
import os, socket, time
ours, theirs = socket.socketpair()
while True:
    fd = os.open(".", os.O_TMPFILE | os.O_WRONLY)
    os.write(fd, bytes(2 << 20))
    socket.send_fds(ours, [b"x"], [fd])
    os.close(fd)
    time.sleep(0.1)
"""


def test_idle_sandboxes_share_a_few_walks_and_then_cost_none(root, rounds):
    with (
        mounted(root, "tmpfs", "size=500m") as disk,
        Node(root, {"state_dir": str(disk)}) as node,
    ):
        node.sh("true", agent="large")
        workspace = disk / "agents/large/workspace"
        with counting_walks(workspace) as walks:
            for n in range(rounds(300_000, 30_000)):
                (workspace / f"{n}").touch()
            spec = {"limits": {"disk": "16Mi"}}
            with ThreadPoolExecutor(10) as pool:
                launch = node.client.launch
                idle = [
                    *pool.map(lambda _: launch(["sleep", "999"], spec, agent="large"), range(30))
                ]

            def write(agent):
                spec = {"limits": {"disk": "32Mi"}}
                result = node.sh(f"exec >file; {STEADILY}", spec, agent=agent)
                assert (result.reason, result.usage.volume_bytes < 96 << 20) == ("disk_full", True)
                (disk / f"agents/{agent}/workspace/file").unlink()

            write("first")
            time.sleep(rounds(10, 1))
            assert 0 < (settled := walks()) <= 15
            write("second")
            time.sleep(rounds(35, 0))
            assert walks() == settled
        assert {each.info().state for each in idle} == {"running"}


@contextlib.contextmanager
def beside_the_innocent(root, options, floor):
    with (
        mounted(root, "tmpfs", options) as disk,
        Node(root, {"state_dir": str(disk), "volume": {"min_free": floor}}) as node,
    ):
        innocent = [node.client.launch(BUSY, agent="busy"), node.client.launch(agent="idle")]
        yield node
        assert [each.info().state for each in innocent] == ["running"] * 2


def test_a_writer_that_hides_is_stopped_and_no_one_else(root):
    with beside_the_innocent(root, "size=300m", "1300Mi") as node:
        result = node.client.run(["python3", "-c", HIDING], agent="hog")
        assert (result.reason, "under its floor" in result.message) == ("disk_full", True)
        assert b"No space" not in result.stderr


def test_a_writer_outside_the_node_has_no_sandbox_stopped(root):
    with (
        beside_the_innocent(root, "size=200m", "900Mi") as node,
        (node.volume / "f").open("wb") as f,
    ):
        for _ in range(35):
            f.write(bytes(4 << 20))
            time.sleep(0.1)


def test_one_who_uses_up_the_inodes_is_stopped_and_no_one_else(root):
    with beside_the_innocent(root, "size=200m,nr_inodes=40000", "1Mi") as node:
        for n in range(39_450):
            (node.volume / f"{n}").touch()
        script = "for n in $(seq 999); do : >$n; sleep 0.03; done"
        result = node.sh(script, agent="hog")
        assert (result.reason, "under its floor" in result.message) == ("disk_full", True)


def test_a_launcher_that_has_fallen_behind_kills_no_sandbox_whose_lease_was_renewed(root):
    with Node(root, {"volume": {"lease": 2}}) as node, ThreadPoolExecutor(8) as pool:
        live, launcher = node.client.launch(agent="a", session="live"), node.launcher
        launcher.suspend()
        try:
            queued = [pool.submit(node.sh, "true", agent="a", session=f"{n}") for n in range(8)]
            eventually(lambda: len(node.client.sandboxes()) == 9)
            time.sleep(2.5)
        finally:
            launcher.resume()
        assert [each.result(PATIENCE).reason for each in queued] == ["exited"] * 8
        assert live.exec(["true"]).exit_code == 0
