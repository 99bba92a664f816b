"""This module reads a model request's body for what would keep its reply from being counted."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nodeagent.policy.steps import Steps
from nodeagent.proxy.tokens.scanner import Found, JsonScanner

_STEP = 1024
_LATER = ("background", "deferred")
"""With one of these, the reply comes before the tokens are spent."""
_DECIDING = ("stream", "stream_options", *_LATER)
_STORED_INPUT = ("previous_response_id", "conversation", "cachedcontent", "cached_content")
_MOST_OUTPUT = (
    ("max_tokens",),
    ("max_output_tokens",),
    ("max_completion_tokens",),
    ("generationconfig", "maxoutputtokens"),
)
_WANTED = {*((key,) for key in ("model", *_DECIDING, *_STORED_INPUT)), *_MOST_OUTPUT}


@dataclass
class ModelRequest:
    """This is what a request's body says about how its tokens will be spent and reported."""

    members: Mapping[tuple[str, ...], Found] = field(default_factory=dict)
    problem: str = ""
    """If this is set, it says why the reply could not be counted."""

    @property
    def names_model(self) -> bool:
        return ("model",) in self.members

    @property
    def has_stored_input(self) -> bool:
        """Whether the provider adds input that it has kept, so that the body's size says little."""
        return any(map(self.is_set, _STORED_INPUT))

    @property
    def most_output(self) -> int | None:
        given = (_value_of(self.members[path]) for path in _MOST_OUTPUT if path in self.members)
        return max((each for each in given if type(each) is int and each > 0), default=None)

    def is_set(self, key: str) -> bool:
        """Some servers take "true" or 1 for true, so only false and null are safe."""
        found = self.members.get((key,))
        return bool(found and (found.raw or b"").strip() not in (b"false", b"null"))


def reading(body: bytes | bytearray) -> Steps[ModelRequest]:
    scanner, members, problem = JsonScanner(_WANTED), dict[tuple[str, ...], Found](), ""
    first = b""
    for start in range(0, len(body), _STEP):
        scanner.feed(piece := bytes(body[start : start + _STEP]))
        first = first or piece.lstrip()[:1]
        for found in scanner.found:
            name = found.path[0]
            # Servers differ on which of two keys wins, and on whether case matters.
            if name in _DECIDING and (found.path in members or found.key != name):
                problem = f"its body has `{name}` twice, or in another case"
            members[found.path] = found
        scanner.found.clear()
        yield
    request = ModelRequest(members, problem)
    if body and not (first == b"{" and scanner.documents == 1 and scanner.is_between_documents):
        request.problem = "its body is not one JSON object in UTF-8"
    for name in filter(request.is_set, _LATER):
        request.problem = f"with `{name}`, its reply would not have the usage"
    return request


def ask_for_usage(body: bytearray, request: ModelRequest) -> bool:
    """Makes a streamed chat request ask for its usage. Returns False if there was no need."""
    if not request.is_set("stream"):
        return False
    if not (found := request.members.get(("stream_options",))):
        start = body.index(b"{") + 1
        body[start:start] = b'"stream_options":{"include_usage":true},'
        return True
    options, raw = _value_of(found), found.raw or b""
    options = options if isinstance(options, dict) else {}
    is_plain = raw.isascii() and b"\\" not in raw and raw.lower().count(b"include_usage") == 1
    if is_plain and options.get("include_usage") is True:
        return False
    kept = {key: value for key, value in options.items() if key.casefold() != "include_usage"}
    body[found.start : found.end] = json.dumps(kept | {"include_usage": True}).encode()
    return True


def _value_of(found: Found) -> Any:
    try:
        return json.loads(found.raw or b"null")
    except (ValueError, RecursionError):
        return None
