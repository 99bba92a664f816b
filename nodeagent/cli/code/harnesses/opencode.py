"""OpenCode, with its own screen, and with one of the user's providers."""

import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nodeagent.cli.code.cleaning import read_jsonc, servers_without_secrets, without_secret_parts
from nodeagent.cli.code.harnesses.base import Harness, Login, table
from nodeagent.cli.code.secret_files import text_of
from nodeagent.cli.code.setup import users_path
from nodeagent.model.errors import InvalidInputError, quoted

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox


class _Provider(NamedTuple):
    """This is a provider that OpenCode knows without any settings."""

    keys: tuple[str, ...]
    url: str
    url_variable: str = ""


_KNOWN = {
    "anthropic": _Provider(
        ("ANTHROPIC_API_KEY",), "https://api.anthropic.com/v1", "ANTHROPIC_BASE_URL"
    ),
    "openai": _Provider(("OPENAI_API_KEY",), "https://api.openai.com/v1", "OPENAI_BASE_URL"),
    "google": _Provider(
        ("GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY"),
        "https://generativelanguage.googleapis.com/v1beta",
        "GOOGLE_GEMINI_BASE_URL",
    ),
    "openrouter": _Provider(("OPENROUTER_API_KEY",), "https://openrouter.ai/api/v1"),
    "opencode": _Provider(("OPENCODE_API_KEY",), "https://opencode.ai/zen/v1"),
}
_SAVED_KEY = "OPENCODE_PROVIDER_KEY"
"""This variable stands for a key that the user's settings hold, or read from a file."""
_OWN = ".config/opencode"
_FILES = ("opencode.json", "opencode.jsonc")
_DIRECTORIES = ("agent", "agents", "command", "commands", "skill", "skills", "themes")
_TURNED_OFF = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH")
_UNASKED = ("read", "glob", "grep", "list", "lsp", "todowrite", "question", "skill", "task")
_STAND_INS = {
    **dict.fromkeys(_FILES, b'{"$schema": "https://opencode.ai/config.json"}\n'),
    ".opencode/.gitignore": b".gitignore\n",
}
"""It does not start if one of its files is a directory, or if it cannot make that .gitignore."""
_PLUGIN_PACKAGE = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
"""With this in a lock file beside a node_modules, it does not ask npm's registry at each start."""


class OpenCode(Harness):
    """This opens OpenCode with one provider, and has it ask before it acts."""

    name = "opencode"
    title = "OpenCode"
    package = "opencode-linux-{cpu}@1.19.6"
    # Unless npm ran the install script of opencode-ai, the `opencode` that it links is a stub.
    programs = "opencode-linux-{cpu}/bin/opencode"
    installers_place = ".opencode/bin/opencode"
    url_variable = ""
    how_to_get_a_key = "set one, or name a `model` of another provider in your opencode.json"

    @functools.cached_property
    def _directory(self) -> Path:
        return users_path("XDG_CONFIG_HOME", ".config") / "opencode"

    @functools.cached_property
    def _users(self) -> dict[str, Any]:
        files = [self._directory / name for name in ("config.json", *_FILES)]
        if os.environ.get("OPENCODE_CONFIG"):
            files.append(users_path("OPENCODE_CONFIG", ""))
        layers = [self.users_settings(each, read_jsonc) for each in files]
        try:
            layers.append(table(read_jsonc(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}")))
        except ValueError as error:
            raise InvalidInputError(str(error), source="OPENCODE_CONFIG_CONTENT") from None
        return functools.reduce(_merged, layers)

    @functools.cached_property
    def _projects(self) -> dict[str, dict[str, Any]]:
        names = (*_FILES, *(f".opencode/{each}" for each in _FILES))
        return {name: self.projects_settings(name) for name in names}

    def logins(self) -> Sequence[Login]:
        """The model says which provider is meant. Only the user says where a key may go."""
        own = table(self._users.get("provider"))
        of_project = (each.get("model") for each in reversed(self._projects.values()))
        chosen = [each for each in of_project if _provider_of(each) in (*own, *_KNOWN)]
        models = [_model_in(self.given), *chosen, self._expanded(self._users.get("model"))]
        self._model = next(filter(None, models), None)
        names = [_provider_of(self._model)] if self._model else [*own, *_KNOWN]
        self._providers: dict[Login, str] = {}
        for name in names:
            if (logins := self._logins_of(name, table(own.get(name)))) is None and self._model:
                problem = f"OpenCode's provider {quoted(name)} has no options.baseURL"
                raise InvalidInputError(f"{problem}; give it one in your own opencode.json")
            for login in logins or ():
                self._providers.setdefault(login, name)
        return [*self._providers]

    def _logins_of(self, name: str, settings: dict[str, Any]) -> list[Login] | None:
        options, known = table(settings.get("options")), _KNOWN.get(name, _Provider((), ""))
        if not (url := self._expanded(options.get("baseURL")) or _url_of(known)):
            return None
        key, listed = options.get("apiKey"), settings.get("env")
        variables = [*map(str, listed)] if isinstance(listed, list) else [*known.keys]
        if named := re.fullmatch(r"\{env:(\w+)\}", str(key)):
            variables = [named[1]]
        elif saved := self._expanded(key):
            # The node reads the key from the environment that it is given.
            variables = [f"{_SAVED_KEY}_{len(self._providers)}".removesuffix("_0")]
            os.environ[variables[0]] = saved
        return [Login(each, "nodeagent-", url) for each in variables or [""]]

    def _expanded(self, value: object) -> str:
        """OpenCode's settings may hold {env:NAME} and {file:PATH}."""

        def expand(found: re.Match[str]) -> str:
            if found[1] == "env":
                return os.environ.get(found[2], "")
            path = self._directory / os.path.expanduser(found[2])
            if self.setup.protect_way_to(path):
                problem = f"{quoted(path)} leads into this project, where the agent could read it"
                raise InvalidInputError(f"{problem}; move it", source="OpenCode's settings")
            if not (text := text_of(path).strip()):  # Or another key would take its place.
                problem = f"{quoted(found[0])} is empty, or cannot be read"
                raise InvalidInputError(problem, source="OpenCode's settings")
            return text

        return re.sub(r"\{(env|file):([^}]+)\}", expand, str(value or "")).strip()

    def bring_settings(self) -> None:
        setup, name = self.setup, self._providers[self.login]
        self.bring_file(self._directory / "AGENTS.md", f"{_OWN}/AGENTS.md", "instructions")
        for each in _DIRECTORIES:
            what = f"{each.removesuffix('s')}s"
            self.bring_entries(self._directory / each, f"{_OWN}/{each}", what)
        self.bring_entries(Path.home() / ".agents/skills", ".agents/skills", "skills")
        self._servers = servers_without_secrets(self._users.get("mcp"), setup.notices)
        if self._servers:
            setup.brought.append("MCP servers")

        users = table(table(self._users.get("provider")).get(name))
        if table(users.get("options")).get("headers"):
            setup.notices.append(f"the provider {name} comes without its headers")
        key = f"{{env:{self.login.variable}}}" if self.login.variable else "none"
        options = {"options": {"baseURL": self.url, "apiKey": key}}
        fixed = {  # These win over the project's settings.
            "provider": {name: _merged(without_secret_parts(users), options)},
            "enabled_providers": [name],
            "share": "disabled",
            "autoupdate": False,
            # A search is made by a service elsewhere, and would bypass the egress rules.
            "permission": {"websearch": "deny"},
        } | ({"model": self._model} if self._model else {})
        setup.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(fixed)
        setup.env |= {f"OPENCODE_DISABLE_{each}": "true" for each in _TURNED_OFF}
        setup.stand_ins |= _STAND_INS
        setup.protect += ("tui.json", "tui.jsonc")
        for file, settings in self._projects.items():
            rules = json.dumps([settings.get("permission"), settings.get("agent")])
            if settings.get("plugin") or '"allow"' in rules:
                setup.notices.append(f"this project's {file} lets tools or plug-ins run unasked")

    def seed(self, sandbox: "Sandbox") -> None:
        """By itself it asks about next to nothing. Of its rules, the last that matches counts."""
        users = self._users.get("permission")
        users = {"*": users} if isinstance(users, str) else without_secret_parts(table(users))
        rules: dict[str, Any] = {"*": "ask", **dict.fromkeys(_UNASKED, "allow")}
        if (for_all := users.pop("*", None)) in ("ask", "deny"):
            rules = {"*": for_all}
        for tool, rule in users.items():
            rules[tool] = {"*": rules.get(tool, rules["*"])} | rule if table(rule) else rule
        settings: dict[str, Any] = {
            "permission": rules,
            "agent": {"plan": {"permission": {"edit": "deny"}}},  # Or it would only ask.
            "mcp": self._servers,
        }
        if _provider_of(small := self._users.get("small_model")) == self._providers[self.login]:
            settings["small_model"] = small
        sandbox.shell(f"cd ~/{_OWN} && rm -f config.json opencode.jsonc package.json")
        sandbox.files.write(f"~/{_OWN}/opencode.json", json.dumps(settings))
        sandbox.files.write(f"~/{_OWN}/package-lock.json", json.dumps(_PLUGIN_PACKAGE))
        sandbox.files.mkdir(f"~/{_OWN}/node_modules")
        if sandbox.shell("command -v rg").exit_code:
            self.setup.notices.append("OpenCode cannot search files until you install ripgrep")

    def arguments(self, sandbox: "Sandbox", given: Sequence[str], *, resumes: bool) -> list[str]:
        listing = [*self.command, "session", "list", "--max-count=1", "--format=json"]
        may_have_one = resumes and sandbox.shell("ls ~/.local/share/opencode/*.db").exit_code == 0
        has_one = may_have_one and b'"id"' in sandbox.exec(listing).stdout
        return ["--continue"] if has_one else [*given]


def _url_of(provider: _Provider) -> str:
    """The makers' own tools take these variables without the API's version, and OpenCode with."""
    if not (given := os.environ.get(provider.url_variable, "").strip().rstrip("/")):
        return provider.url
    is_whole = provider is _KNOWN["openai"] or re.search(r"/v\d\w*$", given)
    return given if is_whole else f"{given}/{provider.url.rpartition('/')[2]}"


def _provider_of(model: object) -> str:
    return str(model).partition("/")[0]


def _model_in(arguments: Sequence[str]) -> str | None:
    words = (word for each in arguments for word in re.split("(?<=^--model)=", each))
    return next((b for a, b in itertools.pairwise(words) if a in ("-m", "--model")), None)


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | {
        key: _merged(table(first.get(key)), value) if isinstance(value, dict) else value
        for key, value in second.items()
    }
