"""OpenAI's Codex, through its app server, since `codex exec` neither streams nor asks."""

import hashlib
import posixpath
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import tomli_w

from nodeagent.model.errors import InvalidInputError
from nodeagent.model.names import Name
from nodeagent.model.plan import HOME
from nodeagent.model.sessions import Json
from nodeagent.model.spec import Approvals, BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses import codex_items
from nodeagent.supervisor.sessions.harnesses.base import (
    Ask,
    Delta,
    EndOfText,
    HarnessContext,
    Login,
    News,
    after_settings,
    count,
    server_headers,
)
from nodeagent.supervisor.sessions.harnesses.flags import Flags, conflict
from nodeagent.supervisor.sessions.harnesses.json_rpc import JsonRpcAdapter, Respond
from nodeagent.supervisor.sessions.prompts import Attachment, Prompt, as_instructions
from nodeagent.supervisor.sessions.responses import Tokens

_CONFIG = {
    "model_provider": "nodeagent",
    "check_for_update_on_startup": False,
    "web_search": "disabled",  # The provider's own search would bypass the egress rules.
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "features": {"apps": False, "plugins": False},
}
_NO_SANDBOX = "its own sandbox cannot start inside nodeagent's"
_OURS = {
    "-m --model": "model",
    "--oss --local-provider": "base_url",
    "-a --ask-for-approval --approve-for-me": "approvals",
    "-s --sandbox --full-auto": _NO_SANDBOX,
    "--search": "the provider's search would bypass the egress rules",
    "-i --image": "images are part of a turn's input",
    "--worktree": "a turn works in the sandbox's `cwd`",
}
_NEVER_ASKS = ("--dangerously-bypass-approvals-and-sandbox", "--yolo")
_MAX_THREADS = 1000


@dataclass
class Codex(JsonRpcAdapter):
    """This adapter starts or resumes a thread of Codex, and runs one turn in it."""

    login = Login("OPENAI_API_KEY", "sk-nodeagent-", "authorization")
    # The `codex` that npm links only starts one of these, and needs Node.js to do it.
    places = tuple(
        f"node_modules/@openai/codex-linux-{cpu}/vendor/{machine}-unknown-linux-musl/bin"
        for cpu, machine in (("x64", "x86_64"), ("arm64", "aarch64"))
    )

    _profile: Json = field(default_factory=dict)
    _thread: str = ""
    _turn: str = ""
    _totals: dict[str, Tokens] = field(default_factory=dict)
    """Each thread's tokens so far, with those of earlier turns. A subagent has its own thread."""
    _calls_made: codex_items.Calls = field(default_factory=codex_items.Calls)

    @property
    def _base_url(self) -> str:
        return str(self.harness.base_url or "https://api.openai.com/v1")

    @property
    def _flags(self) -> Flags:
        return Flags(self.harness.command, "codex")

    @property
    def _overrides(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self._flags.values("-c", "--config"))
        return {key.strip(): value.strip().strip("\"'") for key, _, value in pairs}

    @property
    def _policy(self) -> str:
        return "never" if self.approvals is Approvals.ALLOW else "untrusted"

    def conflicts(self) -> Iterator[tuple[str, str]]:
        fixed = {"approvals": self._policy, _NO_SANDBOX: "danger-full-access"}
        yield from self._flags.conflicts(_OURS, model=self.harness.model, **fixed)
        if self.approvals is not Approvals.ALLOW:
            yield from self._flags.conflicts({" ".join(_NEVER_ASKS): "approvals"})
        keys = {"approval_policy": "approvals", "sandbox_mode": _NO_SANDBOX}
        if self.harness.instructions:
            keys["developer_instructions"] = "instructions"
        for setting, key in keys.items():
            if self._overrides.get(setting, fixed.get(key)) != fixed.get(key):
                yield "command", conflict(f"-c {setting}", key)

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/responses")

    def command(self) -> tuple[str, ...]:
        return after_settings(*self._flags.command_without("-p", "--profile"), "app-server")

    def env(self) -> dict[str, str]:
        return {"CODEX_HOME": f"{HOME}/.codex"}

    def own_settings(self) -> tuple[str, ...]:
        """The app server takes no `--profile`, so a profile's settings are given to its thread."""
        names = self._flags.values("-p", "--profile")[-1:]
        return tuple(f"{HOME}/.codex/{name}.config.toml" for name in names)

    def settings(self, context: HarnessContext) -> dict[str, str]:
        for path, content in context.files.items():
            try:
                self._profile = tomllib.loads(content.decode("utf-8-sig"))
            except (ValueError, RecursionError) as error:
                raise InvalidInputError(f"is not valid TOML: {error}", source=path) from None
        provider = {"base_url": self._base_url, "env_key": self.login.env, "wire_api": "responses"}
        config: Json = _CONFIG | {
            "model": self.harness.model,
            "model_providers": {"nodeagent": {"name": "nodeagent", **provider}},
            "mcp_servers": {
                str(name): self._server(name, context) for name in self.harness.mcp_servers
            },
        }
        if self.harness.project_instructions is False:
            config["project_doc_max_bytes"] = 0
        heading = "# nodeagent writes this file anew for each turn.\n"
        return {f"{HOME}/.codex/config.toml": heading + tomli_w.dumps(config)}

    def _server(self, name: Name, context: HarnessContext) -> Json:
        server = self.harness.mcp_servers[name]
        if not server.command:
            own: Json = {"url": server.url, "http_headers": server_headers(name, context)}
        else:
            own = {"command": server.command[0], "args": server.command[1:], "env": server.env}
            own["env_vars"] = [*context.env]  # By itself it passes on only a few.
        return own | {"required": True}

    def begin(self, prompt: Prompt, context: HarnessContext) -> None:
        parts = [*prompt.parts]
        instructions = self.harness.instructions or ""
        if self.resume_id and self.report.instructions != _digest_of(instructions):
            # A resumed thread would take up the new ones only once it is compacted.
            parts.insert(0, as_instructions(instructions or "The earlier ones no longer apply."))
        # Given to the thread instead, a directory would make Codex trust the project's settings.
        cwd = posixpath.join(context.cwd, *self._flags.values("-C", "--cd")[-1:])
        turn = {"input": [*filter(None, map(_input_of, parts))], "cwd": cwd}

        def open_thread(_: Json) -> None:
            self.notify("initialized", {})
            if self.resume_id:
                resuming = {"threadId": self.resume_id, "excludeTurns": True}
                self.call("thread/resume", self._thread_settings() | resuming, start_turn)
            else:
                self.call("thread/start", self._thread_settings(), start_turn)

        def start_turn(result: Json) -> None:
            self._thread = self.report.resume_id = _id_in(result.get("thread"))
            self.call("turn/start", {"threadId": self._thread, **turn}, note_turn)

        def note_turn(result: Json) -> None:
            self._turn = _id_in(result.get("turn"))

        self.report.instructions = _digest_of(instructions)
        client = {"name": "nodeagent", "version": "1"}
        self.call("initialize", {"clientInfo": client}, open_thread)

    def _thread_settings(self) -> Json:
        """A resumed thread keeps its own settings, unless they are given here."""
        optional = {
            "developerInstructions": self.harness.instructions,
            "config": {k: v for k, v in self._profile.items() if k not in self._overrides},
        }
        return {key: value for key, value in optional.items() if value} | {
            "model": (self._profile | self._overrides).get("model", self.harness.model),
            "approvalPolicy": self._policy,
            "sandbox": "danger-full-access",
        }

    def interrupt(self) -> bool:
        if self._turn:
            names = {"threadId": self._thread, "turnId": self._turn}
            self.call("turn/interrupt", names, lambda _: None)
        return bool(self._turn)

    def on_notification(self, method: str, params: Json) -> Iterator[News]:
        if method == "thread/tokenUsage/updated":
            self._count(items.own_id(params.get("threadId")), params.get("tokenUsage"))
        if params.get("threadId") != self._thread:
            return  # It is a subagent's own work.
        item_id = items.own_id(params.get("itemId"))
        match method, params:
            case "item/agentMessage/delta", {"delta": str(text)}:
                yield Delta("message", text, item_id)
            case "item/reasoning/summaryTextDelta", {"delta": str(text)}:
                yield Delta("reasoning", text, item_id)
            case "item/reasoning/summaryPartAdded", {"summaryIndex": int(index)} if index:
                yield Delta("reasoning", codex_items.BETWEEN_PARTS, item_id)
            case "item/started", {"item": dict(item)}:
                yield from self._calls_made.started(item)
            case "item/completed", {"item": dict(item)}:
                yield from self._calls_made.completed(item)
            case "item/commandExecution/terminalInteraction", {"stdin": str(text)} if text:
                yield from codex_items.instant_call("write_stdin", {"chars": text})
            case "turn/plan/updated", {"plan": plan}:
                yield from codex_items.instant_call("update_plan", {"plan": plan})
            case "turn/completed", {"turn": dict(turn)}:
                yield from self._end(turn)

    def _end(self, turn: Json) -> Iterator[News]:
        match turn:
            case {"status": "completed"}:
                self.finish()
                yield from self._calls_made.left_running()
            case {"status": "interrupted"}:
                self.report.cut_short = "cancelled"
                self.finish()
            case {"error": {"message": words}} if words:
                self.finish(items.text_of(words))
            case _:
                self.finish("Codex gave no reason")
        yield EndOfText(is_whole=turn.get("status") == "completed")

    def _count(self, thread: str, usage: object) -> None:
        kinds = ("input", "output", "cachedInput", "reasoningOutput")
        total, last = (
            Tokens(*(count(usage, part, f"{kind}Tokens") for kind in kinds))
            for part in ("total", "last")
        )
        before = self._totals.get(thread, total.minus(last))
        if self._turn:  # Before that, a resumed thread tells of its earlier turns.
            self.report.tokens = total.minus(before).plus(self.report.tokens)
        if thread in self._totals or len(self._totals) < _MAX_THREADS:
            self._totals[thread] = total

    def on_request(self, method: str, params: Json, respond: Respond) -> Iterable[News] | None:
        def decide(is_allowed: bool, _: str) -> None:
            respond({"decision": "accept" if is_allowed else "decline"})

        def elicit(is_allowed: bool, _: str) -> None:
            respond({"action": "accept", "content": {}} if is_allowed else {"action": "decline"})

        call_id = items.own_id(params.get("itemId"))
        match method, params:
            case "item/commandExecution/requestApproval", _:
                arguments = items.text_of_json(codex_items.command_in(params))
                return [Ask("exec_command", arguments, call_id, decide)]
            case "item/fileChange/requestApproval", _:
                arguments = self._calls_made.arguments_of(call_id)
                return [Ask("apply_patch", arguments, call_id, decide)]
            case "mcpServer/elicitation/request", {"_meta": {"codex_approval_kind": _} as about}:
                arguments = items.text_of_json(about.get("tool_params", {}))
                return [Ask(items.text_of(params.get("message")), arguments, "", elicit)]
        return None


def _id_in(thing: object) -> str:
    return items.own_id(thing.get("id")) if isinstance(thing, dict) else ""


def _input_of(part: str | Attachment) -> Json | None:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "url": part.url} if part.is_image else None


def _digest_of(instructions: str) -> str:
    return hashlib.sha256(instructions.encode()).hexdigest()[:32] if instructions else ""
