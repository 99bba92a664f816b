"""Checks a turn's input, and gives it the one form in which it is recorded. Pure."""

import base64
import binascii
import mimetypes
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.labels import LabelKey
from nodeagent.model.sessions import APPROVAL_TOOL, Json
from nodeagent.model.units import MI
from nodeagent.supervisor.sessions import items

MAX_ITEMS = MAX_PARTS = 1000
MAX_ATTACHMENTS = 100
MAX_METADATA = 32

_DATA_URL = re.compile(
    r"data:([\w.+-]{1,64}/[\w.+-]{1,128})?(?:;[^;,]{0,64}){0,4};base64,", re.ASCII
)
_ANY_BYTES = "application/octet-stream"
_EMPTY = "is empty; say what the harness is to do"
_TYPES = mimetypes.MimeTypes()
"""This has Python's own table, so that every node names a file's type alike."""


def from_prompt(prompt: str) -> list[Json]:
    if not prompt.strip():
        raise InvalidInputError(_EMPTY, field="prompt")
    return [items.message(prompt, "user")]


def from_json(text: str) -> list[Json]:
    """Returns the items without ids. Each attachment is a `data:` URL."""
    try:
        raw = msgspec.json.decode(text, type=list[msgspec.Raw])
        if len(raw) > MAX_ITEMS:
            raise InvalidInputError(
                f"has more than the limit of {MAX_ITEMS:,} items", field="input"
            )
        checked = [_item(msgspec.json.decode(each), f"input[{n}]") for n, each in enumerate(raw)]
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInputError(f"is no JSON list of items: {error}", field="input") from None
    parts = [part for item in checked if item.get("role") == "user" for part in item["content"]]
    if not any(part.get("text", "attached").strip() for part in parts):
        raise InvalidInputError("has no message from the user that says anything", field="input")
    if sum("text" not in part for part in parts) > MAX_ATTACHMENTS:
        problem = f"has more than the limit of {MAX_ATTACHMENTS} images and files"
        raise InvalidInputError(problem, field="input")
    return checked


def checked_metadata(given: Mapping[str, str]) -> dict[str, str]:
    if len(given) > MAX_METADATA or sum(len(each.encode()) for each in given.values()) > MI:
        problem = f"is over the limit of {MAX_METADATA} entries, or of 1Mi in all"
        raise InvalidInputError(problem, field="metadata")
    for key in given:
        if "." not in decode(LabelKey, key, field="metadata"):
            problem = f"{quoted(key)} needs a dot, as in crm.ticket; keys with none are the node's"
            raise InvalidInputError(problem, field="metadata")
    return dict(sorted(given.items()))


def split_url(url: str) -> tuple[str, str]:
    """Returns the media type and the base64 of an attachment that has been checked."""
    head, _, encoded = url.partition(";base64,")
    return head.removeprefix("data:"), encoded


def _item(given: Any, field: str) -> Json:
    kind = given.get("type", "message") if isinstance(given, dict) else None
    if kind == "message" and given.get("role") not in items.ROLES:
        problem = f"must be one of {', '.join(items.ROLES)}"
        raise InvalidInputError(problem, field=f"{field}.role")
    if kind == "message" and given["role"] != "assistant":
        return items.message("", given["role"]) | {"content": _content(given, f"{field}.content")}
    if not kind or not (item := items.from_untrusted(given | {"type": kind})):
        kinds = "message, function_call, function_call_output or reasoning"
        raise InvalidInputError(f"is not a whole {kinds} item", field=field)
    if item.get("name") == APPROVAL_TOOL:
        raise InvalidInputError(
            "is nodeagent's own record of an approval; leave it out", field=field
        )
    output = given["output"] if isinstance(given.get("output"), list) else []
    if not all(isinstance(part, dict) and "text" in part for part in output):
        raise InvalidInputError("can hold only text", field=f"{field}.output")
    return {key: value for key, value in item.items() if key != "id"}


def _content(message: Json, field: str) -> list[Json]:
    content = message.get("content")
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not 0 < len(parts) <= MAX_PARTS:
        raise InvalidInputError(f"must be text, or a list of 1 to {MAX_PARTS:,} parts", field=field)
    checked = [_part(part, f"{field}[{index}]") for index, part in enumerate(parts)]
    if message["role"] != "user" and not all("text" in part for part in checked):
        raise InvalidInputError("can hold an image or a file only in a user's message", field=field)
    return checked


def _part(part: object, field: str) -> Json:
    match part:
        case {"type": "input_text", "text": str(text)}:
            return {"type": "input_text", "text": text}
        case {"type": "input_image", "image_url": str(url), **rest} if url.startswith("data:"):
            if (detail := rest.get("detail") or "auto") not in ("auto", "low", "high"):
                raise InvalidInputError("must be auto, low or high", field=f"{field}.detail")
            url = _checked_url(url, "", f"{field}.image_url")
            if not url.startswith("data:image/"):
                problem = "has no image's media type; start it like data:image/png;base64,"
                raise InvalidInputError(problem, field=f"{field}.image_url")
            return {"type": "input_image", "image_url": url, "detail": detail}
        case {"type": "input_file", "file_data": str(data), **rest}:
            name = items.text_of(rest.get("filename") or "file")[-255:]
            url = _checked_url(data, name, f"{field}.file_data")
            return {"type": "input_file", "filename": name, "file_data": url}
        case {"type": "input_image" | "input_file" as kind}:
            key = "image_url" if kind == "input_image" else "file_data"
            problem = f"the node fetches nothing; put the content in {key}, as a base64 data: URL"
            raise InvalidInputError(problem, field=field)
        case {"type": str(kind)} if kind != "input_text":
            problem = f"{quoted(kind)} is not input_text, input_image or input_file"
            raise InvalidInputError(problem, field=f"{field}.type")
    raise InvalidInputError('write a part like {"type": "input_text", "text": "..."}', field=field)


def _checked_url(given: str, name: str, field: str) -> str:
    """Takes a `data:` URL or bare base64, which may be broken into lines."""
    head = _DATA_URL.match(given)
    encoded = "".join(given[head.end() if head else 0 :].split())
    try:
        base64.b64decode(encoded, validate=True)
    except (binascii.Error, ValueError):
        raise InvalidInputError(
            "is not base64, or a data: URL that holds it", field=field
        ) from None
    media_type = (head and head[1]) or _ANY_BYTES
    if media_type == _ANY_BYTES:
        media_type = _TYPES.types_map[True].get("." + name.rpartition(".")[2].lower(), _ANY_BYTES)
    return f"data:{media_type.lower()};base64,{encoded}"
