"""Any program that reads one JSON object, and writes items, deltas or plain text."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.model.spec import Approvals, BaseUrl, Harness
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import (
    Adapter,
    Ask,
    Delta,
    EndOfText,
    HarnessContext,
    Login,
    News,
    count,
    is_id,
    server_headers,
)
from nodeagent.supervisor.sessions.prompts import Prompt
from nodeagent.supervisor.sessions.responses import Tokens

MAX_TEXT = 16 * 1024 * 1024
LOGIN = Login("NODEAGENT_API_KEY", "nodeagent-placeholder-")

_STREAMS = {
    "response.output_text": "message",
    "response.reasoning": "reasoning",
    "response.reasoning_summary_text": "reasoning",
}
_DELTAS = {f"{name}.delta": kind for name, kind in _STREAMS.items()}
_ENDS = {f"{name}.done" for name in _STREAMS}


def model_variables(harness: Harness) -> dict[str, str]:
    given = {"NODEAGENT_MODEL": harness.model, "NODEAGENT_BASE_URL": harness.base_url}
    return {name: str(value) for name, value in given.items() if value}


@dataclass
class Command(Adapter):
    """This adapter runs any program. A line that is no item or event is taken as plain text."""

    login = LOGIN
    resume_ids = None

    _text: io.StringIO = field(default_factory=io.StringIO)
    _room: int = MAX_TEXT

    def endpoint(self) -> BaseUrl | None:
        return self.harness.base_url

    def command(self) -> tuple[str, ...]:
        return self.harness.command or ()

    def env(self) -> dict[str, str]:
        env = {
            "NODEAGENT_RESUMING": "1" if self.is_resuming else None,
            "NODEAGENT_APPROVALS": self.approvals,
        }
        return model_variables(self.harness) | {k: str(value) for k, value in env.items() if value}

    def begin(self, prompt: Prompt, context: HarnessContext) -> None:
        servers = {
            str(name): {"url": str(each.url), "headers": server_headers(name, context)}
            if each.url
            else {"command": each.command, "env": {str(k): v for k, v in each.env.items()}}
            for name, each in self.harness.mcp_servers.items()
        }
        optional = {
            "instructions": self.harness.instructions,
            "project_instructions": self.harness.project_instructions,
            "mcp_servers": servers or None,
        }
        given = {key: value for key, value in optional.items() if value is not None}
        self.send({"input": prompt.items, "history": prompt.history, **given})
        # Only then does its input stay open, since many a program reads that to its end.
        self.has_said_all = self.approvals is not Approvals.ASK

    def read(self, event: Any, line: str) -> Iterator[News]:
        match event:
            case {"type": "error", "error": {"message": words}} | {
                "type": "error",
                "message": words,
            }:
                self.report.error = items.text_of(words) or "the harness gave no reason"
            case {"type": "usage"}:
                used = Tokens(
                    count(event, "input_tokens"),
                    count(event, "output_tokens"),
                    count(event, "input_tokens_details", "cached_tokens"),
                    count(event, "output_tokens_details", "reasoning_tokens"),
                )
                self.report.tokens = used.plus(self.report.tokens)
            case {"type": str(kind), "delta": str(text)} if kind in _DELTAS:
                yield Delta(_DELTAS[kind], text, items.own_id(event.get("item_id")))
            case {"type": str(kind)} if kind in _ENDS:
                yield EndOfText()
            case {"type": "approval_request", "name": str(name)} if is_id(event.get("call_id", "")):
                yield self._ask(name, event.get("arguments", {}), event.get("call_id", ""))
            case _ if item := items.from_untrusted(event):
                yield item
            case _ if self._room > 0:
                # By its size in the record, where a control character takes six bytes.
                size = len(msgspec.json.encode(line))
                self._text.write(line + "\n" if size <= self._room else line[: self._room // 6])
                self._room -= size

    def _ask(self, name: str, arguments: object, call_id: object) -> Ask:
        def reply(is_allowed: bool, reason: str) -> None:
            answer = {"call_id": call_id, "allowed": is_allowed, "message": reason}
            self.send({"type": "approval_response", **answer})

        return Ask(name, items.text_of_json(arguments), str(call_id), reply)

    def last_items(self) -> Iterator[Json]:
        self.report.finished = True
        if text := self._text.getvalue().strip("\r\n"):
            yield items.message(text) | ({} if self._room > 0 else {"status": "incomplete"})
