"""Anthropic's Claude Code, with its own screen."""

import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeagent.cli.code.cleaning import permissions_without_secrets, servers_without_secrets
from nodeagent.cli.code.harnesses.base import Harness, Login, state_in, table
from nodeagent.cli.code.setup import Json, users_path

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_URL = "https://api.anthropic.com"
_PREFIXES = {
    "ANTHROPIC_AUTH_TOKEN": "nodeagent-",
    "ANTHROPIC_API_KEY": "sk-ant-nodeagent-",
    "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-nodeagent-",
}
_DIRECTORIES = ("skills", "commands", "agents", "rules", "output-styles")
_SETTINGS = ("model", "effortLevel", "outputStyle", "theme")
_TURNED_OFF = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "DISABLE_AUTOUPDATER",
)
_KEY_DIGITS = 20
"""It remembers a key that was approved by so many of its last characters."""
_LAST_CONVERSATION = """
for file in $(ls -t ~/.claude/projects/*/*.jsonl); do grep -l '"type":"user"' $file && exit; done
"""


class Claude(Harness):
    """This opens Claude Code with its onboarding done, and its permission prompts on."""

    name = "claude"
    title = "Claude Code"
    package = "@anthropic-ai/claude-code@2.1.358"
    # Unless npm ran its install script, the `claude` that it links is a stub.
    programs = "@anthropic-ai/claude-code-linux-{cpu}/claude"
    url_variable = "ANTHROPIC_BASE_URL"
    how_to_get_a_key = (
        "make a key in the Claude Console, or with a subscription run `claude setup-token`"
    )

    @functools.cached_property
    def _users(self) -> dict[str, Any]:
        own = users_path("CLAUDE_CONFIG_DIR", ".claude")
        return self.users_settings(own / "settings.json", json.loads)

    def logins(self) -> Sequence[Login]:
        """A key in the settings' `env` wins. A key goes first to an endpoint that is beside it."""
        saved = {name: str(value) for name, value in table(self._users.get("env")).items() if value}
        urls = [os.environ.get(self.url_variable), saved.get(self.url_variable)]
        if keys := {name: saved[name] for name in _PREFIXES if name in saved}:
            os.environ.update(keys)  # The node reads the key from the environment that it is given.
            urls.reverse()
        url = next(filter(None, urls), _URL)
        return [Login(name, _PREFIXES[name], url) for name in keys or _PREFIXES]

    def bring_settings(self) -> None:
        setup, own = self.setup, users_path("CLAUDE_CONFIG_DIR", ".claude")
        self.bring_file(own / "CLAUDE.md", ".claude/CLAUDE.md", "instructions")
        for above in setup.project.parents:
            self._bring_instructions_of(above)
        for name in _DIRECTORIES:
            self.bring_entries(own / name, f".claude/{name}", name)

        state_file = (own if os.environ.get("CLAUDE_CONFIG_DIR") else Path.home()) / ".claude.json"
        state = self.users_settings(state_file, json.loads)
        of_project = table(table(state.get("projects")).get(str(setup.project)))
        servers = table(state.get("mcpServers")) | table(of_project.get("mcpServers"))
        self._servers = servers_without_secrets(servers, setup.notices)
        if self._servers:
            setup.brought.append("MCP servers")

        settings = self._users
        self._settings: Json = {key: settings[key] for key in _SETTINGS if key in settings}
        rules = permissions_without_secrets(table(settings.get("permissions")), setup.notices)
        self._rules = {key: rules[key] for key in ("allow", "ask", "deny") if key in rules}

        models = (name for name in os.environ if re.fullmatch(r"ANTHROPIC_\w*MODEL", name))
        setup.env |= {name: os.environ[name] for name in models} | dict.fromkeys(_TURNED_OFF, "1")
        if self.url != _URL:
            setup.env[self.url_variable] = self.url
        if os.environ.get("ANTHROPIC_CUSTOM_HEADERS"):
            setup.notices.append("ANTHROPIC_CUSTOM_HEADERS is left out, since it may hold a secret")
        for name in (".claude/settings.json", ".claude/settings.local.json"):
            if _acts_unasked(self.projects_settings(name)):
                setup.notices.append(f"this project's {name} lets tools or hooks run unasked")

    def _bring_instructions_of(self, directory: Path) -> None:
        """A repository or an earlier agent may have made it a link to any file of the user's."""
        real = Path(os.path.realpath(file := directory / "CLAUDE.md"))
        if real.parent == directory and real.suffix == ".md" and os.path.isfile(real):
            self.setup.mount(real, str(file))
            self.setup.brought.append("instructions")
        elif os.path.lexists(file):
            self.setup.notices.append(f"{file} is left out, since it is no Markdown file there")

    def seed(self, sandbox: "Sandbox") -> None:
        state, project = state_in(sandbox, ".claude.json", json.loads), str(self.setup.project)
        trusted = table(table(state.get("projects")).get(project)) | {
            "hasTrustDialogAccepted": True
        }
        placeholder = sandbox.shell('printf %s "$ANTHROPIC_API_KEY"').stdout.decode(
            errors="replace"
        )
        state |= {
            "hasCompletedOnboarding": True,  # Its onboarding calls its maker's hosts.
            "hasSeenAutoDefaultNudge": True,  # It would first offer to turn its prompts off.
            "hasSeenAutoDefaultNotice": True,
            "customApiKeyResponses": {"approved": [placeholder[-_KEY_DIGITS:]], "rejected": []},
            "projects": table(state.get("projects")) | {project: trusted},
            "mcpServers": self._servers,
        }
        sandbox.files.write("~/.claude.json", json.dumps(state))
        settings = state_in(sandbox, ".claude/settings.json", json.loads) | self._settings
        # The provider's own search would bypass the egress rules.
        denied = [*(self._rules.get("deny") or ()), "WebSearch"]
        # It asks before it acts, whatever an earlier run has left here.
        settings["permissions"] = self._rules | {"deny": denied, "defaultMode": "default"}
        # Or WebFetch would first ask api.anthropic.com about each host, even behind a gateway.
        settings["skipWebFetchPreflight"] = True
        sandbox.files.write("~/.claude/settings.json", json.dumps(settings))

    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        last = sandbox.shell(_LAST_CONVERSATION).stdout if resumes else b""
        found = re.search(rb"/([0-9a-f-]{36})\.jsonl$", last.strip())
        resume = [f"--resume={found[1].decode()}"] if found else []
        return [*resume, *given]


def _acts_unasked(settings: dict[str, Any]) -> bool:
    """Its question on trusting the folder, which would say so, is answered beforehand."""
    rules = table(settings.get("permissions"))
    is_asking = rules.get("defaultMode") in (None, "default", "plan")
    return bool(rules.get("allow") or settings.get("hooks") or not is_asking)
