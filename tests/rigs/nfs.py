"""The kernel's NFS server, and nodes that each mount it as a machine of their own would.

It changes the state of the whole kernel, so it runs only in the guest.
"""

import contextlib
import json
import subprocess
import uuid
from collections import Counter
from pathlib import Path

from tests.rigs.needs import cannot_run, need_program
from tests.rigs.nodes import Node, eventually

NOBODY = 65534
_SERVER_LEASE_SECONDS = 10
"""How long the server keeps a silent client's state. Its default of 90 s only makes tests wait."""
_STATS = "/proc/net/rpc/nfsd"
_CHANGING_OPERATIONS = {
    "COMMIT": 5,
    "CREATE": 6,
    "LINK": 11,
    "REMOVE": 28,
    "RENAME": 29,
    "SETATTR": 34,
    "WRITE": 38,
}
"""Their numbers in NFS 4. An OPEN that creates a file is counted with any other, so is left out."""
_FIREWALL = """
table inet nfs {
    set cut { type ifname; }
    chain in { type filter hook input priority 0; iifname @cut drop; }
    chain out { type filter hook output priority 0; oifname @cut drop; }
}
"""


def _sh(script, **options):
    subprocess.run(["sh", "-ec", script], check=True, text=True, **options)


class Server:
    """A server exports one small ext4 filesystem, which a test can afford to fill."""

    def __init__(self, root, *, squashes_root):
        if not Path("/run/guest/job").exists():
            cannot_run("NFS runs only in the guest; use ./dev test nfs")
        need_program("rpc.nfsd")
        self.account = root
        self.squashes_root = squashes_root
        self.disk = root.directory()
        """The exported files as the server has them, past every client's cache."""
        self.machines = []
        self._made = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as if_it_fails:
            if_it_fails.enter_context(self._made)
            self._make_disk()
            self._export()
            if_it_fails.pop_all()
        return self

    def __exit__(self, *_):
        self._made.close()

    def machine(self):
        self.machines.append(machine := Machine(self, len(self.machines) + 1))
        self._made.callback(machine.close)
        return machine

    def make_volume(self, name):
        owner = NOBODY if self.squashes_root else 0
        _sh(f"install -d -m 700 -o {owner} -g {owner} {self.disk}/{name}")

    def counters(self):
        """Returns the requests and the bytes that the server has had and sent since it started."""
        stats = dict(each.split(" ", 1) for each in Path(_STATS).read_text().splitlines())
        links = (Path("/sys/class/net", each.link, "statistics") for each in self.machines)
        sizes = (int((each / f"{way}_bytes").read_text()) for each in links for way in ("rx", "tx"))
        by_number = [*map(int, stats["proc4ops"].split()[1:])]
        return Counter(
            requests=int(stats["rpc"].split()[0]),
            changes=sum(by_number[each] for each in _CHANGING_OPERATIONS.values()),
            bytes=sum(sizes),
        )

    @contextlib.contextmanager
    def silent(self, *machines):
        """Drops every packet to and from those machines, or all, while the block runs."""
        links = ", ".join(each.link for each in machines or self.machines)
        _sh(f"nft add element inet nfs cut '{{ {links} }}'")
        try:
            yield
        finally:
            _sh("nft flush set inet nfs cut")

    def restart(self):
        """The server forgets every open file and lock, and its clients must claim them again."""
        _sh("rpc.nfsd 0")
        self._start_threads()

    def _make_disk(self):
        _sh(f"""
            modprobe -a loop nfsd nfsv4
            mke2fs -q -t ext4 -m 0 -O ^has_journal {self.disk}.img 512M >/dev/null
            mount -o loop {self.disk}.img {self.disk}
        """)
        self._made.callback(_sh, f"umount --lazy {self.disk}; rm {self.disk}.img")
        self.make_volume("volume")

    def _export(self):
        _sh("nft -f -", input=_FIREWALL)
        self._made.callback(_sh, "nft delete table inet nfs")
        _sh("mkdir -p /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab /var/lib/nfs/rmtab")
        _sh("mount -t nfsd nfsd /proc/fs/nfsd")
        self._made.callback(_sh, "rpc.nfsd 0; exportfs -ua; umount /proc/fs/nfsd")
        squash = "root_squash" if self.squashes_root else "no_root_squash"
        _sh(f"exportfs -i -o rw,sync,no_subtree_check,fsid=0,{squash} 10.0.0.0/16:{self.disk}")
        mountd = subprocess.Popen(["rpc.mountd", "--foreground", "--no-nfs-version=3"])
        self._made.callback(mountd.wait)
        self._made.callback(mountd.kill)
        self._start_threads()

    def _start_threads(self):
        seconds = _SERVER_LEASE_SECONDS
        _sh(f"rpc.nfsd --lease-time {seconds} --grace-time {seconds} --no-nfs-version 3 4")


class Machine:
    """A machine is an NFS client with its own address, name and boot id.

    With one network namespace for both, the server would take two mounts for one client, and never
    recall from one what the other changes.
    """

    def __init__(self, server, number):
        self.server = server
        self.name = f"machine-{number}"
        self.link = f"veth{number}"
        self.boot_id = server.account.file(server.account.directory() / "id", f"{uuid.uuid4()}\n")
        self._subnet = f"10.0.{number}"
        self._mounts = []
        _sh(f"""
            ip netns add {self.name}
            ip link add {self.link} up type veth peer name eth0 netns {self.name}
            ip address add {self._subnet}.1/24 dev {self.link}
            ip -n {self.name} address add {self._subnet}.2/24 dev eth0
            ip -n {self.name} link set eth0 up
        """)

    @property
    def before(self):
        """The command that runs a program as if on this machine."""
        boot = f'mount --bind {self.boot_id} /proc/sys/kernel/random/boot_id && exec "$@"'
        return "setpriv", "--groups=0", "unshare", "--mount", "sh", "-c", boot, "-"

    def mount(self, volume="volume"):
        """Returns the volume on a new mount, with caches of its own and default options."""
        path = self.server.account.directory()
        source, options = f"{self._subnet}.1:/", "vers=4,nosharecache"
        _sh(
            f"nsenter --net=/run/netns/{self.name} unshare --uts sh -ec "
            f"'hostname {self.name}; mount.nfs {source} {path} -o {options}'"
        )
        self._mounts.append(path)
        return path / volume

    def close(self):
        for path in self._mounts:
            eventually(
                lambda path=path: not subprocess.run(["umount", path], check=False).returncode
            )
        _sh(f"ip link delete {self.link}; ip netns delete {self.name}")


class NfsNode(Node):
    """This node has its volume on that machine's mount, and its cache on the guest's own disk."""

    def __init__(self, machine, name, config):
        root = machine.server.account
        self.machine = machine
        self.name = name
        self.cache_dir = root.directory()
        own = {"state_dir": str(machine.mount()), "cache_dir": str(self.cache_dir)}
        super().__init__(root, config | own, machine.before, {"NODEAGENT_NODE_NAME": name})

    def remount(self):
        """The next supervisor gets a new mount on the same machine, as a new pod may."""
        self.volume = self.machine.mount()
        config = json.loads(self.config.read_text()) | {"state_dir": str(self.volume)}
        self.config = self.account.file(self.account.directory() / "config.json", config)
