"""Google's Gemini CLI, as a preset on the Agent Client Protocol."""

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

_DIRECTORY = f"{HOME}/.gemini"
_INSTRUCTIONS = "nodeagent-instructions.md"
_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "advanced": {"ignoreLocalEnv": True},
    # It looks for this name too in its own directory, where `settings` writes it.
    "context": {"fileName": _INSTRUCTIONS},
    # The provider's own search and fetch would bypass the egress rules.
    "tools": {"exclude": ["google_web_search"]},
    "experimental": {"directWebFetch": True},
}
# It reads the project's file by itself only in a project that it trusts.
_ADD_PROJECTS = f'[ ! -f GEMINI.md ] || cat GEMINI.md >>{_DIRECTORY}/{_INSTRUCTIONS}; exec "$@"'
_OURS = {
    "-m --model": "model",
    "-y --yolo --approval-mode": "approvals",
    "-p --prompt -i --prompt-interactive -o --output-format": "nodeagent speaks ACP to it",
    "-r --resume --session-id --session-file": "nodeagent resumes the session's own conversation",
    "-s --sandbox": "its own sandbox cannot start inside nodeagent's",
}


@dataclass
class Gemini(Acp):
    """This preset runs Gemini CLI with an API key, and without the project's settings."""

    login = Login("GEMINI_API_KEY", "nodeagent-", "x-goog-api-key")

    @property
    def _base_url(self) -> str:
        url = self.harness.base_url or "https://generativelanguage.googleapis.com"
        return url.removesuffix("/v1beta").removesuffix("/v1")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        flags = Flags(self.harness.command, "gemini")
        yield from flags.conflicts(_OURS, model=self.harness.model)
        if self.approvals is not Approvals.ALLOW:
            yield from flags.conflicts({"--allowed-tools": "approvals"})
        if self.harness.mcp_servers and self.harness.project_instructions is False:
            yield "project_instructions", "cannot be false, since with MCP servers it reads them"

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/v1beta/models/{self.harness.model}:streamGenerateContent")

    def command(self) -> tuple[str, ...]:
        harness = self.harness
        has_model = Flags(harness.command, "gemini").has("-m", "--model")
        must_add = harness.project_instructions and not harness.mcp_servers
        adding = ("/bin/sh", "-c", _ADD_PROJECTS, "gemini") if must_add else ()
        model = () if has_model else (f"--model={harness.model}",)
        return after_settings(*adding, *(harness.command or ("gemini",)), "--acp", *model)

    def env(self) -> dict[str, str]:
        return {
            "GEMINI_CLI_HOME": HOME,
            "GOOGLE_GEMINI_BASE_URL": self._base_url,
            "GEMINI_CLI_NO_RELAUNCH": "true",  # Or it starts twice, to give itself more memory.
            # It starts MCP servers only in a project that it trusts. See `hidden`.
            "GEMINI_CLI_TRUST_WORKSPACE": "true" if self.harness.mcp_servers else "false",
        }

    def hidden(self) -> tuple[str, ...]:
        return (".gemin[i]",) if self.harness.mcp_servers else ()

    def settings(self, context: HarnessContext) -> dict[str, str]:
        return {
            f"{_DIRECTORY}/settings.json": json.dumps(_SETTINGS),
            f"{_DIRECTORY}/{_INSTRUCTIONS}": f"{self.harness.instructions or ''}\n\n",
        }

    def instructions(self) -> None:
        return None

    def model(self) -> None:
        return None

    def tool_name(self, update: Json) -> str:
        name, is_named, _ = items.text_of(update.get("toolCallId")).partition("__")
        return name if is_named else super().tool_name(update)
