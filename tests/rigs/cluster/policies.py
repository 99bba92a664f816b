"""Judges a connection by NetworkPolicy objects, as far as the chart uses their features."""

from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network


@dataclass
class Peer:
    """A pod, or with no namespace, an address outside the cluster."""

    address: str
    namespace: str = ""
    labels: dict = field(default_factory=dict)
    namespace_labels: dict = field(default_factory=dict)


def allows(policies, source, destination, port, protocol="TCP"):
    def passes(pod, other, direction, side):
        selecting = [
            each["spec"]
            for each in policies
            if each["metadata"]["namespace"] == pod.namespace
            and _selects(each["spec"]["podSelector"], pod.labels)
            and direction in each["spec"]["policyTypes"]
        ]
        rules = [rule for spec in selecting for rule in spec.get(direction.lower()) or ()]
        return not selecting or any(
            _covers(rule.get("ports"), port, protocol)
            and (not rule.get(side) or any(_is(other, peer, pod.namespace) for peer in rule[side]))
            for rule in rules
        )

    leaves = passes(source, destination, "Egress", "to")
    return leaves and passes(destination, source, "Ingress", "from")


def _covers(ports, port, protocol):
    return not ports or {"protocol": protocol, "port": port} in ports


def _selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def _is(other, peer, own_namespace):
    if block := peer.get("ipBlock"):
        ranges = map(ip_network, (block["cidr"], *block.get("except", ())))
        inside, *excepted = (ip_address(other.address) in each for each in ranges)
        return inside and not any(excepted)
    if not other.namespace or not _selects(peer.get("podSelector", {}), other.labels):
        return False
    if "namespaceSelector" not in peer:
        return other.namespace == own_namespace
    labels = other.namespace_labels | {"kubernetes.io/metadata.name": other.namespace}
    return _selects(peer["namespaceSelector"], labels)
