"""Knows the files of a project that usually hold secrets, and takes the secrets out of settings."""

import fnmatch
import json
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from nodeagent.cli.code.network import without_login

_SECRET = (
    *(".env", ".env.*", "*.env", ".envrc", ".dev.vars", ".netrc", ".pgpass", ".pypirc"),
    *(".git-credentials", "credentials.json", "service-account*.json", ".vault-token"),
    *("secrets.json", "secrets.yaml", "secrets.yml", "secrets.toml"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key"),
    *("*.p12", "*.pfx", "*.jks", "*.keystore", "*.tfvars", "*.tfstate", "*.tfstate.backup"),
)
_SECRET_DIRECTORIES = (".aws", ".azure", ".gnupg", ".kube", ".ssh")
_TEMPLATES = (".example", ".sample", ".template", ".dist", ".defaults")
_IS_SECRET = re.compile("|".join(map(fnmatch.translate, _SECRET))).match

_SERVER_KEYS = (
    *("type", "command", "args", "cwd", "url", "enabled", "enabled_tools", "disabled_tools"),
    *("startup_timeout_sec", "tool_timeout_sec", "timeout"),
)
"""These settings of an MCP server are kept. Any other may hold a credential."""
_NAMES_A_SECRET = re.compile(r"token|secret|passw|api.?key|access.?key|authorization|bearer", re.I)
_LOGIN_LINE = re.compile(
    r"^.*(_auth\w*|_password|npmAuth\w*|extraheader|password|token)\s*[=:].*$|^\s*helper\s*=\s*\"?!.*$",
    re.I | re.M,
)
_MAX_BYTES = 1 << 20


def is_secret(path: Path, *, is_directory: bool) -> bool:
    if is_directory:
        return path.name in _SECRET_DIRECTORIES
    if not _IS_SECRET(path.name) or any(each in path.name for each in _TEMPLATES):
        return False
    text = _text_of(path) if path.suffix == ".pem" else ""
    return "BEGIN CERTIFICATE" not in text or "PRIVATE KEY" in text


def servers_without_secrets(servers: object, notices: list[str]) -> dict[str, Any]:
    """Takes a harness's table of MCP servers, and says in `notices` what it leaves out."""
    kept = {}
    for name, server in servers.items() if isinstance(servers, Mapping) else ():
        if not isinstance(server, Mapping):
            continue
        words = [each for each in server.get("args") or () if isinstance(each, str)]
        if any(_passes_a_secret(each) for each in words):
            notices.append(f"the MCP server {name} is left out, since its arguments have a secret")
            continue
        clean = {key: server[key] for key in _SERVER_KEYS if key in server}
        clean |= {"args": [*map(_bare_url, words)]} if words else {}
        clean |= {"url": _bare_url(str(server["url"]))} if "url" in server else {}
        if dropped := [key for key, value in server.items() if value and clean.get(key) != value]:
            what = (f"secrets in its {key}" if key in clean else key for key in dropped)
            notices.append(f"the MCP server {name} comes without: {', '.join(what)}")
        kept[name] = clean
    return kept


def _passes_a_secret(word: str) -> bool:
    """Says whether it is such as --token, API_KEY=x, or a header."""
    name = re.fullmatch(r"(?s)(--?[\w-]+)|([\w.-]+)[=:](?!//).*", word)
    return bool(name and _NAMES_A_SECRET.search(name[1] or name[2]))


def _bare_url(word: str) -> str:
    return without_login(word).partition("?")[0] if "://" in word else word


def may_hold_secrets(name: str) -> bool:
    """Says quickly, by its name alone, whether a file is worth a closer look."""
    return bool(_IS_SECRET(name) or name in _SECRET_DIRECTORIES or _IS_SETTINGS(name))


def without_secrets(path: Path, notices: list[str]) -> bytes | None:
    """Returns a project's file of settings with its secrets taken out, if it has any."""
    name = next((each for each in _CLEANERS if path.match(each)), None)
    if not name or not (text := _text_of(path)):
        return None
    try:
        clean = _CLEANERS[name](text, notices)
    except ValueError:  # It cannot be told what a broken file holds.
        clean = "" if _NAMES_A_SECRET.search(text) else text
    return None if clean == text else clean.encode(errors="surrogateescape")


def without_logins(text: str) -> str:
    """This is for git's, npm's, Yarn's and pip's settings."""
    return without_login(_LOGIN_LINE.sub("", text))


def _clean_json(text: str, notices: list[str]) -> str:
    if not isinstance(settings := json.loads(text), dict):
        return text
    clean = {key: value for key, value in settings.items() if key != "env" or not value}
    for key in ("mcpServers", "servers"):
        before, servers = len(notices), servers_without_secrets(settings.get(key), notices)
        clean |= {key: servers} if len(notices) > before else {}
    return text if clean == settings else json.dumps(clean, indent=2)


def _clean_toml(text: str, notices: list[str]) -> str:
    settings, before = tomllib.loads(text), len(notices)
    servers = servers_without_secrets(settings.get("mcp_servers"), notices)
    return tomli_w.dumps(settings | {"mcp_servers": servers}) if len(notices) > before else text


_CLEANERS: dict[str, Callable[[str, list[str]], str]] = {
    **dict.fromkeys((".npmrc", ".yarnrc.yml", "pip.conf"), lambda text, _: without_logins(text)),
    **dict.fromkeys((".mcp.json", "mcp.json", ".claude/settings*.json"), _clean_json),
    ".codex/config.toml": _clean_toml,
}
_IS_SETTINGS = re.compile("|".join(fnmatch.translate(Path(each).name) for each in _CLEANERS)).match


def _text_of(path: Path) -> str:
    try:
        is_small = path.is_file() and path.stat().st_size <= _MAX_BYTES
        return path.read_text("utf-8-sig", "surrogateescape") if is_small else ""
    except OSError:
        return ""
