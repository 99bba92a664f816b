"""A segmented site around the guest's cluster: its DNS, its proxy, and a host beyond that proxy.

No package has a network plugin that enforces policies, so the site does it with nftables itself.
"""

import contextlib
import itertools
import select
import socket
import subprocess

from dnslib import QTYPE, RCODE, RR, A
from dnslib.server import BaseResolver, DNSLogger, DNSServer

from tests.rigs.cluster import worker
from tests.rigs.cluster.policies import Peer, allows
from tests.rigs.origins import RawOrigin, WebOrigin, read_head
from tests.rigs.pki import Pki

PROXY, OUTSIDE = "10.20.0.8", "10.20.0.9"
_PORTS = [("UDP", 53), *(("TCP", port) for port in (53, 443, 3128, 7443, 7444, 8443, 9464))]


class Site(BaseResolver, contextlib.ExitStack):
    def __init__(self, api, directory):
        super().__init__()
        worker.need_guest()
        self._api = api
        self.pki = Pki(directory, ["api.example.com"])
        self.asked = []
        """The head of each request to the proxy."""
        for address in (PROXY, OUTSIDE):
            subprocess.run(["ip", "address", "replace", address, "dev", "node"], check=True)
        self.enter_context(WebOrigin(OUTSIDE, 443, self.pki.server_context()))
        self.enter_context(RawOrigin(self._tunnel, PROXY, 3128))
        dns = DNSServer(self, worker.DNS_ADDRESS, logger=DNSLogger(logf=lambda _: None))
        dns.start_thread()
        self.callback(dns.stop)
        self.callback(_nft, "table inet site\ndelete table inet site")

    def resolve(self, request, _):
        """Knows the proxy and the nodes' Service, and no name beyond the proxy."""
        name, reply, addresses = str(request.q.qname), request.reply(), []
        if name == "proxy.example.com.":
            addresses = [PROXY]
        elif name == "nodeagent.nodeagent.svc.cluster.local.":
            slices = self._api.list("endpointslices", "apis/discovery.k8s.io/v1")
            ours = (each for each in slices if each["ports"] and each["ports"][0]["name"] == "api")
            addresses = [each["addresses"][0] for one in ours for each in one["endpoints"] or ()]
        if not addresses:
            reply.header.rcode = RCODE.NXDOMAIN
        elif request.q.qtype == QTYPE.A:
            reply.add_answer(*(RR(name, rdata=A(each)) for each in addresses))
        return reply

    def enforce_policies(self):
        """Refuses all that pods send, except what the policies allow to the pods of this moment."""
        policies = self._api.list("networkpolicies", "apis/networking.k8s.io/v1")
        pods = [
            Peer(pod["status"]["podIP"], "nodeagent", pod["metadata"]["labels"])
            for pod in self._api.list("pods")
            if "podIP" in pod["status"]
        ]
        dns = Peer(worker.DNS_ADDRESS, "kube-system", {"k8s-app": "kube-dns"})
        peers = [*pods, dns, Peer(PROXY), Peer(OUTSIDE)]
        accepted = "\n".join(
            f"ip saddr {pod.address} ip daddr {peer.address} {protocol.lower()} dport {port} accept"
            for pod, peer, (protocol, port) in itertools.product(pods, peers, _PORTS)
            if allows(policies, pod, peer, port, protocol)
        )
        _nft(f"""
            table inet site
            delete table inet site
            table inet site {{
                chain from_pods {{
                    type filter hook prerouting priority filter
                    ct state established,related accept
                    {accepted}
                    ip saddr {worker.POD_RANGE} iifname != lo reject
                }}
            }}
        """)

    def _tunnel(self, client):
        self.asked.append(head := read_head(client).decode())
        if not head.startswith("CONNECT api.example.com:443 "):
            client.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            return
        with socket.create_connection((OUTSIDE, 443)) as origin:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {client: origin, origin: client}
            while data := (ready := select.select([*other], [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def _nft(script):
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)
