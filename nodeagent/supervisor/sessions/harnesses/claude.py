"""Anthropic's Claude Code, over the streams of JSON that its own SDK uses."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nodeagent.model.plan import HOME
from nodeagent.model.sessions import Json
from nodeagent.model.spec import Approvals, BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import (
    Adapter,
    Ask,
    Delta,
    EndOfText,
    HarnessContext,
    Login,
    News,
    after_settings,
    is_id,
    server_headers,
)
from nodeagent.supervisor.sessions.harnesses.claude_usage import ClaudeUsage
from nodeagent.supervisor.sessions.harnesses.flags import Flags, conflict
from nodeagent.supervisor.sessions.prompts import Attachment, Prompt

_FLAGS = (
    "--print",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--verbose",
    # The provider's own search would bypass the egress rules.
    "--disallowed-tools=WebSearch",
)
_UNLESS_GIVEN = {
    # Or a hook that one session leaves in the shared workspace would run in the others.
    "--setting-sources": "user",
    # Before each fetch it would ask its maker's API about the host, even behind a gateway.
    "--settings": '{"skipWebFetchPreflight":true}',
}
_ASKING = ("--permission-prompt-tool=stdio", "--disallowed-tools=AskUserQuestion")
_STREAMS = "nodeagent talks to it in streams of JSON"
_OURS = {
    "--model": "model",
    "--input-format --output-format": _STREAMS,
    "-c --continue -r --resume --session-id --fork-session --from-pr --no-session-persistence": (
        "nodeagent resumes the session's own conversation"
    ),
    "--permission-prompt-tool --permission-prompts": "approvals",
}
_TURNED_OFF = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)
_SERVERS = f"{HOME}/.claude/nodeagent-mcp.json"
_SKIP = "--dangerously-skip-permissions"
_MODES_THAT_ALLOW_NO_MORE = {"default", "manual", "plan", "dontAsk"}
_USAGE_BEFORE = "usage-before"


@dataclass
class Claude(Adapter):
    """This adapter runs Claude Code, and reads its stream of JSON events."""

    login = Login(
        "ANTHROPIC_API_KEY",
        "sk-ant-nodeagent-",
        "x-api-key",
        others=("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_AUTH_TOKEN"),
    )
    # Unless npm ran its install script, the `claude` that it links is a stub.
    places = tuple(
        f"node_modules/@anthropic-ai/claude-code-linux-{cpu}" for cpu in ("x64", "arm64")
    )
    # The id becomes an argument, so it must not read as a flag.
    resume_ids = re.compile(r"[0-9A-Za-z][\w-]{0,127}", re.ASCII)

    _usage: ClaudeUsage = field(default_factory=ClaudeUsage)
    _block_id: str = ""
    """The id that is given to the block of text which is being streamed."""
    _is_running: bool = False

    @property
    def _base_url(self) -> str:
        return (self.harness.base_url or "https://api.anthropic.com").removesuffix("/v1")

    @property
    def _flags(self) -> Flags:
        return Flags(self.harness.command, "claude")

    @property
    def _may_ask(self) -> bool:
        return self.approvals is not Approvals.ALLOW or self._flags.has("--permission-mode")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        flags = self._flags
        yield from flags.conflicts(_OURS, model=self.harness.model, **{_STREAMS: "stream-json"})
        if self.approvals is not Approvals.ALLOW:
            yield from flags.conflicts({f"{_SKIP} --allowedTools --allowed-tools": "approvals"})
            if not {*flags.values("--permission-mode")} <= _MODES_THAT_ALLOW_NO_MORE:
                yield "command", conflict("--permission-mode", "approvals")
        if self.harness.instructions:
            spellings = "--append-system-prompt --append-system-prompt-file"
            yield from flags.conflicts({spellings: "instructions"})

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/v1/messages")

    def command(self) -> tuple[str, ...]:
        harness, given = self.harness, self._flags
        flags = [f"{name}={value}" for name, value in _UNLESS_GIVEN.items() if not given.has(name)]
        flags += [*_FLAGS, f"--model={harness.model}", *(_ASKING if self._may_ask else [_SKIP])]
        if self._may_ask and not given.has("--permission-mode"):
            flags.append("--permission-mode=default")
        if harness.instructions and not given.has("--system-prompt-snapshot"):
            flags.append("--system-prompt-snapshot=off")  # Or it keeps those of its first turn.
        if harness.project_instructions:
            flags.append("--add-dir=.")  # Of an added directory, it reads no settings.
        if self.resume_id:
            flags.append(f"--resume={self.resume_id}")
        command = (*(harness.command or ("claude",)), *flags)
        return (
            after_settings(*command, f"--mcp-config={_SERVERS}") if harness.mcp_servers else command
        )

    def env(self) -> dict[str, str]:
        own = {"CLAUDE_CONFIG_DIR": f"{HOME}/.claude", "ANTHROPIC_BASE_URL": self._base_url}
        own["IS_SANDBOX"] = "1"  # Without it, root may not skip the permission prompts.
        if self._may_ask:
            own["CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS"] = "1"
        if self.harness.project_instructions:
            own["CLAUDE_CODE_ADDITIONAL_DIRECTORIES_CLAUDE_MD"] = "1"
        return own | dict.fromkeys(_TURNED_OFF, "1")

    def settings(self, context: HarnessContext) -> dict[str, str]:
        servers = {
            name: {"command": each.command[0], "args": each.command[1:], "env": each.env}
            if each.command
            else {"type": "http", "url": each.url, "headers": server_headers(name, context)}
            for name, each in self.harness.mcp_servers.items()
        }
        return {_SERVERS: json.dumps({"mcpServers": servers})} if servers else {}

    def begin(self, prompt: Prompt, context: HarnessContext) -> None:
        if instructions := self.harness.instructions:
            self._request("start", subtype="initialize", appendSystemPrompt=instructions)
        if self.resume_id:
            self._usage.expect_earlier_turns()
            self._request(_USAGE_BEFORE, subtype="get_usage")
        content = [*map(_block_of, prompt.parts)]
        self.send({"type": "user", "message": {"role": "user", "content": content}})
        self.has_said_all = not self._may_ask

    def read(self, event: Any, line: str) -> Iterator[News]:
        match event:
            case {"is_api_error_message": True}:
                pass  # The result repeats it.
            case {"parent_tool_use_id": str(), "type": "assistant", "message": dict(message)}:
                self._usage.add_reply(message)  # The rest of a subagent's work is not recorded.
            case {"type": "control_request", "request_id": own_id, "request": dict(request)}:
                yield from self._answer(own_id, request) if is_id(own_id) else ()
            case {"parent_tool_use_id": str()}:
                pass
            case {"type": "control_response", "response": dict(response)}:
                self._read_response(response)
            case {"type": "system"}:
                yield from self._read_state(event)
            case {"type": "stream_event", "event": dict(streamed)}:
                yield from self._read_stream(streamed)
            case {"type": "assistant" | "user" as role, "message": {"content": list(blocks)}}:
                for item in filter(None, (_item_from(block, role) for block in blocks)):
                    is_streamed = self._block_id.startswith(items.id_prefix(item["type"]))
                    yield item | {"id": self._block_id} if is_streamed else item
            case {"type": "result"}:
                self._read_result(event)
        self.report.tokens = self._usage.total

    def _request(self, name: str, **request: str) -> None:
        self.send({"type": "control_request", "request_id": name, "request": request})

    def _read_response(self, response: Json) -> None:
        match response:
            case {"request_id": own_id, "response": {"session": {"model_usage": dict(used)}}}:
                if own_id == _USAGE_BEFORE:
                    self._usage.set_earlier_turns(used)

    def _answer(self, own_id: object, request: Json) -> Iterator[Ask]:
        def respond(**response: object) -> None:
            self.send({"type": "control_response", "response": {"request_id": own_id, **response}})

        def reply(is_allowed: bool, reason: str) -> None:
            allowed = {"behavior": "allow", "updatedInput": {}}  # Its own input then stands.
            denied = {"behavior": "deny", "message": reason}
            respond(subtype="success", response=allowed if is_allowed else denied)

        match request:
            case {"subtype": "can_use_tool", "tool_name": str(name), "input": arguments}:
                call_id = items.own_id(request.get("tool_use_id"))
                yield Ask(name, items.text_of_json(arguments), call_id, reply)
            case _:
                respond(subtype="error", error="nodeagent does not offer this")

    def _read_state(self, event: Json) -> Iterator[Json]:
        match event:
            case {"subtype": "init", "session_id": str(session)}:
                self.report.resume_id = session
            case {"subtype": "compact_boundary"}:
                yield items.compaction()
            case {"subtype": "session_state_changed", "state": state}:
                # A subagent in the background may still ask for a tool after the first result.
                self._is_running = state != "idle"
                self.has_said_all |= self.report.finished and not self._is_running

    def _read_stream(self, event: Json) -> Iterator[News]:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                self._usage.add_reply(message)
                self._usage.streamed = message.get("id")
                yield EndOfText(is_whole=False)  # Text is open only if a request is tried again.
            case {"type": "message_delta", "usage": usage}:
                self._usage.add_reply({"id": self._usage.streamed, "usage": usage})
            case {"type": "content_block_start", "content_block": {"type": kind}}:
                self._block_id = items.new_id("reasoning" if kind == "thinking" else "message")
            case {
                "type": "content_block_delta",
                "delta": {"type": "text_delta", "text": str(text)},
            }:
                yield Delta("message", text, self._block_id)
            case {"type": "content_block_delta", "delta": {"thinking": str(text)}}:
                yield Delta("reasoning", text, self._block_id)

    def _read_result(self, result: Json) -> None:
        self._usage.add_result(result)
        self.report.finished = True
        self.has_said_all |= not self._is_running
        if result.get("is_error") is not False:  # Its subtype is "success" even then.
            words = result.get("result") or result.get("errors") or "Claude Code gave no reason"
            self.report.error = items.text_of(words)


def _block_of(part: str | Attachment) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": part.encoded}
    return {"type": "image" if part.is_image else "document", "source": source}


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
