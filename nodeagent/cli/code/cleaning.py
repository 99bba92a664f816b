"""Takes the credentials out of settings, such as a harness's table of MCP servers."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nodeagent.cli.code.network import without_login

_SERVER_KEYS = (
    *("type", "command", "args", "cwd", "url", "enabled", "enabled_tools", "disabled_tools"),
    *("startup_timeout_sec", "tool_timeout_sec", "timeout"),
    *("httpUrl", "includeTools", "excludeTools", "description"),
)
"""These settings of an MCP server are kept. Any other may hold a credential."""
_NAMES_A_SECRET = re.compile(
    r"(?!no-).*(token|secret|passw(or)?d|authorization|bearer|credentials?|signature"
    r"|(api|access|secret|private|account)key|(\b|_)(key|pass|pwd|pat|auth|sig))",
    re.I,
).fullmatch
_NAME = re.compile(r"""(?<![\w-])--?([\w-]+)|(?<![\w.-])([\w.-]+)\\?["']?\s*[=:](?!//|\*)""")
"""This is a flag, or what stands before the value of a variable, a header or a key."""
_KNOWN_SECRET = re.compile(
    r"\b([Bb]earer\s+\S|(sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza|eyJ)[\w-]{16})"
    r"|[?&][\w-]+=[\w%+-]{32}"
)
_LOGIN_LINE = re.compile(
    r"^.*(_auth\w*|_password|npmAuth\w*|extraheader|password|token)\s*[=:].*$|^\s*helper\s*=\s*\"?!.*$",
    re.I | re.M,
)
_HOLD_SECRETS = ("env", "environment", "headers", "oauth")
_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*+[]}}])", re.S)


def read_jsonc(text: str) -> Any:
    """Reads JSON that may have comments, and a comma after the last item of a list or a table."""
    return json.loads(_LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))


def has_secret(text: str) -> bool:
    """Says whether it has such as --token, API_KEY=x, a header, or a URL with a login."""
    names = (flag or key for flag, key in _NAME.findall(text))
    is_known = bool(_KNOWN_SECRET.search(text))
    return is_known or without_login(text) != text or any(map(_NAMES_A_SECRET, names))


def without_logins(text: str) -> str:
    """This is for git's, npm's, Yarn's, pip's and uv's settings. A URL keeps its line."""
    return _LOGIN_LINE.sub("", _with_bare_urls(text))


def servers_without_secrets(servers: object, notices: list[str]) -> dict[str, Any]:
    """Takes a harness's table of MCP servers, and says in `notices` what it leaves out."""
    kept = {}
    for name, server in servers.items() if isinstance(servers, Mapping) else ():
        if not isinstance(server, Mapping) or not isinstance(server.get("args") or [], list):
            notices.append(f"the MCP server {name} is left out, since its settings are malformed")
            continue
        clean = {key: _bare(server[key]) for key in _SERVER_KEYS if key in server}
        words = [*map(clean.get, ("command", "url", "httpUrl")), *(clean.get("args") or ())]
        if any(has_secret(str(each)) for each in words):
            notices.append(f"the MCP server {name} is left out, since it is given a secret")
            continue
        if dropped := [key for key, value in server.items() if value and clean.get(key) != value]:
            what = (f"secrets in its {key}" if key in clean else key for key in dropped)
            notices.append(f"the MCP server {name} comes without: {', '.join(what)}")
        kept[name] = clean
    return kept


def permissions_without_secrets(rules: dict[str, Any], notices: list[str]) -> dict[str, Any]:
    """Claude Code saves a command that was allowed as it was typed, with any token in it."""
    if not isinstance(allowed := rules.get("allow"), list):
        return rules
    kept = [each for each in allowed if not has_secret(str(each))]
    if kept != allowed:
        notices.append("the entries of permissions.allow that have a secret are left out")
    return rules | {"allow": kept}


def without_secret_parts(value: Any) -> Any:
    """Drops, at any depth, each entry that has a secret, is named like one, or often holds one."""
    if isinstance(value, list):
        return [without_secret_parts(each) for each in value if not _is_secret_text(each)]
    if not isinstance(value, dict):
        return value
    return {
        key: item if _restricts(key, item) else without_secret_parts(item)
        for key, item in value.items()
        if _restricts(key, item) or not (_names_a_secret(key) or _is_secret_text(item))
    }


def _restricts(key: str, item: object) -> bool:
    """A rule such as {"*.key": "deny"} only names a secret, and to drop it would allow more."""
    return item in ("deny", "ask") or (key == "exclude" and isinstance(item, list))


def _names_a_secret(key: str) -> bool:
    return bool(key in _HOLD_SECRETS or _NAMES_A_SECRET(key) or has_secret(key))


def _is_secret_text(value: object) -> bool:
    """A list of words may be a command, in which a secret follows its flag."""
    is_words = isinstance(value, list) and any(str(each).startswith("-") for each in value)
    return (isinstance(value, str) or is_words) and has_secret(str(value))


def _bare(value: object) -> Any:
    if isinstance(value, list):
        return [*map(_bare, value)]
    return _with_bare_urls(value) if isinstance(value, str) else value


def _with_bare_urls(text: str) -> str:
    """A query's other parameters stay, since one such as read_only=true restricts a server."""

    def bare(url: re.Match[str]) -> str:
        kept = [each for each in url[2].split("&") if not _NAMES_A_SECRET(each.partition("=")[0])]
        return f"{url[1]}?{'&'.join(kept)}" if kept else url[1]

    return re.sub(r"""(://[^\s"'?]*)\?([^\s"']*)""", bare, without_login(text))
