"""nodeagent in the cluster, put there by the commands in docs/kubernetes.md."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

from nodeagent import Client, Tls
from tests.docs.pages import blocks_in
from tests.rigs.cluster.chart import merged

SERVICE = "nodeagent.nodeagent.svc"
# It fails unless it finds the state that it saved, and numbers its turns from that.
SHELL = {"command": ["python3", "-c", Path("examples/harness.py").read_text()]}


def documented(words, language="sh"):
    """The one block in the guide that has these words."""
    blocks = blocks_in(Path("docs/kubernetes.md"))
    [text] = (each.text for each in blocks if each.language == language and words in each.text)
    return text


def said(response):
    assert response["status"] == "completed", response
    return response["output"][-1]["content"][0]["text"].strip()


class Install:
    """The release or the overlay in the namespace `nodeagent`, and the home of whoever made it."""

    def __init__(self, api):
        self.api = api
        self.until = api.daemons.until
        self.home = Path(tempfile.mkdtemp(dir=api.daemons.directory))
        self.pki = self.home / "nodeagent-pki"
        shutil.copytree("daemonset", self.home / "daemonset")

    def roll_out(self, script):
        with self.start(script) as installing:

            def has_ended():
                self.pods()  # `rollout status` would wait for ever on a pod that keeps crashing.
                return installing.poll() is not None

            try:
                self.until(has_ended, "the rollout")
            finally:
                installing.kill()
        assert installing.returncode == 0

    @contextlib.contextmanager
    def forwarding(self, words):
        with self.start("exec " + documented(words), stdout=subprocess.PIPE) as forward:
            try:
                assert forward.stdout.readline().startswith("Forwarding")
                yield
            finally:
                forward.kill()

    def start(self, script, **options):
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        env = self.api.env | {"HOME": str(self.home)}
        return subprocess.Popen(command, cwd=self.home, env=env, text=True, **options)

    def shell(self, script):
        with self.start(script, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output

    def kubectl(self, *arguments, **options):
        return self.api.kubectl("--namespace=nodeagent", *arguments, **options).stdout

    def pods(self):
        pods = self.api.list("pods")
        for status in (each for pod in pods for each in pod["status"].get("containerStatuses", ())):
            assert not status["restartCount"], status["lastState"]
        return pods

    def ready_pod(self, other_than=None, name="nodeagent"):
        def is_wanted(pod):
            metadata, [status] = pod["metadata"], pod["status"].get("containerStatuses", [{}])
            is_new = not other_than or metadata["uid"] != other_than["metadata"]["uid"]
            is_ready = status.get("ready") and "deletionTimestamp" not in metadata
            return is_new and is_ready and metadata["labels"]["app.kubernetes.io/name"] == name

        return self.until(lambda: next(filter(is_wanted, self.pods()), None), "a ready pod")

    def replace_pod(self):
        old = self.ready_pod()
        self.kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
        return self.ready_pod(other_than=old)

    def client(self, pki=None):
        """At the pod's address, as only pods have DNS. `pki` has the caller's files."""
        caller = [(pki or self.pki) / f"control-plane.{kind}" for kind in ("crt", "key")]
        tls = Tls(*caller, self.pki / "ca.crt", server_name=SERVICE)
        return Client(f"{self.ready_pod()['status']['podIP']}:7443", tls=tls)


class Overlay(Install):
    def __init__(self, api):
        super().__init__(api)
        self.overlays = self.home / "daemonset/overlays"
        base = self.home / "daemonset/base/daemonset.yaml"
        base.write_text(base.read_text().replace('cpu: "2"', 'cpu: "1"'))  # The guest has one.
        self.roll_out(documented("kubectl apply -k"))

    def configure(self, **keys):
        path = self.overlays / "node-local/config.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))
        self.kubectl("apply", "-k", path.parent)


class Release(Install):
    def __init__(self, api, site_ca):
        super().__init__(api)
        shutil.copy(site_ca, self.home / "site-ca.pem")
        self._values = {}
        # The guest has one processor, and the gateway needs a little of it.
        self.save_values(documented("pullSecrets", "yaml"), "resources: {cpu: 800m}")
        api.kubectl("label", "--overwrite", "nodes", "--all", "pool=sandboxes")
        self.shell(documented("create namespace"))
        self.upgrade()

    def save_values(self, *texts):
        self._values = merged(self._values, *map(yaml.safe_load, texts))
        (self.home / "values.yaml").write_text(yaml.safe_dump(self._values))

    def upgrade(self):
        self.roll_out(documented("helm upgrade --install"))

    def remove(self):
        self.shell("helm uninstall nodeagent --namespace nodeagent")
        self.kubectl("delete", "secrets", "--all")
        self.until(lambda: not self.pods(), "the pods to end")
        # Helm keeps the claim, and an overlay's has the same name.
        self.kubectl("delete", "persistentvolumeclaims", "--all")
