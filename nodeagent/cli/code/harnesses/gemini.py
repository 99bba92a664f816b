"""Google's Gemini CLI, with its own screen."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeagent.cli.code.cleaning import read_jsonc, servers_without_secrets, without_secret_parts
from nodeagent.cli.code.harnesses.base import Harness, Login, state_in, table
from nodeagent.cli.code.setup import users_path
from nodeagent.model.plan import HOME

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_URL, _KEY = "https://generativelanguage.googleapis.com", "GEMINI_API_KEY"
_CONFIG, _POLICY = ".gemini/settings.json", ".gemini/nodeagent.toml"
_NO_SEARCH = '[[rule]]\ntoolName = "google_web_search"\ndecision = "deny"\npriority = 999\n'
"""The provider's own search would bypass the egress rules."""
_SETTINGS = {
    "model": ("name",),
    "ui": ("theme",),
    "context": ("fileName",),
    "general": ("vimMode",),
}
_FIXED: dict[str, dict[str, Any]] = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "general": {
        "defaultApprovalMode": "default",
        "enableAutoUpdate": False,
        "enableAutoUpdateNotification": False,
    },
    "privacy": {"usageStatisticsEnabled": False},
    "ide": {"enabled": False, "hasSeenNudge": True},
    # It would size its heap by the machine's memory, and read a .env that is hidden.
    "advanced": {"autoConfigureMemory": False, "ignoreLocalEnv": True},
    # Or the provider would fetch pages for it, which would bypass the egress rules.
    "experimental": {"directWebFetch": True},
}
_ENV = {
    "GEMINI_CLI_TRUST_WORKSPACE": "true",
    "GEMINI_TELEMETRY_ENABLED": "false",
    "GEMINI_SANDBOX": "false",  # Its own needs Docker, which is not in ours.
}
_HAS_CONVERSATION = """grep -qsE '"type": ?"user"' ~/.gemini/tmp/*/chats/session-*"""


class Gemini(Harness):
    """This opens Gemini CLI logged in with a key, with the project trusted and its prompts on."""

    name = "gemini"
    title = "Gemini CLI"
    package = "@google/gemini-cli@0.72.0"
    programs = "@google/gemini-cli/bundle/gemini.js"
    node_version = 20
    url_variable = "GOOGLE_GEMINI_BASE_URL"
    how_to_get_a_key = "make a key in Google AI Studio"

    def logins(self) -> Sequence[Login]:
        return [Login(_KEY, "nodeagent-", os.environ.get(self.url_variable) or _URL)]

    def directory_of(self, program: Path) -> Path:
        return program.parent.parent

    def bring_settings(self) -> None:
        setup, own = self.setup, users_path("GEMINI_CLI_HOME", "") / ".gemini"
        self.bring_file(own / "GEMINI.md", ".gemini/GEMINI.md", "instructions")
        for name in ("skills", "commands", "agents", "policies"):
            self.bring_entries(own / name, f".gemini/{name}", name)
        self.bring_entries(Path.home() / ".agents/skills", ".agents/skills", "skills")
        self._users = self.users_settings(own / "settings.json", read_jsonc)
        self._servers = servers_without_secrets(self._users.get("mcpServers"), setup.notices)
        if self._servers:
            setup.brought.append("MCP servers")
        setup.env |= _ENV
        if model := os.environ.get("GEMINI_MODEL"):
            setup.env["GEMINI_MODEL"] = model
        if self.url != _URL:
            setup.env[self.url_variable] = self.url
        if _acts_unasked(self.projects_settings(_CONFIG)):
            setup.notices.append(f"this project's {_CONFIG} lets tools or hooks run unasked")

    def seed(self, sandbox: "Sandbox") -> None:
        """The file stays writable, since Gemini CLI keeps the user's choices in it."""
        settings = state_in(sandbox, _CONFIG, read_jsonc)
        for section, keys in _SETTINGS.items():
            users = table(self._users.get(section))
            brought = {key: users[key] for key in keys if key in users}
            settings[section] = table(settings.get(section)) | brought
        for section, fixed in _FIXED.items():
            settings[section] = table(settings.get(section)) | fixed
        tools = table(self._users.get("tools"))
        rules = {key: tools[key] for key in ("allowed", "core", "exclude") if key in tools}
        settings |= {
            "tools": without_secret_parts(rules),
            "mcpServers": self._servers,
            "adminPolicyPaths": [f"{HOME}/{_POLICY}"],
        }
        sandbox.files.write(f"~/{_POLICY}", _NO_SEARCH)
        sandbox.files.write(f"~/{_CONFIG}", json.dumps(settings))

    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        has_one = resumes and sandbox.shell(_HAS_CONVERSATION).exit_code == 0
        return ["--resume=latest"] if has_one else [*given]


def _acts_unasked(settings: dict[str, Any]) -> bool:
    mode = table(settings.get("general")).get("defaultApprovalMode")
    is_loose = table(settings.get("tools")).get("allowed") or settings.get("policyPaths")
    return bool(is_loose or settings.get("hooks") or mode not in (None, "default", "plan"))
