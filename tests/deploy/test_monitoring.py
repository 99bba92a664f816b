"""The alerts and the dashboard, against a real Prometheus that scrapes a node."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.deploy.conftest import DAEMONSET
from tests.rigs.needs import need_program
from tests.rigs.nodes import Node, free_port

pytestmark = pytest.mark.manifests


def load(path):
    return yaml.safe_load((DAEMONSET / path).read_text())


RULES = load("chart/monitoring/alerts.yaml")["spec"]
ALERTS = {rule["alert"]: rule["expr"] for group in RULES["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((DAEMONSET / "chart/monitoring/dashboard.json").read_text())
NODE_NAME = "worker.test"


class Prometheus:
    def __init__(self, daemons, target):
        self.until = daemons.until
        self._address = f"127.0.0.1:{free_port()}"
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job_for(target)]}
        (daemons.directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = {"config.file": "prometheus.yaml", "storage.tsdb.path": "series"}
        daemons.start("prometheus", flags | {"web.listen-address": self._address})
        self.until(self._is_ready, "Prometheus")

    def query(self, expression):
        reply = self._get("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(reply)["data"]["result"]

    def _get(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._address}{path}") as reply:
            return reply.read()

    def _is_ready(self):
        try:
            return self._get("/-/ready")
        except OSError:
            return False


def job_for(target):
    """What the operator would make of the PodMonitor, with a fixed target for its discovery."""
    monitor = load("monitoring/pod-monitor.yaml")["spec"]
    pod = load("base/daemonset.yaml")["spec"]["template"]
    [endpoint], [container] = monitor["podMetricsEndpoints"], pod["spec"]["containers"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    [port] = (
        each["containerPort"] for each in container["ports"] if each["name"] == endpoint["port"]
    )
    discovered = {"__meta_kubernetes_pod_node_name": NODE_NAME}
    return {
        "job_name": pod["metadata"]["labels"][monitor["jobLabel"]],
        "static_configs": [{"targets": [f"{target}:{port}"], "labels": discovered}],
        "relabel_configs": [
            {"source_labels": each["sourceLabels"], "target_label": each["targetLabel"]}
            for each in endpoint["relabelings"]
        ],
    }


@pytest.fixture(scope="module")
def shipped_node(root):
    """The overlay's config, apart from its paths."""
    pki = root.directory()
    subprocess.run([DAEMONSET / "make-certificates", pki], check=True)
    config = load("overlays/node-local/config.yaml")
    tls = {
        key: path.replace("/etc/nodeagent/tls", f"{pki}/node")
        for key, path in config["tls"].items()
    }
    del config["state_dir"], config["mounts"]
    socket = pki / "api.sock"
    config |= {"tls": tls, "listen": [config["listen"][0], f"unix:{socket}"]}
    with Node(root, config, socket=socket) as node:
        yield node


@pytest.fixture(scope="module")
def prometheus(daemons, shipped_node):
    return Prometheus(daemons, "127.0.0.1")


@pytest.fixture(scope="module")
def sandbox(shipped_node, prometheus):
    """Scraped often enough for a rate, and launched after the first scrape."""
    prometheus.until(lambda: prometheus.query("up == 1"), "a scrape")
    with shipped_node.client.launch(spec={"limits": {"memory": "64Mi"}}, agent="helper") as made:
        made.exec(["curl", "http://denied.test/"])
        twice = 'count_over_time(nodeagent_sandbox_egress_verdicts_total{verdict="deny"}[5m]) > 2'
        prometheus.until(lambda: prometheus.query(twice), "the sandbox's series")
        yield made


def test_promtool_passes_a_test_of_every_alert(tmp_path):
    need_program("promtool")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    tests = shutil.copy(DAEMONSET / "monitoring/alerts.test.yaml", tmp_path)
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    groups = load("monitoring/alerts.test.yaml")["tests"]
    cases = (case for group in groups for case in group["alert_rule_test"])
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == ALERTS.keys()


def test_prometheus_finds_a_sandboxs_series(prometheus, sandbox):
    [series] = prometheus.query(f'nodeagent_sandbox_memory_limit_bytes{{sandbox="{sandbox.id}"}}')
    assert int(series["value"][1]) == 64 << 20
    labels = {"job": "nodeagent", "node": NODE_NAME, "agent": "helper"}
    assert labels.items() <= series["metric"].items()


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_a_panel_has_numbers_and_the_labels_of_its_legend(prometheus, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        query = target["expr"].replace("$node", NODE_NAME).replace("$__rate_interval", "5m")
        found = prometheus.query(query)
        assert found, query
        for series in found:
            assert series["value"][1] != "NaN"
            assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= {
                *series["metric"]
            }


@pytest.mark.usefixtures("sandbox")
def test_the_dashboard_offers_the_node(prometheus):
    [variable] = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert [series["metric"][label] for series in prometheus.query(selector)] == [NODE_NAME]


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_reads_series_that_exist(prometheus, alert):
    selectors = re.findall(r"\w+{.*?}", ALERTS[alert])
    assert selectors
    assert [each for each in selectors if not prometheus.query(each)] == []
    # These two may be true of the machine that runs the tests.
    if alert not in ("NodeagentLaunchesSlow", "NodeagentVolumeFilling"):
        assert prometheus.query(ALERTS[alert]) == []
