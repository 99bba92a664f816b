"""The rest of a cluster of one: controllers, scheduler, containerd and kubelet.

They change the whole machine, so they run only in the guest.
"""

import json
import shutil
import subprocess
from pathlib import Path

from tests.rigs.needs import cannot_run

NAME = "worker.test"
ADDRESS = "10.200.0.1"
DNS_ADDRESS = "10.200.0.53"
POD_RANGE = "10.244.0.0/24"
IMAGES = Path(".cache/cluster").absolute()
_CONTROLLERS = (
    "daemonset,deployment,replicaset,endpointslice,garbagecollector,nodelifecycle,serviceaccount,"
    "persistentvolume-binder,pvc-protection,pv-protection"
)
_SOCKET = "/run/containerd/containerd.sock"


def need_guest():
    if not Path("/run/guest/job").exists() or not (IMAGES / "nodeagent.tar").exists():
        cannot_run("this needs the guest and the image; use ./dev test cluster")


def start_worker(api):
    need_guest()
    _prepare_machine(api.daemons.directory)
    _start_containerd(api.daemons)
    _import_images(api.daemons.directory)
    alone = {"kubeconfig": api.kubeconfig, "leader-elect": "false", "secure-port": 0}
    patient = {"controllers": _CONTROLLERS, "node-monitor-grace-period": "10m"}
    api.daemons.start("kube-controller-manager", alone | patient)
    api.daemons.start("kube-scheduler", alone)
    _start_kubelet(api)

    def is_schedulable():
        node = api.get(f"/api/v1/nodes/{NAME}")
        return node and not node["spec"].get("taints")

    api.daemons.until(is_schedulable, "the node")


def _run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _prepare_machine(directory):
    _run("mount", "--make-rshared", "/")
    _run("ip", "link", "add", "node", "up", "type", "dummy")
    for address in (ADDRESS, DNS_ADDRESS):
        _run("ip", "address", "add", f"{address}/24", "dev", "node")
    # The guest's root is an overlay in memory, and a node's is a disk.
    (directory / "volume").mkdir(mode=0o755)
    Path("/var/lib/nodeagent").mkdir(exist_ok=True)
    _run("mount", "--bind", directory / "volume", "/var/lib/nodeagent")


def _start_containerd(daemons):
    directory = daemons.directory
    addresses = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
    network = {
        "cniVersion": "1.0.0",
        "name": "pods",
        "plugins": [{"type": "ptp", "ipam": addresses}],
    }
    (directory / "cni").mkdir()
    (directory / "cni/pods.conflist").write_text(json.dumps(network))
    plugins = Path(shutil.which("containerd")).parents[1] / "lib/cni"
    (directory / "containerd.toml").write_text(f"""
        version = 2
        root = "{directory}/containerd"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/pause:1"
        cni = {{ bin_dir = "{plugins}", conf_dir = "{directory}/cni" }}
    """)
    daemons.start("containerd", {"config": "containerd.toml"})
    daemons.until(Path(_SOCKET).exists, "containerd")


def _import_images(directory):
    for image in ("pause.tar", "nodeagent.tar"):
        _run("ctr", "--namespace=k8s.io", "images", "import", IMAGES / image)
    [marker] = directory.glob("containerd/*.overlayfs/snapshots/*/fs/mount-the-files-here")
    _run("mount", "--bind", IMAGES / "files", marker.parent)


def _start_kubelet(api):
    directory = api.daemons.directory
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_SOCKET}",
        "cgroupDriver": "cgroupfs",
        # The guest has no network, so only the test can reach it.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "clusterDNS": [DNS_ADDRESS],
        "clusterDomain": "cluster.local",
        "runtimeRequestTimeout": "10m",
        # How soon a changed ConfigMap or Secret reaches the pod.
        "syncFrequency": "10s",
    }
    (directory / "kubelet.json").write_text(json.dumps(config))
    flags = {
        "config": "kubelet.json",
        "kubeconfig": api.kubeconfig,
        "root-dir": directory / "kubelet",
        "hostname-override": NAME,
        "node-ip": ADDRESS,
    }
    api.daemons.start("kubelet", flags)
