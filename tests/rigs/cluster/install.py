"""nodeagent in the cluster, put there by the commands in docs/kubernetes.md."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import yaml

from nodeagent import Client, Tls

SERVICE = "nodeagent.nodeagent.svc"


def documented(words):
    """The one block of commands in the guide that has these words."""
    blocks = re.findall(r"```sh\n(.*?)```", Path("docs/kubernetes.md").read_text(), re.DOTALL)
    [block] = (block for block in blocks if words in block)
    return textwrap.dedent(block)


class Install:
    def __init__(self, api):
        self.api = api
        self.until = api.daemons.until
        self.home = api.daemons.directory
        self.pki = self.home / "nodeagent-pki"
        self.overlays = shutil.copytree("daemonset", self.home / "daemonset") / "overlays"
        base = self.home / "daemonset/base/daemonset.yaml"
        base.write_text(base.read_text().replace('cpu: "2"', 'cpu: "1"'))  # The guest has one.
        with self.start(documented("rollout status")) as installing:
            try:
                # `rollout status` would wait for ever on a pod that keeps crashing.
                self.until(lambda: self._find_ready() or installing.poll(), "the install")
            except AssertionError:
                installing.kill()
                raise
        assert installing.returncode == 0

    def start(self, script, **options):
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return subprocess.Popen(command, cwd=self.home, env=self.api.env, text=True, **options)

    def shell(self, script):
        with self.start(script, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output

    def kubectl(self, *arguments, **options):
        return self.api.kubectl("--namespace=nodeagent", *arguments, **options).stdout

    def pods(self):
        return self.api.get("/api/v1/namespaces/nodeagent/pods")["items"]

    def ready_pod(self, other_than=None):
        return self.until(lambda: self._find_ready(other_than), "a ready pod")

    def _find_ready(self, other_than=None):
        for pod in self.pods():
            [status] = pod["status"].get("containerStatuses", [{}])
            assert not status.get("restartCount"), status["lastState"]
            is_new = not other_than or pod["metadata"]["uid"] != other_than["metadata"]["uid"]
            if is_new and status.get("ready") and "deletionTimestamp" not in pod["metadata"]:
                return pod
        return None

    def replace_pod(self):
        old = self.ready_pod()
        self.kubectl("delete", "pod", old["metadata"]["name"], "--wait=false")
        return self.ready_pod(other_than=old)

    def client(self, pki=None):
        """At the pod's address, as the cluster has no DNS. `pki` has the caller's certificate."""
        caller = [(pki or self.pki) / f"control-plane.{kind}" for kind in ("crt", "key")]
        tls = Tls(*caller, self.pki / "ca.crt", server_name=SERVICE)
        return Client(f"{self.ready_pod()['status']['podIP']}:7443", tls=tls)

    def configure(self, **keys):
        path = self.overlays / "node-local/config.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | keys))
        self.kubectl("apply", "-k", path.parent)
