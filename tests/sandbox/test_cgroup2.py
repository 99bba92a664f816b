"""What needs swap, systemd, or a cgroup with a limit above the node."""

import subprocess
from pathlib import Path

import psutil
import pytest

from nodeagent.supervisor.cgroups.own import own_cgroup
from tests.rigs.accounts import ORDINARY_UID, account
from tests.rigs.nodes import Node, eventually
from tests.sandbox.test_caps import MI, take

pytestmark = pytest.mark.guest


@pytest.fixture
def pod(root):
    own = own_cgroup()
    own.prepare_for_children()
    cgroup = own.child("pod")
    cgroup.create()
    yield cgroup
    cgroup.remove()


def joining(cgroup):
    return ["sh", "-c", f'echo 0 >{cgroup.join_files()[0]} && exec "$@"', "sh"]


def test_the_guest_is_cgroup_v2(node):
    assert node.client.describe().cgroup_version == 2


def test_the_guest_survives_cpu_caps_that_come_and_go(pod):
    """Each makes the kernel patch its code, which can freeze an emulator that runs two threads."""
    for _ in range(200):
        pod.cap_cpu(50_000)
        pod.write("cpu", "cpu.max", "max")
    assert pod.read("cpu", "cpu.max") == "max 100000"


def test_swap_is_no_way_past_the_memory_cap(node, pod):
    assert psutil.swap_memory().free > 256 * MI
    pod.write("memory", "memory.max", 64 * MI)
    assert subprocess.run([*joining(pod), *take(96)], check=False).returncode == 0
    assert node.client.run(take(96), {"limits": {"memory": "64Mi"}}).reason == "out_of_memory"


def test_in_a_limited_cgroup_sandboxes_are_capped_together_below_the_limit(root, pod):
    pod.cap_memory(640 * MI)
    pod.write("memory", "memory.oom.group", 1)
    with Node(root, {"overcommit": 2}, before=joining(pod)) as node:
        assert node.client.describe().capacity.max_admitted_memory_bytes == 2 * 384 * MI
        holder = node.client.launch()
        assert holder.exec(["sh", "-c", "head -c 250M /dev/zero >fill"]).exit_code == 0
        assert node.client.run(take(250)).reason == "out_of_memory"
        holder.stop()
        assert node.client.run(take(250)).exit_code == 0


def test_an_ordinary_user_gets_a_cgroup_from_systemd(root):
    run = ("run", "--memory", "32Mi", "--", *take(64))
    booted = Path("/run/systemd/system")
    booted.mkdir(parents=True)
    with account(ORDINARY_UID, delegated=True) as user:
        user.shell_cgroup.remove()
        user.shell_cgroup = user.cgroup
        manager = user.start("--user", program="/lib/systemd/systemd")
        try:
            eventually(Path(user.env["XDG_RUNTIME_DIR"], "systemd/private").exists)
            # As in a login session, the user's shell is in a cgroup that is root's.
            user.shell_cgroup = user.cgroup.child("session")
            user.shell_cgroup.create()
            with_systemd = user.cli(*run)
            booted.rmdir()
            without = user.cli(*run)
        finally:
            manager.terminate()
            manager.communicate()
    assert (with_systemd.returncode, "cap of 32Mi" in with_systemd.stderr) == (137, True)
    assert (without.returncode, "cannot be enforced" in without.stderr) == (125, True)
