"""Anthropic's Claude Code."""

from collections.abc import Iterator
from typing import Any

from nodeagent.model.plan import HOME
from nodeagent.model.sessions import Json
from nodeagent.model.spec import BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import Adapter, Login, count
from nodeagent.supervisor.sessions.responses import Tokens

_FLAGS = (
    "--print",
    "--output-format=stream-json",
    "--verbose",
    "--dangerously-skip-permissions",
    # Or a hook that one session leaves in the shared workspace would run in the others.
    "--setting-sources=user",
    # The provider's own search would bypass the egress rules.
    "--disallowed-tools=WebSearch",
)
_TURNED_OFF = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)


class Claude(Adapter):
    """This adapter runs Claude Code, and reads its stream of JSON events."""

    login = Login("ANTHROPIC_API_KEY", "sk-ant-nodeagent-", "x-api-key")
    # Unless npm ran its install script, the `claude` that it links is a stub.
    places = tuple(
        f"node_modules/@anthropic-ai/claude-code-linux-{cpu}" for cpu in ("x64", "arm64")
    )

    @property
    def _base_url(self) -> str:
        return (self.harness.base_url or "https://api.anthropic.com").removesuffix("/v1")

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/v1/messages")

    def command(self) -> tuple[str, ...]:
        resume = [f"--resume={self.resume_id}"] if self.resume_id else []
        program = self.harness.command or ("claude",)
        return (*program, *_FLAGS, f"--model={self.harness.model}", *resume)

    def env(self) -> dict[str, str]:
        own = {"CLAUDE_CONFIG_DIR": f"{HOME}/.claude", "ANTHROPIC_BASE_URL": self._base_url}
        own["IS_SANDBOX"] = "1"  # Without it, root may not skip the permission prompts.
        return own | dict.fromkeys(_TURNED_OFF, "1")

    def read(self, event: Any, line: str) -> Iterator[Json]:
        match event:
            case {"parent_tool_use_id": str()} | {"is_api_error_message": True}:
                pass  # A subagent's own work, or an error that the result repeats.
            case {"type": "system", "subtype": "init", "session_id": str(session)}:
                self.report.resume_id = session
            case {"type": "assistant" | "user" as role, "message": {"content": list(blocks)}}:
                yield from filter(None, (_item_from(block, role) for block in blocks))
            case {"type": "result"}:
                self._read_result(event)

    def _read_result(self, result: Json) -> None:
        usage = result.get("usage")
        kinds = ("input", "cache_creation_input", "cache_read_input", "output")
        fresh, written, cached, output = (count(usage, f"{kind}_tokens") for kind in kinds)
        thinking = count(usage, "output_tokens_details", "thinking_tokens")
        used = Tokens(fresh + written + cached, output, cached, thinking)
        self.report.tokens = used.plus(self.report.tokens)
        self.report.finished = True
        if result.get("is_error") is not False:  # Its subtype is "success" even then.
            words = result.get("result") or result.get("errors") or "Claude Code gave no reason"
            self.report.error = items.text_of(words)


def _item_from(block: object, role: str) -> Json | None:
    match block:
        case {"type": "text", "text": str(text)} if role == "assistant":
            return items.message(text)
        case {"type": "thinking", "thinking": str(text)}:
            return items.reasoning(*filter(None, [text]))
        case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
            return items.call(call_id, name, arguments)
        case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
            return items.call_output(call_id, rest.get("content", ""))
    return None
