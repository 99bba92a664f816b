"""Any program that reads one JSON object, and writes items or plain text."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nodeagent.model.sessions import Json
from nodeagent.model.spec import BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.handover import UnseenTurns
from nodeagent.supervisor.sessions.harnesses.base import Adapter, Login, count
from nodeagent.supervisor.sessions.responses import Tokens

MAX_TEXT = 16 * 1024 * 1024


@dataclass
class Command(Adapter):
    """This adapter runs any program. A line that is no item or event is taken as plain text."""

    login = Login("NODEAGENT_API_KEY", "nodeagent-placeholder-")

    _text: io.StringIO = field(default_factory=io.StringIO)
    _room: int = MAX_TEXT

    def endpoint(self) -> BaseUrl | None:
        return self.harness.base_url

    def command(self) -> tuple[str, ...]:
        return self.harness.command or ()

    def env(self) -> dict[str, str]:
        env = {
            "NODEAGENT_MODEL": self.harness.model,
            "NODEAGENT_BASE_URL": self.harness.base_url,
            "NODEAGENT_RESUMING": "1" if self.is_resuming else None,
        }
        return {name: str(value) for name, value in env.items() if value}

    def stdin(self, prompt: Json, unseen: UnseenTurns) -> bytes:
        return msgspec.json.encode({"input": [prompt], "history": unseen.as_items()}) + b"\n"

    def read(self, event: Any, line: str) -> Iterator[Json]:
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
            case _ if item := items.from_untrusted(event):
                yield item
            case _ if self._room > 0:
                # By its size in the record, where a control character takes six bytes.
                size = len(msgspec.json.encode(line))
                self._text.write(line + "\n" if size <= self._room else line[: self._room // 6])
                self._room -= size

    def last_items(self) -> Iterator[Json]:
        self.report.finished = True
        if text := self._text.getvalue().strip("\r\n"):
            yield items.message(text) | ({} if self._room > 0 else {"status": "incomplete"})
