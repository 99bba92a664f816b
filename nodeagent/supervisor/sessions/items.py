"""OpenResponses items. Whatever these are given, what they return is valid, but for its id."""

import json
import secrets
from typing import Any

from nodeagent.model.sessions import Json

_MAX_PARTS, _MAX_CALL_ID = 16, 256
ROLES = ("assistant", "user", "system", "developer")
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "compaction": "cmp"}


def id_prefix(kind: str) -> str:
    return _ID_PREFIXES.get(kind, "fco") + "_"


def new_id(kind: str) -> str:
    return id_prefix(kind) + secrets.token_hex(12)


def own_id(given: object) -> str:
    """Returns the id that a harness gave to something, or nothing if it is not fit to be one."""
    return given if isinstance(given, str) and len(given) <= 128 else ""


def message(text: str, role: str = "assistant") -> Json:
    part: Json = {"type": "input_text", "text": text}
    if role == "assistant":
        part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": role, "status": "completed", "content": [part]}


def reasoning(*summary: str) -> Json:
    parts = [{"type": "summary_text", "text": text} for text in summary]
    return {"type": "reasoning", "summary": parts}


def call(call_id: str, name: str, arguments: object) -> Json:
    fields = {"call_id": call_id[:_MAX_CALL_ID], "name": name, "arguments": text_of_json(arguments)}
    return {"type": "function_call", **fields, "status": "completed"}


def call_output(call_id: str, output: object, status: str = "completed") -> Json:
    fields = {"call_id": call_id[:_MAX_CALL_ID], "output": text_of(output)}
    return {"type": "function_call_output", **fields, "status": status}


def compaction() -> Json:
    """Marks where a harness replaced its history with a summary, which is its own affair."""
    return {"type": "compaction", "encrypted_content": ""}


def with_text(kind: str, text: str, *, is_whole: bool = True) -> Json:
    """Returns an assistant's `message`, or a `reasoning` item, which has no status."""
    if kind == "reasoning":
        return reasoning(text)
    return message(text) | ({} if is_whole else {"status": "incomplete"})


def streamed_parts(item: Json) -> list[Json]:
    """Returns the parts of an item whose text can come in deltas, if it is of such a kind."""
    is_answer = item["type"] == "message" and item["role"] == "assistant"
    parts: list[Json] = item["content"] if is_answer else item.get("summary", [])
    return parts


def text_of_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_of(content: object) -> str:
    """Of a string, or a list of parts. A part that has none, like an image, is named."""
    return "\n".join(_texts(content)) if isinstance(content, list) else text_of_json(content)


def _texts(parts: object) -> list[str]:
    """Each part takes four events to stream, so the surplus is joined."""
    texts = [*map(_text_of_part, parts)] if isinstance(parts, list) else []
    return (
        texts if len(texts) <= _MAX_PARTS else [*texts[:_MAX_PARTS], "\n".join(texts[_MAX_PARTS:])]
    )


def _text_of_part(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)}:
            return f"[{kind}]"
    return json.dumps(part, ensure_ascii=False)


def from_untrusted(written: Any) -> Json | None:
    """The item that a harness meant, made anew from its core fields. None if it is no item."""
    match written:
        case {"type": "message", "content": str() | list() as content}:
            role = written.get("role", "assistant")
            if role not in ROLES:
                return None
            texts = [content] if isinstance(content, str) else _texts(content)
            parts = [message(text, role)["content"][0] for text in texts]
            item = message("", role) | {"content": parts}
        case {"type": "reasoning"}:
            summary = written.get("summary")
            item = reasoning(*([summary] if isinstance(summary, str) else _texts(summary)))
            if texts := _texts(written.get("content")):
                item["content"] = [{"type": "reasoning_text", "text": text} for text in texts]
            if isinstance(sealed := written.get("encrypted_content"), str):
                item["encrypted_content"] = sealed
        case {"type": "function_call", "call_id": str(call_id), "name": str(name)}:
            item = call(call_id, name, written.get("arguments", {}))
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            item = call_output(call_id, output)
        case _:
            return None
    if "status" in item and written.get("status") in ("incomplete", "in_progress"):
        item["status"] = "incomplete"
    if given := own_id(written.get("id")):
        item["id"] = given
    return item
