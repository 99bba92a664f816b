"""Turns the items of Codex's app server into OpenResponses items.

The server describes what a tool did, and not the model's call. Calls are given the names and the
main arguments that the model knows them by.
"""

import contextlib
import secrets
import shlex
from collections.abc import Iterator

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions import items

BETWEEN_PARTS = "\n\n"
"""A summary of reasoning is streamed as one text, with this between its parts."""

_NO_CALLS = ("userMessage", "hookPrompt", "agentMessage", "plan", "reasoning", "contextCompaction")
_NO_ARGUMENTS = ("type", "id", "status", "startedAtMs", "completedAtMs", "durationMs")


class Calls:
    """This records each tool call as it starts, and its output as it completes."""

    def __init__(self) -> None:
        self._open: dict[str, str] = {}
        """The arguments of each call that has started. The record's bounds hold for them."""

    def arguments_of(self, call_id: str) -> str:
        return self._open.get(call_id, "{}")

    def started(self, item: Json) -> Iterator[Json]:
        call_id, kind = items.own_id(item.get("id")), item.get("type")
        if call_id and call_id not in self._open and kind not in _NO_CALLS:
            yield (call := items.call(call_id, *_call_in(item)))
            self._open[call_id] = call["arguments"]

    def completed(self, item: Json) -> Iterator[Json]:
        own_id = items.own_id(item.get("id"))
        named = {"id": own_id} if own_id else {}
        match item:
            case {"type": "agentMessage" | "plan", "text": str(text)}:
                yield items.message(text) | named
            case {"type": "reasoning"}:
                summary = [*filter(None, [_joined(item.get("summary"))])]
                thought = {"type": "reasoning", "summary": summary, "content": item.get("content")}
                yield (items.from_untrusted(thought) or {}) | named
            case {"type": "contextCompaction"}:
                yield items.compaction()
            case {"type": kind} if own_id and kind not in _NO_CALLS:
                yield from self.started(item)
                del self._open[own_id]
                yield items.call_output(own_id, _output_of(item))

    def left_running(self) -> Iterator[Json]:
        for call_id in self._open:
            yield items.call_output(call_id, "It still ran when the turn ended.", "incomplete")


def instant_call(name: str, arguments: Json) -> Iterator[Json]:
    """Gives a call of which the server tells only in passing."""
    yield items.call(call_id := f"call_{secrets.token_hex(12)}", name, arguments)
    yield items.call_output(call_id, "")


def command_in(item: Json) -> Json:
    """Returns a command as the model wrote it, without the shell that Codex put around it."""
    command = items.text_of(item.get("command"))
    with contextlib.suppress(ValueError):
        match shlex.split(command) if len(command) < 100_000 else None:
            case ["/bin/bash" | "/usr/bin/bash" | "/bin/sh" | "/usr/bin/sh", "-lc" | "-c", script]:
                command = script
    return {"cmd": command, "workdir": item.get("cwd")}


def _call_in(item: Json) -> tuple[str, object]:
    match item:
        case {"type": "commandExecution"}:
            return "exec_command", command_in(item)
        case {"type": "fileChange", "changes": list(changes)}:
            return "apply_patch", {"input": "\n".join(map(_patch_of, changes))}
        case {"type": "mcpToolCall", "server": str(server), "tool": str(tool)}:
            return f"mcp__{server}__{tool}", item.get("arguments") or {}
        case {"type": "imageView"}:
            return "view_image", {"path": item.get("path")}
    rest = {key: value for key, value in item.items() if key not in _NO_ARGUMENTS}
    return items.text_of(item.get("tool") or item.get("type")), rest


def _patch_of(change: object) -> str:
    match change:
        case {"path": str(path), "kind": {"type": str(kind), **rest}, "diff": str(diff)}:
            moved = f"*** Move to: {rest['move_path']}\n" if rest.get("move_path") else ""
            return f"*** {kind.title()} File: {path}\n{moved}{diff}"
    return items.text_of(change)


def _output_of(item: Json) -> object:
    match item:
        case {"status": "declined"}:
            return "It was not allowed."
        case {"type": "commandExecution", "exitCode": int(status)}:
            printed = items.text_of(item.get("aggregatedOutput") or "")
            return f"Process exited with code {status}\nOutput:\n{printed}"
        case {"error": {"message": words}} | {"result": {"content": words}}:
            return words
    return item.get("aggregatedOutput") or item.get("output") or item.get("status") or ""


def _joined(parts: object) -> str:
    return BETWEEN_PARTS.join(map(items.text_of, parts)) if isinstance(parts, list) else ""
