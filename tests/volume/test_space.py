"""Who is measured, who is stopped, and what is noted, on a volume of the test's own."""

import asyncio
import contextlib
import json
import os
import subprocess

import pytest

from nodeagent.supervisor.storage.quota import Quota
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.walks import Walks
from tests.rigs.disks import mounted
from tests.rigs.nodes import Node, eventually
from tests.rigs.walk_counter import counting_walks
from tests.volume.test_threads import storage_in

SMALL = {"limits": {"disk": "8Mi"}}
MI = 1 << 20


@pytest.fixture(scope="module")
def own(root):
    with (
        mounted(root, "tmpfs", "size=400m") as disk,
        Node(root, {"state_dir": str(disk), "volume": {"min_free": "100Mi"}}) as node,
    ):
        yield node


def noted(node, agent, session=""):
    name = f"sessions/{session}/home.size" if session else "workspace.size"
    with contextlib.suppress(FileNotFoundError):
        return int((node.volume / "agents" / agent / name).read_text())
    return 0


def test_a_busy_neighbour_has_no_idle_sandbox_measured_and_is_itself_stopped(own, agent):
    with contextlib.ExitStack() as live:
        idle = [live.enter_context(own.client.launch(spec=SMALL, agent=agent)) for _ in range(5)]
        with counting_walks(own.volume / "agents" / agent / "workspace") as walks:
            for n in range(4):
                writer = own.sh("head -c 9M /dev/zero >f; sleep 999", SMALL, agent=f"{agent}-{n}")
                assert writer.reason == "disk_full"
            # Init may have run for a moment after it was built, which costs one look at most.
            assert (before := walks()) <= len(idle)
            for n in range(4, 8):
                own.sh("head -c 9M /dev/zero >f; sleep 999", SMALL, agent=f"{agent}-{n}")
            assert walks() == before
            idle[0].exec(["sh", "-c", "head -c 9M /dev/zero >f"])
            assert idle[0].wait().outcome.reason == "disk_full"
            assert walks() > before
        assert {each.info().state for each in idle[1:]} == {"running"}
        assert idle[1].info().usage.volume_bytes >= 9 * MI
    subprocess.run(f"rm {own.volume}/agents/{agent}*/workspace/f", shell=True, check=True)


def test_the_notes_follow_growth_and_removal_however_small(own, agent):
    own.sh("head -c 3M /dev/zero >a; head -c 1M /dev/zero >~/b", agent=agent, session="s")
    eventually(lambda: (noted(own, agent), noted(own, agent, "s")) == (3 * MI, MI))
    own.sh("head -c 64K /dev/zero >c", agent=agent)
    eventually(lambda: noted(own, agent) == 3 * MI + 65536)
    own.sh("rm a c ~/b", agent=agent, session="s")
    eventually(lambda: (noted(own, agent), noted(own, agent, "s")) == (0, 0))


def test_leeway_that_was_used_is_in_the_note_and_is_not_granted_again(own, agent):
    assert own.sh("head -c 9M /dev/zero >f", SMALL, agent=agent).reason == "disk_full"
    creep = "head -c 384K /dev/zero >>f"
    assert own.sh(creep, SMALL, agent=agent).reason == "exited"
    assert noted(own, agent) == 9 * MI + 384 * 1024
    assert own.sh(creep, SMALL, agent=agent).reason == "disk_full"
    assert own.sh("rm f", SMALL, agent=agent).reason == "exited"


def test_what_was_written_above_the_floor_is_not_blamed_when_another_passes_it(own, agent):
    busy = ["sh", "-c", "while sleep 0.02; do :; done"]
    with own.client.launch(busy, agent=agent) as innocent, own.client.launch(agent=agent) as idle:
        innocent.exec(["sh", "-c", "head -c 30M /dev/zero >f"])
        hog = own.sh("head -c 330M /dev/zero >f; sleep 999", agent=f"{agent}-hog")
        assert (hog.reason, "floor of 100Mi" in hog.message) == ("disk_full", True)
        eventually(lambda: innocent.info().usage.volume_bytes >= 30 * MI)
        (own.volume / f"agents/{agent}-hog/workspace/f").unlink()
        assert [each.exec(["rm", "-f", "f"]).exit_code for each in (innocent, idle)] == [0, 0]


@pytest.mark.parametrize("has_hook", [True, False])
def test_what_can_be_reclaimed_gives_way_before_the_floor_stops_a_writer(root, has_hook):
    async def main(disk):
        async def reclaim(wanted):
            if has_hook:
                os.truncate(kept, max(kept.stat().st_size - wanted, 0))

        storage, kept = storage_in(disk), disk / "kept"
        storage.measure = lambda path, *_, **__: asyncio.sleep(0, (path / "f").stat().st_size)
        kept.write_bytes(bytes(20 * MI))
        (workspace := disk / "workspace").mkdir()
        watch = SpaceWatch(storage, 16 * MI)
        watch.reclaim = reclaim
        walks = Walks(storage, watch, lambda agent: "")
        quota = Quota(storage, watch, walks, agent="a", uid=None, paths=[workspace], limit=99 * MI)
        await quota.begin()
        (workspace / "f").write_bytes(bytes(10 * MI))
        return await quota.finish(0, was_passed=False), kept.stat().st_size

    with mounted(root, "tmpfs", "size=40m") as disk:
        problem, kept = asyncio.run(main(disk))
    assert ("under its floor" in problem, 12 * MI < kept < 14 * MI) == (not has_hook, has_hook)


def findings(run):
    result = run("doctor", "--json")
    faults = [each for each in json.loads(result.stdout) if each["check"] in ("volume", "node")]
    return result.returncode, " ".join(each["detail"] for each in faults if each["status"] != "ok")


@pytest.mark.parametrize(
    ("options", "volume", "words"),
    [
        ("noexec", {}, "mounted noexec"),
        ("nosymfollow", {}, "mounted nosymfollow"),
        ("ro", {}, "mounted read-only"),
        ("size=20m", {"min_free": "30Mi"}, "under its floor of 30Mi"),
    ],
)
def test_the_doctor_names_what_spoils_the_volume(root, options, volume, words):
    with mounted(root, "tmpfs", options) as disk:
        config = {"state_dir": str(disk), "volume": volume}
        path = root.file(root.directory() / "config.json", config)
        status, said = findings(lambda *arguments: root.cli("--config", path, *arguments))
    assert (status, words in said) == (1, True), said


def test_a_node_names_a_noexec_mount_and_a_volume_that_changes_under_it(root):
    with (
        mounted(root, "tmpfs") as disk,
        mounted(root, "tmpfs", "noexec") as shared,
        Node(root, {"state_dir": str(disk), "mounts": [{"path": str(shared)}]}) as node,
    ):
        (warning,) = node.client.describe().warnings
        assert warning.startswith(f"{shared}, which callers may mount, is mounted noexec")
        assert findings(node.cli) == (0, "")
        subprocess.run(["mount", "-o", "remount,bind,noexec", disk], check=True)
        assert "is mounted noexec" in node.client.describe().warnings[0]
