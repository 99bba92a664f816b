"""The shipped unit, under a real systemd that is PID 1 of namespaces in the guest."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nodeagent import Client
from nodeagent.supervisor.cgroups.own import own_cgroup
from tests.rigs.cluster.worker import need_guest
from tests.rigs.nodes import eventually
from tests.sandbox.test_caps import MI, take

pytestmark = pytest.mark.cluster

_BOOT = """
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /var/lib
    umount /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec /lib/systemd/systemd --system --unit=basic.target
"""


class Machine:
    def __init__(self, pid):
        self._pid = pid
        self.root = Path(f"/proc/{pid}/root")

    def systemctl(self, *arguments):
        command = ["nsenter", f"--target={self._pid}", "--mount", "--pid", "systemctl", *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


@pytest.fixture
def machine(root):
    """It has no other units, so that systemd starts nothing else."""
    need_guest()
    Path("/opt/nodeagent").symlink_to(sys.prefix)
    Path("/etc/nodeagent").mkdir(exist_ok=True)
    Path("/etc/nodeagent/config.yaml").write_text("{}")
    units = root.directory()
    shutil.copy("packaging/nodeagent.service", units)
    for target in ("basic", "sysinit"):
        (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
    (units / "nodeagent.service.d").mkdir()
    (units / "nodeagent.service.d/size.conf").write_text("[Service]\nMemoryMax=1G\n")

    own = own_cgroup()
    own.prepare_for_children()
    cgroup = own.child("machine")
    cgroup.create()
    # After the fork: with a process of ours left in it, systemd could enable no controller.
    join = ["sh", "-c", f'echo 0 >{cgroup.join_files()[0]} && exec "$@"', "sh"]
    unshare = ["unshare", "--pid", "--net", "--mount-proc", "--kill-child"]
    env = root.env | {"container": "test", "SYSTEMD_UNIT_PATH": str(units)}
    boot = [*unshare, *join, "unshare", "--cgroup", "sh", "-ec", _BOOT]
    with subprocess.Popen(boot, env=env) as booted:
        try:
            [init] = eventually(psutil.Process(booted.pid).children)
            made = Machine(init.pid)
            eventually((made.root / "run/systemd/private").exists)
            yield made
        finally:
            booted.kill()
    cgroup.remove()


def test_the_service_caps_sandboxes_outlives_their_oom_and_stops_cleanly(machine, daemons):
    machine.systemctl("start", "nodeagent")
    socket = machine.root / "run/nodeagent/api.sock"
    daemons.until(socket.exists, "the service")
    state = ("show", "nodeagent", "--property=ActiveState,NRestarts,Result")
    with Client(f"unix:{socket}") as node:
        assert node.describe().capacity.max_admitted_memory_bytes == 4 * 768 * MI
        bystander = node.launch()
        unit = machine.root / "sys/fs/cgroup/system.slice/nodeagent.service"
        assert len([*unit.glob(f"nodeagent-*/{bystander.id}")]) == 1
        assert node.run(take(96), {"limits": {"memory": "64Mi"}}).reason == "out_of_memory"
        assert bystander.exec(take(96)).exit_code == 0
    assert {*machine.systemctl(*state)} == {"ActiveState=active", "NRestarts=0", "Result=success"}

    machine.systemctl("stop", "nodeagent")
    assert {*machine.systemctl(*state)} == {"ActiveState=inactive", "NRestarts=0", "Result=success"}
    assert not unit.exists()
