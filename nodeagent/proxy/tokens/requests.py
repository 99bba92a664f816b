"""This module reads a model request for what would keep its reply from being counted."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from nodeagent.policy.steps import Steps
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.proxy.tokens.endpoints import Api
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
_OBEYED = {
    Api.OPENAI: ("max_output_tokens",),
    Api.CHAT: ("max_tokens", "max_completion_tokens"),
    Api.ANTHROPIC: ("max_tokens",),
    Api.GEMINI: ("maxOutputTokens",),
}
"""A server may pass over any other limit on output."""
_WANTED = {*((key,) for key in ("model", *_DECIDING, *_STORED_INPUT)), *_MOST_OUTPUT}
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
"""Some servers also take JSON with a byte order mark, or in UTF-16."""
_RESHAPING = re.compile(rb"[?&;]\$?(?:fields=|callback=|alt=(?!json|sse))|fieldmask", re.IGNORECASE)


@dataclass
class ModelRequest:
    """This is what a request's body says about how its tokens will be spent and reported."""

    members: Mapping[tuple[str, ...], Found] = field(default_factory=dict)
    problem: str = ""
    """If this is set, it says why the reply could not be counted."""
    may_name_model: bool = False
    """It has a `model`, or it begins like JSON and could not be read to its end."""

    @property
    def has_stored_input(self) -> bool:
        """Whether the provider adds input that it has kept, so that the body's size says little."""
        return any(map(self.is_set, _STORED_INPUT))

    def most_output(self, api: Api) -> int | None:
        given = (_value_of(each) for each in self.members.values() if each.key in _OBEYED[api])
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
            is_in_doubt = found.path in _MOST_OUTPUT and found.path in members
            members[found.path] = found._replace(raw=None) if is_in_doubt else found
        scanner.found.clear()
        yield
    is_hidden = scanner.is_broken and body[:_STEP].lstrip(_BEFORE_JSON)[:1] in (b"{", b"")
    request = ModelRequest(members, problem, ("model",) in members or is_hidden)
    if body and not (first == b"{" and scanner.documents == 1 and scanner.is_between_documents):
        request.problem = "its body is not one JSON object in UTF-8"
    for name in filter(request.is_set, _LATER):
        request.problem = f"with `{name}`, its reply would not have the usage"
    return request


def reshapes_reply(head: Head) -> bool:
    """Whether it asks a Google API to leave fields out of the reply, or for another format."""
    return bool(
        head.values(b"x-goog-fieldmask") or _RESHAPING.search(unquote_to_bytes(head.target))
    )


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
