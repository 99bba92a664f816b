"""A real API server takes the manifests, and they hold together."""

import json
import subprocess
from ipaddress import ip_address, ip_network

import pytest
import yaml

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from tests.deploy.conftest import DAEMONSET

pytestmark = pytest.mark.manifests

OVERLAYS = sorted(path.name for path in (DAEMONSET / "overlays").iterdir())
STRICT = ("apply", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module", params=OVERLAYS)
def overlay(request, api):
    """Each object, by its kind and name."""
    built = api.kubectl("kustomize", DAEMONSET / "overlays" / request.param).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}


def apply(api, objects):
    return api.kubectl(*STRICT, "-f-", input=yaml.safe_dump_all(objects), check=False)


def pod_of(overlay):
    return overlay["DaemonSet", "nodeagent"]["spec"]["template"]


def config_of(overlay):
    return yaml.safe_load(overlay["ConfigMap", "nodeagent"]["data"]["config.yaml"])


def test_an_overlay_and_its_pod_are_accepted_without_a_warning(api, overlay):
    # There is no controller here to make the account, or the pod.
    names = {"name": "default", "namespace": "nodeagent"}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": names}
    applied = apply(api, [*overlay.values(), account])
    assert (applied.returncode, applied.stderr) == (0, "")
    assert len(applied.stdout.splitlines()) == len(overlay) + 1

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": names, "spec": pod_of(overlay)["spec"]}
    admitted = api.kubectl(*STRICT, "--dry-run=server", "-ojson", "-f-", input=json.dumps(pod))
    spec = json.loads(admitted.stdout)["spec"]
    assert spec["priority"] > 0
    assert json.loads(admitted.stdout)["status"]["qosClass"] == "Guaranteed"
    assert not {"hostNetwork", "hostPID", "hostIPC"} & spec.keys()
    assert [volume for volume in spec["volumes"] if "projected" in volume] == []


def test_the_api_server_does_refuse_and_warn(api, overlay):
    daemonset = overlay["DaemonSet", "nodeagent"] | {"metadata": {"name": "control"}}
    misspelt = apply(api, [daemonset | {"spec": daemonset["spec"] | {"minReadySecs": 1}}])
    assert (misspelt.returncode, "unknown field" in misspelt.stderr) == (1, True)
    outside_its_namespace = apply(api, [daemonset])
    assert outside_its_namespace.returncode == 1
    assert "would violate PodSecurity" in outside_its_namespace.stderr


def test_the_config_agrees_with_the_pod(overlay):
    written, pod = config_of(overlay), pod_of(overlay)["spec"]
    config = decode(Config, written, base="/")
    [container] = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    listeners = {"api": config.listen[0], "health": config.health, "metrics": config.metrics}
    assert {name: int(each.rpartition(":")[2]) for name, each in listeners.items()} == ports
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    assert {probe["grpc"]["port"] for probe in probes} == {ports["health"]}
    assert pod["terminationGracePeriodSeconds"] == config.drain + 20
    [state] = (volume for volume in pod["volumes"] if volume["name"] == "state")
    assert config.volume.shared == ("persistentVolumeClaim" in state)
    [cache] = (each for each in container["volumeMounts"] if each["mountPath"] == config.cache_dir)
    assert [each for each in pod["volumes"] if each["name"] == cache["name"] and "hostPath" in each]


def test_the_policies_admit_only_the_api_and_metrics_ports(overlay):
    labels, [container] = (
        pod_of(overlay)["metadata"]["labels"],
        pod_of(overlay)["spec"]["containers"],
    )
    names = {port["containerPort"]: port["name"] for port in container["ports"]}
    policies = [each["spec"] for (kind, _), each in overlay.items() if kind == "NetworkPolicy"]
    assert {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]} in policies
    assert all(each["podSelector"].get("matchLabels", labels) == labels for each in policies)
    rules = [rule for policy in policies for rule in policy.get("ingress", ())]
    assert all(rule["from"] for rule in rules)
    assert sorted(names[port["port"]] for rule in rules for port in rule["ports"]) == [
        "api",
        "metrics",
    ]


def test_every_peer_is_named_and_no_private_address_is_let_out(overlay):
    policies = [each["spec"] for (kind, _), each in overlay.items() if kind == "NetworkPolicy"]
    inward, outward = (
        [rule for policy in policies for rule in policy.get(way, ())]
        for way in ("ingress", "egress")
    )
    peers = [peer for rule in inward for peer in rule["from"]]
    peers += [peer for rule in outward for peer in rule["to"]]
    blocks = [peer["ipBlock"] for peer in peers if "ipBlock" in peer]
    for peer in (each for each in peers if "ipBlock" not in each):
        assert all(peer[kind]["matchLabels"] for kind in ("namespaceSelector", "podSelector"))
    assert [sorted(port["port"] for port in rule["ports"]) for rule in outward] == [
        [80, 443],
        [53, 53],
    ]

    def is_let_out(address):
        def lies_in(*ranges):
            return any(ip_address(address) in ip_network(each) for each in ranges)

        return any(
            lies_in(each["cidr"]) and not lies_in(*each.get("except", ())) for each in blocks
        )

    public = ["203.0.113.1", "2001:db8::1"]
    others = [
        "10.0.0.1",
        "169.254.169.254",
        "168.63.129.16",
        "172.16.0.1",
        "192.168.0.1",
        "fd00::1",
    ]
    assert [*filter(is_let_out, public + others)] == public


def test_no_callers_certificate_can_take_the_place_of_the_cas(tmp_path):
    def make(caller):
        return subprocess.call([DAEMONSET / "make-certificates", tmp_path, caller])

    assert make("team") == 0
    key = (tmp_path / "ca.key").read_bytes()
    assert (make("ca"), make("./ca"), (tmp_path / "ca.key").read_bytes()) == (2, 2, key)


def test_the_overlays_configs_differ_only_in_the_volume():
    paths = (DAEMONSET / "overlays" / name / "config.yaml" for name in OVERLAYS)
    local, shared = (yaml.safe_load(path.read_text()) for path in paths)
    assert shared == local | {"volume": {"shared": True}}


def test_the_monitoring_objects_are_accepted(api):
    api.kubectl(*STRICT, "-f", DAEMONSET / "base/namespace.yaml")
    api.define("monitoring.coreos.com", "PodMonitor", "PrometheusRule")
    applied = api.kubectl(*STRICT, "-k", DAEMONSET / "monitoring")
    assert (len(applied.stdout.splitlines()), applied.stderr) == (3, "")
