"""OpenCode, as a preset on the Agent Client Protocol. Its model speaks Chat Completions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from nodeagent.model.plan import HOME
from nodeagent.model.sessions import Json
from nodeagent.model.spec import Approvals, BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.acp import Acp
from nodeagent.supervisor.sessions.harnesses.base import HarnessContext, Login, after_settings
from nodeagent.supervisor.sessions.harnesses.flags import Flags

_DIRECTORY = f"{HOME}/.config/opencode"
_CONFIG, _INSTRUCTIONS = f"{_DIRECTORY}/nodeagent.json", f"{_DIRECTORY}/nodeagent-instructions.md"
_FIXED = {
    "enabled_providers": ["nodeagent"],
    "share": "disabled",
    "snapshot": False,
    "agent": {"title": {"disable": True}},  # A title would cost one more request.
    "experimental": {"continue_loop_on_deny": True},
}
_READERS = ("read", "glob", "grep", "list", "todowrite", "skill", "task", "external_directory")
_TURNED_OFF = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "PROJECT_CONFIG")
# Unless these say that it has its plug-in library, it asks npm's registry for it at each start.
_NO_DOWNLOAD = {
    "~/.config/opencode/node_modules/.keep": "",
    "~/.config/opencode/package-lock.json": json.dumps(
        {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    ),
}
_OURS = {
    "-m --model": "model",
    "-c --continue -s --session --fork": "nodeagent resumes the session's own conversation",
    "--cwd": "a turn works in the sandbox's `cwd`",
}


@dataclass
class OpenCode(Acp):
    """This preset runs OpenCode with one provider, and without the project's settings."""

    login = Login("OPENAI_API_KEY", "sk-nodeagent-", "authorization")
    # Unless npm ran its install script, the `opencode` that it links is a stub.
    places = tuple(f"node_modules/opencode-linux-{cpu}/bin" for cpu in ("x64", "arm64"))

    @property
    def _base_url(self) -> str:
        return self.harness.base_url or "https://api.openai.com/v1"

    def conflicts(self) -> Iterator[tuple[str, str]]:
        return Flags(self.harness.command, "opencode").conflicts(_OURS)

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/chat/completions")

    def command(self) -> tuple[str, ...]:
        return after_settings(*(self.harness.command or ("opencode",)), "acp")

    def env(self) -> dict[str, str]:
        own = {"OPENCODE_CONFIG": _CONFIG, "XDG_DATA_HOME": f"{HOME}/.local/share"}
        return own | {f"OPENCODE_DISABLE_{name}": "1" for name in _TURNED_OFF}

    def hidden(self) -> tuple[str, ...]:
        """It imports the plug-ins that these hold or name, although their settings are off."""
        configs = ("opencode.jso[n]", "opencode.json[c]")
        own = (f".opencode/{name}" for name in (*configs, "plugi[n]", "plugin[s]"))
        return (*configs, *own)

    def settings(self, context: HarnessContext) -> dict[str, str]:
        harness = self.harness
        usual = "allow" if self.approvals is Approvals.ALLOW else "ask"
        # The provider's own search would bypass the egress rules, and no one can answer a question.
        permission = {"*": usual, **dict.fromkeys(_READERS, "allow")}
        permission |= {"websearch": "deny", "question": "deny"}
        takes = {"input": ["text", "image", "pdf"], "output": ["text"]}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": self._base_url, "apiKey": context.env.get(self.login.env)},
            "models": {harness.model: {"modalities": takes}},
        }
        projects = [f"{context.cwd}/AGENTS.md"] if harness.project_instructions else []
        config = _FIXED | {
            "model": self.model(),
            "provider": {"nodeagent": provider},
            "permission": permission,
            "instructions": [_INSTRUCTIONS, *projects],
        }
        # It would replace {env:NAME} and {file:PATH} in the text, but not in an escaped form.
        text = json.dumps(config).replace("{env:", "\\u007benv:").replace("{file:", "\\u007bfile:")
        return {_CONFIG: text, _INSTRUCTIONS: harness.instructions or "", **_NO_DOWNLOAD}

    def instructions(self) -> None:
        return None

    def model(self) -> str:
        return f"nodeagent/{self.harness.model}"

    def tool_name(self, update: Json) -> str:
        """The first title of a call is its tool's name."""
        is_first = update.get("sessionUpdate") == "tool_call" and update.get("status") == "pending"
        return items.text_of(update.get("title")) if is_first else super().tool_name(update)
