"""The chart under a real kubelet, in a segmented site. The tests share one release, in order."""

import base64
import json
import ssl

import httpx
import pytest

from nodeagent import Client, Tls
from nodeagent.model.errors import NodeagentError
from tests.rigs.cluster.install import SERVICE, SHELL, Release, documented, said
from tests.rigs.cluster.site import OUTSIDE, PROXY, Site

pytestmark = pytest.mark.cluster

GATEWAY = "nodeagent-gateway"
FETCH = "curl -sS https://api.example.com/from-a-sandbox"
MAY_FETCH = {"egress": [{"allow": "api.example.com"}]}


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    with Site(cluster, tmp_path_factory.mktemp("site")) as made:
        yield made


@pytest.fixture(scope="module")
def release(cluster, site):
    made = Release(cluster, site.pki.ca)
    site.enforce_policies()
    yield made
    made.remove()


@pytest.fixture(scope="module")
def gateway(release, site):
    """The gateway's pod. The upgrade that adds it must reach the nodes without replacing them."""
    node_pod = release.ready_pod()
    spec = MAY_FETCH | {"harnesses": {"shell": SHELL}}
    values = {"gateway": {"replicas": 1, "keys": {"helper": {"spec": spec}}}}
    release.save_values(documented("helper", "yaml"), json.dumps(values))
    release.shell(documented("--gateway"))
    release.upgrade()
    pod = release.ready_pod(name=GATEWAY)
    site.enforce_policies()

    def is_granted():
        try:
            with as_the_gateway(release) as node:
                return node.describe()
        except NodeagentError:
            return False

    release.until(is_granted, "the gateway's grant")
    assert release.ready_pod()["metadata"]["uid"] == node_pod["metadata"]["uid"]
    return pod


def as_the_gateway(release):
    files = (release.pki / "gateway-client" / name for name in ("tls.crt", "tls.key", "ca.crt"))
    address = release.ready_pod()["status"]["podIP"]
    return Client(f"{address}:7443", tls=Tls(*files, server_name=SERVICE))


def reached_from(release, pod, *places):
    script = 'for place; do (: <>"/dev/tcp/${place/://}") 2>/dev/null && echo "$place"; done; true'
    name = pod["metadata"]["name"]
    return release.kubectl("exec", name, "--", "bash", "-c", script, "bash", *places).split()


def test_the_guide_leads_to_a_first_sandbox_that_goes_through_the_sites_proxy(release, site):
    with release.forwarding("port-forward daemonset"):
        answer, fetched = release.shell(documented("6 * 7") + documented("--allow")).splitlines()
    assert (answer, json.loads(fetched)["path"]) == ("42", "/")
    assert [head.splitlines()[0] for head in site.asked] == ["CONNECT api.example.com:443 HTTP/1.1"]


def test_the_guide_leads_to_a_sandbox_through_the_gateway(release, gateway):
    with release.forwarding("port-forward deployment"):
        made = json.loads(release.shell(documented("templateID")))
    with release.client() as node:
        sandbox = node.sandbox(made["sandboxID"])
        assert sandbox.exec(["echo", "plum"]).stdout == b"plum\n"
        sandbox.stop()


def test_a_turn_through_the_gateway_reaches_a_host_beyond_the_proxy(release, gateway):
    trust = ssl.create_default_context(cafile=release.pki / "ca.crt")

    def post(key):
        with httpx.Client(verify=trust, trust_env=False, timeout=None) as client:
            return client.post(
                f"https://{gateway['status']['podIP']}:8443/v1/responses",
                headers={"Authorization": f"Bearer {key}"},
                json={"model": "shell", "input": FETCH},
                extensions={"sni_hostname": f"{GATEWAY}.nodeagent.svc"},
            )

    assert post("e2b_wrong").status_code == 401
    response = post((release.home / "helper.key").read_text().strip()).json()
    assert said(response).endswith("exited with 0.")
    assert json.loads(response["output"][1]["output"])["path"] == "/from-a-sandbox"


@pytest.mark.usefixtures("gateway")
def test_the_gateways_certificate_launches_only_for_its_keys_agents(release):
    with as_the_gateway(release) as node:
        assert node.run(["true"], agent="helper").exit_code == 0
        with pytest.raises(NodeagentError, match="agent"):
            node.run(["true"], agent="another")


def test_a_node_reaches_only_the_proxy_and_the_gateway_only_the_nodes(release, gateway):
    node_pod = release.ready_pod()
    api, metrics = (f"{node_pod['status']['podIP']}:{port}" for port in (7443, 9464))
    outside = [f"{PROXY}:3128", f"{OUTSIDE}:443"]
    to_gateway = f"{gateway['status']['podIP']}:8443"
    assert reached_from(release, node_pod, *outside, to_gateway) == [f"{PROXY}:3128"]
    assert reached_from(release, gateway, *outside, api, metrics) == [api]


def test_a_new_claim_and_a_login_for_the_proxy_reach_a_new_pod(release, site, tmp_path):
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "of-the-chart"},
        "spec": {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "100Gi"},
            "storageClassName": "nfs",
            "hostPath": {"path": str(tmp_path)},
        },
    }
    release.kubectl("apply", "-f-", input=json.dumps(volume))
    old = release.ready_pod()
    login = {"segmented": {"proxy": {"username": "nodes", "password": "p@ss word+"}}}
    release.save_values(documented("newClaim", "yaml"), json.dumps(login))
    release.upgrade()
    release.ready_pod(other_than=old)
    site.enforce_policies()

    with release.client() as node:
        done = node.run(["sh", "-c", f"{FETCH} >reply"], MAY_FETCH, agent="keeper")
    assert done.exit_code == 0, done.stderr
    assert "/from-a-sandbox" in (tmp_path / "agents/keeper/workspace/reply").read_text()
    assert f"Basic {base64.b64encode(b'nodes:p@ss word+').decode()}\r\n" in site.asked[-1]
