"""What the Helm chart renders, what it refuses, and whether a real API server takes it."""

import base64
import copy
import ipaddress
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from cryptography import x509

from nodeagent import __version__
from nodeagent.model.decode import load
from nodeagent.model.spec import Spec
from nodeagent.supervisor.governance.reloading import _NEED_A_RESTART
from tests.deploy.conftest import DAEMONSET
from tests.docs.pages import PAGES, blocks_in
from tests.rigs.cluster.chart import CHART, Rendered, merged, template
from tests.rigs.cluster.policies import Peer, allows

pytestmark = pytest.mark.manifests

CA = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
TEXT = "a: \"b\" 'c' #d {{ .Release.Name }} <no value> \\n $(e) é\n---\nkind: Pod\n  "
PASSWORD = "p@ss: wörd+/%41#"
SEGMENTED = {"segmented": {"enabled": True, "proxy": {"host": "10.20.0.8"}}}
EXAMPLES = [
    yaml.safe_load(block.text)
    for page in PAGES
    for block in blocks_in(page)
    if block.file_name == "values.yaml"
]
# Every example in the manual at once, with awkward text and large numbers.
FULL = merged(
    *EXAMPLES,
    {
        "segmented": {
            "ca": CA,
            "proxy": {"username": "corp\\nodes", "password": f"{PASSWORD}\r\n"},
        },
        "networkPolicy": {"dns": [{"ipBlock": {"cidr": "10.0.0.53/32"}}]},
        "podAnnotations": {"note": TEXT},
        "nodeSelector": {"gpu": "no", "rack": "010"},
        "resources": {"memory": 17179869184},
        "config": {
            "retention": {"ended": 12345678, "ended_output": 10 * 2**40},
            "secrets": {
                "made": {"command": ["/bin/echo", TEXT], "hosts": ["a.test"], "user": "no"}
            },
        },
        "gateway": {
            "keys": {"1e3": {"spec": {"env": {"NOTE": TEXT, "VERSION": "1.10"}}}},
            "templates": {"python": {"limits": {"memory": 2147483648}}},
            "limits": {"connections": 1000000},
            "domain": "sandboxes.example.com",
        },
    },
)


@pytest.fixture(scope="module")
def plain():
    return Rendered({})


@pytest.fixture(scope="module")
def full():
    return Rendered(FULL)


def test_the_charts_version_and_image_are_the_programs(plain):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)
    assert plain.pod["spec"]["containers"][0]["image"].endswith(f":{__version__}")


@pytest.mark.parametrize(
    ("overlay", "volume"),
    [("node-local", {"hostPath": "/var/lib/nodeagent"}), ("shared", {"kind": "newClaim"})],
)
def test_the_chart_and_an_overlay_have_the_same_pod_config_and_rules(overlay, volume):
    built = subprocess.check_output(["kubectl", "kustomize", DAEMONSET / "overlays" / overlay])
    theirs = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built)}
    ours = Rendered({"volume": volume, "cacheHostPath": "/var/cache/nodeagent"})

    def essence(objects):
        """All but what tells one release from another, and what Kubernetes takes as the same."""
        spec = copy.deepcopy(objects["DaemonSet", "nodeagent"]["spec"])
        pod = spec["template"]["spec"]
        [container] = pod["containers"]
        del spec["selector"], spec["template"]["metadata"], pod["priorityClassName"]
        pod.pop("affinity", None)
        container.setdefault("imagePullPolicy", "IfNotPresent")
        for amounts in container["resources"].values():
            amounts["cpu"] = str(amounts["cpu"])
        pod["volumes"] = {each["name"]: each for each in pod["volumes"]}
        config_map = objects["ConfigMap", pod["volumes"].pop("config")["configMap"]["name"]]
        config = {"volume": {}} | yaml.safe_load(config_map["data"]["config.yaml"])
        config.pop("uids", None)
        config["volume"].pop("agent_uids", None)
        policies = [each["spec"] for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
        rules = [r for each in policies for way in ("ingress", "egress") for r in each.get(way, ())]
        [priority] = (each["value"] for each in objects.values() if "value" in each)
        service = objects["Service", "nodeagent"]["spec"] | {"selector": None}
        claim = objects.get(("PersistentVolumeClaim", "nodeagent"), {}).get("spec")
        return (
            spec,
            config,
            sorted(rules, key=lambda r: r["ports"][0]["port"]),
            priority,
            service,
            claim,
        )

    assert essence(ours) == essence(theirs)


def test_the_default_config_loads(plain, tmp_path):
    config = plain.config(tmp_path)
    assert (config.drain, config.volume.shared, config.network.upstream) == (60, False, None)


def test_the_node_reads_the_values_as_they_were_written(full, tmp_path):
    config = full.config(tmp_path)
    assert (config.team_of("risk-1"), config.quota_of("risk").memory) == ("risk", 16 * 2**30)
    assert config.secrets["made"].command == ("/bin/echo", TEXT)
    assert (config.retention.ended, config.retention.ended_output) == (12345678, 10 * 2**40)
    assert config.volume.shared
    network = config.network
    assert base64.b64decode(network.upstream.parsed().login).decode() == f"corp\\nodes:{PASSWORD}"
    assert (network.direct, network.private) == (("mirror.corp.example.com",), ("10.20.4.0/24",))
    [ca] = network.ca_files
    assert full.files(full.pod)[ca.removeprefix("/etc/nodeagent/config/")] == CA


def test_the_gateway_reads_the_values_as_they_were_written(full, tmp_path):
    config = full.gateway_config(tmp_path)
    specs = {key.agent: load(Spec, key.spec) for key in config.keys}
    assert specs["1e3"].env == {"NOTE": TEXT, "VERSION": "1.10"}
    assert [rule.allow for rule in specs["helper"].egress] == ["api.example.com"]
    assert load(Spec, config.templates["python"]).limits.memory == 2**31
    assert (config.limits.connections, config.domain) == (1000000, "sandboxes.example.com")


def test_text_stays_text_and_whole_numbers_stay_whole(full):
    assert full.pod["metadata"]["annotations"]["note"] == TEXT
    assert {"gpu": "no", "rack": "010"}.items() <= full.pod["spec"]["nodeSelector"].items()
    assert full.pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == 17179869184
    assert not re.search(r"\de\+\d", full.text + full.files(full.pod)["config.yaml"])


def test_the_proxys_password_is_only_in_a_secret(full):
    assert ("rd%2B" in full.files(full.pod)["config.yaml"], "rd%2B" in full.text) == (True, False)


def test_the_gateway_may_only_launch_for_its_keys_under_either_issuers_name(full, tmp_path):
    subprocess.run([DAEMONSET / "make-certificates", "--gateway", tmp_path], check=True)

    def names_in(secret):
        certificate = x509.load_pem_x509_certificate((tmp_path / secret / "tls.crt").read_bytes())
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        return [each.value for each in names.value]

    issued = {each["spec"]["secretName"]: each["spec"] for each in full.of_kind("Certificate")}
    [identity] = names_in("gateway-client")
    assert issued["nodeagent-gateway-client"]["uris"] == [identity]
    assert issued["nodeagent-tls"]["dnsNames"] == names_in("node")
    served = [*names_in("gateway-tls"), "*.sandboxes.example.com"]
    assert issued["nodeagent-gateway-tls"]["dnsNames"] == served
    [grant] = (each for each in full.config(tmp_path).callers if each.identity == identity)
    assert (grant.permissions, grant.agents) == (("launch",), ("1e3", "helper"))

    volumes = [*full.pod["spec"]["volumes"], *full.gateway_pod["spec"]["volumes"]]
    mounted = {each["secret"]["secretName"] for each in volumes if "secret" in each}
    assert issued.keys() - mounted == {"nodeagent-ca", "nodeagent-caller-control-plane"}
    issuers = {each["metadata"]["name"] for each in full.of_kind("Issuer")}
    assert {each["issuerRef"]["name"] for each in issued.values()} == issuers


def test_a_public_issuer_is_asked_only_for_the_gateways_public_names():
    public = {"issuerRef": {"name": "public"}, "dnsNames": ["gateway.example.com"]}
    release = Rendered(merged(FULL, {"gateway": public}))
    served = release["Certificate", "nodeagent-gateway"]["spec"]
    assert served["dnsNames"] == ["gateway.example.com", "*.sandboxes.example.com"]
    issuers = [each["spec"]["issuerRef"]["name"] for each in release.of_kind("Certificate")]
    assert (served["issuerRef"]["name"], issuers.count("public")) == ("public", 1)


def test_only_a_key_that_is_read_at_start_replaces_the_nodes_pods(full):
    picked = re.search(r"pick \$config (.*) }}", (CHART / "templates/daemonset.yaml").read_text())
    assert picked[1].replace('"', "").split() == [*_NEED_A_RESTART]
    change = {"gateway": {"keys": {"another": {}}}, "segmented": {"ca": CA + CA}}
    reloaded = Rendered(merged(FULL, change, {"config": {"overcommit": 1.5}}))
    assert reloaded.pod == full.pod
    assert reloaded.gateway_pod != full.gateway_pod
    # A node reads its CAs again only if the config's own text changes.
    assert reloaded.files(reloaded.pod).keys() != full.files(full.pod).keys()
    assert Rendered(merged(FULL, {"config": {"logs": "text"}})).pod != full.pod


def test_two_releases_share_nothing(full, tmp_path):
    def owned(release):
        names = {
            (kind, each["metadata"].get("namespace"), name)
            for (kind, name), each in release.items()
        }
        paths = {v["hostPath"]["path"] for v in release.pod["spec"]["volumes"] if "hostPath" in v}
        config = release.config(tmp_path)
        [(file, dashboard)] = release["ConfigMap", f"{release.release}-dashboard"]["data"].items()
        [endpoint] = release["PodMonitor", release.release]["spec"]["podMetricsEndpoints"]
        job = endpoint["relabelings"][-1]["replacement"]
        queries = json.dumps(release["PrometheusRule", release.release]["spec"]) + dashboard
        assert {*re.findall(r'job=\\"(.*?)\\"', queries)} == {job}
        uids = (config.uids.first, config.volume.agent_uids.first)
        return {*names, *paths, *uids, file, json.loads(dashboard)["uid"], job, config.callers[-1]}

    assert owned(full) & owned(Rendered(FULL, namespace="123")) == set()
    assert owned(full) & owned(Rendered(FULL, release="true")) == set()


def test_the_segmented_policies_allow_these_connections_and_no_others(full):
    def labelled(address, label):
        return Peer(address, "apps", {label: "true"}, {label: "true"})

    node_labels = full.pod["metadata"]["labels"]
    gateway_labels = full.gateway_pod["metadata"]["labels"]
    peers = {
        "node": Peer("10.1.0.1", "nodeagent", node_labels),
        "gateway": Peer("10.1.0.2", "nodeagent", gateway_labels),
        "caller": labelled("10.1.0.3", "nodeagent-caller"),
        "client": labelled("10.1.0.4", "nodeagent-gateway-client"),
        "prometheus": Peer("10.1.0.5", "monitoring", {"app.kubernetes.io/name": "prometheus"}),
        "a pod that labels itself": Peer("10.1.0.6", "apps", {"nodeagent-caller": "true"}),
        "another release's gateway": Peer("10.1.0.7", "other", gateway_labels),
        "another release's node": Peer("10.1.0.8", "other", node_labels),
        "dns": Peer("10.0.0.53"),
        "proxy": Peer("10.20.0.8"),
        "the proxy's neighbour": Peer("10.20.0.9"),
        "mirror": Peer("10.20.4.1"),
        **{address: Peer(address) for address in ("203.0.113.1", "2001:db8::1", "169.254.169.254")},
    }
    assert {
        (source, destination, port)
        for source in peers
        for destination in peers
        for port in (22, 53, 80, 443, 3128, 7443, 7444, 8443, 9464)
        if {source, destination} & {"node", "gateway"}
        and allows(full.of_kind("NetworkPolicy"), peers[source], peers[destination], port)
    } == {
        ("node", "dns", 53),
        ("node", "proxy", 3128),
        ("node", "mirror", 443),
        ("gateway", "dns", 53),
        ("gateway", "node", 7443),
        ("caller", "node", 7443),
        ("prometheus", "node", 9464),
        ("client", "gateway", 8443),
    }


def test_an_empty_list_of_peers_admits_nobody_and_an_address_needs_no_range(tmp_path):
    nobody = {"networkPolicy": {"callers": [], "prometheus": []}, "ipv6": True}
    release = Rendered(merged(SEGMENTED, nobody, {"segmented": {"proxy": {"host": "fd00::8"}}}))
    [policy] = release.of_kind("NetworkPolicy")
    assert "ingress" not in policy["spec"]
    assert policy["spec"]["egress"][1]["to"] == [{"ipBlock": {"cidr": "fd00::8/128"}}]
    config = release.config(tmp_path)
    assert (config.network.upstream.parsed().host, config.health) == ("fd00::8", "[::]:7444")


UNKNOWN_OR_MISTYPED = {
    "nodeSelecter": "nodeSelecter: {}",
    "quota": "config: {teams: {risk: {agents: [a], quota: {memory: lots}}}}",
    "permissions": "config: {callers: [{identity: a.test, permissions: [lunch]}]}",
    "listen": "config: {listen: ['0.0.0.0:1']}",
    "egres": "gateway: {keys: {helper: {spec: {egres: []}}}}",
    "replicas": "gateway: {replicas: 1.5}",
    "tag": "image: {tag: 1.10}",
    "cidrs": "segmented: {proxy: {cidrs: [0.0.0.0/0]}}",
    "ports": "segmented: {direct: [{hosts: [a.test], cidrs: [10.0.0.0/8], ports: []}]}",
    "dns": "networkPolicy: {dns: []}",
    "enabled": "monitoring: {enabled: 'false'}",
}
INCONSISTENT = {
    "image.repository: is empty": "image: {repository: ''}",
    "cacheHostPath: is volume.hostPath": "{cacheHostPath: /mnt/a/, volume: {hostPath: /mnt/a}}",
    '"10.0.0.1/31" has host bits set': "config: {network: {private: [10.0.0.0/8, 10.0.0.1/31]}}",
    "volume.claimName: is for the kind existingClaim": "volume: {claimName: mine}",
    "volume.claimName: is empty": "volume: {kind: existingClaim}",
    'team: "b" is unknown': "config: {callers: [{identity: a, permissions: [read], team: b}]}",
    "halt is for the whole": "config: {callers: [{identity: a, permissions: [halt], agents: [a]}]}",
    '"ab" overlaps "a*"': "config: {teams: {one: {agents: ['a*']}, two: {agents: [ab]}}}",
    "config.secrets.llm: needs one of": "config: {secrets: {llm: {hosts: [a.test]}}}",
    "without tls.certManager.enabled": "tls: {certManager: {issuerRef: {name: mine}}}",
    "gateway.keys: is empty": "gateway: {enabled: true}",
    "segmented.enabled: is not true": "segmented: {proxy: {host: proxy.test}}",
}
INCONSISTENT_IF_SEGMENTED = {
    "host: must be only a name": "segmented: {proxy: {host: 'http://me:word@proxy.test:3128'}}",
    "has no length; write 10.0.0.8/32": "segmented: {proxy: {cidrs: [10.0.0.8]}}",
    "networkPolicy.dns: 0.0.0.0/0 would": "networkPolicy: {dns: [{ipBlock: {cidr: 0.0.0.0/0}}]}",
    "proxy.peers: ::/0 would": "segmented: {proxy: {peers: [{ipBlock: {cidr: '::/0'}}]}}",
    'direct[0].cidrs: "10.2.4.7/24" has host bits': (
        "segmented: {direct: [{hosts: [a.test], cidrs: [10.2.4.7/24], ports: [443]}]}"
    ),
    'dns[0].ipBlock.cidr: "169.254.20.10/3" has host bits': (
        "networkPolicy: {dns: [{ipBlock: {cidr: 169.254.20.10/3}}]}"
    ),
    "host bits set; write fd00::8/128": "segmented: {proxy: {cidrs: ['fd00::8/16']}}",
    "segmented.proxy.cidrs: is empty": "segmented: {proxy: {host: proxy.test}}",
    "segmented.ca: must be the text": "segmented: {ca: site-ca.pem}",
    "networkPolicy.enabled: is false": "networkPolicy: {enabled: false}",
    "moreEgress: would": "networkPolicy: {moreEgress: [{cidrs: [10.0.0.0/8], ports: [1]}]}",
    "config.network.direct: the segmented": "config: {network: {direct: [a.test]}}",
}


def test_every_unknown_or_mistyped_value_is_named():
    done = template(merged(*map(yaml.safe_load, UNKNOWN_OR_MISTYPED.values())))
    assert (done.returncode, "schema" in done.stderr) == (1, True)
    assert [
        name for name in UNKNOWN_OR_MISTYPED if not re.search(rf"\b{name}\b", done.stderr)
    ] == []


def test_values_that_contradict_each_other_are_refused_with_the_cause():
    cases = {cause: yaml.safe_load(text) for cause, text in INCONSISTENT.items()}
    for cause, text in INCONSISTENT_IF_SEGMENTED.items():
        cases[cause] = merged(SEGMENTED, yaml.safe_load(text))
    with ThreadPoolExecutor(2) as pool:
        outcomes = dict(zip(cases, pool.map(template, cases.values()), strict=True))
    assert {
        cause: done.stderr for cause, done in outcomes.items() if cause not in done.stderr
    } == {}


def test_the_chart_finds_host_bits_where_python_does():
    lengths = {
        "10.20.128.0": (16, 17, 32),
        "fd00::": (7, 6, 5),
        "fd00:0:0:A8::": (48, 60, 61, 64),
        "fd00::10:0": (107, 108),
        "::8": (124, 125),
        "fd00:1:2:3:4:5:6:08": (124, 125, 128),
    }
    cidrs = [f"{address}/{length}" for address, each in lengths.items() for length in each]

    def is_refused(cidr):
        peers = {"segmented": {"proxy": {"peers": [{"ipBlock": {"cidr": cidr}}]}}}
        done = template(merged(SEGMENTED, peers))
        assert done.returncode == 0 or "has host bits set" in done.stderr
        return bool(done.returncode)

    def has_host_bits(cidr):
        return (found := ipaddress.ip_interface(cidr)).ip != found.network.network_address

    with ThreadPoolExecutor(2) as pool:
        refused = dict(zip(cidrs, pool.map(is_refused, cidrs), strict=True))
    assert refused == {cidr: has_host_bits(cidr) for cidr in cidrs}


def test_an_upgrade_that_forgets_its_values_does_not_end_the_segmented_mode(api):
    api.kubectl("create", "namespace", "forgetful")

    def upgrade(*settings):
        flags = [f"--set={each}" for each in ("image.repository=example.com/a", *settings)]
        api.run("helm", "--namespace=forgetful", "upgrade", "--install", "a", CHART, *flags)

    def policy():
        return str(api.get("/apis/networking.k8s.io/v1/namespaces/forgetful/networkpolicies/a"))

    upgrade("segmented.enabled=true", "segmented.proxy.host=10.20.0.8")
    with pytest.raises(AssertionError, match="is unset, but the release is segmented"):
        upgrade()
    assert "0.0.0.0/0" not in policy()
    upgrade("segmented.enabled=false")
    upgrade()
    assert "0.0.0.0/0" in policy()


def test_the_api_server_takes_a_release_and_an_uninstall_leaves_only_its_claim(api, tmp_path):
    api.define("monitoring.coreos.com", "PodMonitor", "PrometheusRule")
    api.define("cert-manager.io", "Certificate", "Issuer")
    labels = {f"pod-security.kubernetes.io/{mode}": "privileged" for mode in ("enforce", "warn")}
    namespace = {"apiVersion": "v1", "kind": "Namespace"}
    namespace["metadata"] = {"name": "release", "labels": labels}
    api.kubectl("create", "-f-", input=json.dumps(namespace))
    (tmp_path / "values.json").write_text(json.dumps(FULL))

    def helm(*arguments):
        assert api.run("helm", "--namespace=release", *arguments).stderr == ""

    helm("install", "nodeagent", CHART, "--values", tmp_path / "values.json")
    apps = "/apis/apps/v1/namespaces/release"
    assert api.get(f"{apps}/daemonsets/nodeagent")

    # Outside the release's namespace, this server warns of any pod that is not `restricted`.
    gateway = api.get(f"{apps}/deployments/nodeagent-gateway") | {"metadata": {"name": "gateway"}}
    api.kubectl(
        "create", "--dry-run=server", "--warnings-as-errors", "-f-", input=json.dumps(gateway)
    )

    helm("uninstall", "nodeagent")
    assert not api.get(f"{apps}/daemonsets/nodeagent")
    claim = api.get("/api/v1/namespaces/release/persistentvolumeclaims/nodeagent")
    assert "deletionTimestamp" not in claim["metadata"]
