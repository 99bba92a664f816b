"""The image and the Kustomize overlays, under a real kubelet. The tests share one install."""

import json
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from nodeagent.model.errors import NodeagentError
from tests.deploy.conftest import DAEMONSET
from tests.rigs.cluster import worker
from tests.rigs.cluster.install import SERVICE, SHELL, Overlay, documented, said
from tests.rigs.models import ModelServer
from tests.rigs.pki import Pki
from tests.sandbox.test_caps import MI, take

pytestmark = pytest.mark.cluster

KEY = "made-up-key-0123456789"


@pytest.fixture(scope="module")
def install(cluster):
    return Overlay(cluster)


def shell_turn(install, session, command):
    with install.client() as node:
        return node.session("helper", session).turn(
            command, "shell", {"harnesses": {"shell": SHELL}}
        )


def test_the_guide_leads_to_a_first_sandbox(install):
    with install.forwarding("port-forward daemonset"):
        assert install.shell(documented("6 * 7")) == "42\n"


def test_only_a_caller_of_the_clusters_ca_may_launch(install, tmp_path):
    subprocess.run([DAEMONSET / "make-certificates", tmp_path], check=True)
    with pytest.raises(NodeagentError), install.client(pki=tmp_path) as stranger:
        stranger.run(["true"])
    with install.client() as node:
        assert node.run(["true"]).exit_code == 0


def test_the_service_has_the_pod(install):
    def addresses():
        slices = install.api.get("/apis/discovery.k8s.io/v1/namespaces/nodeagent/endpointslices")
        return [each["addresses"] for one in slices["items"] for each in one["endpoints"] or ()]

    assert install.until(addresses, "endpoints") == [[install.ready_pod()["status"]["podIP"]]]


def test_a_sandbox_has_tools_and_no_compiler(install):
    tools = ["git", "curl", "python3", "runsc"]
    script = 'for tool; do command -v "$tool" >/dev/null && echo "$tool"; done'
    with install.client() as node:
        found = node.run(["sh", "-c", script, "sh", *tools, "cc", "gcc", "g++", "clang"])
    assert found.stdout.decode().split() == tools


def test_doctor_passes_inside_the_pod_with_every_tier(install):
    report = install.kubectl("exec", "daemonset/nodeagent", "--", "nodeagent", "doctor", "--json")
    statuses = {finding["check"]: finding["status"] for finding in json.loads(report)}
    assert ({*statuses.values()}, "tier untrusted" in statuses) == ({"ok"}, True), report


def test_a_sandbox_over_its_memory_dies_alone_beneath_the_containers_cgroup(install):
    [status] = install.ready_pod()["status"]["containerStatuses"]
    name = status["containerID"].rpartition("/")[2]
    [container] = Path("/sys/fs/cgroup/kubepods").glob(f"**/{name}")
    with install.client() as node, node.launch() as bystander:
        [cgroup] = container.glob(f"nodeagent-*/{bystander.id}")
        caps = [int((each / "memory.max").read_text()) for each in (container, cgroup.parent)]
        assert caps == [4096 * MI, 3840 * MI]
        assert node.describe().capacity.max_admitted_memory_bytes == 4 * 3840 * MI

        assert node.run(take(96), {"limits": {"memory": "64Mi"}}).reason == "out_of_memory"
        assert bystander.exec(take(96)).exit_code == 0
    assert install.ready_pod()["status"]["containerStatuses"][0]["containerID"].endswith(name)


def test_a_deleted_pod_finishes_its_turn_and_the_next_resumes_the_session(install):
    assert "number 1," in said(shell_turn(install, "one", "echo plum >fruit"))

    workspace = Path("/var/lib/nodeagent/agents/helper/workspace")
    old = install.ready_pod()
    with install.client() as node:
        waiting = "until test -e go; do sleep 1; done"
        session = node.session("helper", "one")
        turn = session.start(waiting, "shell", {"harnesses": {"shell": SHELL}})
    install.kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")

    def is_draining():
        return not install.pods()[0]["status"]["containerStatuses"][0]["ready"]

    install.until(is_draining, "the drain")
    (workspace / "go").touch()
    install.ready_pod(other_than=old)

    with install.client() as node:
        assert "number 2," in said(node.session("helper", "one").wait(turn.id))
    resumed = shell_turn(install, "one", "cat fruit")
    assert said(resumed) == "That was my command number 3, and it exited with 0."
    assert resumed["output"][1]["output"] == "plum\n"


def test_a_renewed_certificate_is_served_by_the_same_pod(install):
    pod = install.ready_pod()
    install.shell("daemonset/make-certificates ~/nodeagent-pki\n" + documented("kubectl replace"))
    renewed = ssl.PEM_cert_to_DER_cert((install.pki / "node/tls.crt").read_text())
    context = ssl.create_default_context(cafile=install.pki / "ca.crt")
    context.load_cert_chain(install.pki / "control-plane.crt", install.pki / "control-plane.key")
    context.set_alpn_protocols(["h2"])

    def is_served():
        plain = socket.create_connection((pod["status"]["podIP"], 7443))
        with context.wrap_socket(plain, server_hostname=SERVICE) as connection:
            return connection.getpeercert(binary_form=True) == renewed

    install.until(is_served, "the new certificate")
    assert install.ready_pod()["metadata"]["uid"] == pod["metadata"]["uid"]


def test_a_changed_config_opens_private_ranges_but_not_the_node_or_the_pod(install):
    pod = install.ready_pod()
    addresses = ["10.200.0.2", worker.ADDRESS, pod["status"]["podIP"]]
    with install.client() as node:

        def verdicts():
            spec = {"egress": [{"allow": "api.test"}]}
            found = node.check("https://api.test/", spec, resolves_to=addresses)
            return [each.verdict for each in found]

        assert verdicts() == ["deny", "deny", "deny"]
        install.configure(network={"private": ["10.0.0.0/8"]})
        install.until(lambda: "allow" in verdicts(), "the new config")
        assert verdicts() == ["allow", "deny", "deny"]


def test_codex_uses_a_key_from_the_secret_and_resumes_in_the_next_pod(install, tmp_path):
    pki = Pki(tmp_path, ["llm.test"])
    contents = (f"--from-literal=llm={KEY}", f"--from-file={pki.ca}")
    install.kubectl("create", "secret", "generic", "nodeagent-secrets", *contents)
    with ModelServer(worker.ADDRESS, 0, pki.server_context(), KEY) as model:
        host, files = f"llm.test:{model.port}", "/etc/nodeagent/secrets"
        install.configure(
            network={"hosts": {"llm.test": worker.ADDRESS}, "ca_files": [f"{files}/ca.pem"]},
            secrets={"llm": {"file": f"{files}/llm", "hosts": [host], "agents": ["coder"]}},
        )
        codex = {"model": "gpt-5.5", "base_url": f"https://{host}/v1", "secret": "llm"}
        spec = {
            "mounts": [{"path": "/opt/harnesses"}],
            "egress": [{"allow": host}],
            "harnesses": {"codex": codex},
        }

        def turn_in_a_new_pod(prompt):
            install.replace_pod()
            with install.client() as node:
                return said(node.session("coder", "one").turn(prompt, "codex", spec))

        assert turn_in_a_new_pod("run echo plum") == "It printed: plum"
        assert turn_in_a_new_pod("say fig") == "fig"
        # A handover would be text. Only Codex's own state has the call as an item.
        assert "function_call" in [item.get("type") for item in model.asked[-1]["input"]]


def test_the_shared_overlay_rolls_out_and_keeps_a_session_on_its_claim(install, tmp_path):
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "shared"},
        "spec": {
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "100Gi"},
            "hostPath": {"path": str(tmp_path)},
        },
    }
    old = install.ready_pod()
    install.kubectl("apply", "-f-", input=json.dumps(volume))
    install.kubectl("apply", "-k", install.overlays / "shared")
    install.ready_pod(other_than=old)

    assert "number 1," in said(shell_turn(install, "two", "echo pear >fruit"))
    assert (tmp_path / "agents/helper/workspace/fruit").read_text() == "pear\n"
    install.replace_pod()
    assert "number 2," in said(shell_turn(install, "two", "true"))
