"""Knows the files of a project that usually hold secrets, and makes clean copies of some."""

import fnmatch
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path

import tomli_w

from nodeagent.cli.code.cleaning import (
    has_secret,
    permissions_without_secrets,
    read_jsonc,
    servers_without_secrets,
    without_logins,
    without_secret_parts,
)

_SECRET = (
    *(".env", ".env.*", "*.env", ".envrc", ".dev.vars", ".netrc", ".pgpass", ".pypirc"),
    *(".git-credentials", "credentials.json", "service-account*.json", ".vault-token"),
    *("secrets.json", "secrets.yaml", "secrets.yml", "secrets.toml"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key"),
    *("*.p12", "*.pfx", "*.jks", "*.keystore", "*.tfvars", "*.tfstate", "*.tfstate.backup"),
)
_SAVED_LOGINS = (
    *("oauth_creds.json", "gemini-credentials.json", "mcp-oauth-tokens*.json", "mcp-auth.json"),
    *("a2a-oauth-tokens.json", "application_default_credentials.json", ".credentials.json"),
    *("opencode/auth.json", ".opencode/auth.json", ".codex/auth.json"),
)
"""Harnesses keep their logins in these, and a repository of dotfiles may have them."""
_SECRET_DIRECTORIES = (".aws", ".azure", ".gnupg", ".kube", ".ssh")
_TEMPLATES = (".example", ".sample", ".template", ".dist", ".defaults")
_IS_SECRET = re.compile("|".join(map(fnmatch.translate, _SECRET))).match
_MAY_BE_A_LOGIN = re.compile("|".join(fnmatch.translate(Path(e).name) for e in _SAVED_LOGINS)).match
_MAX_BYTES = 1 << 20


def is_secret(path: Path, *, is_directory: bool) -> bool:
    if is_directory:
        return path.name in _SECRET_DIRECTORIES
    if _MAY_BE_A_LOGIN(path.name) and any(map(path.match, _SAVED_LOGINS)):
        return True
    if not _IS_SECRET(path.name) or any(each in path.name for each in _TEMPLATES):
        return False
    text = text_of(path) if path.suffix == ".pem" else ""
    return "BEGIN CERTIFICATE" not in text or "PRIVATE KEY" in text


def may_hold_secrets(name: str) -> bool:
    """Says quickly, by its name alone, whether a file is worth a closer look."""
    is_known = _IS_SECRET(name) or _MAY_BE_A_LOGIN(name) or _IS_SETTINGS(name)
    return bool(is_known or name in _SECRET_DIRECTORIES)


def without_secrets(path: Path, notices: list[str]) -> bytes | None:
    """Returns a project's file of settings with its secrets taken out, if it has any."""
    name = next((each for each in _CLEANERS if path.match(each)), None)
    if not name or not (text := text_of(path)):
        return None
    try:
        clean = _CLEANERS[name](text, notices)
    except (ValueError, RecursionError):  # It cannot be told what a broken file holds.
        clean = "" if has_secret(text) else text
    return None if clean == text else clean.encode(errors="surrogateescape")


def _clean_json(text: str, notices: list[str]) -> str:
    if not isinstance(settings := json.loads(text), dict):
        return text
    clean = {key: value for key, value in settings.items() if key != "env" or not value}
    for key in ("mcpServers", "servers"):
        before, servers = len(notices), servers_without_secrets(settings.get(key), notices)
        clean |= {key: servers} if len(notices) > before else {}
    if isinstance(rules := settings.get("permissions"), dict):
        clean["permissions"] = permissions_without_secrets(rules, notices)
    return text if clean == settings else json.dumps(clean, indent=2)


def _clean_toml(text: str, notices: list[str]) -> str:
    settings, before = tomllib.loads(text), len(notices)
    servers = servers_without_secrets(settings.get("mcp_servers"), notices)
    return tomli_w.dumps(settings | {"mcp_servers": servers}) if len(notices) > before else text


def _clean_logins(text: str, _: list[str]) -> str:
    return without_logins(text)


def _clean_jsonc(text: str, notices: list[str]) -> str:
    """These are Gemini CLI's and OpenCode's. A copy has no comments, which may hold secrets too."""
    if not isinstance(settings := read_jsonc(text), dict):
        return text
    clean = without_secret_parts(settings)
    for key in settings.keys() & {"mcp", "mcpServers"}:
        servers = settings[key]  # Gemini CLI's `mcp` holds other settings than servers.
        if isinstance(servers, dict) and any(isinstance(each, dict) for each in servers.values()):
            clean[key] = servers_without_secrets(servers, notices)
    return text if clean == settings and not has_secret(text) else json.dumps(clean, indent=2)


_CLEANERS: dict[str, Callable[[str, list[str]], str]] = {
    **dict.fromkeys((".npmrc", ".yarnrc.yml", "pip.conf", "uv.toml"), _clean_logins),
    **dict.fromkeys((".gemini/settings.json", "opencode.json", "opencode.jsonc"), _clean_jsonc),
    **dict.fromkeys((".mcp.json", "mcp.json", ".claude/settings*.json"), _clean_json),
    ".codex/config.toml": _clean_toml,
}
_IS_SETTINGS = re.compile("|".join(fnmatch.translate(Path(each).name) for each in _CLEANERS)).match


def text_of(path: Path) -> str:
    """Returns "" for all but a small file that can be read."""
    try:
        is_small = path.is_file() and path.stat().st_size <= _MAX_BYTES
        return path.read_text("utf-8-sig", "surrogateescape") if is_small else ""
    except OSError:
        return ""
