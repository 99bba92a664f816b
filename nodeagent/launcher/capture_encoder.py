"""Prints capture.json: the netlink messages that set up a sandbox's addresses, routes and rules.

They are the same for every sandbox, and pyroute2 takes half a second to load, so `./dev generate`
encodes them once. pyroute2 drops a misspelt attribute in silence, so a test reads the result back
with nft. For each address family it comes to:

    chain divert (nat, output):     local -> accept; UDP to port 53, or any TCP -> redirect
    chain confine (filter, output): local -> accept; else drop, which the sender sees as EPERM

For gVisor's own network stack there is a veth, and `divert` sees what arrives on it (prerouting).
"""

import json
import socket
from ipaddress import ip_address
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES, nfgen_msg, nftsocket
from pyroute2.netlink.rtnl import RTM_NEWADDR, RTM_NEWLINK, RTM_NEWROUTE
from pyroute2.netlink.rtnl.ifaddrmsg import IFA_F_NODAD, ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from nodeagent.ipc.launcher import INNER_NETWORK_FD
from nodeagent.model.listeners import INNER_IPV4, INNER_IPV6, OWN_IPV4, OWN_IPV6, PROXY_PORT

_TABLE = "nodeagent"
_CREATE = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE
_LOOPBACK_INDEX, _VETH_INDEX, _PEER_INDEX = 1, 70, 71
_UP = {"flags": 1, "change": 1}
_MAIN_TABLE, _BY_ADMINISTRATOR = 254, 4
_UNICAST, _LOCAL = 1, 2
_LINK_SCOPE = 253
_BATCH_BEGIN, _BATCH_END = 0x10, 0x11
_PREROUTING_HOOK, _FORWARD_HOOK, _OUTPUT_HOOK = 0, 2, 3
_DROP, _ACCEPT = 0, 1
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_META_L4PROTO = 16
_VERDICT_REGISTER, _REGISTER, _EQUAL = 0, 1, 0

Expression = dict[str, Any]


def _encode(
    kind: Any, number: int, flags: int, attributes: dict[str, Any], /, **fields: int
) -> bytes:
    message = kind()
    message.update(fields)
    message["attrs"] = list(attributes.items())
    message["header"].update(type=number, flags=flags)
    message.encode()
    return bytes(message.data)


def _addressing(family: int, own: str) -> list[bytes]:
    address = {"IFA_LOCAL": own, "IFA_ADDRESS": own}
    whole = ip_address(own).max_prefixlen
    # IPv6 turns any other kind of route through loopback into one that rejects.
    route = {"type": _LOCAL} if whole == 128 else {"type": _UNICAST, "scope": _LINK_SCOPE}
    route |= {"table": _MAIN_TABLE, "proto": _BY_ADMINISTRATOR}
    on_loopback = {"prefixlen": whole, "index": _LOOPBACK_INDEX, "flags": IFA_F_NODAD}
    return [
        _encode(ifaddrmsg, RTM_NEWADDR, _CREATE, address, family=family, **on_loopback),
        _encode(rtmsg, RTM_NEWROUTE, _CREATE, {"RTA_OIF": _LOOPBACK_INDEX}, family=family, **route),
    ]


def _veth() -> dict[str, list[bytes]]:
    peer = _nested(IFLA_IFNAME="eth0", IFLA_NET_NS_FD=INNER_NETWORK_FD) | {"index": _PEER_INDEX}
    kind = _nested(IFLA_INFO_KIND="veth", IFLA_INFO_DATA=_nested(VETH_INFO_PEER=peer))
    pair = {"IFLA_IFNAME": "inward", "IFLA_LINKINFO": kind}
    return {
        "outer": [_encode(ifinfmsg, RTM_NEWLINK, _CREATE, pair, index=_VETH_INDEX, **_UP)],
        "inner": [
            _encode(ifinfmsg, RTM_NEWLINK, NLM_F_REQUEST | NLM_F_ACK, {}, index=index, **_UP)
            for index in (_LOOPBACK_INDEX, _PEER_INDEX)
        ],
    }


def _on_veth(family: int, address: str, index: int) -> bytes:
    link = {"prefixlen": 30 if family == socket.AF_INET else 64, "index": index}
    attributes = {"IFA_LOCAL": address, "IFA_ADDRESS": address}
    return _encode(
        ifaddrmsg, RTM_NEWADDR, _CREATE, attributes, family=family, flags=IFA_F_NODAD, **link
    )


def _route_through(family: int, gateway: str) -> bytes:
    route = {"type": _UNICAST, "table": _MAIN_TABLE, "proto": _BY_ADMINISTRATOR}
    way = {"RTA_GATEWAY": gateway, "RTA_OIF": _PEER_INDEX}
    return _encode(rtmsg, RTM_NEWROUTE, _CREATE, way, family=family, **route)


def _nested(**attributes: object) -> dict[str, Any]:
    return {"attrs": list(attributes.items())}


def _expression(name: str, **attributes: object) -> Expression:
    prefixed = {f"NFTA_{name}_{key}".upper(): value for key, value in attributes.items()}
    return _nested(NFTA_EXPR_NAME=name, NFTA_EXPR_DATA=_nested(**prefixed))


def _equals(value: bytes) -> Expression:
    return _expression("cmp", sreg=_REGISTER, op=_EQUAL, data=_nested(NFTA_DATA_VALUE=value))


def _field_is(header: int, offset: int, value: bytes) -> list[Expression]:
    load = _expression("payload", dreg=_REGISTER, base=header, offset=offset, len=len(value))
    return [load, _equals(value)]


def _protocol_is(protocol: int) -> list[Expression]:
    return [_expression("meta", dreg=_REGISTER, key=_META_L4PROTO), _equals(bytes([protocol]))]


def _rules(family: int, own: str) -> dict[str, list[list[Expression]]]:
    offset, loopback = (16, b"\x7f") if family == socket.AF_INET else (24, ip_address("::1").packed)
    verdict = _nested(NFTA_DATA_VERDICT=_nested(NFTA_VERDICT_CODE=_ACCEPT))
    accept = _expression("immediate", dreg=_VERDICT_REGISTER, data=verdict)
    local = [
        [*_field_is(_NETWORK_HEADER, offset, destination), accept]
        for destination in (loopback, ip_address(own).packed)
    ]
    port = _nested(NFTA_DATA_VALUE=PROXY_PORT.to_bytes(2))
    redirect = [
        _expression("immediate", dreg=_REGISTER, data=port),
        _expression("redir", reg_proto_min=_REGISTER),
    ]
    dns = [*_protocol_is(socket.IPPROTO_UDP), *_field_is(_TRANSPORT_HEADER, 2, (53).to_bytes(2))]
    tcp = _protocol_is(socket.IPPROTO_TCP)
    return {"divert": [*local, dns + redirect, tcp + redirect], "confine": local}


def _firewall(family: int, own: str, divert_at: int, confine_at: int) -> list[bytes]:
    def create(kind: Any, number: int, **attributes: object) -> bytes:
        number |= NFNL_SUBSYS_NFTABLES << 8
        return _encode(kind, number, _CREATE | NLM_F_APPEND, attributes, nfgen_family=family)

    def chain(name: str, kind: str, hook: int, priority: int, policy: int) -> bytes:
        return create(
            nftsocket.nft_chain_msg,
            nftsocket.NFT_MSG_NEWCHAIN,
            NFTA_CHAIN_TABLE=_TABLE,
            NFTA_CHAIN_NAME=name,
            NFTA_CHAIN_HOOK=_nested(NFTA_HOOK_HOOKNUM=hook, NFTA_HOOK_PRIORITY=priority),
            NFTA_CHAIN_TYPE=kind,
            NFTA_CHAIN_POLICY=policy,
        )

    def rule(name: str, expressions: list[Expression]) -> bytes:
        return create(
            nftsocket.nft_rule_msg,
            nftsocket.NFT_MSG_NEWRULE,
            NFTA_RULE_TABLE=_TABLE,
            NFTA_RULE_CHAIN=name,
            NFTA_RULE_EXPRESSIONS=expressions,
        )

    def mark(number: int) -> bytes:
        return _encode(nfgen_msg, number, NLM_F_REQUEST, {}, res_id=NFNL_SUBSYS_NFTABLES)

    return [
        mark(_BATCH_BEGIN),
        create(nftsocket.nft_table_msg, nftsocket.NFT_MSG_NEWTABLE, NFTA_TABLE_NAME=_TABLE),
        chain("divert", "nat", divert_at, -100, _ACCEPT),
        chain("confine", "filter", confine_at, 0, _DROP),
        *(rule(name, each) for name, rules in _rules(family, own).items() for each in rules),
        mark(_BATCH_END),
    ]


if __name__ == "__main__":
    parts = {"veth": _veth()}
    for family, own, inner in (
        (socket.AF_INET, OWN_IPV4, INNER_IPV4),
        (socket.AF_INET6, OWN_IPV6, INNER_IPV6),
    ):
        parts[family.name] = {
            "addressing": _addressing(family, own),
            "firewall": _firewall(family, own, _OUTPUT_HOOK, _OUTPUT_HOOK),
            "outer": [_on_veth(family, own, _VETH_INDEX)],
            "inner": [_on_veth(family, inner, _PEER_INDEX), _route_through(family, own)],
            "gateway": _firewall(family, own, _PREROUTING_HOOK, _FORWARD_HOOK),
        }
    print(json.dumps(parts, indent=2, default=bytes.hex))
