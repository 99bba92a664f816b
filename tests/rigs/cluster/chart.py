"""What Helm makes of the chart, with no cluster."""

import base64
import json
import subprocess
from pathlib import Path

import yaml

from nodeagent.gateway.config import GatewayConfig
from nodeagent.model.config import load_config
from nodeagent.model.decode import load
from tests.rigs.needs import need_program

CHART = Path("daemonset/chart").absolute()
_REQUIRED = {"image": {"repository": "registry.example.com/nodeagent"}}


def merged(*layers):
    """Values as Helm combines several files of them."""
    whole = {}
    for key, value in (item for layer in layers for item in layer.items()):
        both = isinstance(value, dict) and isinstance(whole.get(key), dict)
        whole[key] = merged(whole[key], value) if both else value
    return whole


def template(values, release="nodeagent", namespace="nodeagent"):
    need_program("helm")
    command = ["helm", "template", release, CHART, "--namespace", namespace, "--values", "-"]
    text = json.dumps(merged(_REQUIRED, values), ensure_ascii=False)
    return subprocess.run(command, input=text, text=True, capture_output=True, check=False)


class Rendered(dict):
    """Each object of a release, by its kind and name."""

    def __init__(self, values, release="nodeagent", namespace="nodeagent"):
        done = template(values, release, namespace)
        assert (done.returncode, done.stderr) == (0, "")
        objects = [*filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))]
        super().__init__({(each["kind"], each["metadata"]["name"]): each for each in objects})
        assert len(self) == len(objects)
        self.release, self.text = release, done.stdout

    def of_kind(self, kind):
        return [each for each in self.values() if each["kind"] == kind]

    @property
    def pod(self):
        return self["DaemonSet", self.release]["spec"]["template"]

    @property
    def gateway_pod(self):
        return self["Deployment", f"{self.release}-gateway"]["spec"]["template"]

    def files(self, pod):
        """What kubelet would put in the pod's volume `config`."""
        [volume] = (each for each in pod["spec"]["volumes"] if each["name"] == "config")
        if "configMap" in volume:
            return self["ConfigMap", volume["configMap"]["name"]]["data"]
        data = self["Secret", volume["secret"]["secretName"]]["data"]
        return {name: base64.b64decode(text).decode() for name, text in data.items()}

    def config(self, directory):
        return load_config(self._saved(self.pod, directory) / "config.yaml")

    def gateway_config(self, directory):
        return load(GatewayConfig, self._saved(self.gateway_pod, directory) / "gateway.json")

    def _saved(self, pod, directory):
        for name, text in self.files(pod).items():
            (directory / name).write_text(text)
        return directory
