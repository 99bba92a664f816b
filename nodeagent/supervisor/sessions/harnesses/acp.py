"""Any agent that speaks the Agent Client Protocol, at https://agentclientprotocol.com."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nodeagent.model.sessions import Json
from nodeagent.model.spec import BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.acp_calls import ToolCalls
from nodeagent.supervisor.sessions.harnesses.base import (
    Ask,
    Delta,
    EndOfText,
    HarnessContext,
    News,
    count,
    is_id,
    server_headers,
)
from nodeagent.supervisor.sessions.harnesses.command import LOGIN, model_variables
from nodeagent.supervisor.sessions.harnesses.json_rpc import JsonRpcAdapter, Respond
from nodeagent.supervisor.sessions.prompts import Attachment, Prompt, as_instructions
from nodeagent.supervisor.sessions.responses import Tokens

_VERSION = 1
_CHUNKS = {"agent_message_chunk": "message", "agent_thought_chunk": "reasoning"}
_CUT_SHORT = {
    "end_turn": "",
    "max_tokens": "max_output_tokens",
    "max_turn_requests": "max_turn_requests",
    "refusal": "refusal",
    "cancelled": "cancelled",
}
"""For each of the protocol's reasons to stop, this is why the turn is incomplete."""


@dataclass
class Acp(JsonRpcAdapter):
    """This adapter opens or resumes a session of the agent's, and sends it one prompt.

    It offers the agent no files and no terminal, so the agent uses its own tools.
    """

    login = LOGIN

    _parts: list[str | Attachment] = field(default_factory=list)
    _context: HarnessContext = field(default_factory=HarnessContext)
    _capabilities: Json = field(default_factory=dict)
    _session: str = ""
    _is_prompted: bool = False
    """Until then its updates replay earlier turns, which are in the record already."""
    _is_interrupted: bool = False
    _tools: ToolCalls = field(init=False)

    def __post_init__(self) -> None:
        self._tools = ToolCalls(self.tool_name)

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.harness.project_instructions is not None:
            problem = "cannot be set for a harness of the kind acp, which reads what it likes"
            yield "project_instructions", f"{problem}; remove it"

    def endpoint(self) -> BaseUrl | None:
        return self.harness.base_url

    def command(self) -> tuple[str, ...]:
        return self.harness.command or ()

    def env(self) -> dict[str, str]:
        return model_variables(self.harness)

    def instructions(self) -> str | None:
        """Returns those that go over the protocol. A preset may have a better place for them."""
        return self.harness.instructions

    def model(self) -> str | None:
        """Returns the value for the agent's choice of model, if it offers that choice."""
        return self.harness.model

    def tool_name(self, update: Json) -> str:
        return items.text_of(update.get("name") or update.get("kind") or "tool")

    def begin(self, prompt: Prompt, context: HarnessContext) -> None:
        self._parts, self._context = [*prompt.parts], context
        about = {"clientCapabilities": {}, "clientInfo": {"name": "nodeagent", "version": "1"}}
        self.call("initialize", {"protocolVersion": _VERSION, **about}, self._open_session)

    def _can(self, *path: str) -> bool:
        """A capability is offered as true or as an object, which may be empty."""
        found: Any = self._capabilities
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return found is True or isinstance(found, dict)

    def _open_session(self, result: Json) -> None:
        offered = result.get("agentCapabilities")
        self._capabilities = offered if isinstance(offered, dict) else {}
        method = "session/resume" if self._can("sessionCapabilities", "resume") else "session/load"
        params: Json = {"cwd": self._context.cwd, "mcpServers": [*self._servers()]}
        if (instructions := self.instructions()) and self._can(
            "sessionCapabilities", "systemPrompt"
        ):
            params["systemPrompt"] = {"mode": "append", "content": [self._block_of(instructions)]}
        elif instructions:
            self._parts.insert(0, as_instructions(instructions))
        if (version := result.get("protocolVersion")) != _VERSION:
            self.finish(
                f"it speaks version {items.text_of(version)} of the protocol, not {_VERSION}"
            )
        elif any("url" in s for s in params["mcpServers"]) and not self._can(
            "mcpCapabilities", "http"
        ):
            self.finish("it cannot use an MCP server at a URL; give it one with a command")
        elif self.resume_id:
            self.call(method, params | {"sessionId": self.resume_id}, self._configure)
        else:
            self.call("session/new", params, self._configure)

    def _servers(self) -> Iterator[Json]:
        def pairs(mapping: dict[Any, str]) -> list[Json]:
            return [{"name": str(name), "value": value} for name, value in mapping.items()]

        for name, server in self.harness.mcp_servers.items():
            if server.command:
                (program, *args), env = server.command, self._context.env | server.env
                yield {"name": str(name), "command": program, "args": args, "env": pairs(env)}
            else:
                headers = pairs(server_headers(name, self._context))
                yield {
                    "name": str(name),
                    "type": "http",
                    "url": str(server.url),
                    "headers": headers,
                }

    def _configure(self, result: Json) -> None:
        session = self.resume_id or result.get("sessionId")
        if not isinstance(session, str):
            return self.finish("it gave its session no id")
        self._session = session
        if self._can("loadSession") or self._can("sessionCapabilities", "resume"):
            self.report.resume_id = session
        model, options = self.model(), result.get("configOptions")
        for option in options if model and isinstance(options, list) else ():
            match option:
                case {"category": "model", "id": str(name), "currentValue": now} if now != model:
                    choice = {"sessionId": session, "configId": name, "value": model}
                    return self.call("session/set_config_option", choice, self._prompt)
        return self._prompt({})

    def _prompt(self, _: Json) -> None:
        blocks, self._parts = [*filter(None, map(self._block_of, self._parts))], []
        self._is_prompted = True
        self.call("session/prompt", {"sessionId": self._session, "prompt": blocks}, self._end)

    def _block_of(self, part: str | Attachment) -> Json | None:
        """What the agent cannot take in a prompt, it can still open where it has been saved."""
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.is_image and self._can("promptCapabilities", "image"):
            return {"type": "image", "mimeType": part.media_type, "data": part.encoded}
        if not part.is_image and self._can("promptCapabilities", "embeddedContext"):
            resource = {"uri": part.uri, "mimeType": part.media_type, "blob": part.encoded}
            return {"type": "resource", "resource": resource}
        return None

    def _end(self, result: Json) -> Iterator[News]:
        if isinstance(usage := result.get("usage"), dict):
            self.report.tokens = _tokens_in(usage)
        # Some agents say that a turn which they have dropped has ended as usual.
        reason = "cancelled" if self._is_interrupted else items.text_of(result.get("stopReason"))
        self.report.cut_short = _CUT_SHORT.get(reason, "")
        self.finish("" if reason in _CUT_SHORT else f"it stopped for the unknown reason {reason}")
        yield EndOfText(is_whole=reason == "end_turn")
        yield from self._tools.left_open()

    def interrupt(self) -> bool:
        if self._is_prompted:
            self._is_interrupted = True
            self.notify("session/cancel", {"sessionId": self._session})
        return self._is_prompted

    def last_items(self) -> Iterator[Json]:
        yield from self._tools.unannounced()

    def on_notification(self, method: str, params: Json) -> Iterator[News]:
        is_ours = self._is_prompted and params.get("sessionId") == self._session
        if not (is_ours and method == "session/update"):
            return
        match update := params.get("update", {}):
            case {"sessionUpdate": str(kind), "content": content} if kind in _CHUNKS:
                yield from self._tools.unannounced()
                message_id = items.own_id(update.get("messageId"))
                yield Delta(_CHUNKS[kind], items.text_of([content]), message_id)
            case {"sessionUpdate": "tool_call" | "tool_call_update"}:
                yield from self._tools.update(update)
            case {"sessionUpdate": "compaction_update", "status": "completed"}:
                yield items.compaction()

    def on_request(self, method: str, params: Json, respond: Respond) -> Iterable[News] | None:
        match method, params:
            case "session/request_permission", {"toolCall": dict(call), "options": list(options)}:
                return self._ask(call, _choices(options), respond)
        return None

    def _ask(self, update: Json, choices: dict[bool, object], respond: Respond) -> Iterator[News]:
        def reply(is_allowed: bool, _: str) -> None:
            outcome: Json = {"outcome": "cancelled"}
            if is_allowed in choices and not self._is_interrupted:
                outcome = {"outcome": "selected", "optionId": choices[is_allowed]}
            respond({"outcome": outcome})

        call = yield from self._tools.asked(update)
        yield Ask(call["name"], call["arguments"], call["call_id"], reply)


def _choices(options: list[Any]) -> dict[bool, object]:
    """Returns the option that allows and the one that denies. One for this call alone is best."""
    ids = {
        each["kind"]: each["optionId"]
        for each in options
        if isinstance(each, dict)
        and isinstance(each.get("kind"), str)
        and is_id(each.get("optionId"))
    }
    kinds = ("allow_always", "reject_always", "allow_once", "reject_once")
    return {kind.startswith("allow"): ids[kind] for kind in kinds if kind in ids}


def _tokens_in(usage: Json) -> Tokens:
    """Agents differ in whether cached and thought tokens are among the others. The total tells."""
    kinds = ("total", "input", "output", "cachedRead", "thought")
    total, fresh, output, cached, thought = (count(usage, f"{kind}Tokens") for kind in kinds)
    output += thought if fresh + output + thought <= total else 0
    return Tokens(max(total - output, fresh), output, cached, thought)
