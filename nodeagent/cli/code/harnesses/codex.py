"""OpenAI's Codex, with its own screen."""

import functools
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from nodeagent.cli.code.harnesses.base import Harness, Login, state_in, table
from nodeagent.cli.code.secret_files import servers_without_secrets
from nodeagent.cli.code.setup import users_path

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_URL, _SUBSCRIPTION_URL = "https://api.openai.com/v1", "https://chatgpt.com/backend-api/codex"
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
_HAS_CONVERSATION = "ls ~/.codex/sessions/*/*/*/rollout-*"


class Codex(Harness):
    """This opens Codex with the project trusted, its own sandbox off and its approvals on."""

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
        providers = table(self._users.get("model_providers"))
        provider = table(providers.get(str(self._users.get("model_provider"))))
        url = str(provider.get("base_url") or self._users.get("openai_base_url") or _URL)
        if variable := provider.get("env_key"):
            return [Login(str(variable), "sk-nodeagent-", url)]
        keys = [Login(name, "sk-nodeagent-", url) for name in ("CODEX_API_KEY", "OPENAI_API_KEY")]
        return [*keys, Login("CODEX_ACCESS_TOKEN", "nodeagent-", _SUBSCRIPTION_URL)]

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
        self.setup.brought += ["MCP servers"] * bool(self._servers)

    def seed(self, sandbox: "Sandbox") -> None:
        """The file stays writable, since Codex keeps its own state in it."""
        provider = {"name": "nodeagent", "base_url": self.url, "env_key": self.login.variable}
        config = {key: self._users[key] for key in _SETTINGS if key in self._users}
        config |= state_in(sandbox, _CONFIG, tomllib.loads) | _FIXED
        config |= {
            "model_providers": {"nodeagent": provider | {"wire_api": "responses"}},
            "projects": {str(self.setup.project): {"trust_level": "trusted"}},
            "mcp_servers": self._servers,
        }
        sandbox.files.write(f"~/{_CONFIG}", tomli_w.dumps(config))

    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        has_one = resumes and sandbox.shell(_HAS_CONVERSATION).exit_code == 0
        return ["resume", "--last"] if has_one else [*given]
