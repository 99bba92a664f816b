"""OpenAI's Codex, with its own screen."""

import functools
import json
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from nodeagent.cli.code.cleaning import servers_without_secrets
from nodeagent.cli.code.harnesses.base import Harness, Login, state_in, table
from nodeagent.cli.code.setup import users_path
from nodeagent.model.errors import InvalidInputError, quoted

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_URL, _SUBSCRIPTION_URL = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
_KEYS, _PREFIX = ("CODEX_API_KEY", "OPENAI_API_KEY"), "sk-nodeagent-"
_CONFIG = ".codex/config.toml"
_SETTINGS = ("model", "model_reasoning_effort", "model_verbosity", "personality")
_FIXED = {
    "model_provider": "nodeagent",
    # Its own bubblewrap cannot start inside ours. Its approvals are a setting apart from this.
    "sandbox_mode": "danger-full-access",
    "approval_policy": "on-request",
    "web_search": "disabled",  # The provider's own search would bypass the egress rules.
    "check_for_update_on_startup": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "features": {"apps": False, "plugins": False, "daemon_auto_start": False},
}
_READERS = (
    *("[", "cat", "cut", "diff", "echo", "false", "grep", "head", "ls", "nl", "pwd", "rg", "stat"),
    *("tail", "test", "tr", "true", "wc", "which"),
)
_LIST_PROGRAMS = 'IFS=:; for place in $PATH; do printf "%s\\n" "$place"/*; done'
_HAS_CONVERSATION = "ls ~/.codex/sessions/*/*/*/rollout-*"


class Codex(Harness):
    """This opens Codex with the project trusted, its own sandbox off, and a rule to ask."""

    name = "codex"
    title = "Codex"
    package = "@openai/codex@0.177.3"
    # The `codex` that npm links only starts this, and needs Node.js to do it.
    programs = "@openai/codex-linux-{cpu}/vendor/*/bin/codex"
    tried_at_start = ("raw.githubusercontent.com",)  # For its announcements.
    url_variable = "OPENAI_BASE_URL"
    how_to_get_a_key = "make a key on OpenAI's platform, or an access token in ChatGPT's settings"

    @functools.cached_property
    def _users(self) -> dict[str, Any]:
        return self.users_settings(
            users_path("CODEX_HOME", ".codex") / "config.toml", tomllib.loads
        )

    def logins(self) -> Sequence[Login]:
        """A provider of the user's own keeps its endpoint, and gets only the key that it names."""
        name = str(self._users.get("model_provider") or "openai")
        if name == "openai":
            given = os.environ.get(self.url_variable)
            url = given or str(self._users.get("openai_base_url") or _URL)
            token = Login("CODEX_ACCESS_TOKEN", "nodeagent-", given or _SUBSCRIPTION_URL)
            return [*(Login(each, _PREFIX, url) for each in _KEYS), token]
        provider = table(table(self._users.get("model_providers")).get(name))
        if not (url := str(provider.get("base_url") or "")):
            problem = f"Codex's provider {quoted(name)} has no base_url; give it one in config.toml"
            raise InvalidInputError(problem)
        if variable := provider.get("env_key"):
            return [Login(str(variable), _PREFIX, url)]
        if provider.get("requires_openai_auth"):
            return [Login(each, _PREFIX, url) for each in _KEYS]
        return [Login("", "", url)]

    def directory_of(self, program: Path) -> Path:
        """It looks for ripgrep and its other helpers in the package around it."""
        package = program.parent.parent
        return package if (package / "codex-package.json").is_file() else program

    def bring_settings(self) -> None:
        own = users_path("CODEX_HOME", ".codex")
        for name in ("AGENTS.md", "AGENTS.override.md"):
            self.bring_file(own / name, f".codex/{name}", "instructions")
        self.bring_entries(own / "skills", ".codex/skills", "skills")
        self.bring_entries(Path.home() / ".agents/skills", ".agents/skills", "skills")
        self.bring_entries(own / "prompts", ".codex/prompts", "prompts")
        self._servers = servers_without_secrets(self._users.get("mcp_servers"), self.setup.notices)
        if self._servers:
            self.setup.brought.append("MCP servers")
        self.setup.notices.append(
            "Codex asks before it runs a program on the PATH that can change things, "
            "but not before it edits a file or runs one such as ./build.sh"
        )

    def seed(self, sandbox: "Sandbox") -> None:
        """The file stays writable, since Codex keeps its own state in it."""
        provider = {"name": "nodeagent", "base_url": self.url}
        if self.login.variable:
            provider["env_key"] = self.login.variable
        config = state_in(sandbox, _CONFIG, tomllib.loads) | _FIXED
        config |= {key: self._users[key] for key in _SETTINGS if key in self._users}
        config |= {
            "model_providers": {"nodeagent": provider | {"wire_api": "responses"}},
            "projects": {str(self.setup.project): {"trust_level": "trusted"}},
            "mcp_servers": self._servers,
        }
        sandbox.files.write(f"~/{_CONFIG}", tomli_w.dumps(config))
        sandbox.files.write("~/.codex/rules/nodeagent.rules", _asking_rule(sandbox))

    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        has_one = resumes and sandbox.shell(_HAS_CONVERSATION).exit_code == 0
        return ["resume", "--last"] if has_one else [*given]


def _asking_rule(sandbox: "Sandbox") -> str:
    """With its sandbox off it asks only where a rule says so, and a rule takes no wildcard."""
    listed = sandbox.shell(_LIST_PROGRAMS).stdout.decode(errors="replace").splitlines()
    paths = [each for each in listed if each.isprintable() and Path(each).name not in _READERS]
    programs = sorted({*paths, *(Path(each).name for each in paths)})
    return f'prefix_rule(pattern=[{json.dumps(programs, ensure_ascii=False)}], decision="prompt")\n'
