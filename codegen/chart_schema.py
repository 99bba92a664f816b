"""Writes the schema of the Helm chart's values.

The parts for the node's config, for specs and for the gateway's limits follow from the model's own
types, so that the chart knows each key that the product knows.
"""

import enum
import json
import types
import typing
from pathlib import Path
from typing import Any

import msgspec

from nodeagent.gateway.config import Limits as GatewayLimits
from nodeagent.model.config import Config, UidRange, Volume
from nodeagent.model.decode import HostPath
from nodeagent.model.enums import UNKNOWN_VALUE
from nodeagent.model.hosts import AddressRange, HostPattern
from nodeagent.model.names import AgentGlob, Name
from nodeagent.model.spec import Rule, Spec
from nodeagent.model.units import Cores, Count, Duration, Factor, Size, Whole
from nodeagent.model.upstream import UpstreamUrl

Schema = dict[str, Any]

_SET_BY_THE_CHART: dict[type, set[str]] = {
    Config: {"listen", "health", "metrics", "tls", "drain", "state_dir", "cache_dir"},
    Volume: {"shared"},
}
_NEVER_EMPTY = {("Grant", "agents"), ("Team", "agents"), ("Secret", "hosts")}
_SHARED = (Spec, Rule)

_NUMBER = r"[0-9]+(\.[0-9]+)?"
_DNS_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*"
_QUANTITY = f"{_NUMBER}([KMGT]i|[kMGT])"


def _text(pattern: str, *, or_empty: bool = False) -> Schema:
    return {"type": "string", "pattern": f"^({pattern}){'?' * or_empty}$"}


def _whole(least: int, most: int = 2**32 - 1) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def _amount(pattern: str, number: str = "number") -> Schema:
    """A number above zero, or text with a unit."""
    return _text(pattern) | {"type": [number, "string"], "exclusiveMinimum": 0}


def _choice(*choices: str) -> Schema:
    return {"enum": choices}


def _list(item: Schema, least: int = 0) -> Schema:
    return {"type": "array", "items": item} | ({"minItems": least} if least else {})


def _mapping(item: Schema, key: Schema | None = None) -> Schema:
    if key and "pattern" in key:
        named = {"patternProperties": {key["pattern"]: item}, "additionalProperties": False}
        return {"type": "object", **named}
    return {"type": "object", "additionalProperties": item}


def _object(*required: str, **properties: Schema) -> Schema:
    closed = {"type": "object", "additionalProperties": False, "properties": properties}
    return closed | ({"required": required} if required else {})


def _section(**properties: Schema) -> Schema:
    """Each key has a default. Helm drops one that is set to null, which is then refused."""
    return _object(*properties, **properties)


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


_STRING: Schema = {"type": "string"}
_BOOLEAN: Schema = {"type": "boolean"}
_STRINGS = _mapping(_STRING)
_PORT = _whole(1, 65535)
_OPTIONAL_NAME = _text(_DNS_NAME, or_empty=True)
_CPU = _amount(f"{_NUMBER}m?")
_MEMORY = _amount(_QUANTITY, "integer")
# A length of zero would open every address. The chart refuses a missing one, with a better message.
_CIDR = _text(f"{_IPV4}(/([1-9]|[12][0-9]|3[0-2]))?|{_IPV6}(/[1-9][0-9]{{0,2}})?")

_SCALARS: dict[type, Schema] = {
    bool: _BOOLEAN,
    int: {"type": "integer"},
    Count: _whole(1),
    Whole: _whole(0),
    Size: _amount(f"{_NUMBER} ?([kKmMgGtT][iI]?)?[bB]?", "integer"),
    Duration: _amount(f"{_NUMBER}|({_NUMBER} ?(ms|d|h|m|s) ?)+"),
    Cores: _CPU,
    Factor: _amount(_NUMBER),
    Name: _text("[A-Za-z0-9][A-Za-z0-9._-]{0,127}"),
    AgentGlob: _text(r"[A-Za-z0-9*?\[][A-Za-z0-9._*?!\[\]-]{0,127}"),
    AddressRange: _text(f"({_IPV4}|{_IPV6})(/[0-9]{{1,3}})?"),
    HostPattern: _text(r"[^\s@]+") | {"not": {"pattern": "://"}},
    HostPath: _text("/.*"),
    # With no pattern, since Helm would print a password that does not match it.
    UpstreamUrl: _STRING,
}


def _of_type(kind: Any) -> Schema:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        choices = [_of_type(each) for each in arguments if each is not types.NoneType]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if origin is tuple:
        return _list(_of_type(arguments[0]))
    if origin is dict:
        return _mapping(_of_type(arguments[1]), _of_type(arguments[0]))
    if issubclass(kind, msgspec.Struct):
        return _reference(kind.__name__) if kind in _SHARED else _of_struct(kind)
    if issubclass(kind, enum.Enum):
        return _choice(*(each.value for each in kind if each.value != UNKNOWN_VALUE))
    if kind not in _SCALARS and not issubclass(kind, str):
        raise TypeError(f"add {kind.__name__} to _SCALARS")
    return _SCALARS.get(kind, _STRING)


def _of_struct(kind: type[msgspec.Struct]) -> Schema:
    hidden = _SET_BY_THE_CHART.get(kind, ())
    fields = [each for each in msgspec.structs.fields(kind) if each.name not in hidden]
    properties = {each.name: _of_type(each.type) for each in fields}
    for name in properties:
        if (kind.__name__, name) in _NEVER_EMPTY:
            properties[name] |= {"minItems": 1}
    # Half a range would be completed from the product's default, which is not the chart's.
    required = (each.name for each in fields if each.required or kind is UidRange)
    return _object(*required, **properties)


def _kubernetes_types() -> dict[str, Schema]:
    operator = _choice("In", "NotIn", "Exists", "DoesNotExist")
    expression = _object("key", "operator", key=_STRING, operator=operator, values=_list(_STRING))
    selector = _object(matchLabels=_STRINGS, matchExpressions=_list(expression))
    block = _object("cidr", **{"cidr": _STRING, "except": _list(_STRING)})
    peer = _object(namespaceSelector=selector, podSelector=selector, ipBlock=block)
    toleration = _object(
        key=_STRING,
        operator=_choice("Equal", "Exists"),
        value=_STRING,
        effect=_choice("NoSchedule", "PreferNoSchedule", "NoExecute"),
        tolerationSeconds=_whole(0),
    )
    issuer = _object(name=_text(_DNS_NAME), kind=_STRING, group=_STRING)
    return {
        "Peers": _list(peer | {"minProperties": 1}),
        "Tolerations": _list(toleration),
        "Issuer": issuer | {"dependencies": {"kind": ["name"], "group": ["name"]}},
    }


def _gateway() -> Schema:
    amounts = _object(cpu=_CPU, memory=_MEMORY)
    return _section(
        enabled=_BOOLEAN,
        replicas=_whole(0, 1000),
        keys=_mapping(_object(spec=_of_type(Spec)), _SCALARS[Name]),
        keysSecretName=_OPTIONAL_NAME,
        templates=_of_type(dict[Name, Spec]),
        domain=_OPTIONAL_NAME,
        limits=_of_type(GatewayLimits),
        tlsSecretName=_OPTIONAL_NAME,
        issuerRef=_reference("Issuer"),
        dnsNames=_list(_text(rf"(\*\.)?{_DNS_NAME}")),
        clientSecretName=_OPTIONAL_NAME,
        service=_section(
            type=_choice("ClusterIP", "NodePort", "LoadBalancer"), port=_PORT, annotations=_STRINGS
        ),
        resources=_object(requests=amounts, limits=amounts),
        nodeSelector=_STRINGS,
        tolerations=_reference("Tolerations"),
    )


def _networks() -> dict[str, Schema]:
    peers = _reference("Peers")
    # A rule with no port would open them all.
    ranges = {"cidrs": _list(_CIDR, least=1), "ports": _list(_PORT, least=1)}
    policy = _section(
        enabled=_BOOLEAN,
        callers=peers,
        gatewayClients=peers,
        prometheus=peers,
        dns={"allOf": [peers], "minItems": 1},
        moreEgress=_list(_section(**ranges)),
    )
    proxy = _section(
        host=_STRING,  # The chart checks it, since Helm would print a URL's password.
        port=_PORT,
        cidrs=_list(_CIDR),
        peers=peers,
        resolves=_BOOLEAN,
        username=_STRING,
        password=_STRING,
    )
    direct = _section(hosts=_list(_SCALARS[HostPattern], least=1), **ranges)
    segmented = _section(proxy=proxy, ca=_STRING, direct=_list(direct))
    segmented["properties"]["enabled"] = {"type": ["boolean", "null"]}
    return {"networkPolicy": policy, "segmented": segmented}


def _values() -> Schema:
    path = _text("/.+", or_empty=True)
    named = {"type": "object", "required": ["name"]}
    return _section(
        image=_section(
            repository=_text("([A-Za-z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*", or_empty=True),
            tag=_text("[A-Za-z0-9_][A-Za-z0-9._-]{0,127}", or_empty=True),
            digest=_text("sha256:[0-9a-f]{64}", or_empty=True),
            pullPolicy=_choice("Always", "IfNotPresent", "Never"),
            pullSecrets=_list(_text(_DNS_NAME)),
        ),
        nodeSelector=_STRINGS,
        tolerations=_reference("Tolerations"),
        resources=_section(cpu=_CPU, memory=_MEMORY),
        priorityClassName=_OPTIONAL_NAME,
        maxUnavailable=_amount("([1-9][0-9]?|100)%", "integer"),
        shutdown=_section(drainSeconds=_whole(1, 86400), savingSeconds=_whole(20, 86400)),
        volume=_section(
            kind=_choice("nodeLocal", "existingClaim", "newClaim"),
            hostPath=path,
            claimName=_OPTIONAL_NAME,
            size=_text(_QUANTITY, or_empty=True),
            storageClassName=_OPTIONAL_NAME,
        ),
        cacheHostPath=path,
        config=_of_type(Config),
        secretName=_OPTIONAL_NAME,
        tls=_section(
            secretName=_OPTIONAL_NAME,
            certManager=_section(
                enabled=_BOOLEAN,
                issuerRef=_reference("Issuer"),
                callers=_mapping(_STRING, _text(_DNS_LABEL)),
            ),
        ),
        gateway=_gateway(),
        monitoring=_section(
            enabled=_BOOLEAN,
            labels=_STRINGS,
            interval=_text("[1-9][0-9]*[sm]"),
            alerts=_BOOLEAN,
            dashboard=_BOOLEAN,
            dashboardLabels=_STRINGS,
        ),
        **_networks(),
        ipv6=_BOOLEAN,
        clusterDomain=_text(_DNS_NAME),
        podAnnotations=_STRINGS,
        extraVolumes=_list(named),
        extraVolumeMounts=_list(named),
    )


def write(output: Path) -> None:
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated by codegen/chart_schema.py. To change it, run ./dev generate.",
        **_values(),
        "definitions": {each.__name__: _of_struct(each) for each in _SHARED} | _kubernetes_types(),
    }
    # Helm adds this to the values of a chart that another chart includes.
    schema["properties"]["global"] = {"type": "object"}
    path = output / "daemonset/chart/values.schema.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(schema, indent=1) + "\n")
