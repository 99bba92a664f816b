"""This module tells from a request's host and path whether it spends a model's tokens.

Paths are matched at their ends, since Azure, Vertex AI and gateways put prefixes before them. The
more that is known about the host, the less it takes.
"""

import enum
import re
from collections.abc import Collection
from typing import NamedTuple

from nodeagent.policy import paths
from nodeagent.policy.budgets import HostKind
from nodeagent.policy.steps import Steps


class Api(enum.Enum):
    """These differ in how they ask for usage, or in the shape of their errors."""

    OPENAI = enum.auto()
    CHAT = enum.auto()
    ANTHROPIC = enum.auto()
    GEMINI = enum.auto()


class Endpoint(NamedTuple):
    """An endpoint is one that spends tokens."""

    api: Api
    problem: str = ""
    """If this is set, it says why the tokens cannot be counted."""
    is_certain: bool = True
    """Otherwise only a `model` in the body shows that this is a model's API."""


_VERSION = r"/(?:v\d\w*|openai|deployments/[^/]+)"
_COUNTED = {
    Api.CHAT: "/completions",
    Api.OPENAI: "/(?:responses|responses/compact|embeddings)",
    Api.ANTHROPIC: "/messages",
    Api.GEMINI: ":(?:(?:stream)?(?:generatecontent|rawpredict)|(?:batch)?embedcontents?)",
}
_IS_COUNTED = {api: re.compile(f"{ending}$") for api, ending in _COUNTED.items()}
_IS_CERTAIN = re.compile(
    rf"(?:{_VERSION}(?:{'|'.join(_COUNTED.values())})|/chat/completions|{_COUNTED[Api.GEMINI]})$"
)
_IS_FREE = re.compile(
    r"(?:/count_tokens|/input_tokens|[/:]cancel|:(?:count|compute)tokens|/count-tokens:rawpredict"
    r"|/threads/[^/]+/messages|/moderations)$"
)
_OTHERS = (
    "batches|messages/batches|realtime|threads/(?:[^/]+/)?runs|fine_tuning|complete"
    "|images/(?:generations|edits|variations)|audio/(?:speech|transcriptions|translations)"
    "|cachedcontents|batchpredictionjobs|tuningjobs|tunedmodels"
)
_VERBS = "batchgeneratecontent|asyncbatchembedcontent|generate(?:text|message|answer)"
# A sandbox chooses the path, so none of these may take quadratic time.
_IS_UNCOUNTED = re.compile(
    rf"{_VERSION}(?:/projects/[^/]+/locations/[^/]+)?/(?:{_OTHERS})(?:/|$)|:(?:{_VERBS})$"
    r"|^/v1beta\d*/interactions$|/models/[^/]+:(?=\w*+$)\w*predict"
    r"|^(?>.*?/model/).+/(?:invoke|converse)(?:-stream|-with-\w+-stream)?$"
    r"|/google\.(?:ai\.generativelanguage|cloud\.aiplatform)\."
)
_IS_UNCOUNTED_ON_A_MODEL_HOST = re.compile(
    rf"/(?:{_OTHERS})(?:/|$)|^/api/(?:chat|generate|embed)$|{_VERSION}/(?:agents|chatkit|decisions"
    r"|deployments|dreams|evals|interactions|live|sessions|triggers|videos)(?:/|$)"
)
_IS_FREE_AT_A_MAKER = re.compile(
    rf"^(?:/upload)?(?:/openai)?{_VERSION}/(?:files|uploads|conversations|oauth)(?:/|$)"
    r"|^/(?:api|oauth)/"
)
_NOT_COUNTED = "the proxy cannot count the tokens of this endpoint"


def finding(path: str, host: HostKind, *, protocol: str = "") -> Steps[Endpoint | None]:
    """Judges a request that may change something, under every reading of its path.

    `protocol` names WebSocket or gRPC, if it is one of those. Raises ValueError for a path that has
    too many readings.
    """
    readings = {each.lower().rstrip("/ .") for each in (yield from paths.readings(path))}
    found: list[Endpoint] = []
    for reading in sorted(readings):
        found += filter(None, [_endpoint_at(reading, host)])
        yield
    if protocol and (host is not HostKind.OTHER or any(each.is_certain for each in found)):
        return Endpoint(_api_of(readings), f"the proxy cannot count tokens over {protocol}")
    if protocol:
        return None
    return max(found, key=_strictness, default=None)


def _endpoint_at(path: str, host: HostKind) -> Endpoint | None:
    if _IS_FREE.search(path):
        return None
    for api, pattern in _IS_COUNTED.items():
        if pattern.search(path):
            is_certain = host is not HostKind.OTHER or bool(_IS_CERTAIN.search(path))
            return Endpoint(Api.ANTHROPIC if "rawpredict" in path else api, is_certain=is_certain)
    if (
        _IS_UNCOUNTED.search(path)
        or (host is not HostKind.OTHER and _IS_UNCOUNTED_ON_A_MODEL_HOST.search(path))
        or (host is HostKind.MAKER and not _IS_FREE_AT_A_MAKER.search(path))
    ):
        return Endpoint(_api_of([path]), _NOT_COUNTED)
    return None


def _strictness(endpoint: Endpoint) -> tuple[bool, ...]:
    return bool(endpoint.problem), endpoint.is_certain, endpoint.api is Api.CHAT


def _api_of(readings: Collection[str]) -> Api:
    path = min(readings)
    if "/messages" in path:
        return Api.ANTHROPIC
    return Api.GEMINI if re.search(r":|/v1beta|/google\.", path) else Api.OPENAI
