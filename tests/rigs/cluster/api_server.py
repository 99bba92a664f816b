"""etcd and a real kube-apiserver, on loopback."""

import json
import os
import secrets
import ssl
import subprocess
import urllib.request

from tests.rigs.needs import need_program
from tests.rigs.nodes import free_port
from tests.rigs.pki import Pki


class ApiServer:
    def __init__(self, daemons):
        need_program("kubectl")
        self.daemons = daemons
        self._pki = Pki(daemons.directory, ["localhost"])
        self._token = secrets.token_hex(16)
        self._port = free_port()
        self.kubeconfig = self._write_kubeconfig()
        self.env = os.environ | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(daemons.directory)}
        self._start(self._start_etcd())
        daemons.until(lambda: self._fetch("/readyz"), "the API server")

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def run(self, *arguments, input="", check=True):
        command = [*map(str, arguments)]
        done = subprocess.run(
            command, env=self.env, input=input, text=True, capture_output=True, check=False
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    def define(self, group, *kinds):
        """Adds an operator's types. No package has their definitions, so any `spec` will do."""
        spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
        definitions = (
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": f"{kind.lower()}s.{group}"},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                    "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
                },
            }
            for kind in kinds
        )

        def are_served():
            return len((self.get(f"/apis/{group}/v1") or {}).get("resources", ())) == len(kinds)

        if not are_served():
            self.kubectl("create", "-f-", input="".join(map(json.dumps, definitions)))
            self.daemons.until(are_served, "the new types")

    def get(self, path):
        """An object, or None. Far cheaper than kubectl, for polling."""
        return json.loads(self._fetch(path) or "null")

    def list(self, kind, group="api/v1"):
        """The objects in the namespace `nodeagent`."""
        return json.loads(self._read(f"/{group}/namespaces/nodeagent/{kind}"))["items"]

    def _fetch(self, path):
        try:
            return self._read(path)
        except OSError:
            return None

    def _read(self, path):
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._pki.ca))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        direct.addheaders = [("Authorization", f"Bearer {self._token}")]
        with direct.open(f"https://localhost:{self._port}{path}", timeout=60) as reply:
            return reply.read()

    def _write_kubeconfig(self):
        server = f"https://localhost:{self._port}"
        cluster = {"server": server, "certificate-authority": str(self._pki.ca)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.daemons.directory / "kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _start_etcd(self):
        url = f"http://127.0.0.1:{free_port()}"
        flags = {
            "data-dir": "etcd",
            "listen-client-urls": url,
            "advertise-client-urls": url,
            "listen-peer-urls": f"http://127.0.0.1:{free_port()}",
        }
        # etcd 3.4 starts on arm64 only when told that it may.
        if os.uname().machine == "aarch64":
            os.environ["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        self.daemons.start("etcd", flags)
        return url

    def _start(self, etcd):
        (self.daemons.directory / "tokens").write_text(f"{self._token},test,test,system:masters\n")
        # As in a hardened cluster, so that a namespace must ask for privileged pods.
        strict = {"enforce": "restricted", "warn": "restricted"}
        pod_security = {
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": strict,
        }
        admission = {
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "AdmissionConfiguration",
            "plugins": [{"name": "PodSecurity", "configuration": pod_security}],
        }
        (self.daemons.directory / "admission.json").write_text(json.dumps(admission))
        flags = {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "secure-port": self._port,
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "tls-cert-file": self._pki.certificate,
            "tls-private-key-file": self._pki.key,
            "token-auth-file": "tokens",
            "service-account-issuer": "https://cluster.test",
            "service-account-key-file": self._pki.certificate,
            "service-account-signing-key-file": self._pki.key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "kubelet-preferred-address-types": "InternalIP",
            "admission-control-config-file": "admission.json",
            "allow-privileged": "true",
            "enable-priority-and-fairness": "false",
        }
        self.daemons.start("kube-apiserver", flags)
